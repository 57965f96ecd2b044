//! Coverage and selective accuracy of a cell that can escalate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ScoredRun, estimate_rate};
use crate::analysis::stats::{Interval, compute_mean};
use crate::voting::Escalation;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// The fraction of questions with a verdict: not escalated, and with at least one answer.
    pub rate: f64,
    pub interval: Interval,
    /// Selective accuracy: over the questions that have both a verdict and a gold answer.
    pub accuracy: Option<f64>,
    pub accuracy_interval: Option<Interval>,
    /// The number of escalated questions, for each reason that occurred.
    pub escalations: BTreeMap<Escalation, usize>,
    /// Attempts per question, including the first.
    pub mean_attempts: f64,
}

impl Coverage {
    /// `None` in a run that cannot escalate.
    pub(super) fn from_run(scored_run: &ScoredRun, cell_index: usize) -> Option<Self> {
        if !scored_run.can_escalate {
            return None;
        }
        let (coverage, interval) =
            estimate_rate(scored_run.iter_votes(cell_index).map(|vote| f64::from(vote.winner.is_some())));
        let answered = scored_run.iter_votes(cell_index).filter(|vote| vote.winner.is_some());
        let (accuracy, accuracy_interval) = estimate_rate(answered.filter_map(|vote| vote.credit));
        let mut escalations = BTreeMap::new();
        for reason in scored_run.iter_votes(cell_index).filter_map(|vote| vote.escalation) {
            *escalations.entry(reason).or_default() += 1;
        }
        Some(Self {
            rate: coverage?,
            interval: interval?,
            accuracy,
            accuracy_interval,
            escalations,
            mean_attempts: compute_mean(
                scored_run.iter_votes(cell_index).map(|vote| vote.attempt_count as f64),
            )?,
        })
    }

    pub fn count_escalations(&self) -> usize {
        self.escalations.values().sum()
    }

    /// For example `3 no majority, 1 vetoed by the verifier`; empty if nothing was escalated.
    pub fn format_escalations(&self) -> String {
        Vec::from_iter(self.escalations.iter().map(|(reason, count)| format!("{count} {reason}"))).join(", ")
    }
}
