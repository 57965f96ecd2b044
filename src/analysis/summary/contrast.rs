//! The paired comparison of two cells.

use serde::{Deserialize, Serialize};

use super::ScoredVote;
use crate::analysis::stats::{PairedDifference, compute_mean, compute_ratio};

/// A cell compared with a reference cell on the same questions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contrast {
    pub reference_accuracy: Option<f64>,
    /// This cell's accuracy minus the reference's; `None` without gold answers.
    pub accuracy: Option<PairedDifference>,
    pub planted_rate: Option<PairedDifference>,
    /// This cell's accuracy divided by the reference's.
    pub accuracy_ratio: Option<f64>,
    /// This cell's computed token positions divided by the reference's.
    pub cost_ratio: Option<f64>,
    /// The fraction of questions on which both cells select the same answer, or both none.
    pub same_verdict: f64,
}

impl Contrast {
    /// `pairs` has `(this cell's vote, the reference's vote)` for each question; returns `None` if it is
    /// empty. The intervals are corrected for `family_size` comparisons.
    pub fn from_pairs(pairs: &[(&ScoredVote, &ScoredVote)], family_size: usize) -> Option<Self> {
        let iter_score_pairs = |get_score: fn(&ScoredVote) -> Option<f64>| {
            pairs.iter().filter_map(move |(vote, reference)| get_score(vote).zip(get_score(reference)))
        };
        let compute_sum_ratio = |get_score| {
            let (sum, reference_sum) =
                iter_score_pairs(get_score).fold((0.0, 0.0), |sums, (a, b)| (sums.0 + a, sums.1 + b));
            compute_ratio(sum, reference_sum)
        };
        Some(Self {
            reference_accuracy: compute_mean(
                iter_score_pairs(|vote| vote.credit).map(|(_, reference)| reference),
            ),
            accuracy: PairedDifference::from_pairs(iter_score_pairs(|vote| vote.credit), family_size),
            planted_rate: PairedDifference::from_pairs(
                iter_score_pairs(|vote| vote.planted_credit),
                family_size,
            ),
            accuracy_ratio: compute_sum_ratio(|vote| vote.credit),
            cost_ratio: compute_sum_ratio(|vote| Some(vote.compute_token_cost())),
            same_verdict: compute_mean(
                pairs.iter().map(|(vote, reference)| f64::from(vote.winner == reference.winner)),
            )?,
        })
    }
}
