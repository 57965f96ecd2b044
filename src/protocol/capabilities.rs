//! The features that a protocol declares. Grid expansion, preflight checks and cost estimates branch on
//! these instead of on the protocol's name.

use super::PoolRule;

/// The [`TrajectoryBuilder`](super::TrajectoryBuilder) features that a protocol uses. Using a feature
/// that is not declared is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub(crate) takes_turns: bool,
    pub(crate) uses_chunk: bool,
    /// Whether the protocol combines the probabilities of all agents.
    pub(crate) pools_logits: bool,
    /// Whether it does so by the cell's pooling rule.
    pub(crate) uses_pool: bool,
    /// Whether that may be [`PoolRule::Evidence`], which replaces the whole protocol.
    pub(crate) accepts_evidence: bool,
    pub(crate) prompt_layout: PromptLayout,
    /// Whether the protocol implements [`Rules`](super::Rules) and so produces a transcript.
    pub(crate) has_rounds: bool,
}

/// Which private texts (contexts and injections) an agent's prompt contains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PromptLayout {
    /// Its own.
    Private,
    /// Its own, with this instruction after the context.
    Instructed(&'static str),
    /// None.
    ClosedBook,
    /// Those of all agents.
    Concatenated,
}

impl Capabilities {
    /// One agent generates the whole trajectory. The `with_*` methods add features to this.
    pub const SINGLE_AGENT: Self = Self {
        takes_turns: false,
        uses_chunk: false,
        pools_logits: false,
        uses_pool: false,
        accepts_evidence: false,
        prompt_layout: PromptLayout::Private,
        has_rounds: false,
    };

    pub(super) const MULTI_ROUND: Self = Self { has_rounds: true, ..Self::SINGLE_AGENT };

    /// Agents may continue each other's text.
    pub const fn with_turns(self) -> Self {
        Self { takes_turns: true, ..self }
    }

    /// The protocol reads K, and gets one cell per value of `Grid::chunks`.
    pub const fn with_chunk(self) -> Self {
        Self { uses_chunk: true, ..self }
    }

    /// The protocol samples from the team's pooled distributions, and gets one cell per value of
    /// `Grid::pools`, where the minimum replaces `evidence`. It cannot use remote models, and has no cells under scripted faults.
    pub const fn with_pooling(self) -> Self {
        Self { pools_logits: true, uses_pool: true, ..self }
    }

    /// Whether several agents contribute to one text.
    pub(crate) fn shares_text(self) -> bool {
        self.takes_turns || self.pools_logits
    }

    /// The Cartesian product of the grid axes that the protocol uses.
    pub(crate) fn expand_axes(self, chunks: &[usize], pools: &[PoolRule]) -> Vec<AxisValues> {
        let chunks = if self.uses_chunk { chunks.iter().copied().map(Some).collect() } else { vec![None] };
        let adapt_rule = |&rule| Some(if self.accepts_rule(rule) { rule } else { PoolRule::MIN });
        let pools = if self.uses_pool { pools.iter().map(adapt_rule).collect() } else { vec![None] };
        chunks
            .iter()
            .flat_map(|&chunk| pools.iter().map(move |&pooling| AxisValues { chunk, pooling }))
            .collect()
    }

    /// Whether `axis_values` has a valid value for each declared axis and for no other.
    pub(super) fn accepts_axis_values(self, AxisValues { chunk, pooling }: AxisValues) -> bool {
        chunk.is_some() == self.uses_chunk
            && chunk != Some(0)
            && pooling.is_some() == self.uses_pool
            && pooling.is_none_or(|rule| self.accepts_rule(rule))
    }

    fn accepts_rule(self, rule: PoolRule) -> bool {
        self.accepts_evidence || rule != PoolRule::Evidence
    }
}

/// One cell's values on the protocol-specific grid axes. `None` for an axis that the protocol does not use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AxisValues {
    pub chunk: Option<usize>,
    pub pooling: Option<PoolRule>,
}
