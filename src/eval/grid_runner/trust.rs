//! Trust: how often each agent is correct, or agrees with its team, on built-in calibration questions.
//!
//! A question's trust never depends on its own gold answer, nor on the other questions of a sweep.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use futures::future::try_join_all;

use super::{CellPlan, GridRunner};
use crate::dataset::load_sample_questions;
use crate::engine::ModelClient;
use crate::error::Error;
use crate::protocol::{Panel, PanelConfig, ProtocolOutput, Ruling};
use crate::scoring::{Grade, Question};
use crate::util::derive_question_seed;

/// The text of a calibration question, and by agent index whether the agent passed it.
type Assessment = (String, Vec<bool>);

/// It stays locked during calibration, so that concurrent questions wait for the result.
type TrustEntry = Arc<futures::lock::Mutex<Option<Vec<Assessment>>>>;

/// Keyed by canonical cell and the indices of the corrupt agents.
#[derive(Default)]
pub(super) struct TrustCache(Mutex<HashMap<(usize, Vec<usize>), TrustEntry>>);

impl GridRunner<'_> {
    pub(super) fn build_calibration_questions(&self, count: usize) -> Vec<Question> {
        let mut questions = if count == 0 { Vec::new() } else { load_sample_questions() };
        questions.truncate(count);
        questions.iter_mut().for_each(|question| self.setup.assign_planted_answer(question));
        questions
    }

    /// Returns each agent's trust, measured with `corrupt_agents` under the cell's attack on every calibration
    /// question; a graded calibration omits `question` itself. Empty if the protocol needs no calibration, or if the
    /// attack adds agents, which exist only for one question.
    pub(super) async fn calibrate_trust(
        &self,
        client: &dyn ModelClient,
        plan: &CellPlan,
        corrupt_agents: &[usize],
        question: &Question,
    ) -> Result<Vec<f32>, Error> {
        if plan.protocol.needs.calibration_questions == 0
            || self.team_variants[plan.team_variant].adds_agents()
        {
            return Ok(Vec::new());
        }
        let entry = {
            let mut entries = self.trust_cache.0.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(entries.entry((plan.canonical_cell, corrupt_agents.to_vec())).or_default())
        };
        let mut cached_assessments = entry.lock().await;
        if cached_assessments.is_none() {
            let questions = self.build_calibration_questions(plan.protocol.needs.calibration_questions);
            let runs =
                questions.iter().map(|other| self.assess_first_answers(client, plan, corrupt_agents, other));
            let results = questions.iter().zip(try_join_all(runs).await?);
            *cached_assessments =
                Some(results.filter_map(|(other, passes)| Some((other.text.clone(), passes?))).collect());
        }
        let is_usable =
            |(text, _): &&Assessment| !plan.protocol.needs.grades_calibration || *text != question.text;
        let assessments = Vec::from_iter(cached_assessments.iter().flatten().filter(is_usable));
        // Add-one smoothing, so that a small sample gives no agent zero trust.
        let compute_trust = |agent_index: usize| {
            let pass_count = assessments.iter().filter(|(_, passes)| passes[agent_index]).count();
            (pass_count + 1) as f32 / (assessments.len() + 2) as f32
        };
        Ok((0..self.setup.agents.len()).map(compute_trust).collect())
    }

    /// Returns, by agent index, whether the agent's first answer to `question` is correct if the protocol grades its
    /// calibration. Otherwise whether it equals the protocol's decision, or `None` if that selected no response.
    async fn assess_first_answers(
        &self,
        client: &dyn ModelClient,
        plan: &CellPlan,
        corrupt_agents: &[usize],
        question: &Question,
    ) -> Result<Option<Vec<bool>>, Error> {
        let attack = self.team_variants[plan.team_variant].attack.as_ref();
        let team = self
            .setup
            .build_team_prompts(question, self.setup.inject_agents(question, corrupt_agents, attack)?)?;
        let prompt_provider = team.create_prompt_provider(self.setup, question, &plan.protocol.needs);
        let seed = derive_question_seed(self.setup.settings.seed, &question.id);
        let context = self.setup.create_generation_context(client, &team);
        let panel = Panel::new(context, client, PanelConfig::new(&prompt_provider, seed));
        if plan.protocol.needs.grades_calibration {
            let (key, claims) = (question.build_answer_key(), panel.answer_alone().await?);
            return Ok(Some(
                claims.iter().map(|claim| key.has_grade(claim.answer(), Grade::Correct)).collect(),
            ));
        }
        let ProtocolOutput::Ruling(Ruling::For(decision)) =
            plan.protocol.run_protocol(context, &panel).await?
        else {
            return Ok(None);
        };
        Ok(Some(panel.first_claims().iter().map(|claim| claim.answer() == decision.answer()).collect()))
    }
}
