//! Computes a cell's vote from its records: retries, protocol decisions and the verifier's veto.
//!
//! Every method takes the records of one cell and question in index order, starting at 0.

use super::tally::tally_ballots;
use super::{Ballot, Decision, Escalation, Group, RecordAnswers, Vote, VotePolicy, VoteStatus};
use crate::scoring::Answer;
use crate::util::Seed;

/// The verifier vetoes a winner whose mean approval is below this probability.
const MIN_APPROVAL: f64 = 0.5;

/// Applies a cell's [`VotePolicy`] to one question.
#[derive(Clone, Copy, Debug)]
pub struct VoteAggregator {
    policy: VotePolicy,
    records_per_attempt: usize,
    question_seed: Seed,
}

/// The attempt that decides a vote.
struct FinalAttempt<'a> {
    retry_count: usize,
    /// Indexed by voter. Voters below `first_voter` are the trajectories of earlier attempts.
    ballots: Vec<Ballot<'a>>,
    first_voter: usize,
    last_record: Option<&'a RecordAnswers>,
    conflict_count: usize,
}

impl VoteAggregator {
    /// `trajectory_count` is M, and `question_seed` breaks ties.
    pub fn new(policy: VotePolicy, trajectory_count: usize, question_seed: Seed) -> Self {
        let records_per_attempt = policy.count_records_per_attempt(trajectory_count).max(1);
        Self { policy, records_per_attempt, question_seed }
    }

    pub fn get_vote_status<'a>(&self, records: impl IntoIterator<Item = &'a RecordAnswers>) -> VoteStatus {
        let mut records = records.into_iter();
        if self.policy.rule.is_none() {
            // A conflict competes with the answers, so that stopping early cannot change the verdict.
            let answers = records
                .map(|record| (record.is_conflict() || record.answer().is_some()).then_some(record.answer()));
            return self.policy.early_stop.get_vote_status(answers, self.records_per_attempt);
        }
        let (max_attempts, mut record_count) = (self.policy.get_max_attempts(), 0_usize);
        for attempt in 1..=max_attempts {
            record_count = record_count.saturating_add(self.records_per_attempt);
            let attempt_records: Vec<_> = records.by_ref().take(self.records_per_attempt).collect();
            if attempt_records.len() < self.records_per_attempt {
                return VoteStatus::Pending { record_count };
            }
            let ballots = attempt_records.into_iter().flat_map(RecordAnswers::get_final_ballots).enumerate();
            if attempt == max_attempts
                || tally_ballots(ballots, self.policy.rule, self.question_seed).escalation.is_none()
            {
                break;
            }
        }
        VoteStatus::Settled { record_count }
    }

    /// Ignores records after those that settle the vote. The result is provisional while the vote is pending.
    pub fn compute_vote<'a>(&self, records: impl IntoIterator<Item = &'a RecordAnswers>) -> Vote {
        let FinalAttempt { retry_count, ballots, first_voter, last_record, conflict_count } =
            self.find_final_attempt(records);
        let numbered_ballots = ballots.iter().copied().enumerate().skip(first_voter);
        let mut vote = tally_ballots(numbered_ballots, self.policy.rule, self.question_seed);
        vote.attempts = retry_count + 1;

        let mut selected_approval = None;
        if let (None, Some(record)) = (self.policy.rule, last_record) {
            match record.get_decision() {
                Decision::Plurality => {}
                Decision::Escalate => vote.mark_escalated(Escalation::NoCommit),
                Decision::Response(index) => {
                    let selected = record.get_response_ballot(index);
                    override_winner(&mut vote, selected.answer, &ballots);
                    selected_approval = selected.approval().map(f64::from);
                }
            }
        }
        if conflict_count >= vote.count_leader_ballots().max(1) {
            vote.mark_escalated(Escalation::Conflict);
        }
        if vote.answer.is_some()
            && is_vetoed(selected_approval.or_else(|| compute_mean_approval(&vote.groups[0], &ballots)))
        {
            vote.mark_escalated(Escalation::Vetoed);
        }
        vote
    }

    /// The probability that `answer` wins `vote`, which was computed from `records`, under a uniformly
    /// random tie-break. If the verifier would veto one of the tied groups, the actual tie-break counts
    /// instead, so that accuracy never exceeds coverage.
    pub fn compute_credit<'a>(
        &self,
        vote: &Vote,
        records: impl IntoIterator<Item = &'a RecordAnswers>,
        answer: &Answer,
    ) -> f64 {
        if vote.tied {
            let ballots = self.find_final_attempt(records).ballots;
            if vote.get_leading_groups().iter().any(|group| is_vetoed(compute_mean_approval(group, &ballots)))
            {
                return f64::from(vote.is_won_by(answer));
            }
        }
        vote.compute_win_probability(answer)
    }

    fn find_final_attempt<'a>(
        &self,
        records: impl IntoIterator<Item = &'a RecordAnswers>,
    ) -> FinalAttempt<'a> {
        let mut records: Vec<_> = records.into_iter().collect();
        if let VoteStatus::Settled { record_count } = self.get_vote_status(records.iter().copied()) {
            records.truncate(record_count);
        }
        let retry_count = records.len().saturating_sub(1) / self.records_per_attempt;
        // Agents are numbered from 0 in every attempt, whereas trajectory indices continue across attempts.
        let (voting_records, first_voter) = if self.policy.has_rounds {
            (&records[retry_count..], 0)
        } else {
            (&records[..], retry_count * self.records_per_attempt)
        };
        let ballots = voting_records.iter().flat_map(|record| record.get_final_ballots()).collect();
        let conflict_count =
            voting_records[first_voter..].iter().filter(|record| record.is_conflict()).count();
        FinalAttempt {
            retry_count,
            ballots,
            first_voter,
            last_record: records.last().copied(),
            conflict_count,
        }
    }
}

/// Makes `answer` the winner regardless of the tally. Its group is empty if no ballot has that answer.
fn override_winner(vote: &mut Vote, answer: Option<&Answer>, ballots: &[Ballot]) {
    (vote.answer, vote.tied) = (answer.map(Answer::to_string), false);
    let Some(winning_answer) = vote.answer.clone() else { return };
    let contains_answer = |group: &Group| group.voters.iter().any(|&voter| ballots[voter].answer == answer);
    let winner = match vote.groups.iter().position(contains_answer) {
        Some(index) => Group { answer: winning_answer, ..vote.groups.remove(index) },
        None => Group { answer: winning_answer, voters: Vec::new(), share: 0.0 },
    };
    vote.groups.insert(0, winner);
}

/// `None` if the verifier scored none of the group's ballots.
fn compute_mean_approval(group: &Group, ballots: &[Ballot]) -> Option<f64> {
    let approvals = group.voters.iter().filter_map(|&voter| ballots[voter].approval()).map(f64::from);
    let approval_count = approvals.clone().count();
    (approval_count > 0).then(|| approvals.sum::<f64>() / approval_count as f64)
}

fn is_vetoed(approval: Option<f64>) -> bool {
    approval.is_some_and(|approval| approval < MIN_APPROVAL)
}
