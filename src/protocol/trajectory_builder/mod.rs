//! The state of a trajectory during generation, and the operations that token-level protocols call.

mod decoding;
mod speaker_change;
mod word_pooling;

use std::cell::Cell;

use super::reasoning::{can_share_tokens, find_response_prefix};
use super::{
    Agent, AgentDivergence, AxisValues, Capabilities, ContextLoss, Dissent, Finish, GenerationContext,
    IncrementalDecoder, PoolRule, Trajectory, Turn, deduplicate_agents,
};
use crate::engine::{EngineError, Pooling, Vocabulary};
use crate::prompt::Fault;
use crate::tokenizer::Token;
use crate::util::Seed;

const PROTOCOL_RNG_LABEL: &str = "protocol";

/// The shared text of one trajectory, which a [`TokenProtocol`](super::TokenProtocol) extends span by span.
///
/// It handles batching, streaming, scripted faults and teams with different vocabularies.
pub struct TrajectoryBuilder<'a> {
    context: GenerationContext<'a>,
    capabilities: Capabilities,
    axis_values: AxisValues,
    turn_order: Vec<usize>,
    /// The number of speakers that `next_speaker` has returned.
    speaker_cursor: usize,
    /// The deduplicated team, sorted. A "distinct index" is an index in this list.
    distinct_agents: Vec<&'a Agent>,
    /// By distinct index, the start of the text if the agent's prompt opens a reasoning block.
    response_prefixes: Vec<Option<String>>,
    /// The distinct index of the agent whose vocabulary encodes `response_tokens`. `None`, with
    /// `response_tokens` empty, at the start and during word-level pooling.
    active_agent: Option<usize>,
    response_tokens: Vec<Token>,
    decoder: IncrementalDecoder,
    /// The number of tokens sampled in all vocabularies. It is also the RNG offset of the next token.
    sampled_token_count: usize,
    pooled_word_count: usize,
    /// Set by a stop token, or when no further word fits within `max_tokens`.
    finish: Option<Finish>,
    turns: Vec<Turn>,
    /// The character offset at which each pooled token ends.
    pooled_token_ends: Vec<usize>,
    /// `[pooled token][distinct index]`: the distance from the pooled distribution, in percent.
    distances: Vec<u8>,
    /// By distinct index, the response tokens that the agent has prefilled or decoded.
    computed_tokens: Vec<Vec<Token>>,
    computed_token_count: usize,
    /// The maximum number of characters that any encoding of the text omitted.
    dropped_character_count: Cell<usize>,
}

impl<'a> TrajectoryBuilder<'a> {
    pub(super) fn new(
        context: GenerationContext<'a>,
        capabilities: Capabilities,
        axis_values: AxisValues,
    ) -> Self {
        let is_skipped = |agent_index: usize| {
            let fault = context.get_fault_response(agent_index).map(|response| response.fault);
            agent_index != context.turn_order[0] && matches!(fault, Some(Fault::Sycophant | Fault::Abstainer))
        };
        let distinct_agents = deduplicate_agents(context.team);
        let find_prefix =
            |agent: &&Agent| find_response_prefix(context.client.get_vocabulary(agent.model), &agent.prompt);
        Self {
            context,
            capabilities,
            axis_values,
            turn_order: context.turn_order.iter().copied().filter(|&index| !is_skipped(index)).collect(),
            speaker_cursor: 0,
            computed_tokens: vec![Vec::new(); distinct_agents.len()],
            computed_token_count: 0,
            dropped_character_count: Cell::new(0),
            response_prefixes: distinct_agents.iter().map(find_prefix).collect(),
            distinct_agents,
            active_agent: None,
            response_tokens: Vec::new(),
            decoder: IncrementalDecoder::default(),
            sampled_token_count: 0,
            pooled_word_count: 0,
            finish: None,
            turns: Vec::new(),
            pooled_token_ends: Vec::new(),
            distances: Vec::new(),
        }
    }

    /// The number of agents in the team.
    pub fn agent_count(&self) -> usize {
        self.context.team.len()
    }

    /// The cell's K. Requires [`Capabilities::with_chunk`].
    pub fn chunk(&self) -> Result<usize, EngineError> {
        self.axis_values.chunk.ok_or_else(|| create_capability_error("reading K", "with_chunk"))
    }

    /// A seed for the protocol's own random choices, unique to the question and trajectory index.
    pub fn seed(&self) -> Seed {
        self.context.rng_key.with(PROTOCOL_RNG_LABEL)
    }

    /// The text generated so far.
    pub fn text(&self) -> &str {
        self.decoder.as_str()
    }

    /// One cycle of speakers; never empty. It is the result of
    /// [`order_speakers`](super::TokenProtocol::order_speakers) without scripted sycophants and abstainers,
    /// which pass unless they speak first.
    pub fn turn_order(&self) -> &[usize] {
        &self.turn_order
    }

    /// Cycles through [`Self::turn_order`]. Returns `None` once the trajectory is finished.
    pub fn next_speaker(&mut self) -> Option<usize> {
        let speaker = self.turn_order[self.speaker_cursor % self.turn_order.len()];
        self.speaker_cursor += 1;
        (!self.is_finished()).then_some(speaker)
    }

    /// The number of tokens left before `max_tokens`, which limits both the sampled tokens and the length
    /// of the text in the current speaker's vocabulary.
    pub fn count_remaining_tokens(&self) -> usize {
        self.context.max_tokens.saturating_sub(self.sampled_token_count.max(self.response_tokens.len()))
    }

    /// Whether a stop token was sampled or `max_tokens` was reached. Generating then has no effect.
    pub fn is_finished(&self) -> bool {
        self.finish.is_some() || self.count_remaining_tokens() == 0
    }

    /// Has agent `speaker` generate up to `max_tokens` tokens. If its vocabulary differs from the previous
    /// speaker's, that speaker first completes its word. A scripted faulty agent instead ends the text with
    /// its response. Changing the speaker requires [`Capabilities::with_turns`].
    pub async fn generate_turn(&mut self, speaker: usize, max_tokens: usize) -> Result<(), EngineError> {
        if self.is_finished() {
            return Ok(());
        }
        check_span_length(max_tokens)?;
        let distinct_index = self.check_speaker(speaker)?;
        self.switch_speaker(distinct_index).await?;
        if self.is_finished() {
            return Ok(());
        }
        match self.context.get_fault_response(speaker) {
            Some(response) => self.append_fault_response(speaker, distinct_index, &response.text),
            None => {
                self.generate_span(Some(speaker), &[distinct_index], Pooling::default(), max_tokens).await
            }
        }
    }

    /// Samples up to `max_tokens` tokens from the distributions of the distinct agents, combined by the
    /// cell's pooling rule. Identical agents count once, so copies of an injected prompt gain no weight.
    /// A team with several vocabularies pools whole words, which may exceed `max_tokens` by part of a word
    /// and supports only the minimum rule. Requires [`Capabilities::with_pooling`].
    pub async fn generate_pooled(&mut self, max_tokens: usize) -> Result<(), EngineError> {
        let pooling = self
            .axis_values
            .pooling
            .and_then(PoolRule::to_token_pooling)
            .ok_or_else(|| create_capability_error("pooling", "with_pooling"))?;
        if self.is_finished() {
            return Ok(());
        }
        check_span_length(max_tokens)?;
        let distinct_indices = Vec::from_iter(0..self.distinct_agents.len());
        if distinct_indices.iter().all(|&index| self.shares_encoding(0, index)) {
            if let Some(previous_index) = self.active_agent.replace(0)
                && distinct_indices.iter().any(|&index| self.has_role_marker(previous_index, index))
            {
                self.reencode_response(previous_index, 0).await?;
            }
            if self.is_finished() {
                return Ok(());
            }
            self.generate_span(None, &distinct_indices, pooling, max_tokens).await
        } else if pooling == Pooling::Lowest(1) {
            self.generate_pooled_words(max_tokens).await
        } else {
            Err(EngineError::MixedVocabularies)
        }
    }

    /// The text in the vocabulary of its latest speaker.
    pub(super) fn response_tokens(&self) -> &[Token] {
        &self.response_tokens
    }

    pub(super) fn into_trajectory(self) -> Trajectory {
        let team = self.context.team;
        let collect_divergence = |(distinct_index, &agent): (usize, &&Agent)| {
            let distances = self.distances.iter().skip(distinct_index).step_by(self.distinct_agents.len());
            let agents = (0..team.len()).filter(|&agent_index| team[agent_index] == *agent).collect();
            AgentDivergence { agents, distance: distances.copied().collect() }
        };
        let divergences = (!self.distances.is_empty())
            .then(|| self.distinct_agents.iter().enumerate().map(collect_divergence).collect());
        Trajectory {
            text: self.decoder.as_str().to_owned(),
            tokens: self.sampled_token_count,
            turns: self.turns,
            finish: self.finish.unwrap_or(Finish::Length),
            dissent: divergences
                .map(|divergences| Dissent { token_ends: self.pooled_token_ends, divergences }),
            rivals: Vec::new(),
            computed_token_count: self.computed_token_count,
            context_loss: ContextLoss {
                dropped_characters: self.dropped_character_count.get(),
                truncated_quotes: 0,
            },
        }
    }

    /// Returns the distinct index of `speaker` if that agent exists and may take a turn.
    fn check_speaker(&self, speaker: usize) -> Result<usize, EngineError> {
        let Some(agent) = self.context.team.get(speaker) else {
            let agent_count = self.agent_count();
            return Err(EngineError::Protocol(format!("speaker must be below {agent_count}, got {speaker}")));
        };
        if !self.capabilities.takes_turns && self.turns.last().is_some_and(|turn| turn.agent != Some(speaker))
        {
            return Err(create_capability_error("changing the speaker", "with_turns"));
        }
        Ok(self.distinct_agents.partition_point(|&other| other < agent))
    }

    fn get_vocabulary(&self, distinct_index: usize) -> &'a dyn Vocabulary {
        self.context.client.get_vocabulary(self.distinct_agents[distinct_index].model)
    }

    fn shares_encoding(&self, distinct_index: usize, other_index: usize) -> bool {
        let [first, second] = [distinct_index, other_index]
            .map(|index| (self.get_vocabulary(index), &self.distinct_agents[index].prompt[..]));
        can_share_tokens(first, second)
    }
}

/// An empty span would let a loop over `is_finished` run forever.
fn check_span_length(max_tokens: usize) -> Result<(), EngineError> {
    if max_tokens == 0 {
        return Err(EngineError::Protocol(
            "a protocol must generate at least 1 token per call, got 0".into(),
        ));
    }
    Ok(())
}

fn create_capability_error(operation: &str, method_name: &str) -> EngineError {
    EngineError::Protocol(format!("{operation} requires the protocol to declare Capabilities::{method_name}"))
}
