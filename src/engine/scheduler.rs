//! Continuous batching: turns pending requests into steps and applies each step's output. It has no tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::channel::oneshot;

use super::admission::{AdmissionController, Priority};
use super::drafter::Drafter;
use super::kv_cache::{KvCacheManager, OutOfPages, PageAccess, ROOT, StateClaim};
use super::model_runner::{ModelInfo, SamplerOutput, StepOutput};
use super::recurrent::{IdleSequences, StateAdmission, assign_owners};
use super::request_state::{PrefixHandle, RequestState};
use super::scheduler_output::{DraftRow, LogitsConsumer, SchedulerOutput};
use super::{EngineConfig, EngineError, EngineStats, ModelId, RequestId, SchedulingPolicy};
use crate::backend::CacheCapacity;
use crate::tokenizer::Token;

/// Without prefix caching, the snapshots without an owner that a hybrid model keeps, besides one per idle sequence.
const SPARE_SNAPSHOT_COUNT: usize = 32;

/// How long a request's sequences stay referenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// Until its group is closed, since the group's later requests extend them.
    Group,
    /// Until the request ends.
    Request,
}

struct Request {
    /// Boxed, so that scanning the requests touches little memory.
    state: Box<RequestState>,
    retention: Retention,
    /// Whether steps in flight contain all the work that the request needs next.
    is_scheduled: bool,
}

pub struct Scheduler {
    /// Indexed by model id.
    pub caches: Vec<KvCacheManager>,
    pub admission: AdmissionController,
    models: Arc<[ModelInfo]>,
    policy: SchedulingPolicy,
    drafter: Option<Drafter>,
    /// The row count, summed over models, from which a step counts as full.
    target_rows: usize,
    max_steps_in_flight: usize,
    requests: BTreeMap<RequestId, Request>,
    /// For each open group, the sequences of its ended requests with [`Retention::Group`].
    retained_prefixes: BTreeMap<Priority, Vec<PrefixHandle>>,
    /// `None` if no model has recurrent layers.
    idle_sequences: Option<IdleSequences>,
    /// Whether the last call of [`Self::schedule_step`] ran out of pages.
    is_out_of_pages: bool,
    last_request_serial: u64,
    last_step: u64,
}

impl Scheduler {
    pub fn new(
        models: Arc<[ModelInfo]>,
        CacheCapacity { page_count, state_count }: CacheCapacity,
        max_steps_in_flight: usize,
        config: EngineConfig,
    ) -> Self {
        let target_rows = models.iter().map(|model| model.limits.target_rows).max().unwrap_or(0);
        let mut admission = AdmissionController::default();
        admission.set_row_deficit(max_steps_in_flight * target_rows);
        let hybrid_count = models.iter().filter(|model| model.is_hybrid()).count();
        admission.states = (hybrid_count > 0).then(|| StateAdmission::new(hybrid_count * state_count));
        Self {
            caches: models
                .iter()
                .map(|model| {
                    KvCacheManager::new(page_count, config.enable_prefix_caching)
                        .with_original_context_length(model.config.original_context_length)
                        .with_state_count(model.is_hybrid().then_some(state_count))
                })
                .collect(),
            admission,
            drafter: config.enable_drafts.then(|| Drafter::new(models.len())),
            models,
            policy: config.policy,
            target_rows,
            max_steps_in_flight,
            requests: BTreeMap::new(),
            retained_prefixes: BTreeMap::new(),
            idle_sequences: (hybrid_count > 0).then(IdleSequences::default),
            is_out_of_pages: false,
            last_request_serial: 0,
            last_step: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// The receiver completes when the group is admitted.
    pub fn open_group(&mut self, rank: usize, estimated_pages: usize) -> (Priority, oneshot::Receiver<()>) {
        let (group, on_admitted) = self.admission.enqueue_group(rank, estimated_pages);
        self.retained_prefixes.insert(group, Vec::new());
        (group, on_admitted)
    }

    /// Aborts the group's pending requests and releases its sequences.
    pub fn close_group(&mut self, group: Priority) {
        let first = RequestId { priority: group, serial: 0 };
        let last = RequestId { priority: group.with_client_index(usize::MAX), serial: u64::MAX };
        while let Some((&id, _)) = self.requests.range(first..=last).next() {
            self.fail_request(id, EngineError::Interrupted);
        }
        self.admission.remove_group(group);
        self.idle_sequences.iter_mut().for_each(|sequences| sequences.remove_group(group));
        for prefix in self.retained_prefixes.remove(&group).unwrap_or_default() {
            prefix.release(&mut self.caches);
        }
    }

    /// Keeps `tokens` referenced, and their recurrent state owned, until [`Self::unpin_prefix`].
    pub fn pin_prefix(&mut self, model: ModelId, tokens: &[Token]) -> PrefixHandle {
        let node = self.caches[model].acquire_node(ROOT, &[tokens]);
        self.caches[model].states.iter_mut().for_each(|states| states.pin_prefix(node));
        PrefixHandle { model, node }
    }

    pub fn unpin_prefix(&mut self, prefix: PrefixHandle) {
        self.caches[prefix.model].states.iter_mut().for_each(|states| states.unpin_prefix(prefix.node));
        prefix.release(&mut self.caches);
    }

    /// See [`AdmissionController::admit_next`].
    pub fn admit_next(&mut self) -> bool {
        let available_pages = self.caches.iter().map(KvCacheManager::count_available_pages).sum();
        self.admission.admit_next(available_pages, self.requests.is_empty())
    }

    /// A request whose samples are all memoized finishes before this returns.
    pub fn add_request(
        &mut self,
        priority: Priority,
        retention: Retention,
        state: RequestState,
    ) -> RequestId {
        self.last_request_serial += 1;
        let id = RequestId { priority, serial: self.last_request_serial };
        if let (Some(sequences), RequestState::Generate(state), Retention::Group) =
            (&mut self.idle_sequences, &state, retention)
        {
            sequences.record_start(&self.caches, priority, state);
        }
        self.requests.insert(id, Request { state: Box::new(state), retention, is_scheduled: false });
        self.update_request(id, |_| {});
        id
    }

    /// Ends a request with `error`, unless it has already ended.
    pub fn fail_request(&mut self, id: RequestId, error: EngineError) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.state.send_error(id, &mut self.caches, error);
            self.remove_request(id);
        }
    }

    /// Schedules the work that is not part of the `steps_in_flight` running steps. Returns `None` if there
    /// is none, or if it needs pages that are pinned.
    pub fn schedule_step(&mut self, steps_in_flight: usize) -> Option<SchedulerOutput> {
        if steps_in_flight == 0 {
            // A schedule without rows is never completed, but may have pinned pages.
            self.unpin_steps(self.last_step);
        }
        self.last_step += 1;
        let mut output = SchedulerOutput::new(self.last_step, &self.models);
        self.assign_state_owners(&mut output);
        // Decode requests can pin pages that the first request needs. Strict order guarantees progress.
        let is_decode_first = self.policy == SchedulingPolicy::DecodeFirst && !self.is_out_of_pages;
        let decode_result =
            if is_decode_first { self.add_requests(&mut output, RequestState::is_decoding) } else { Ok(()) };
        self.is_out_of_pages =
            decode_result.and_then(|()| self.add_requests(&mut output, |_, _| true)).is_err();

        let row_count = output.count_rows();
        assert!(
            row_count > 0 || steps_in_flight > 0 || is_decode_first || self.is_idle(),
            "the first pending request cannot be scheduled"
        );
        output.is_full |= row_count >= self.target_rows;
        let unused_rows =
            ((self.max_steps_in_flight - steps_in_flight) * self.target_rows).saturating_sub(row_count);
        self.admission.set_row_deficit(if output.is_full || self.is_out_of_pages { 0 } else { unused_rows });
        if let Some(drafter) = &mut self.drafter {
            drafter.record_prefill(&self.caches, &output);
            // Only such a step has spare rows. It also contains the next sample of every generate request.
            if steps_in_flight == 0 && !output.is_full && !self.is_out_of_pages {
                let requests = self.requests.iter().filter_map(|(id, request)| match &*request.state {
                    RequestState::Generate(state) => Some((id.priority, state)),
                    _ => None,
                });
                drafter.add_drafts(&mut output, &mut self.caches, &self.models, requests);
            }
        }
        self.assign_state_slots(&mut output);
        (row_count > 0).then_some(output)
    }

    /// Delivers the output of the oldest step in flight, and returns the work that it did. A non-finite value
    /// fails only the requests that depend on it.
    pub fn update_from_output(&mut self, mut scheduled: SchedulerOutput, output: StepOutput) -> EngineStats {
        let mut stats =
            EngineStats { computed_rows: scheduled.count_rows() as u64, steps: 1, ..EngineStats::default() };
        self.unpin_steps(scheduled.step);
        assert_eq!(output.samples.len(), scheduled.logits_consumers.len(), "one output per sampler task");
        for (consumer, result) in scheduled.logits_consumers.into_iter().zip(output.samples) {
            let is_token = matches!(result, SamplerOutput::Token(_));
            let is_used = self.apply_sampler_output(consumer, result, &mut scheduled.draft_rows);
            stats.sampled_tokens += u64::from(is_token && is_used);
        }
        // In reverse order, since only a leaf can be discarded.
        for draft in scheduled.draft_rows.into_iter().rev() {
            if draft.is_accepted {
                self.admission.record_allocations(draft.priority, draft.allocated_pages);
                if let KvCacheManager { tree, states: Some(states), .. } =
                    &mut self.caches[draft.prefix.model]
                {
                    states.mark_superseded(tree.get_parent(draft.prefix.node));
                }
                draft.prefix.release(&mut self.caches);
            } else {
                self.caches[draft.prefix.model].discard_node(draft.prefix.node);
                stats.computed_rows -= 1;
                stats.rejected_draft_rows += 1;
            }
        }
        for (model, requests) in scheduled.hidden_state_consumers.into_iter().enumerate() {
            let hidden_size = self.models[model].config.hidden_size;
            for (index, request) in requests.into_iter().enumerate() {
                self.apply_hidden_state(
                    request,
                    &output.hidden_states[model][index * hidden_size..][..hidden_size],
                );
            }
        }
        stats
    }

    /// Adds the requests that satisfy `is_selected` in priority order. It stops at the first one that runs
    /// out of pages, since later requests would compute only what that one evicts next.
    fn add_requests(
        &mut self,
        output: &mut SchedulerOutput,
        is_selected: impl Fn(&RequestState, &[KvCacheManager]) -> bool,
    ) -> Result<(), OutOfPages> {
        let count_allocations =
            |caches: &[KvCacheManager]| caches.iter().map(|cache| cache.allocation_count).sum::<usize>();
        let mut first_id = None;
        for (&id, request) in &mut self.requests {
            let first_id = *first_id.get_or_insert(id);
            if !output.has_capacity() {
                output.is_full = true;
                break;
            }
            if !request.is_scheduled && is_selected(&request.state, &self.caches) {
                let create_claim = if id == first_id { StateClaim::FirstRequest } else { StateClaim::Owner };
                let access = PageAccess {
                    step: output.step,
                    priority: id.priority,
                    first_priority: first_id.priority,
                    claim: create_claim(id.to_state_owner()),
                };
                let previous_allocations = count_allocations(&self.caches);
                let result = output.add_request(&mut self.caches, id, &mut request.state, access);
                self.admission
                    .record_allocations(id.priority, count_allocations(&self.caches) - previous_allocations);
                request.is_scheduled = result?;
            }
        }
        Ok(())
    }

    /// Determines who needs each recurrent state, including those of the rows in `output`.
    fn assign_state_owners(&mut self, output: &mut SchedulerOutput) {
        let Some(idle_sequences) = &self.idle_sequences else { return };
        let requests = self.requests.iter().map(|(&id, request)| (id, &*request.state));
        let demands = idle_sequences.list_demands(&self.caches, requests);
        for (model, (cache, batch)) in self.caches.iter_mut().zip(&mut output.batches).enumerate() {
            batch.state_planner.iter_mut().for_each(|planner| assign_owners(cache, planner, model, &demands));
        }
        self.admission.states.iter_mut().for_each(|states| states.record_usage(&self.caches, &demands));
    }

    /// Completes the hybrid models' batches, once `output` has all its rows.
    fn assign_state_slots(&mut self, output: &mut SchedulerOutput) {
        let Some(idle_count) = self.idle_sequences.as_ref().map(IdleSequences::count_sequences) else {
            return;
        };
        self.assign_state_owners(output);
        for (cache, batch) in self.caches.iter_mut().zip(&mut output.batches) {
            batch.state_planner.iter_mut().for_each(|planner| planner.assign_slots(cache, output.step));
            // Otherwise a long sweep would make every slot resident in host memory.
            if let KvCacheManager { states: Some(states), enable_prefix_caching: false, .. } = cache {
                states.limit_unowned(SPARE_SNAPSHOT_COUNT + idle_count);
            }
        }
    }

    /// Returns false for the sample of a rejected draft. Otherwise marks its `draft_rows` as accepted.
    fn apply_sampler_output(
        &mut self,
        consumer: LogitsConsumer,
        result: SamplerOutput,
        draft_rows: &mut [DraftRow],
    ) -> bool {
        match (consumer, result) {
            (LogitsConsumer::Sample { prefix, key, rows, is_draft }, result) => {
                let sample = if let SamplerOutput::Token(sample) = result { Some(sample) } else { None };
                let token = sample.as_ref().map(|sample| sample.token);
                let waiters =
                    self.caches[prefix.model].tree[prefix.node].samples.complete_entry(&key, sample);
                if is_draft && waiters.is_empty() {
                    prefix.release(&mut self.caches);
                    return false;
                }
                draft_rows.iter_mut().for_each(|draft| draft.is_accepted |= rows.contains(&draft.row));
                if let (Some(drafter), Some(token)) = (&mut self.drafter, token) {
                    drafter.record_sample(&self.caches, prefix, token);
                }
                for request in waiters {
                    if token.is_some() {
                        self.update_request(request, |_| {});
                    } else {
                        self.fail_request(request, EngineError::NotANumber);
                    }
                }
                prefix.release(&mut self.caches);
            }
            (LogitsConsumer::Logprob { request, .. }, SamplerOutput::Logprob(logprob)) => {
                self.update_request(request, |state| {
                    if let RequestState::Logprobs(state) = state {
                        state.logprobs.push(logprob);
                    }
                });
            }
            (LogitsConsumer::Logprob { request, .. }, _) => {
                self.fail_request(request, EngineError::NotANumber)
            }
        }
        true
    }

    fn apply_hidden_state(&mut self, request: RequestId, hidden_state: &[f32]) {
        if !hidden_state.iter().all(|value| value.is_finite()) {
            return self.fail_request(request, EngineError::NotANumber);
        }
        self.update_request(request, |state| {
            if let RequestState::HiddenState(state) = state {
                state.add_hidden_state(hidden_state);
            }
        });
    }

    /// Applies `update`, advances the request and removes it if it has finished. Ignores a request that was
    /// aborted while its step was in flight.
    fn update_request(&mut self, id: RequestId, update: impl FnOnce(&mut RequestState)) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        request.is_scheduled = false;
        update(&mut request.state);
        if request.state.send_ready_output(id, &mut self.caches, &self.models) {
            self.remove_request(id);
        }
    }

    fn remove_request(&mut self, id: RequestId) {
        let Some(request) = self.requests.remove(&id) else { return };
        let prefixes = request.state.get_prefixes();
        match self.retained_prefixes.get_mut(&id.priority.get_group()) {
            Some(retained) if request.retention == Retention::Group => {
                retained.extend(prefixes);
                if let (Some(sequences), RequestState::Generate(state)) =
                    (&mut self.idle_sequences, &*request.state)
                {
                    sequences.record_end(&self.caches, id.priority, state);
                }
            }
            _ => prefixes.iter().for_each(|prefix| prefix.release(&mut self.caches)),
        }
    }

    fn unpin_steps(&mut self, last_step: u64) {
        self.caches.iter_mut().for_each(|cache| cache.unpin_steps(last_step));
    }
}
