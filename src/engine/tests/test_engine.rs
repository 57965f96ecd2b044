//! Starts engines on the fixture models, behind a runner that can change limits and inject faults.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::LazyLock;

use crate::backend::{Batch, BatchLimits, CacheCapacity, CpuBackend, DeviceError, Isa, PAGE_TOKENS};
use crate::engine::{
    Engine, EngineConfig, KvCacheConfig, LocalRunner, ModelId, ModelInfo, ModelRunner, SamplerTask,
    StepOutput,
};
use crate::gguf::test_support::get_fixture_directory;
use crate::model::ModelFile;

/// Large enough that no test evicts a page.
pub const LARGE_PAGE_COUNT: usize = 4096;

/// A repeated task is computed again, and its earlier tokens are then predicted.
pub const UNCACHED_DRAFTS: EngineConfig = EngineConfig { enable_drafts: true, ..EngineConfig::SWEEP };

pub const HYBRID_MODEL: ModelId = 2;

/// Llama's full attention, Gemma's sliding windows and experts, and Qwen3.5's linear attention, with one vocabulary.
pub static MODEL_FILES: LazyLock<[ModelFile; 3]> = LazyLock::new(|| {
    ["llama3", "gemma4-moe", "qwen35"]
        .map(|name| ModelFile::open(&get_fixture_directory(name).join("model.gguf")).unwrap())
});

/// A step that has been computed, before the engine receives its output.
pub struct LaunchedStep<'a> {
    pub batches: &'a [Batch<'a>],
    pub tasks: &'a [SamplerTask],
    pub output: &'a mut StepOutput,
    /// Whether an earlier step is still in flight.
    pub is_overlapped: bool,
}

pub struct TestEngineOptions {
    pub isa: Isa,
    pub thread_count: usize,
    pub page_count: usize,
    /// If it is 0, the engine does not have [`HYBRID_MODEL`].
    pub state_count: usize,
    pub config: EngineConfig,
    /// Replaces the CPU's row and logit row limits, and its target row count.
    pub max_rows: Option<usize>,
    pub max_steps_in_flight: usize,
    /// Replaces the CPU's value, which depends on its instruction set.
    pub max_draft_step_rows: usize,
}

struct TestRunner<F> {
    inner: LocalRunner,
    models: Vec<ModelInfo>,
    max_steps_in_flight: usize,
    outputs: VecDeque<StepOutput>,
    on_step: F,
}

impl Default for TestEngineOptions {
    fn default() -> Self {
        Self {
            isa: Isa::available()[0],
            thread_count: 1,
            page_count: LARGE_PAGE_COUNT,
            state_count: 0,
            config: EngineConfig::SWEEP,
            max_rows: None,
            max_steps_in_flight: 1,
            max_draft_step_rows: 32,
        }
    }
}

impl TestEngineOptions {
    pub fn start(self) -> Engine {
        self.start_with_hook(|_| Ok(()))
    }

    /// `on_step` runs on the engine thread at each launch.
    pub fn start_with_hook(
        self,
        on_step: impl FnMut(LaunchedStep) -> Result<(), DeviceError> + Send + 'static,
    ) -> Engine {
        let cpu = CpuBackend::with_isa(self.isa, self.thread_count).unwrap();
        let files = if self.state_count > 0 { &MODEL_FILES[..] } else { &MODEL_FILES[..HYBRID_MODEL] };
        let capacity = CacheCapacity { page_count: self.page_count, state_count: self.state_count };
        let inner = LocalRunner::load_on_backend(cpu, files, capacity).unwrap();
        let mut models = inner.get_models().to_vec();
        for model in &mut models {
            model.limits.max_draft_step_rows = self.max_draft_step_rows;
            if let Some(max_rows) = self.max_rows {
                let max_logits = max_rows * model.config.vocab_size;
                model.limits = BatchLimits { target_rows: max_rows, max_rows, max_logits, ..model.limits };
            }
        }
        let kv_cache = KvCacheConfig::new(capacity, files.iter().map(|file| &file.config));
        let runner = TestRunner {
            inner,
            models,
            max_steps_in_flight: self.max_steps_in_flight,
            outputs: VecDeque::new(),
            on_step,
        };
        Engine::start(Box::new(runner), kv_cache, self.config).unwrap()
    }
}

impl<F: FnMut(LaunchedStep) -> Result<(), DeviceError> + Send> ModelRunner for TestRunner<F> {
    fn get_models(&self) -> &[ModelInfo] {
        &self.models
    }

    fn get_max_steps_in_flight(&self) -> usize {
        self.max_steps_in_flight
    }

    fn launch_step(&mut self, batches: &[Batch], tasks: &[SamplerTask]) -> Result<(), DeviceError> {
        assert!(self.outputs.len() < self.max_steps_in_flight);
        for (batch, model) in batches.iter().zip(&self.models) {
            assert!(batch.rows.len() <= model.limits.max_rows);
            assert!(batch.logit_rows.len() * model.config.vocab_size <= model.limits.max_logits);
        }
        self.inner.launch_step(batches, tasks)?;
        let mut output = self.inner.wait_for_step()?;
        (self.on_step)(LaunchedStep {
            batches,
            tasks,
            output: &mut output,
            is_overlapped: !self.outputs.is_empty(),
        })?;
        self.outputs.push_back(output);
        Ok(())
    }

    fn wait_for_step(&mut self) -> Result<StepOutput, DeviceError> {
        Ok(self.outputs.pop_front().expect("a step is in flight"))
    }
}

pub fn start_default_engine() -> Engine {
    TestEngineOptions::default().start()
}

/// Runs `future` to completion, and asserts that it has released every page.
pub fn run_to_completion<T>(engine: &Engine, future: impl Future<Output = T>) -> T {
    let output = engine.block_on(future, || ControlFlow::Continue(())).unwrap();
    assert_no_leaks(engine);
    output
}

/// Asserts that no page is referenced, and that only nodes with a cached slot and their snapshots remain.
pub fn assert_no_leaks(engine: &Engine) {
    let usages: Vec<_> = (0..engine.get_models().len()).map(|model| get_cache_usage(engine, model)).collect();
    for usage in usages {
        assert_eq!(usage.referenced_pages, 0);
        assert!(usage.node_count <= usage.allocated_pages * PAGE_TOKENS, "{usage:?}");
        assert!(usage.snapshot_count <= usage.node_count, "{usage:?}");
    }
}

#[derive(Debug)]
pub struct CacheUsage {
    pub referenced_pages: usize,
    pub allocated_pages: usize,
    pub node_count: usize,
    pub snapshot_count: usize,
}

pub fn get_cache_usage(engine: &Engine, model: usize) -> CacheUsage {
    let mut state = engine.get_shared_state().lock();
    let cache = &state.get_scheduler().unwrap().caches[model];
    let (referenced_pages, allocated_pages) = cache.count_used_pages();
    let snapshot_count = cache.states.as_ref().map_or(0, |states| states.iter_owners().count());
    CacheUsage { referenced_pages, allocated_pages, node_count: cache.tree.count_nodes(), snapshot_count }
}
