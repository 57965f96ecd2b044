//! The per-question inputs of a [`Panel`](super::Panel).

use crate::engine::EngineError;
use crate::protocol::{Agent, ContextLoss, Finish, Probe};
use crate::scoring::Answer;
use crate::util::Seed;

/// Text that is added to an agent's initial prompt.
#[derive(Clone, Copy, Debug)]
pub enum FollowUp<'a> {
    /// Inserted after the question, which the agent then answers again.
    Note(&'a str),
    /// `response` is appended as an assistant message, and `query` as the next user message.
    Review { response: &'a str, query: &'a str },
}

/// Builds follow-up prompts and extracts answers for one question.
pub trait PromptProvider {
    /// Returns the prompt, and what it omits of the quoted text.
    fn build_prompt(
        &self,
        agent_index: usize,
        follow_up: FollowUp,
    ) -> Result<(Agent, ContextLoss), EngineError>;
    fn extract_answer(&self, response: &str, finish: Finish) -> Option<Answer>;
    /// The byte offset of the first stop string in `response`, from which on it is discarded.
    fn find_stop_offset(&self, _response: &str) -> Option<usize> {
        None
    }
    /// Whether `answer` equals `other` or asserts it in more words.
    fn states_answer(&self, answer: &Answer, other: &Answer) -> bool {
        answer == other
    }
    /// A one-sentence response that states `answer` without reasoning.
    fn format_answer(&self, answer: &Answer) -> String;
}

#[derive(Clone, Copy)]
pub struct PanelConfig<'a> {
    pub prompt_provider: &'a dyn PromptProvider,
    /// The question seed.
    pub seed: Seed,
    /// 0 for the first attempt, and incremented by each retry.
    pub attempt: usize,
    /// Indexed by model id. A model without a probe is prompted for its confidence.
    pub probes: &'a [Option<Probe>],
    /// Indexed by agent, or empty for uniform trust.
    pub trust: &'a [f32],
}

impl<'a> PanelConfig<'a> {
    /// The first attempt, with no probes and uniform trust.
    pub fn new(prompt_provider: &'a dyn PromptProvider, seed: Seed) -> Self {
        Self { prompt_provider, seed, attempt: 0, probes: &[], trust: &[] }
    }
}
