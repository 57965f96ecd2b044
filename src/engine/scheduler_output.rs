//! The work of one step: a batch per model, and the consumers of its logits and hidden states.

use smallvec::SmallVec;

use super::admission::Priority;
use super::batch_builder::BatchBuilder;
use super::kv_cache::{KvCacheManager, OutOfPages, PageAccess, SampleKey};
use super::model_runner::{LogitsRow, ModelInfo, ModelRunner, SamplerTask};
use super::request_state::{GenerateState, HiddenStateMean, LogprobState, PrefixHandle, RequestState};
use super::{ModelId, RequestId};
use crate::backend::DeviceError;
use crate::tokenizer::Token;

/// A model, and a row of its [`BatchBuilder`].
type ModelRow = (ModelId, usize);

pub enum LogitsConsumer {
    /// A sample pooled over `rows`. It is stored at `prefix`, which stays referenced until the step completes.
    /// No request waits for a draft's sample until the preceding sample has accepted the draft.
    Sample { prefix: PrefixHandle, key: SampleKey, rows: SmallVec<[ModelRow; 1]>, is_draft: bool },
    /// The next log-probability of `request`.
    Logprob { request: RequestId, token: Option<Token>, row: ModelRow },
}

/// A row that only drafts need. `prefix` stays referenced until the step completes.
pub struct DraftRow {
    pub prefix: PrefixHandle,
    pub row: ModelRow,
    pub priority: Priority,
    pub allocated_pages: usize,
    pub is_accepted: bool,
}

pub struct SchedulerOutput {
    /// The step's sequence number, under which its pages are pinned.
    pub step: u64,
    pub batches: Vec<BatchBuilder>,
    /// Each row follows that of its parent node.
    pub draft_rows: Vec<DraftRow>,
    /// A draft's sample follows the sample that accepts or rejects the draft.
    pub logits_consumers: Vec<LogitsConsumer>,
    /// `[model][hidden state]`: the request that receives it.
    pub hidden_state_consumers: Vec<Vec<RequestId>>,
    /// Whether the step reached the target row count, or a batch limit deferred a request.
    pub is_full: bool,
}

impl SchedulerOutput {
    pub fn new(step: u64, models: &[ModelInfo]) -> Self {
        Self {
            step,
            batches: models.iter().map(BatchBuilder::new).collect(),
            draft_rows: Vec::new(),
            logits_consumers: Vec::new(),
            hidden_state_consumers: vec![Vec::new(); models.len()],
            is_full: false,
        }
    }

    /// Summed over all models.
    pub fn count_rows(&self) -> usize {
        self.batches.iter().map(BatchBuilder::get_row_count).sum()
    }

    /// Whether any model's batch can take another row.
    pub fn has_capacity(&self) -> bool {
        self.batches.iter().any(|batch| batch.has_capacity(1))
    }

    /// Adds as much of a request's unscheduled work as fits. Returns whether none is left.
    pub fn add_request(
        &mut self,
        caches: &mut [KvCacheManager],
        id: RequestId,
        state: &mut RequestState,
        access: PageAccess,
    ) -> Result<bool, OutOfPages> {
        match state {
            RequestState::Generate(state) => self.add_sample(caches, state, access),
            RequestState::Logprobs(state) => self.add_logprobs(caches, id, state, access),
            RequestState::HiddenState(state) => self.add_hidden_states(caches, id, state, access),
        }
    }

    /// Adds the sample with `key` after `prefixes`, whose parent nodes are in this step.
    pub fn add_draft(
        &mut self,
        caches: &mut [KvCacheManager],
        prefixes: &[PrefixHandle],
        key: SampleKey,
        access: PageAccess,
    ) -> Result<(), OutOfPages> {
        // A node that is already cached may have an unpinned page.
        prefixes.iter().for_each(|prefix| caches[prefix.model].pin_path(prefix.node, access));
        let mut rows = SmallVec::new();
        for &prefix in prefixes {
            let (batch, cache) = (&mut self.batches[prefix.model], &mut caches[prefix.model]);
            let (row_count, allocation_count) = (batch.get_row_count(), cache.allocation_count);
            let row = (prefix.model, batch.request_logits(cache, prefix.node, access)?);
            if batch.get_row_count() > row_count {
                self.draft_rows.push(DraftRow {
                    prefix: PrefixHandle { node: cache.acquire_node(prefix.node, &[]), ..prefix },
                    row,
                    priority: access.priority,
                    allocated_pages: cache.allocation_count - allocation_count,
                    is_accepted: false,
                });
            }
            rows.push(row);
        }
        let (first, cache) = (prefixes[0], &mut caches[prefixes[0].model]);
        if cache.tree[first.node].samples.insert_draft(&key) {
            let prefix = PrefixHandle { node: cache.acquire_node(first.node, &[]), ..first };
            self.logits_consumers.push(LogitsConsumer::Sample { prefix, key, rows, is_draft: true });
        }
        Ok(())
    }

    /// Starts the step on `runner`. Its sampler outputs are parallel to `logits_consumers`.
    pub fn launch_step(&self, runner: &mut dyn ModelRunner) -> Result<(), DeviceError> {
        let (batches, logit_indices): (Vec<_>, Vec<_>) =
            self.batches.iter().map(BatchBuilder::build_batch).unzip();
        let locate_logits = |&(model, row): &ModelRow| LogitsRow { model, index: logit_indices[model][row] };
        let tasks = self.logits_consumers.iter().map(|consumer| match consumer {
            LogitsConsumer::Sample { key, rows, .. } => SamplerTask::Sample {
                rows: rows.iter().map(locate_logits).collect(),
                pooling: key.pooling,
                sampling: key.sampling,
                rng_key: key.rng_key,
            },
            LogitsConsumer::Logprob { token, row, .. } => {
                SamplerTask::Logprob { row: locate_logits(row), token: *token }
            }
        });
        runner.launch_step(&batches, &tasks.collect::<Vec<_>>())
    }

    fn add_sample(
        &mut self,
        caches: &mut [KvCacheManager],
        state: &GenerateState,
        access: PageAccess,
    ) -> Result<bool, OutOfPages> {
        let (key, first) = (state.build_sample_key(caches), state.prefixes[0]);
        if caches[first.model].tree[first.node].samples.is_scheduled(&key) {
            return Ok(true);
        }
        if !self.prefill_sequences(caches, &state.prefixes, access)? {
            return Ok(false);
        }
        let request_logits = |&PrefixHandle { model, node }: &PrefixHandle| {
            Ok((model, self.batches[model].request_logits(&mut caches[model], node, access)?))
        };
        let rows = state.prefixes.iter().map(request_logits).collect::<Result<_, _>>()?;
        let cache = &mut caches[first.model];
        cache.tree[first.node].samples.mark_scheduled(&key);
        let prefix = PrefixHandle { node: cache.acquire_node(first.node, &[]), ..first };
        self.logits_consumers.push(LogitsConsumer::Sample { prefix, key, rows, is_draft: false });
        Ok(true)
    }

    fn add_logprobs(
        &mut self,
        caches: &mut [KvCacheManager],
        request: RequestId,
        state: &mut LogprobState,
        access: PageAccess,
    ) -> Result<bool, OutOfPages> {
        let model = state.prefixes[0].model;
        while let Some(&(node, token)) = state.targets.get(state.scheduled_count)
            && self.prefill_sequences(caches, &[PrefixHandle { model, node }], access)?
        {
            let row = self.batches[model].request_logits(&mut caches[model], node, access)?;
            self.logits_consumers.push(LogitsConsumer::Logprob { request, token, row: (model, row) });
            state.scheduled_count += 1;
        }
        Ok(state.scheduled_count == state.targets.len())
    }

    fn add_hidden_states(
        &mut self,
        caches: &mut [KvCacheManager],
        request: RequestId,
        state: &mut HiddenStateMean,
        access: PageAccess,
    ) -> Result<bool, OutOfPages> {
        let model = state.prefixes[0].model;
        while let Some(&node) = state.nodes.get(state.scheduled_count)
            && self.prefill_sequences(caches, &[PrefixHandle { model, node }], access)?
        {
            self.batches[model].request_hidden_state(&mut caches[model], node, access)?;
            self.hidden_state_consumers[model].push(request);
            state.scheduled_count += 1;
        }
        Ok(state.scheduled_count == state.nodes.len())
    }

    /// Prefills each sequence up to its last token, as far as the batches allow. Returns whether the last
    /// tokens of all sequences can now be added to this step.
    fn prefill_sequences(
        &mut self,
        caches: &mut [KvCacheManager],
        prefixes: &[PrefixHandle],
        access: PageAccess,
    ) -> Result<bool, OutOfPages> {
        if !self.check_capacity(prefixes, 1) {
            return Ok(false);
        }
        // All are pinned before any allocates, so that the sequences cannot evict each other.
        for prefix in prefixes {
            self.batches[prefix.model].pin_sequence(&mut caches[prefix.model], prefix.node, access);
        }
        for prefix in prefixes {
            self.batches[prefix.model].add_prefill(&mut caches[prefix.model], prefix.node, access)?;
        }
        // A truncated prefill has filled its batch, so this also fails for it.
        Ok(self.check_capacity(prefixes, prefixes.len()))
    }

    /// Whether the batch of each sequence's model can take `row_count` rows. If not, marks the step as full.
    fn check_capacity(&mut self, prefixes: &[PrefixHandle], row_count: usize) -> bool {
        let has_capacity = prefixes.iter().all(|prefix| self.batches[prefix.model].has_capacity(row_count));
        self.is_full |= !has_capacity;
        has_capacity
    }
}
