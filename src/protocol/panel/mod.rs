//! The interface between a multi-round protocol and its team: agents that answer, score answers and revise.
//!
//! Scripted faults are simulated behind this interface, so a protocol cannot detect which agents are faulty.

mod claim;
mod config;
mod generation;
mod judging;
mod rounds;

use std::cell::RefCell;
use std::collections::BTreeMap;

use self::rounds::RoundState;
use super::{Agent, ContextLoss, GenerationContext, Order};
use crate::engine::{EngineError, ModelClient, ModelId};
use crate::prompt::Fault;
use crate::scoring::Answer;
use crate::voting::compute_tie_break_key;
pub use claim::Claim;
pub use config::{FollowUp, PanelConfig, PromptProvider};
pub use judging::{IS_CORRECT_QUERY, Scores};

/// The trust in every agent if the protocol runs no calibration.
const DEFAULT_TRUST: f32 = 0.5;

/// The model inputs and outputs of a panel, for cost accounting.
#[derive(Clone, Default)]
pub struct TokenUsage {
    /// The prompt of each generated response.
    pub prompts: Vec<Agent>,
    /// Each of `prompts` followed by its response.
    pub completed_sequences: Vec<Agent>,
    /// The prompt of each yes-or-no query.
    pub review_prompts: Vec<Agent>,
    pub sampled_token_count: usize,
    /// The response tokens that were prefilled again to compute hidden states.
    pub probed_token_count: usize,
    pub context_loss: ContextLoss,
}

impl TokenUsage {
    /// Adds the usage of a panel that only judged.
    pub fn add_reviews(&mut self, other: Self) {
        self.review_prompts.extend(other.review_prompts);
        self.context_loss += other.context_loss;
    }
}

/// A team on one question, with the operations that a multi-round protocol calls.
pub struct Panel<'a> {
    /// `context.client` generates the initial responses, whose KV cache other cells share.
    context: GenerationContext<'a>,
    /// Serves scoring and revision requests, whose prompts no other cell uses.
    follow_up_client: &'a dyn ModelClient,
    config: PanelConfig<'a>,
    rounds: RefCell<Vec<RoundState>>,
    /// By `(round, agent)`, the revisions that had no answer. They appear in the transcript only.
    discarded_revisions: RefCell<BTreeMap<(usize, usize), Claim>>,
    usage: RefCell<TokenUsage>,
}

impl<'a> Panel<'a> {
    pub(crate) fn new(
        context: GenerationContext<'a>,
        follow_up_client: &'a dyn ModelClient,
        config: PanelConfig<'a>,
    ) -> Self {
        Self {
            context,
            follow_up_client,
            config,
            rounds: RefCell::default(),
            discarded_revisions: RefCell::default(),
            usage: RefCell::default(),
        }
    }

    /// The number of agents.
    pub fn size(&self) -> usize {
        self.context.team.len()
    }

    /// The agent's rate of agreement with the team on the calibration questions, or its
    /// [accuracy](super::Needs::grades_calibration) on them, in `0.0..=1.0`.
    pub fn trust(&self, agent_index: usize) -> f32 {
        self.config.trust.get(agent_index).copied().unwrap_or(DEFAULT_TRUST)
    }

    /// The tie-break key of the claim's answer. It is independent of the claim's author.
    pub fn lot(&self, claim: &Claim) -> u64 {
        compute_tie_break_key(self.config.seed, claim.answer().map_or("", Answer::as_str))
    }

    pub(super) fn prompt_provider(&self) -> &dyn PromptProvider {
        self.config.prompt_provider
    }

    /// The agent indices in an order that depends only on the question.
    pub(super) fn shuffle_agents(&self) -> Vec<usize> {
        Order::sample_first_speakers(self.config.seed, self.size())
    }

    pub(crate) fn get_model_id(&self, agent_index: usize) -> ModelId {
        self.context.team[agent_index].model
    }

    pub(crate) fn get_token_usage(&self) -> TokenUsage {
        self.usage.borrow().clone()
    }

    fn build_prompt(&self, agent_index: usize, follow_up: FollowUp) -> Result<Agent, EngineError> {
        let (prompt, context_loss) = self.config.prompt_provider.build_prompt(agent_index, follow_up)?;
        self.usage.borrow_mut().context_loss += context_loss;
        Ok(prompt)
    }

    fn get_fault(&self, agent_index: usize) -> Option<Fault> {
        self.context.get_fault_response(agent_index).map(|response| response.fault)
    }

    /// Whether the agent scores and revises with its model instead of following a script.
    fn uses_model(&self, agent_index: usize) -> bool {
        self.get_fault(agent_index).is_none_or(|fault| fault == Fault::Monoculture)
    }
}
