//! The output of a token-level protocol: one text, and the agent that generated each span of it.

use serde::{Deserialize, Serialize};

use super::{ContextLoss, Rival};

/// The finish reason of a generated text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Finish {
    /// A stop token was sampled.
    Stop,
    /// The text was truncated at `max_tokens`.
    Length,
}

/// A span of the text with one speaker. Offsets count Unicode scalar values, like Python string indices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turn {
    /// The speaker's index, or `None` if the span is the whole team's, as when sampled from its pooled distribution,
    /// or was generated with no private text or with all of them.
    pub agent: Option<usize>,
    /// The offset of the first character.
    pub start: usize,
    /// The offset after the last character.
    pub end: usize,
    /// The number of tokens. It is 0 if the speaker sampled only a stop token.
    pub tokens: usize,
}

/// Each agent's distance from the pooled distribution at each pooled token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dissent {
    /// The character offset at which each token ends.
    #[serde(rename = "ends")]
    pub token_ends: Vec<usize>,
    /// One entry per distinct agent.
    #[serde(rename = "voices")]
    pub divergences: Vec<AgentDivergence>,
}

/// The distances of a set of identical agents (same model and prompt).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentDivergence {
    pub agents: Vec<usize>,
    /// Per token, the total variation distance from the pooled distribution, in percent.
    pub distance: Vec<u8>,
}

impl Dissent {
    /// The maximum distance over all agents and tokens, in `0.0..=1.0`.
    pub fn compute_max_distance(&self) -> f64 {
        let distances = self.divergences.iter().flat_map(|divergence| &divergence.distance);
        f64::from(distances.copied().max().unwrap_or(0)) / 100.0
    }
}

/// A finished shared text.
#[derive(Clone, Debug, PartialEq)]
pub struct Trajectory {
    pub text: String,
    /// The number of generated tokens, excluding the stop token.
    pub tokens: usize,
    pub turns: Vec<Turn>,
    pub finish: Finish,
    pub dissent: Option<Dissent>,
    /// Empty unless the trajectory abstains on a conflict, in which case it has no text.
    pub rivals: Vec<Rival>,
    /// The response tokens that were prefilled or decoded, summed over the distinct agents.
    pub computed_token_count: usize,
    pub context_loss: ContextLoss,
}

impl Trajectory {
    /// For a text that was generated from a prompt that no agent of the team has.
    pub(super) fn clear_speakers(&mut self) {
        self.turns.iter_mut().for_each(|turn| turn.agent = None);
    }
}
