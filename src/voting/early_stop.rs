//! Early stopping: settling a vote before all M trajectories are sampled.

use std::fmt;
use std::hash::Hash;
use std::str::FromStr;

use rustc_hash::FxHashMap;
use statrs::function::beta::beta_reg;

use super::VoteStatus;

/// The stopping criterion of a vote.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum EarlyStop {
    /// Always sample all M trajectories.
    #[default]
    Off,
    /// Stop once the remaining ballots can no longer tie or overtake the leader.
    Exact,
    /// Stop as with `Exact`, or once the posterior probability that the leader beats the runner-up
    /// reaches this level: the Beta criterion of Adaptive-Consistency (Aggarwal et al., 2023).
    Confidence(f64),
}

impl EarlyStop {
    /// `answers` are those of trajectories 0, 1, … in a vote of at most `max_ballots`.
    pub(super) fn get_vote_status<Key: Copy + Eq + Hash>(
        self,
        answers: impl IntoIterator<Item = Option<Key>>,
        max_ballots: usize,
    ) -> VoteStatus {
        let mut counts: FxHashMap<Key, usize> = FxHashMap::default();
        let (mut leader, mut leader_count, mut runner_up_count, mut ballot_count) = (None, 0, 0, 0);
        for answer in answers.into_iter().take(max_ballots) {
            ballot_count += 1;
            if let Some(answer) = answer {
                let count = counts.entry(answer).or_default();
                *count += 1;
                if *count > leader_count {
                    if leader != Some(answer) {
                        runner_up_count = leader_count;
                    }
                    (leader, leader_count) = (Some(answer), *count);
                } else {
                    runner_up_count = runner_up_count.max(*count);
                }
            }
            if self.is_settled(leader_count, runner_up_count, max_ballots - ballot_count) {
                return VoteStatus::Settled { record_count: ballot_count };
            }
        }
        // The vote settles earliest if every additional ballot goes to the leader.
        let min_total = (ballot_count + 1..max_ballots).find(|&total| {
            self.is_settled(leader_count + total - ballot_count, runner_up_count, max_ballots - total)
        });
        VoteStatus::Pending { record_count: min_total.unwrap_or(max_ballots) }
    }

    fn is_settled(self, leader_count: usize, runner_up_count: usize, remaining_count: usize) -> bool {
        let is_decided = leader_count > runner_up_count + remaining_count;
        remaining_count == 0
            || match self {
                Self::Off => false,
                Self::Exact => is_decided,
                Self::Confidence(level) => {
                    is_decided
                        || beta_reg(runner_up_count as f64 + 1.0, leader_count as f64 + 1.0, 0.5) >= level
                }
            }
    }
}

impl FromStr for EarlyStop {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.parse::<f64>()) {
            ("off", _) => Ok(Self::Off),
            ("exact", _) => Ok(Self::Exact),
            (_, Ok(level)) if level > 0.5 && level < 1.0 => Ok(Self::Confidence(level)),
            _ => Err("expected off, exact, or a confidence level between 0.5 and 1 such as 0.95".into()),
        }
    }
}

impl fmt::Display for EarlyStop {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => formatter.write_str("off"),
            Self::Exact => formatter.write_str("exact"),
            Self::Confidence(level) => write!(formatter, "{level}"),
        }
    }
}
