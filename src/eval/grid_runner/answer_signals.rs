//! Signals from models outside the team: an answer's embedding, and the verifier's approval of it.

use futures::future::try_join_all;

use super::GridRunner;
use super::question_runner::QuestionRunner;
use crate::engine::ModelClient;
use crate::error::Error;
use crate::model::embedder::Embedder;
use crate::protocol::{Needs, Panel, PanelConfig, TokenUsage};
use crate::scoring::{Answer, Embedding, Kind, Question};
use crate::voting::AnswerSignals;

impl GridRunner<'_> {
    /// Loads the embedder on first use. `None` unless a vote rule groups this question's answers by similarity.
    pub(super) fn load_embedder(&self, question: &Question) -> Result<Option<&Embedder>, Error> {
        if question.kind != Kind::Text || self.cell_plans.iter().all(|plan| plan.vote_policy.rule.is_none()) {
            return Ok(None);
        }
        if self.setup.embedder.get().is_none() {
            // A download cannot be cancelled, and would block a thread that prepares other chats.
            let embedder = match self.setup.conversation {
                Some(_) => Embedder::load_cached(&self.setup.hub)?,
                None => Embedder::load(&self.setup.hub, &*self.setup.progress)?,
            };
            self.setup.embedder.get_or_init(|| embedder);
        }
        Ok(self.setup.embedder.get())
    }
}

impl QuestionRunner<'_> {
    /// Sets the signals of each ballot that has an answer. Returns the verifier's usage.
    pub(super) async fn compute_answer_signals(
        &self,
        client: &dyn ModelClient,
        cell_index: usize,
        ballots: Vec<(Option<&Answer>, &mut AnswerSignals)>,
    ) -> Result<TokenUsage, Error> {
        let mut answered_ballots: Vec<_> =
            ballots.into_iter().filter_map(|(answer, signals)| Some((answer?, signals))).collect();
        if self.grid_runner.get_vote_policy(cell_index).rule.is_some()
            && let Some(embedder) = self.grid_runner.load_embedder(self.question)?
        {
            for (answer, signals) in &mut answered_ballots {
                signals.embedding = Some(Embedding::new(&embedder.embed_text(answer.as_str())?));
            }
        }
        let Some(verifier) = self.verifier else { return Ok(TokenUsage::default()) };
        let needs = Needs::default();
        let prompt_provider = self.create_prompt_provider(verifier, &needs);
        let context = self.grid_runner.setup.create_generation_context(client, verifier);
        let panel = Panel::new(context, client, PanelConfig::new(&prompt_provider, self.get_question_seed()));
        let approvals =
            try_join_all(answered_ballots.iter().map(|(answer, _)| panel.rate_answer(0, answer))).await?;
        for ((_, signals), approval) in answered_ballots.into_iter().zip(approvals) {
            signals.approval = Some(approval);
        }
        Ok(panel.get_token_usage())
    }
}
