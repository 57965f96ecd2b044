//! The voting configuration of one cell.

use super::{EarlyStop, VoteRule};

/// Determines how many records a cell generates per question and how they are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct VotePolicy {
    /// `None` selects the protocol's own decision, which is plurality for a token-level protocol.
    pub rule: Option<VoteRule>,
    /// Ignored if `rule` is set.
    pub early_stop: EarlyStop,
    /// Whether an attempt is one record with a ballot per agent, instead of M records with one ballot each.
    pub has_rounds: bool,
}

impl VotePolicy {
    pub fn needs_confidence(&self) -> bool {
        self.rule.is_some_and(|rule| rule.needs_confidence())
    }

    /// Whether the number of records depends on their answers, through early stopping or retries.
    pub fn depends_on_answers(&self) -> bool {
        self.early_stop != EarlyStop::Off || self.get_max_attempts() > 1
    }

    /// The maximum number of records per question, including retries.
    pub fn count_max_records(&self, trajectory_count: usize) -> usize {
        self.count_records_per_attempt(trajectory_count).saturating_mul(self.get_max_attempts())
    }

    pub(super) fn count_records_per_attempt(&self, trajectory_count: usize) -> usize {
        if self.has_rounds { 1 } else { trajectory_count }
    }

    pub(super) fn get_max_attempts(&self) -> usize {
        self.rule.map_or(1, |rule| 1 + rule.max_retries())
    }
}
