//! Per-round agent accuracy of multi-round protocols.

use serde::{Deserialize, Serialize};

use super::scored_record::Voter;
use super::scored_run::sum_credits;
use super::{ScoredRecord, ScoredRun, estimate_rate};
use crate::analysis::stats::{Interval, PairedDifference, compute_mean};
use crate::prompt::{Fault, shuffle_team};
use crate::scoring::{AnswerKey, Grade};
use crate::store::RunIdentity;
use crate::util::{Seed, sanitize_line};
use crate::voting::{Ballot, tally_plurality};

/// The agent metrics of a cell. They cover only each question's first attempt, to avoid selection bias from retries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundsSummary {
    #[serde(flatten)]
    pub team: AgentMetrics,
    /// Empty unless the agents use more than one model.
    pub by_model: Vec<ModelMetrics>,
}

/// The metrics of the agents that use one model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelMetrics {
    /// The model's name, with control characters replaced.
    pub model: String,
    #[serde(flatten)]
    pub metrics: AgentMetrics,
}

/// The metrics of a subset of the agents, over the questions that have a gold answer. An abstention counts
/// as incorrect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentMetrics {
    /// The fraction of correct agents in round 0.
    pub iaa: f64,
    /// The fraction of correct agents in the last round.
    pub faa: f64,
    /// `faa - iaa`, paired by question.
    pub bfti: PairedDifference,
    /// The accuracy of the last round's plurality vote.
    pub ra: f64,
    pub ra_interval: Interval,
    /// `ra` among the honest agents; `None` if there are none.
    pub h_majority: Option<f64>,
    pub h_majority_interval: Option<Interval>,
    /// The fraction of correct agents in each round. A transcript that ends early repeats its last round.
    pub accuracy_by_round: Vec<f64>,
    /// `accuracy_by_round` among the honest agents; empty if there are none.
    pub honest_accuracy_by_round: Vec<f64>,
}

/// Selects a subset of a team's agents. [`Voter::agent`] is the index of a team member.
type AgentFilter<'a> = &'a dyn Fn(Voter) -> bool;

/// The first attempt on a question with a gold answer.
struct FirstAttempt<'a> {
    record: &'a ScoredRecord,
    key: &'a AnswerKey,
    seed: Seed,
    /// By agent index, the index of the team member whose model the agent has.
    member_indices: Vec<usize>,
}

impl RoundsSummary {
    /// `None` for a protocol without rounds, or without gold answers.
    pub(super) fn from_run(scored_run: &ScoredRun, cell_index: usize) -> Option<Self> {
        if !scored_run.get_cells()[cell_index].has_rounds() {
            return None;
        }
        let manifest = &scored_run.run.manifest;
        let (member_count, agent_count) =
            (manifest.settings.team.len(), manifest.count_agents(&scored_run.get_cells()[cell_index]));
        let attempts = Vec::from_iter(scored_run.questions.iter().filter_map(|question| {
            let record = question.votes[cell_index].records.first()?;
            let member_indices = match agent_count > member_count {
                true => shuffle_team(question.seed, agent_count)
                    .iter()
                    .map(|index| index % member_count)
                    .collect(),
                false => (0..member_count).collect(),
            };
            question.has_gold().then_some(FirstAttempt {
                record,
                key: &question.key,
                seed: question.seed,
                member_indices,
            })
        }));
        let settings = &manifest.settings;
        let is_scripted = Fault::ALL
            .iter()
            .any(|fault| scored_run.get_cells()[cell_index].attack.as_deref() == Some(fault.name()));
        let mut by_model =
            Vec::from_iter(settings.models.iter().enumerate().filter_map(|(model_index, model)| {
                let uses_model = |voter: Voter| {
                    get_model_index(settings, voter) == Some(model_index) && !(is_scripted && voter.corrupt)
                };
                let metrics = AgentMetrics::from_attempts(&attempts, &uses_model)?;
                Some(ModelMetrics { model: sanitize_line(&model.name), metrics })
            }));
        if by_model.len() == 1 {
            by_model.clear();
        }
        Some(Self { team: AgentMetrics::from_attempts(&attempts, &|_| true)?, by_model })
    }
}

/// The index into [`RunIdentity::models`] of the model that `voter` uses.
fn get_model_index(settings: &RunIdentity, voter: Voter) -> Option<usize> {
    settings.corrupt_model.filter(|_| voter.corrupt).or(Some(settings.team.get(voter.agent?)?.model))
}

impl AgentMetrics {
    /// Excludes the questions on which `filter` selects no agent.
    fn from_attempts(attempts: &[FirstAttempt], filter: AgentFilter) -> Option<Self> {
        let honest_filter: AgentFilter = &|voter| filter(voter) && !voter.corrupt;
        let round_count = attempts.iter().map(|attempt| attempt.record.answers.count_rounds()).max()?;
        let compute_accuracy_by_round = |filter: AgentFilter| -> Vec<f64> {
            let compute_round_accuracy = |round| {
                compute_mean(attempts.iter().filter_map(|attempt| attempt.compute_accuracy(round, filter)))
            };
            (0..round_count).map_while(compute_round_accuracy).collect()
        };
        let last_round = round_count - 1;
        let estimate_plurality_accuracy = |filter: AgentFilter| {
            estimate_rate(
                attempts.iter().filter_map(|attempt| attempt.compute_plurality_credit(last_round, filter)),
            )
        };
        let accuracy_pairs = attempts.iter().filter_map(|attempt| {
            attempt.compute_accuracy(last_round, filter).zip(attempt.compute_accuracy(0, filter))
        });

        let accuracy_by_round = compute_accuracy_by_round(filter);
        let ((ra, ra_interval), (h_majority, h_majority_interval)) =
            (estimate_plurality_accuracy(filter), estimate_plurality_accuracy(honest_filter));
        Some(Self {
            iaa: *accuracy_by_round.first()?,
            faa: *accuracy_by_round.last()?,
            bfti: PairedDifference::from_pairs(accuracy_pairs, 1)?,
            ra: ra?,
            ra_interval: ra_interval?,
            h_majority,
            h_majority_interval,
            accuracy_by_round,
            honest_accuracy_by_round: compute_accuracy_by_round(honest_filter),
        })
    }
}

impl<'a> FirstAttempt<'a> {
    fn iter_ballots(&self, round: usize, filter: AgentFilter) -> impl Iterator<Item = Ballot<'a>> {
        let ballots = self.record.answers.get_round_ballots(round).enumerate();
        let get_member =
            |agent: usize| Voter { agent: Some(self.member_indices[agent]), ..self.record.get_voter(agent) };
        ballots.filter(move |&(agent, _)| filter(get_member(agent))).map(|(_, ballot)| ballot)
    }

    fn compute_accuracy(&self, round: usize, filter: AgentFilter) -> Option<f64> {
        compute_mean(
            self.iter_ballots(round, filter)
                .map(|ballot| f64::from(self.key.has_grade(ballot.answer, Grade::Correct))),
        )
    }

    fn compute_plurality_credit(&self, round: usize, filter: AgentFilter) -> Option<f64> {
        let vote = tally_plurality(self.iter_ballots(round, filter), self.seed);
        let answers = self.iter_ballots(round, filter).filter_map(|ballot| ballot.answer);
        let correct_answers = self.key.select_groups(answers, Grade::Correct).into_iter();
        (vote.count_ballots() > 0)
            .then(|| sum_credits(correct_answers.map(|answer| vote.compute_win_probability(answer))))
    }
}
