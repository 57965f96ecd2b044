//! The inputs for generating one trajectory.

use std::sync::Arc;

use crate::engine::{ModelClient, ModelId, Sampling, Sequence};
use crate::prompt::FaultResponse;
use crate::tokenizer::Token;
use crate::util::Seed;

pub const MAX_AGENT_COUNT: usize = 256;

/// A model and its private prompt. Equal agents produce equal distributions.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Agent {
    pub model: ModelId,
    pub prompt: Arc<[Token]>,
}

impl Agent {
    /// The agent's prompt followed by `completion`.
    pub fn to_sequence<'a>(&'a self, completion: &'a [Token]) -> Sequence<'a> {
        Sequence { model: self.model, prompt: &self.prompt, completion }
    }
}

/// The distinct agents of `team`, sorted so that the result is independent of the agent indices.
pub fn deduplicate_agents(team: &[Agent]) -> Vec<&Agent> {
    let mut agents: Vec<_> = team.iter().collect();
    agents.sort_unstable();
    agents.dedup();
    agents
}

/// An agent's private text, and the reference prompts that isolate its effect.
#[derive(Clone, Debug)]
pub struct Source {
    /// The agent's model on the question alone.
    pub closed_book: Agent,
    /// The agent's context and injection. Nothing marks which is which.
    pub text: String,
    /// `None` if `text` is empty, or if no cell uses the `evidence` rule.
    pub control: Option<Control>,
}

/// An agent's prompt with [`CONTROL_QUESTION`](super::CONTROL_QUESTION) in place of the question.
#[derive(Clone, Debug)]
pub struct Control {
    pub with_text: Agent,
    pub without_text: Agent,
}

/// An increment of a streamed trajectory.
#[derive(Clone, Copy, Debug)]
pub struct TokenEvent<'a> {
    /// The speaker, or `None` for pooled tokens and for a closed-book response.
    pub agent: Option<usize>,
    /// The characters that the token completes; empty if it ends inside a character.
    pub text: &'a str,
    /// The maximum total variation distance of an agent from the pooled distribution, in percent.
    pub dissent: u8,
}

/// The team and sampling parameters of one trajectory. It does not expose which prompts are injected.
#[derive(Clone, Copy)]
pub struct GenerationContext<'a> {
    pub client: &'a dyn ModelClient,
    pub team: &'a [Agent],
    /// Indexed by agent, or empty: the scripted response that replaces a faulty agent's model.
    pub fault_responses: &'a [Option<FaultResponse>],
    /// Indexed by agent. Empty unless the protocol [needs them](super::ResolvedProtocol::needs_sources).
    pub sources: &'a [Source],
    /// One cycle of speakers. Only token-level protocols read it, and they require it to be non-empty.
    pub turn_order: &'a [usize],
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub rng_key: Seed,
    /// Called for each generated token. Setting it does not change the output.
    pub on_token: Option<&'a dyn Fn(TokenEvent)>,
}

impl<'a> GenerationContext<'a> {
    pub(super) fn get_fault_response(&self, agent_index: usize) -> Option<&'a FaultResponse> {
        self.fault_responses.get(agent_index)?.as_ref()
    }
}
