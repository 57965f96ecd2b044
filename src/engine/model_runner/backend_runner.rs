//! The models on one type of backend, behind an interface without its associated types.

use std::ops::Range;

use super::LogitsRow;
use crate::backend::{
    Backend, Batch, BatchLimits, CacheCapacity, DeviceError, PendingSamples, SamplerRequest,
};
use crate::engine::ModelId;
use crate::model::{Decoder, LoadMonitor, ModelError, ModelFile};

/// Consecutive layers of a model, and the index of the backend that runs them.
#[derive(Clone, Debug)]
pub struct Stage {
    pub backend_index: usize,
    pub layers: Range<usize>,
}

/// Methods that take a model or a logits row panic unless this runner has that model.
pub trait BackendRunner: Send {
    fn is_asynchronous(&self) -> bool;

    /// `stages` cover the model's layers in order. Returns the step limits that all of their backends allow.
    fn load_model(
        &mut self,
        id: ModelId,
        file: &ModelFile,
        stages: &[Stage],
        capacity: CacheCapacity,
        monitor: &LoadMonitor,
    ) -> Result<BatchLimits, ModelError>;

    /// Runs a batch with at least one row, and returns its hidden states. It waits for the device only if there are any.
    fn forward(&mut self, model: ModelId, batch: &Batch) -> Result<Vec<f32>, DeviceError>;

    fn read_logits(&self, row: LogitsRow) -> Result<Vec<f32>, DeviceError>;

    /// The logits of all `requests` must be on the backend at `backend_index`.
    fn launch_sampler(
        &self,
        backend_index: usize,
        requests: &[SamplerRequest<LogitsRow>],
    ) -> Result<PendingSamples, DeviceError>;
}

pub fn create_backend_runner<B: Backend>(backends: Vec<B>) -> Box<dyn BackendRunner> {
    Box::new(TypedRunner { models: Vec::new(), backends })
}

struct TypedRunner<B: Backend> {
    /// By model id, each stage's backend index and decoder. Empty for another runner's model.
    models: Vec<Vec<(usize, Decoder<B>)>>,
    backends: Vec<B>,
}

impl<B: Backend> TypedRunner<B> {
    fn get_last_stage(&self, model: ModelId) -> &(usize, Decoder<B>) {
        self.models[model].last().expect("this runner has the model")
    }
}

impl<B: Backend> BackendRunner for TypedRunner<B> {
    fn is_asynchronous(&self) -> bool {
        B::IS_ASYNCHRONOUS
    }

    fn load_model(
        &mut self,
        id: ModelId,
        file: &ModelFile,
        stages: &[Stage],
        capacity: CacheCapacity,
        monitor: &LoadMonitor,
    ) -> Result<BatchLimits, ModelError> {
        self.models.resize_with(self.models.len().max(id + 1), Vec::new);
        for &Stage { backend_index, ref layers } in stages {
            let decoder = Decoder::load(
                &self.backends[backend_index],
                &file.gguf,
                &file.config,
                layers.clone(),
                capacity,
                monitor,
            )?;
            self.models[id].push((backend_index, decoder));
        }
        let limits =
            stages.iter().map(|stage| file.config.get_batch_limits(&self.backends[stage.backend_index]));
        Ok(limits.min_by_key(|limits| limits.max_rows).expect("a model has a stage"))
    }

    fn forward(&mut self, model: ModelId, batch: &Batch) -> Result<Vec<f32>, DeviceError> {
        let (mut previous, mut hidden_states) = (None, Vec::new());
        for (backend_index, decoder) in &mut self.models[model] {
            let backend = &self.backends[*backend_index];
            previous.map_or(Ok(()), |previous| decoder.receive_residual(backend, previous, batch))?;
            decoder.forward(backend, batch)?;
            hidden_states.extend(decoder.read_hidden_states(backend, batch)?);
            previous = Some((backend, &*decoder));
        }
        Ok(hidden_states)
    }

    fn read_logits(&self, row: LogitsRow) -> Result<Vec<f32>, DeviceError> {
        let (backend_index, decoder) = self.get_last_stage(row.model);
        self.backends[*backend_index].read_logits(decoder.get_logits(), row.index)
    }

    fn launch_sampler(
        &self,
        backend_index: usize,
        requests: &[SamplerRequest<LogitsRow>],
    ) -> Result<PendingSamples, DeviceError> {
        let locate_row = |row: &LogitsRow| (self.get_last_stage(row.model).1.get_logits(), row.index);
        self.backends[backend_index]
            .launch_sampler(&Vec::from_iter(requests.iter().map(|request| request.map_rows(locate_row))))
    }
}
