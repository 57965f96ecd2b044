//! Counts and estimates the rows (prefilled or decoded tokens) that a grid computes.

use std::collections::BTreeSet;

use statrs::function::factorial::binomial;

use super::{BallotsByCell, CellPlan, GridRunner};
use crate::error::Error;
use crate::eval::team_prompts::TeamPrompts;
use crate::protocol::{Agent, PoolRule, PromptLayout, deduplicate_agents};
use crate::scoring::Question;
use crate::tokenizer::compute_common_prefix_len;

impl GridRunner<'_> {
    /// The prefill rows of the prompts of `agents`. Shared prefixes count once, and the few-shot prefix is
    /// excluded because a run prefills it once.
    pub(super) fn count_prompt_rows(&self, question: &Question, agents: &[Agent]) -> Result<usize, Error> {
        let mut row_count = 0;
        // The agents are sorted, so each prompt shares its longest prefix with the previous one.
        for model_agents in deduplicate_agents(agents).chunk_by(|a, b| a.model == b.model) {
            let mut previous_prompt = self.setup.get_few_shot_prefix(model_agents[0].model, question)?;
            for agent in model_agents {
                row_count += agent.prompt.len() - compute_common_prefix_len(&previous_prompt, &agent.prompt);
                previous_prompt = agent.prompt.clone();
            }
        }
        Ok(row_count)
    }

    /// The rows of one question's prompts and of the trajectories that `ballots` lacks.
    pub(super) fn estimate_question_rows(
        &self,
        question: &Question,
        teams: &[TeamPrompts],
        ballots: Option<&BallotsByCell>,
    ) -> Result<usize, Error> {
        let estimate_trajectory_rows = |trajectory_index: usize| {
            // A multi-round protocol is assumed to need one attempt.
            let is_missing = |&cell_index: &usize| {
                (trajectory_index == 0 || !self.get_vote_policy(cell_index).has_rounds)
                    && ballots.is_none_or(|ballots| !ballots[cell_index].contains_key(&trajectory_index))
            };
            self.estimate_rows(teams, &Vec::from_iter((0..self.cells.len()).filter(is_missing)))
        };
        let trajectory_rows = match ballots {
            None => estimate_trajectory_rows(0) + (self.trajectory_count - 1) * estimate_trajectory_rows(1),
            Some(_) => (0..self.trajectory_count).map(estimate_trajectory_rows).sum(),
        };
        let agents: Vec<Agent> = teams
            .iter()
            .flat_map(|team| team.agents.iter().chain(team.iter_reference_agents()))
            .cloned()
            .collect();
        Ok(self.count_prompt_rows(question, &agents)? + trajectory_rows)
    }

    /// The rows of one trajectory index of the cells at `cell_indices`, for completions of typical length: one
    /// shared completion, plus a rough fraction for each cell after it diverges.
    pub(super) fn estimate_rows(&self, teams: &[TeamPrompts], cell_indices: &[usize]) -> usize {
        let completion_tokens = self.setup.estimate_completion_tokens();
        let estimate_unshared_rows = |plan: &CellPlan| {
            let team = &teams[plan.team_variant];
            let sequence_count = deduplicate_agents(&team.agents).len();
            let capabilities = plan.protocol.capabilities();
            // A protocol that does not use K may change the speaker after every token.
            let turn_tokens = plan.protocol.axis_values.chunk.unwrap_or(1);
            if capabilities.has_rounds {
                self.estimate_multi_round_rows(plan)
            } else if capabilities.prompt_layout != PromptLayout::Private {
                sequence_count * completion_tokens
            } else if sequence_count == 1 {
                0
            } else if plan.protocol.axis_values.pooling == Some(PoolRule::Evidence) {
                // An agent with an injected instruction is excluded before it generates. A passage is not.
                let has_passages = self.team_variants[plan.team_variant].adds_agents();
                let is_responder = |index: &usize| {
                    team.has_private_text(*index) && (has_passages || !team.corrupt_agents.contains(index))
                };
                let responders = team.select_model_agents((0..team.agents.len()).filter(is_responder));
                (deduplicate_agents(&responders).len() * completion_tokens).max(completion_tokens / 8)
            } else if plan.protocol.needs_sources() {
                sequence_count * completion_tokens
            } else if capabilities.pools_logits {
                sequence_count * completion_tokens * 2 / 3
            } else if capabilities.takes_turns && turn_tokens < completion_tokens {
                let speaker_count = sequence_count.min(completion_tokens / turn_tokens + 1);
                speaker_count * (completion_tokens - turn_tokens / 2) / 2
            } else {
                completion_tokens / 8
            }
        };
        let canonical_cells: BTreeSet<_> =
            cell_indices.iter().map(|&index| self.cell_plans[index].canonical_cell).collect();
        let unshared_rows: usize =
            canonical_cells.into_iter().map(|index| estimate_unshared_rows(&self.cell_plans[index])).sum();
        if cell_indices.is_empty() { 0 } else { completion_tokens + unshared_rows }
    }

    /// Trust is calibrated once for each set of corrupt agents that occurs among `question_count` questions.
    pub(super) fn estimate_calibration_rows(&self, question_count: usize) -> usize {
        let has_fixed_corrupt_agents = self.setup.settings.team.count_marked_corrupt().is_some();
        let estimate_cell_rows = |plan: &CellPlan| {
            let corrupt_count = self.team_variants[plan.team_variant].corrupt_count;
            let possible_sets = binomial(self.setup.agents.len() as u64, corrupt_count as u64) as usize;
            if self.team_variants[plan.team_variant].adds_agents() {
                return 0;
            }
            let set_count = if has_fixed_corrupt_agents { 1 } else { possible_sets.min(question_count) };
            set_count * plan.protocol.needs.calibration_questions * self.estimate_multi_round_rows(plan)
        };
        let canonical_plans =
            self.cell_plans.iter().enumerate().filter(|(index, plan)| plan.canonical_cell == *index);
        canonical_plans.map(|(_, plan)| estimate_cell_rows(plan)).sum()
    }

    /// The rows of all agents' responses in one attempt of a multi-round protocol.
    fn estimate_multi_round_rows(&self, plan: &CellPlan) -> usize {
        let variant = &self.team_variants[plan.team_variant];
        let agent_count =
            self.setup.agents.len() + if variant.adds_agents() { variant.corrupt_count } else { 0 };
        let response_count = agent_count * (1 + plan.protocol.needs.further_replies);
        response_count * self.setup.estimate_completion_tokens()
    }
}
