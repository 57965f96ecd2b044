//! The handle through which any thread submits requests to the engine thread.

use std::sync::Arc;

use super::engine_thread::EngineThread;
use super::kv_cache::KvCacheManager;
use super::model_runner::{ModelInfo, ModelRunner};
use super::request_group::RequestOwner;
use super::request_state::{GenerateState, HiddenStateMean, LogprobState, RequestState};
use super::response::{ResponseSender, create_response_channel};
use super::scheduler::Scheduler;
use super::shared_state::SharedState;
use super::validation::RequestValidator;
use super::{
    EngineConfig, EngineError, EngineStats, GenerateOutput, GenerateRequest, KvCacheConfig, OutputMode,
    RequestId, ResponseStream, Sequence,
};
use crate::tokenizer::Token;

/// A `Send + Sync` handle to an engine thread. Dropping the last clone stops the thread and unloads the models.
#[derive(Clone)]
pub struct Engine(Arc<EngineInner>);

struct EngineInner {
    models: Arc<[ModelInfo]>,
    kv_cache: KvCacheConfig,
    thread: EngineThread,
}

impl Engine {
    /// Moves `runner` to a new thread. `kv_cache` describes the cache that `runner` has allocated.
    pub fn start(
        runner: Box<dyn ModelRunner>,
        kv_cache: KvCacheConfig,
        config: EngineConfig,
    ) -> Result<Self, EngineError> {
        let models: Arc<[ModelInfo]> = runner.get_models().into();
        let scheduler =
            Scheduler::new(Arc::clone(&models), kv_cache.capacity, runner.get_max_steps_in_flight(), config);
        let thread = EngineThread::spawn(runner, SharedState::new(scheduler))?;
        Ok(Self(Arc::new(EngineInner { models, kv_cache, thread })))
    }

    pub fn get_models(&self) -> &[ModelInfo] {
        &self.0.models
    }

    /// Whether the KV cache can contain sequences of these `lengths` at the same time.
    pub fn can_fit(&self, lengths: &[usize]) -> bool {
        self.check_capacity(lengths).is_ok()
    }

    /// Like [`Self::can_fit`], with an error that gives the required size.
    pub fn check_capacity(&self, lengths: &[usize]) -> Result<(), EngineError> {
        self.0.kv_cache.check_capacity(lengths)
    }

    /// The KV cache capacity of each model, in pages.
    pub fn get_page_count(&self) -> usize {
        self.0.kv_cache.capacity.page_count
    }

    /// By model, the numbers of referenced and of allocated pages. Empty if the engine has stopped.
    pub fn count_used_pages(&self) -> Vec<(usize, usize)> {
        let state = self.get_shared_state().lock();
        state
            .scheduler
            .iter()
            .flat_map(|scheduler| &scheduler.caches)
            .map(KvCacheManager::count_used_pages)
            .collect()
    }

    /// The work of all completed steps, for all callers.
    pub fn get_stats(&self) -> EngineStats {
        self.get_shared_state().lock().stats
    }

    /// The error that every request returns after a device failure or a panic has stopped the engine.
    pub fn get_failure(&self) -> Option<EngineError> {
        self.get_shared_state().lock().get_scheduler().err()
    }

    /// No group is admitted while `is_open` returns false. The engine thread calls it whenever a caller of
    /// [`Self::block_on`] blocks, with the shared state locked, so it must not use the engine.
    pub fn set_admission_gate(&self, is_open: impl Fn() -> bool + Send + 'static) {
        self.get_shared_state().lock().admission_gate = Box::new(is_open);
    }

    /// Validates and queues a generate request.
    pub fn submit_request(
        &self,
        owner: RequestOwner,
        request: GenerateRequest,
        output_mode: OutputMode,
    ) -> Result<ResponseStream<GenerateOutput>, EngineError> {
        self.create_validator().validate_generate(request)?;
        self.add_request(owner, output_mode, |caches, sender| {
            RequestState::Generate(GenerateState::new(caches, request, sender))
        })
    }

    /// Ends a pending request with [`EngineError::Interrupted`]. No later step is scheduled for it.
    pub fn abort_request(&self, request_id: RequestId) {
        // A stopped engine has no pending requests.
        let _ = self.get_shared_state().update_scheduler(|scheduler| {
            scheduler.fail_request(request_id, EngineError::Interrupted);
        });
    }

    pub(super) fn submit_logprobs(
        &self,
        owner: RequestOwner,
        sequence: Sequence,
        tokens: &[Token],
        include_stop: bool,
    ) -> Result<ResponseStream<Vec<f32>>, EngineError> {
        self.create_validator().validate_extension(sequence, tokens)?;
        self.add_request(owner, OutputMode::Final, |caches, sender| {
            RequestState::Logprobs(LogprobState::new(caches, sequence, tokens, include_stop, sender))
        })
    }

    pub(super) fn submit_hidden_state(
        &self,
        owner: RequestOwner,
        sequence: Sequence,
        tokens: &[Token],
    ) -> Result<ResponseStream<Vec<f32>>, EngineError> {
        if tokens.is_empty() {
            return Err(EngineError::EmptyArgument("tokens"));
        }
        self.create_validator().validate_extension(sequence, tokens)?;
        self.add_request(owner, OutputMode::Final, |caches, sender| {
            RequestState::HiddenState(HiddenStateMean::new(caches, sequence, tokens, sender))
        })
    }

    pub(super) fn get_shared_state(&self) -> &SharedState {
        &self.0.thread.shared
    }

    fn create_validator(&self) -> RequestValidator<'_> {
        RequestValidator { models: &self.0.models, kv_cache: self.0.kv_cache }
    }

    fn add_request<T>(
        &self,
        owner: RequestOwner,
        output_mode: OutputMode,
        create_state: impl FnOnce(&mut [KvCacheManager], ResponseSender<T>) -> RequestState,
    ) -> Result<ResponseStream<T>, EngineError> {
        let (sender, receiver) = create_response_channel(output_mode);
        let request_id = self.get_shared_state().update_scheduler(|scheduler| {
            let state = create_state(&mut scheduler.caches, sender);
            scheduler.add_request(owner.priority, owner.retention, state)
        })?;
        Ok(ResponseStream::new(self.clone(), request_id, receiver))
    }
}
