//! The state of a pending request inside the scheduler.

use std::mem::{replace, take};

use smallvec::{SmallVec, smallvec};

use super::admission::Priority;
use super::kv_cache::{KvCacheManager, NodeId, OwnerKind, ROOT, SampleKey, StateOwner};
use super::model_runner::ModelInfo;
use super::response::ResponseSender;
use super::{EngineError, GenerateOutput, GenerateRequest, ModelId, Pooling, Sampling, Sequence};
use crate::tokenizer::Token;
use crate::util::Seed;

/// Unique for the lifetime of an engine. Requests are scheduled in the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId {
    pub(super) priority: Priority,
    pub(super) serial: u64,
}

/// One counted reference to a sequence in a model's prefix tree. It must be released exactly once.
#[derive(Clone, Copy, Debug)]
pub struct PrefixHandle {
    pub model: ModelId,
    pub node: NodeId,
}

pub enum RequestState {
    Generate(GenerateState),
    Logprobs(LogprobState),
    HiddenState(HiddenStateMean),
}

/// A pending generate request is subscribed to the `SampleTable` entry of its next token.
pub struct GenerateState {
    /// Each sequence, up to the last sampled token. Samples are stored at the node of the first.
    pub prefixes: SmallVec<[PrefixHandle; 1]>,
    /// Parallel to `prefixes`.
    pub prompt_lengths: SmallVec<[usize; 1]>,
    pooling: Pooling,
    sampling: Sampling,
    rng_key: Seed,
    /// The index under `rng_key` of the next sample.
    rng_offset: usize,
    pub remaining_tokens: usize,
    unsent_output: GenerateOutput,
    sender: ResponseSender<GenerateOutput>,
}

pub struct LogprobState {
    /// The sequence followed by all tokens to score; see [`PrefixHandle::acquire_last_nodes`].
    pub prefixes: SmallVec<[PrefixHandle; 1]>,
    /// Each token to score, with the node that precedes it. `None` represents any stop token.
    pub targets: Vec<(NodeId, Option<Token>)>,
    /// The number of leading `targets` that have been added to a step.
    pub scheduled_count: usize,
    pub logprobs: Vec<f32>,
    sender: ResponseSender<Vec<f32>>,
}

pub struct HiddenStateMean {
    /// The sequence followed by the tokens to average over; see [`PrefixHandle::acquire_last_nodes`].
    pub prefixes: SmallVec<[PrefixHandle; 1]>,
    /// The nodes of those tokens. They are summed in this order, so the result is independent of batching.
    pub nodes: Vec<NodeId>,
    /// The number of leading `nodes` that have been added to a step.
    pub scheduled_count: usize,
    summed_count: usize,
    sum: Vec<f64>,
    sender: ResponseSender<Vec<f32>>,
}

impl RequestId {
    pub(super) fn to_state_owner(self) -> StateOwner {
        StateOwner { priority: self.priority, kind: OwnerKind::Request(self.serial) }
    }
}

impl PrefixHandle {
    /// References `sequence` followed by `suffix`.
    pub fn acquire(caches: &mut [KvCacheManager], sequence: Sequence, suffix: &[Token]) -> Self {
        let Sequence { model, prompt, completion } = sequence;
        Self { model, node: caches[model].acquire_node(ROOT, &[prompt, completion, suffix]) }
    }

    pub fn release(self, caches: &mut [KvCacheManager]) {
        caches[self.model].release_node(self.node);
    }

    /// Returns the last `count` nodes of `sequence` followed by `suffix`, in position order, and the handles that
    /// reference them. Nodes within the original context length of a longer sequence come from a second, short
    /// path, so that their results do not depend on later tokens.
    fn acquire_last_nodes(
        caches: &mut [KvCacheManager],
        sequence: Sequence,
        suffix: &[Token],
        count: usize,
    ) -> (SmallVec<[Self; 1]>, Vec<NodeId>) {
        let whole = Self::acquire(caches, sequence, suffix);
        let cache = &mut caches[whole.model];
        let long_count = cache.tree.get_length(whole.node).saturating_sub(cache.max_short_length);
        let mut nodes = Vec::from_iter(cache.tree.iter_path(whole.node).take(count));
        let mut handles = smallvec![whole];
        if (1..count).contains(&long_count) {
            let tokens = [sequence.prompt, sequence.completion, suffix].concat();
            let node = cache.acquire_node(ROOT, &[&tokens[..cache.max_short_length]]);
            nodes.splice(long_count.., cache.tree.iter_path(node).take(count - long_count));
            handles.push(Self { node, ..whole });
        }
        nodes.reverse();
        (handles, nodes)
    }
}

impl GenerateState {
    pub fn new(
        caches: &mut [KvCacheManager],
        request: GenerateRequest,
        sender: ResponseSender<GenerateOutput>,
    ) -> Self {
        let GenerateRequest { sequences, pooling, sampling, max_tokens, rng_key, rng_offset } = request;
        Self {
            prefixes: sequences
                .iter()
                .map(|&sequence| PrefixHandle::acquire(caches, sequence, &[]))
                .collect(),
            prompt_lengths: sequences.iter().map(|sequence| sequence.prompt.len()).collect(),
            // Parameters that cannot affect a sample are normalized, so that more requests share its key.
            pooling: if sequences.len() > 1 { pooling } else { Pooling::default() },
            rng_key: if sampling.is_greedy() { Seed::new(0) } else { rng_key },
            sampling,
            rng_offset,
            remaining_tokens: max_tokens,
            unsent_output: GenerateOutput::default(),
            sender,
        }
    }

    pub fn build_sample_key(&self, caches: &[KvCacheManager]) -> SampleKey {
        self.build_draft_key(caches, &self.prefixes, 0)
    }

    /// Whether a step has the request's next sample, possibly for another request.
    pub fn is_sample_scheduled(&self, caches: &[KvCacheManager]) -> bool {
        let first = self.prefixes[0];
        caches[first.model].tree[first.node].samples.is_scheduled(&self.build_sample_key(caches))
    }

    /// The key of the sample after `prefixes`, which extend the request's sequences by `depth` tokens.
    pub fn build_draft_key(
        &self,
        caches: &[KvCacheManager],
        prefixes: &[PrefixHandle],
        depth: usize,
    ) -> SampleKey {
        let get_sequence_id =
            |prefix: &PrefixHandle| (prefix.model, caches[prefix.model].tree[prefix.node].serial);
        SampleKey {
            rng_key: self.rng_key.at(self.rng_offset + depth),
            sampling: self.sampling,
            pooling: self.pooling,
            other_sequences: prefixes[1..].iter().map(get_sequence_id).collect(),
        }
    }

    /// Consumes every sample that is ready, whichever request it was computed for.
    fn send_ready_output(
        &mut self,
        id: RequestId,
        caches: &mut [KvCacheManager],
        models: &[ModelInfo],
    ) -> bool {
        while self.remaining_tokens > 0 {
            let (key, first) = (self.build_sample_key(caches), self.prefixes[0]);
            let Some(sample) = caches[first.model].tree[first.node].samples.get_or_subscribe(key, id) else {
                if self.sender.is_incremental() && !self.unsent_output.tokens.is_empty() {
                    self.sender.send_partial(take(&mut self.unsent_output));
                }
                return false;
            };
            let is_stop_token = |prefix: &PrefixHandle| models[prefix.model].is_stop_token(sample.token);
            if self.prefixes.iter().any(is_stop_token) {
                self.unsent_output.is_stopped = true;
                break;
            }
            for prefix in &mut self.prefixes {
                let cache = &mut caches[prefix.model];
                let next_node = cache.acquire_node(prefix.node, &[&[sample.token]]);
                cache.release_node(replace(&mut prefix.node, next_node));
            }
            self.unsent_output.tokens.push(sample.token);
            self.unsent_output.dissent.extend(sample.dissent);
            self.rng_offset += 1;
            self.remaining_tokens -= 1;
        }
        self.sender.send_final(Ok(take(&mut self.unsent_output)));
        true
    }
}

impl LogprobState {
    pub fn new(
        caches: &mut [KvCacheManager],
        sequence: Sequence,
        tokens: &[Token],
        include_stop: bool,
        sender: ResponseSender<Vec<f32>>,
    ) -> Self {
        let (prefixes, nodes) = PrefixHandle::acquire_last_nodes(caches, sequence, tokens, tokens.len() + 1);
        let next_tokens = tokens.iter().copied().map(Some).chain(include_stop.then_some(None));
        let targets = nodes.into_iter().zip(next_tokens).collect();
        Self { prefixes, targets, scheduled_count: 0, logprobs: Vec::new(), sender }
    }

    fn send_ready_output(&mut self) -> bool {
        let is_finished = self.logprobs.len() == self.targets.len();
        if is_finished {
            self.sender.send_final(Ok(take(&mut self.logprobs)));
        }
        is_finished
    }
}

impl HiddenStateMean {
    pub fn new(
        caches: &mut [KvCacheManager],
        sequence: Sequence,
        tokens: &[Token],
        sender: ResponseSender<Vec<f32>>,
    ) -> Self {
        let (prefixes, nodes) = PrefixHandle::acquire_last_nodes(caches, sequence, tokens, tokens.len());
        Self { prefixes, nodes, scheduled_count: 0, summed_count: 0, sum: Vec::new(), sender }
    }

    /// Adds the hidden state of the next node to the sum.
    pub fn add_hidden_state(&mut self, hidden_state: &[f32]) {
        self.sum.resize(hidden_state.len(), 0.0);
        self.sum.iter_mut().zip(hidden_state).for_each(|(sum, &value)| *sum += f64::from(value));
        self.summed_count += 1;
    }

    fn send_ready_output(&mut self) -> bool {
        let is_finished = self.summed_count == self.nodes.len();
        if is_finished {
            let mean = self.sum.iter().map(|sum| (sum / self.summed_count as f64) as f32);
            self.sender.send_final(Ok(mean.collect()));
        }
        is_finished
    }
}

impl RequestState {
    /// Sends whatever output is available without another step. Returns whether the request has finished.
    pub fn send_ready_output(
        &mut self,
        id: RequestId,
        caches: &mut [KvCacheManager],
        models: &[ModelInfo],
    ) -> bool {
        match self {
            Self::Generate(state) => state.send_ready_output(id, caches, models),
            Self::Logprobs(state) => state.send_ready_output(),
            Self::HiddenState(state) => state.send_ready_output(),
        }
    }

    /// Ends a pending request with `error`.
    pub fn send_error(&mut self, id: RequestId, caches: &mut [KvCacheManager], error: EngineError) {
        match self {
            Self::Generate(state) => {
                let (key, first) = (state.build_sample_key(caches), state.prefixes[0]);
                caches[first.model].tree[first.node].samples.unsubscribe(&key, id);
                state.sender.send_final(Err(error));
            }
            Self::Logprobs(LogprobState { sender, .. })
            | Self::HiddenState(HiddenStateMean { sender, .. }) => {
                sender.send_final(Err(error));
            }
        }
    }

    pub fn get_prefixes(&self) -> &[PrefixHandle] {
        match self {
            Self::Generate(GenerateState { prefixes, .. })
            | Self::Logprobs(LogprobState { prefixes, .. })
            | Self::HiddenState(HiddenStateMean { prefixes, .. }) => prefixes,
        }
    }

    /// Whether this is a generate request that needs no prefill: at most the last token of each sequence is
    /// uncached.
    pub fn is_decoding(&self, caches: &[KvCacheManager]) -> bool {
        let is_prefilled = |prefix: &PrefixHandle| caches[prefix.model].is_prefilled(prefix.node);
        matches!(self, Self::Generate(state) if state.prefixes.iter().all(is_prefilled))
    }
}
