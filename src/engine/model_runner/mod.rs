//! Runs the local models on their devices, and samples where the logits are.

mod backend_runner;
mod interface;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rayon::prelude::*;

pub use self::backend_runner::{BackendRunner, Stage, create_backend_runner};
pub use self::interface::{LogitsRow, ModelInfo, ModelRunner, SamplerTask, StepOutput};
pub use crate::backend::SamplerOutput;
use crate::backend::{
    Batch, CacheCapacity, DeviceError, Isa, PendingSamples, SamplerOperation, SamplerRequest,
};
use crate::model::{LoadMonitor, ModelError, ModelFile};
use crate::tokenizer::Token;

/// The most sampler requests whose logits are on the host at once, when their rows are on several devices.
const HOST_SAMPLER_BATCH: usize = 64;

/// The backend that has a model's logits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LogitsLocation {
    runner_index: usize,
    backend_index: usize,
}

struct PendingStep {
    /// Complete except for the samples of `launches`.
    output: StepOutput,
    /// Each sampler launch, with the indices of its tasks.
    launches: Vec<(Vec<usize>, PendingSamples)>,
}

/// The [`ModelRunner`] for models on any mix of devices.
pub struct LocalRunner {
    pending_steps: VecDeque<PendingStep>,
    runners: Vec<Box<dyn BackendRunner>>,
    models: Vec<ModelInfo>,
    /// By model id.
    locations: Vec<LogitsLocation>,
    capacity: CacheCapacity,
}

impl LocalRunner {
    /// A runner without models, each of which will get a cache of `capacity`.
    pub fn new(runners: Vec<Box<dyn BackendRunner>>, capacity: CacheCapacity) -> Self {
        Self { pending_steps: VecDeque::new(), runners, models: Vec::new(), locations: Vec::new(), capacity }
    }

    /// A runner with all of `files` on one backend.
    #[cfg(any(test, feature = "internals"))]
    pub fn load_on_backend(
        backend: impl crate::backend::Backend,
        files: &[ModelFile],
        capacity: CacheCapacity,
    ) -> Result<Self, ModelError> {
        let mut runner = Self::new(vec![create_backend_runner(vec![backend])], capacity);
        for file in files {
            let stage = Stage { backend_index: 0, layers: file.config.get_all_layers() };
            runner.load_model(file, 0, &[stage], &LoadMonitor::default())?;
        }
        Ok(runner)
    }

    /// Loads the model with the next id on the backends of one runner.
    pub fn load_model(
        &mut self,
        file: &ModelFile,
        runner_index: usize,
        stages: &[Stage],
        monitor: &LoadMonitor,
    ) -> Result<(), ModelError> {
        let limits =
            self.runners[runner_index].load_model(self.models.len(), file, stages, self.capacity, monitor)?;
        let (tokenizer, usable_token_count) = (Arc::clone(&file.tokenizer), file.count_usable_tokens());
        let stop_tokens =
            (0..usable_token_count as Token).filter(|&token| tokenizer.is_control_token(token)).collect();
        self.models.push(ModelInfo {
            config: file.config.clone(),
            tokenizer,
            usable_token_count,
            stop_tokens,
            limits,
        });
        self.locations
            .push(LogitsLocation { runner_index, backend_index: stages[stages.len() - 1].backend_index });
        Ok(())
    }

    fn build_request<'a>(&'a self, task: &'a SamplerTask) -> SamplerRequest<'a, LogitsRow> {
        let (rows, operation) = match *task {
            SamplerTask::Sample { ref rows, pooling, sampling, rng_key } => {
                (rows.clone(), SamplerOperation::Sample { pooling, sampling, rng_key })
            }
            SamplerTask::Logprob { row, ref token } => {
                let tokens =
                    if token.is_some() { token.as_slice() } else { &self.models[row.model].stop_tokens };
                (vec![row], SamplerOperation::Logprob { tokens })
            }
        };
        let vocab_size = rows.iter().map(|row| self.models[row.model].usable_token_count).min().unwrap_or(0);
        SamplerRequest { rows, vocab_size, operation }
    }

    /// `None` if the rows are on several backends.
    fn locate_request(&self, request: &SamplerRequest<LogitsRow>) -> Option<LogitsLocation> {
        let location = self.locations[request.rows[0].model];
        request.rows.iter().all(|row| self.locations[row.model] == location).then_some(location)
    }

    /// Copies the logits to the host, so it waits for the devices.
    fn sample_on_host(&self, requests: &[SamplerRequest<LogitsRow>]) -> Result<PendingSamples, DeviceError> {
        let (isa, mut outputs) = (Isa::available()[0], Vec::new());
        let read_rows = |request: &SamplerRequest<LogitsRow>| {
            let rows = request
                .rows
                .iter()
                .map(|&row| self.runners[self.locations[row.model].runner_index].read_logits(row));
            rows.collect::<Result<Vec<_>, _>>()
        };
        for requests in requests.chunks(HOST_SAMPLER_BATCH) {
            let logits = requests.iter().map(read_rows).collect::<Result<Vec<_>, _>>()?;
            outputs.par_extend(requests.par_iter().zip(logits).map(
                |(&SamplerRequest { vocab_size, operation, .. }, rows)| {
                    SamplerRequest { rows, vocab_size, operation }.compute_on_host(isa)
                },
            ));
        }
        Ok(Box::new(|| Ok(outputs)))
    }
}

impl ModelRunner for LocalRunner {
    fn get_models(&self) -> &[ModelInfo] {
        &self.models
    }

    fn get_max_steps_in_flight(&self) -> usize {
        1 + usize::from(
            self.locations.iter().any(|location| self.runners[location.runner_index].is_asynchronous()),
        )
    }

    fn launch_step(&mut self, batches: &[Batch], tasks: &[SamplerTask]) -> Result<(), DeviceError> {
        let mut output = StepOutput {
            samples: vec![SamplerOutput::NonFinite; tasks.len()],
            hidden_states: vec![Vec::new(); batches.len()],
        };
        // GPUs go first, so that they compute while the CPU does.
        let mut models = Vec::from_iter((0..batches.len()).filter(|&model| !batches[model].rows.is_empty()));
        models.sort_by_key(|&model| !self.runners[self.locations[model].runner_index].is_asynchronous());
        let mut groups = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for model in models {
            // Even without tasks, so that `wait_for_step` waits for this model.
            groups.entry(Some(self.locations[model])).or_default();
            output.hidden_states[model] =
                self.runners[self.locations[model].runner_index].forward(model, &batches[model])?;
        }

        for (index, request) in tasks.iter().map(|task| self.build_request(task)).enumerate() {
            groups.entry(self.locate_request(&request)).or_default().extend([(index, request)]);
        }
        let launches = groups.into_iter().map(|(location, (indices, requests))| {
            let pending = match location {
                Some(LogitsLocation { runner_index, backend_index }) => {
                    self.runners[runner_index].launch_sampler(backend_index, &requests)?
                }
                None => self.sample_on_host(&requests)?,
            };
            Ok((indices, pending))
        });
        let launches = launches.collect::<Result<_, DeviceError>>()?;
        self.pending_steps.push_back(PendingStep { output, launches });
        Ok(())
    }

    fn wait_for_step(&mut self) -> Result<StepOutput, DeviceError> {
        let PendingStep { mut output, launches } =
            self.pending_steps.pop_front().expect("a step has been launched");
        for (indices, wait_for_samples) in launches {
            indices
                .into_iter()
                .zip(wait_for_samples()?)
                .for_each(|(index, sample)| output.samples[index] = sample);
        }
        Ok(output)
    }
}
