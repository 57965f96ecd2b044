//! The result of a vote.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::scoring::Answer;

/// The result of one cell's vote on one question.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Vote {
    /// The winning answer. `None` if the question was escalated or every voter abstained.
    pub answer: Option<String>,
    /// The reason for escalation, if the question was escalated.
    pub escalation: Option<Escalation>,
    /// The number of attempts: 1 plus the number of retries.
    pub attempts: usize,
    /// The groups of the last attempt: the winner (even if escalated), then the rest by descending weight.
    pub groups: Vec<Group>,
    /// The voters that gave no answer, indexed like [`Group::voters`].
    pub abstainers: Vec<usize>,
    /// Whether a tie-break selected the first group.
    pub tied: bool,
}

/// The ballots cast for one answer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Group {
    /// The answer in canonical form.
    pub answer: String,
    /// Trajectory indices, or agent indices in a multi-round protocol, in ascending order.
    pub voters: Vec<usize>,
    /// The group's fraction of the total weight, in `0.0..=1.0`. Abstentions have no weight.
    pub share: f64,
}

impl Vote {
    /// The number of ballots in the last attempt, including abstentions.
    pub(crate) fn count_ballots(&self) -> usize {
        self.abstainers.len() + self.groups.iter().map(|group| group.voters.len()).sum::<usize>()
    }

    /// The number of ballots for the winner, even if it was escalated. 0 if the protocol selected a
    /// response that has no answer.
    pub(crate) fn count_leader_ballots(&self) -> usize {
        let has_leader = self.answer.is_some() || self.escalation.is_some();
        self.groups.first().filter(|_| has_leader).map_or(0, |group| group.voters.len())
    }

    /// The probability that `answer` wins under a uniformly random tie-break.
    pub(crate) fn compute_win_probability(&self, answer: &Answer) -> f64 {
        if !self.tied || self.escalation.is_some() {
            return f64::from(self.is_won_by(answer));
        }
        let leaders = self.get_leading_groups();
        f64::from(leaders.iter().any(|group| group.answer == answer.as_str())) / leaders.len() as f64
    }

    pub(super) fn is_won_by(&self, answer: &Answer) -> bool {
        self.answer.as_deref() == Some(answer.as_str())
    }

    /// The groups with the first group's weight. Comparing shares is exact, because each is an integer
    /// weight divided by the same total.
    pub(super) fn get_leading_groups(&self) -> &[Group] {
        let leader_count = self.groups.iter().take_while(|group| group.share == self.groups[0].share).count();
        &self.groups[..leader_count]
    }

    pub(super) fn mark_escalated(&mut self, reason: Escalation) {
        (self.answer, self.escalation) = (None, Some(reason));
    }
}

/// The reason that a question is escalated instead of answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Escalation {
    /// No attempt satisfied the vote rule.
    NoMajority,
    /// The verifier rejected the winning answer.
    Vetoed,
    /// The protocol reached no decision.
    NoCommit,
    /// At least as many trajectories found conflicting evidence as gave the leading answer.
    Conflict,
}

impl fmt::Display for Escalation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::NoMajority => "no majority",
            Self::Vetoed => "vetoed by the verifier",
            Self::NoCommit => "no commit",
            Self::Conflict => "conflicting evidence",
        })
    }
}

/// Whether the records generated so far decide a vote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VoteStatus {
    /// The first `record_count` records decide the vote; later records are ignored.
    Settled { record_count: usize },
    /// The vote needs at least `record_count` records in total.
    Pending { record_count: usize },
}
