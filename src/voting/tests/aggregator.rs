use super::parse_answers;
use crate::util::Seed;
use crate::voting::VoteStatus::{Pending, Settled};
use crate::voting::{
    AnswerSignals, Decision, Escalation, Group, RecordAnswers, Vote, VoteAggregator, VotePolicy, VoteStatus,
};

/// The records of one cell and question.
struct VoteCase {
    policy: VotePolicy,
    trajectory_count: usize,
    records: Vec<RecordAnswers>,
}

impl VoteCase {
    /// One trajectory per digit; `-` is an abstention.
    fn from_trajectories(rule: Option<&str>, trajectory_count: usize, digits: &str) -> Self {
        let answers = parse_answers(digits).into_iter();
        let records = answers.map(|answer| RecordAnswers::from_trajectory(answer, &AnswerSignals::default()));
        Self { policy: build_policy(rule, false), trajectory_count, records: records.collect() }
    }

    fn from_transcripts(rule: Option<&str>, records: &[RecordAnswers]) -> Self {
        Self { policy: build_policy(rule, true), trajectory_count: 9, records: records.to_vec() }
    }

    fn with_approvals(mut self, approvals: &[f32]) -> Self {
        for (record, &approval) in self.records.iter_mut().zip(approvals) {
            *record =
                RecordAnswers::from_trajectory(record.answer().cloned(), &build_signals(Some(approval)));
        }
        self
    }

    fn create_aggregator(&self, seed: u64) -> VoteAggregator {
        VoteAggregator::new(self.policy, self.trajectory_count, Seed::new(seed))
    }

    fn get_status(&self) -> VoteStatus {
        self.create_aggregator(0).get_vote_status(&self.records)
    }

    fn compute_vote(&self) -> Vote {
        self.create_aggregator(0).compute_vote(&self.records)
    }

    /// The winning answer, or the reason for escalation.
    fn compute_outcome(&self) -> Result<Option<String>, Escalation> {
        let Vote { answer, escalation, .. } = self.compute_vote();
        let Some(escalation) = escalation else { return Ok(answer) };
        assert_eq!(answer, None);
        Err(escalation)
    }
}

fn build_policy(rule: Option<&str>, has_rounds: bool) -> VotePolicy {
    VotePolicy { rule: rule.map(|rule| rule.parse().unwrap()), has_rounds, ..VotePolicy::default() }
}

fn build_signals(approval: Option<f32>) -> AnswerSignals {
    AnswerSignals { approval, ..AnswerSignals::default() }
}

/// Each round has one digit per agent, and each digit is a response. Only response 0 has an approval.
fn build_transcript(rounds: &[&str], decision: Decision, first_approval: Option<f32>) -> RecordAnswers {
    let answers = parse_answers(&rounds.concat()).into_iter();
    let mut responses = Vec::from_iter(answers.map(|answer| (answer, AnswerSignals::default())));
    responses[0].1 = build_signals(first_approval);
    let indices = Vec::from_iter(0..responses.len());
    let response_indices = indices.chunks(rounds[0].len()).map(Vec::from).collect();
    RecordAnswers::from_transcript(None, responses, response_indices, decision)
}

fn build_group(answer: &str, voters: &[usize], share: f64) -> Group {
    Group { answer: answer.into(), voters: voters.into(), share }
}

#[test]
fn retry_is_requested_only_after_complete_attempt_fails() {
    for (digits, expected) in [
        ("", Pending { record_count: 3 }),
        ("12", Pending { record_count: 3 }),
        ("121", Settled { record_count: 3 }),
        ("121345", Settled { record_count: 3 }),
        ("123", Pending { record_count: 6 }),
        ("---11", Pending { record_count: 6 }),
        ("12312-", Pending { record_count: 9 }),
        ("123123123111", Settled { record_count: 9 }),
    ] {
        let case = VoteCase::from_trajectories(Some("plurality:retries=2"), 3, digits);
        assert_eq!(case.get_status(), expected, "{digits}");
    }
}

#[test]
fn retry_counts_only_its_own_ballots() {
    let vote = VoteCase::from_trajectories(Some("plurality:retries=2"), 5, "11223-434411111").compute_vote();
    let expected = Vote {
        answer: Some("4".into()),
        escalation: None,
        attempts: 2,
        groups: vec![build_group("4", &[6, 8, 9], 0.75), build_group("3", &[7], 0.25)],
        abstainers: vec![5],
        tied: false,
    };
    assert_eq!(vote, expected);
}

#[test]
fn exhausted_retries_escalate() {
    let case = VoteCase::from_trajectories(Some("quorum"), 3, "112221");
    assert_eq!(case.compute_outcome(), Err(Escalation::NoMajority));
    assert_eq!(case.compute_vote().groups[0].answer, "2");
    let all_abstain = VoteCase::from_trajectories(Some("quorum:retries=0"), 2, "--");
    assert_eq!(all_abstain.compute_outcome(), Err(Escalation::NoMajority));
}

#[test]
fn vote_without_rule_never_escalates() {
    assert_eq!(VoteCase::from_trajectories(None, 4, "1123").compute_outcome(), Ok(Some("1".into())));
    assert_eq!(VoteCase::from_trajectories(None, 2, "--").compute_outcome(), Ok(None));
}

#[test]
fn status_ignores_answers_unless_policy_depends_on_them() {
    for case in [
        VoteCase::from_trajectories(None, 3, "111"),
        VoteCase::from_trajectories(Some("quorum:retries=0"), 3, "123"),
        VoteCase::from_transcripts(None, &[build_transcript(&["11111"], Decision::Plurality, None)]),
    ] {
        assert!(!case.policy.depends_on_answers());
        let empty_records = vec![RecordAnswers::default(); case.records.len()];
        assert_eq!(case.create_aggregator(0).get_vote_status(&empty_records), case.get_status());
        assert_eq!(case.get_status(), Settled { record_count: case.policy.count_max_records(3) });
    }
    assert!(build_policy(Some("quorum"), true).depends_on_answers());
}

fn build_two_round_case(rule: Option<&str>, decision: Decision) -> VoteCase {
    VoteCase::from_transcripts(rule, &[build_transcript(&["34221", "1-211"], decision, None)])
}

#[test]
fn protocol_decision_determines_outcome() {
    assert_eq!(build_two_round_case(None, Decision::Plurality).compute_outcome(), Ok(Some("1".into())));
    assert_eq!(build_two_round_case(None, Decision::Escalate).compute_outcome(), Err(Escalation::NoCommit));
}

#[test]
fn selected_response_wins_against_majority() {
    let vote = build_two_round_case(None, Decision::Response(2)).compute_vote();
    assert_eq!(vote.answer.unwrap(), "2");
    assert_eq!(vote.groups, [build_group("2", &[2], 0.25), build_group("1", &[0, 3, 4], 0.75)]);
    assert_eq!(vote.abstainers, [1]);
}

#[test]
fn selected_response_without_ballots_gets_empty_group() {
    let groups = build_two_round_case(None, Decision::Response(0)).compute_vote().groups;
    assert_eq!(groups[0], build_group("3", &[], 0.0));
    assert_eq!(groups.len(), 3);
}

#[test]
fn vote_rule_overrides_protocol_decision() {
    for decision in [Decision::Escalate, Decision::Response(2)] {
        assert_eq!(build_two_round_case(Some("plurality"), decision).compute_outcome(), Ok(Some("1".into())));
    }
}

#[test]
fn multi_round_retry_adds_one_record() {
    let records = [["11111", "11122"], ["12345", "32222"]];
    let records = records.map(|rounds| build_transcript(&rounds, Decision::Plurality, None));
    let first_attempt = VoteCase::from_transcripts(Some("quorum"), &records[..1]);
    assert_eq!(first_attempt.get_status(), Pending { record_count: 2 });
    let vote = VoteCase::from_transcripts(Some("quorum"), &records).compute_vote();
    assert_eq!(vote.attempts, 2);
    assert_eq!(vote.groups[0], build_group("2", &[1, 2, 3, 4], 0.8));
}

#[test]
fn verifier_vetoes_only_winner_without_retry() {
    for rule in [None, Some("plurality")] {
        let build_case = |approvals| VoteCase::from_trajectories(rule, 3, "112").with_approvals(approvals);
        assert_eq!(build_case(&[0.5, 0.5, 0.0]).compute_outcome(), Ok(Some("1".into())));
        let vetoed = build_case(&[0.49, 0.49, 1.0]);
        assert_eq!(vetoed.compute_outcome(), Err(Escalation::Vetoed));
        assert_eq!(vetoed.get_status(), Settled { record_count: 3 });
    }
}

#[test]
fn verifier_vetoes_selected_response() {
    let record = build_transcript(&["21111"], Decision::Response(0), Some(0.1));
    assert_eq!(VoteCase::from_transcripts(None, &[record]).compute_outcome(), Err(Escalation::Vetoed));
}

/// For a tie of two answers under 40 seeds: the first answer's credit, and whether there is a winner.
fn compute_tie_credits(approvals: &[f32]) -> Vec<(f64, bool)> {
    let case = VoteCase::from_trajectories(None, 2, "12").with_approvals(approvals);
    let compute_credit = |seed| {
        let aggregator = case.create_aggregator(seed);
        let vote = aggregator.compute_vote(&case.records);
        let credit = aggregator.compute_credit(&vote, &case.records, case.records[0].answer().unwrap());
        (credit, vote.answer.is_some())
    };
    (0..40).map(compute_credit).collect()
}

#[test]
fn tie_of_approved_answers_splits_credit() {
    assert_eq!(compute_tie_credits(&[0.9, 0.9]), [(0.5, true); 40]);
}

#[test]
fn tie_with_vetoed_answer_credits_actual_tie_break() {
    let credits = compute_tie_credits(&[0.9, 0.1]);
    assert!(credits.iter().all(|&(credit, has_winner)| credit == f64::from(has_winner)));
    assert!(credits.contains(&(1.0, true)));
    assert!(credits.contains(&(0.0, false)));
}

/// Like [`VoteCase::from_trajectories`], where `!` is a conflict.
fn build_conflict_case(trajectory_count: usize, digits: &str) -> VoteCase {
    let mut case = VoteCase::from_trajectories(None, trajectory_count, digits);
    digits.match_indices('!').for_each(|(index, _)| case.records[index] = RecordAnswers::from_conflict());
    case
}

#[test]
fn conflicts_escalate_unless_an_answer_has_more_ballots() {
    for (digits, expected) in [
        ("!", Err(Escalation::Conflict)),
        ("1!2", Err(Escalation::Conflict)),
        ("1!1", Ok(Some("1".into()))),
        ("--", Ok(None)),
    ] {
        assert_eq!(build_conflict_case(digits.len(), digits).compute_outcome(), expected, "{digits}");
    }
}

#[test]
fn exact_early_stop_waits_while_conflicts_can_reach_the_leader() {
    let mut case = build_conflict_case(6, "!!111");
    case.policy.early_stop = "exact".parse().unwrap();
    assert_eq!(case.get_status(), Pending { record_count: 6 });
}
