//! Builds every prompt before the models load, to reject a grid that cannot run and to size the KV cache.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::{BallotsByCell, CellPlan, GridRunner};
use crate::engine::{KvCacheConfig, Vocabulary};
use crate::error::Error;
use crate::eval::follow_up_prompts::QUERY_TOKEN_BUDGET;
use crate::eval::team_prompts::TeamPrompts;
use crate::protocol::{
    Agent, CONTROL_RESPONSE, PoolRule, PromptLayout, ResolvedProtocol, can_share_tokens, deduplicate_agents,
};
use crate::scoring::Question;
use crate::util::quote_external;

/// Questions that are checked in parallel. An invalid question is reported after at most this many.
const PARALLEL_BATCH_SIZE: usize = 1024;

#[derive(Clone, Default)]
pub struct PreflightReport {
    /// The sequence lengths of the request that needs the most KV pages. Zeros extend them to the most sequences
    /// of any request, since each needs a recurrent state.
    pub largest_request: Vec<usize>,
    /// By cell index, the maximum number of distinct agents on any question.
    pub distinct_agent_counts: Vec<usize>,
    pub estimated_rows: usize,
    /// Whether the `evidence` rule has a team in which several models have no private text.
    pub ignores_mixed_team: bool,
}

impl PreflightReport {
    fn add_request(&mut self, lengths: Vec<usize>) {
        let measure_request = |lengths: &[usize]| {
            (KvCacheConfig::count_required_pages(lengths.iter().copied()), lengths.iter().copied().max())
        };
        let sequence_count = lengths.len().max(self.largest_request.len());
        if measure_request(&lengths) > measure_request(&self.largest_request) {
            self.largest_request = lengths;
        }
        self.largest_request.resize(sequence_count, 0);
    }

    fn merge_report(&mut self, other: Self) {
        self.add_request(other.largest_request);
        for (max_count, count) in self.distinct_agent_counts.iter_mut().zip(other.distinct_agent_counts) {
            *max_count = count.max(*max_count);
        }
        self.estimated_rows += other.estimated_rows;
        self.ignores_mixed_team |= other.ignores_mixed_team;
    }
}

impl CellPlan {
    /// The name, for error messages, of the part of this cell that needs the agents' logits.
    fn find_logits_consumer(&self) -> Option<&str> {
        if self.protocol.reads_logits() {
            return Some(&self.protocol.definition.name);
        }
        self.vote_policy.needs_confidence().then_some("a confidence vote")
    }
}

impl GridRunner<'_> {
    /// Checks `questions`, each given with the ballots that it already has.
    pub fn run_preflight(
        &self,
        questions: &[(&Question, Option<&BallotsByCell>)],
    ) -> Result<PreflightReport, Error> {
        self.setup.models.require_logits(self.setup.verifier, "`verifier`")?;
        for &(question, _) in questions {
            self.load_embedder(question)?;
            self.probe_files.values().try_for_each(|file| file.check_held_out(question))?;
        }
        let mut report = PreflightReport {
            distinct_agent_counts: vec![0; self.cells.len()],
            estimated_rows: self.estimate_calibration_rows(questions.len()),
            ..PreflightReport::default()
        };
        let calibration_count =
            self.cell_plans.iter().map(|plan| plan.protocol.needs.calibration_questions).max();
        for question in self.build_calibration_questions(calibration_count.unwrap_or(0)) {
            // A team with added agents is not calibrated, and these questions have no poisoned passages.
            let teams = self.team_variants.iter().map(|variant| match variant.adds_agents() {
                true => self.setup.build_clean_team_prompts(&question),
                false => variant.build_prompts(self.setup, &question),
            });
            let teams = teams.collect::<Result<Vec<_>, _>>()?;
            report.add_request(self.preflight_question(&question, &teams, None)?.largest_request);
        }
        for batch in questions.chunks(PARALLEL_BATCH_SIZE) {
            let results: Vec<_> = batch
                .par_iter()
                .map(|&(question, ballots)| {
                    self.preflight_question(question, &self.build_team_prompts(question)?, ballots)
                })
                .collect();
            for result in results {
                report.merge_report(result?);
            }
        }
        Ok(report)
    }

    /// Warnings about cells whose protocol degenerates with this team, and about models that cannot think.
    pub fn collect_warnings(&self, report: &PreflightReport) -> Vec<String> {
        let mut warnings = BTreeSet::from_iter(self.setup.thinking_warnings.clone());
        if report.ignores_mixed_team {
            warnings.insert(
                "veto's evidence rule ignores agents without private text; set `pools` to min to make their models \
                 check each other"
                    .into(),
            );
        }
        for ((cell, plan), &distinct_count) in
            self.cells.iter().zip(&self.cell_plans).zip(&report.distinct_agent_counts)
        {
            warnings.extend(plan.protocol.needs.caveat.clone());
            let capabilities = plan.protocol.capabilities();
            if capabilities.shares_text()
                && capabilities.prompt_layout == PromptLayout::Private
                && distinct_count == 1
            {
                warnings.insert(format!(
                    "all agents are identical in the {} team, so its veto cells and every K equal MAJ",
                    quote_external(cell.format_team_label())
                ));
            } else if let Some(PoolRule::Lowest(rank)) = plan.protocol.axis_values.pooling
                && (2..=rank).contains(&distinct_count)
            {
                warnings.insert(format!(
                    "{cell} has only {distinct_count} distinct agents, so it takes the highest probability and no agent can veto"
                ));
            }
        }
        warnings.into_iter().collect()
    }

    fn preflight_question(
        &self,
        question: &Question,
        teams: &[TeamPrompts],
        ballots: Option<&BallotsByCell>,
    ) -> Result<PreflightReport, Error> {
        let verifier = self.setup.build_verifier_prompt(question)?;
        let estimated_rows = self.estimate_question_rows(question, teams, ballots)?;
        let mut report = PreflightReport { estimated_rows, ..PreflightReport::default() };
        for plan in &self.cell_plans {
            let team = &teams[plan.team_variant];
            let agents = deduplicate_agents(&team.agents);
            if let Some(consumer) = plan.find_logits_consumer() {
                self.setup.models.require_logits(agents.iter().map(|agent| agent.model), consumer)?;
            }
            self.check_vocabularies(&agents, &plan.protocol)?;
            let lengths = agents.iter().map(|agent| agent.prompt.len() + self.setup.settings.max_tokens);
            if plan.protocol.needs_sources() {
                let references =
                    team.iter_reference_agents().map(|agent| agent.prompt.len() + CONTROL_RESPONSE.len());
                report.add_request(Vec::from_iter(lengths.chain(references).max()));
            } else if plan.protocol.capabilities().pools_logits {
                report.add_request(lengths.collect());
            } else {
                report.add_request(Vec::from_iter(lengths.max()));
            }
            if self.uses_judges(plan) {
                for judge in agents.into_iter().chain(verifier.iter().flat_map(|verifier| &verifier.agents)) {
                    report.add_request(vec![self.get_judge_sequence_length(
                        question,
                        judge,
                        team.agents.len(),
                        plan,
                    )?]);
                }
            }
            if plan.protocol.axis_values.pooling == Some(PoolRule::Evidence) {
                let ignored_indices = (0..team.agents.len()).filter(|&index| !team.has_private_text(index));
                report.ignores_mixed_team |=
                    BTreeSet::from_iter(ignored_indices.map(|index| team.agents[index].model)).len() > 1;
            }
            report.distinct_agent_counts.push(team.count_distinct_agents());
        }
        Ok(report)
    }

    /// The maximum length of a sequence in which `judge` reviews or revises a response. Fails if that cannot
    /// contain its prompt, one response and the query.
    fn get_judge_sequence_length(
        &self,
        question: &Question,
        judge: &Agent,
        agent_count: usize,
        plan: &CellPlan,
    ) -> Result<usize, Error> {
        let max_length = self.setup.compute_max_follow_up_tokens(judge, agent_count, &plan.protocol.needs);
        let required_length = judge.prompt.len() + self.setup.settings.max_tokens + QUERY_TOKEN_BUDGET;
        Error::ensure(required_length <= max_length, || {
            format!(
                "judging a response to question {} takes up to {required_length} tokens, but the context length of \
                 {} is {max_length}; lower `shots` or `max_tokens`",
                quote_external(&question.id),
                quote_external(self.setup.models.get_name(judge.model))
            )
        })?;
        Ok(max_length)
    }

    /// Fails if `agents` encode a response differently and the pooling rule needs their logits token by token.
    fn check_vocabularies(&self, agents: &[&Agent], protocol: &ResolvedProtocol) -> Result<(), Error> {
        if !protocol.capabilities().pools_logits
            || matches!(protocol.axis_values.pooling, Some(PoolRule::Lowest(1) | PoolRule::Evidence))
        {
            return Ok(());
        }
        let get_vocabulary =
            |agent: &Agent| -> &dyn Vocabulary { self.setup.models.get_tokenizer(agent.model) };
        let first = (get_vocabulary(agents[0]), &agents[0].prompt[..]);
        let Some(mismatched) =
            agents.iter().find(|agent| !can_share_tokens(first, (get_vocabulary(agent), &agent.prompt)))
        else {
            return Ok(());
        };
        let [first_name, second_name] =
            [agents[0], mismatched].map(|agent| quote_external(self.setup.models.get_name(agent.model)));
        Err(Error::Settings(format!(
            "{first_name} and {second_name} have different vocabularies or reasoning markup, so they can be pooled \
             only by veto with evidence or the minimum; set `protocols` to veto and `pools` to evidence or min"
        )))
    }
}
