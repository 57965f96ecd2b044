//! Answer aggregation: [`Ballot`]s are tallied into one [`Group`] per answer, and a [`Vote`] is the result.

mod aggregator;
mod ballot;
mod early_stop;
mod policy;
mod record_answers;
mod rule;
mod tally;
#[cfg(test)]
mod tests;
mod vote;

pub use aggregator::VoteAggregator;
pub use ballot::{AnswerSignals, Ballot};
pub use early_stop::EarlyStop;
pub use policy::VotePolicy;
pub use record_answers::{Decision, RecordAnswers};
pub use rule::{VOTE_SETTING, VoteRule};
pub use tally::{compute_tie_break_key, tally_plurality};
pub use vote::{Escalation, Group, Vote, VoteStatus};
