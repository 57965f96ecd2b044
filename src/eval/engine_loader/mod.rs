//! Opens a machine's devices, loads the models on them, and starts the engine.

mod progress;

use std::collections::BTreeSet;

use self::progress::load_with_progress;
use super::memory_plan::{MemoryPlan, Placement, plan_memory};
use super::observer::notify_observer;
use super::{EvalSetup, Observer, Status};
use crate::backend::cuda::{self, WeightExpansion};
use crate::backend::{CpuBackend, CudaBackend, Device, DeviceError, DeviceMemory, Host};
use crate::config::Machine;
use crate::engine::{Engine, EngineConfig, LocalRunner, Stage, create_backend_runner};
use crate::error::Error;
use crate::model::{LoadMonitor, ModelFile};
use crate::remote::{ModelRouter, RemoteModels};

/// The indices of the two backend types in a [`LocalRunner`].
const CPU_RUNNER: usize = 0;
const CUDA_RUNNER: usize = 1;

/// The device properties that affect generated tokens, as recorded in `run.json`.
pub struct DeviceIdentity {
    /// The kind of device that all models run on, or else one kind per model.
    pub kinds: String,
    /// The self-check fingerprint of each model on a GPU, if there is any.
    pub gpu_fingerprint: Option<String>,
}

impl Machine {
    /// `sequence_lengths` are the token counts of the largest request's sequences, which must fit in the KV
    /// cache at the same time.
    pub(crate) fn plan_memory(
        self,
        setup: &EvalSetup,
        sequence_lengths: &[usize],
    ) -> Result<MemoryPlan, Error> {
        let open_device = |device: Device| -> Result<Option<Box<dyn DeviceMemory>>, Error> {
            Ok(match device.resolve() {
                Ok(Device::Cuda(ordinal)) => Some(Box::new(CudaBackend::open(ordinal)?)),
                Ok(_) => Some(Box::new(Host)),
                Err(_) => None,
            })
        };
        plan_memory(
            &setup.models.files,
            &self.resolve_devices(setup)?,
            sequence_lengths,
            self.cache_mb,
            &open_device,
        )
    }

    /// Runs the self-check of each model's GPU.
    pub(super) fn identify_devices(self, setup: &EvalSetup) -> Result<DeviceIdentity, Error> {
        let (devices, mut fingerprints) = (self.resolve_devices(setup)?, Vec::new());
        for (file, &device) in setup.models.files.iter().zip(&devices) {
            fingerprints.extend(check_gpus(file, [device])?.map(|fingerprint| format!("{fingerprint:016x}")));
        }
        let gpu_fingerprint = (!fingerprints.is_empty()).then(|| fingerprints.join(","));
        Ok(DeviceIdentity {
            kinds: format_device_kinds(&devices, setup.models.remote_specs.len()),
            gpu_fingerprint,
        })
    }

    pub(crate) fn create_cpu_backend(self) -> Result<CpuBackend, Error> {
        Ok(CpuBackend::new(self.resolve_thread_count())?)
    }

    /// Loads the local models, and validates the remote ones.
    pub(super) fn start_engine(
        self,
        setup: &EvalSetup,
        plan: &MemoryPlan,
        config: EngineConfig,
        observer: &dyn Observer,
    ) -> Result<ModelRouter, Error> {
        // Before the weights load, so that a missing API key is reported at once.
        let remote_models = RemoteModels::new(&setup.models.remote_specs)?;
        let router =
            ModelRouter::new(self.load_engine_observed(setup, plan, config, observer)?, remote_models);
        validate_servers(&router, plan.max_context_length, observer)?;
        Ok(router)
    }

    /// Loads the local models and starts an engine for them.
    pub(crate) fn load_engine(
        self,
        setup: &EvalSetup,
        plan: &MemoryPlan,
        config: EngineConfig,
    ) -> Result<Engine, Error> {
        self.load_engine_observed(setup, plan, config, &())
    }

    fn load_engine_observed(
        self,
        setup: &EvalSetup,
        plan: &MemoryPlan,
        config: EngineConfig,
        observer: &dyn Observer,
    ) -> Result<Engine, Error> {
        let files = &setup.models.files;
        let load_runner = |monitor: &LoadMonitor| self.load_runner(files, plan, monitor);
        let runner = load_with_progress(files, &*setup.progress, observer, load_runner)?;
        Ok(Engine::start(Box::new(runner), plan.kv_cache, config)?)
    }

    fn load_runner(
        self,
        files: &[ModelFile],
        plan: &MemoryPlan,
        monitor: &LoadMonitor,
    ) -> Result<LocalRunner, Error> {
        let ordinals = BTreeSet::from_iter(
            plan.placements.iter().flatten().filter_map(|placement| placement.device.get_gpu_ordinal()),
        );
        let open_gpu = |&ordinal: &usize| {
            let mut backend = CudaBackend::open(ordinal)?;
            if plan.expanded_devices.contains(&Device::Cuda(ordinal)) {
                backend.set_weight_expansion(WeightExpansion::Resident);
            }
            Ok(backend)
        };
        let gpus = ordinals.iter().map(open_gpu).collect::<Result<_, DeviceError>>()?;
        let runners = vec![
            create_backend_runner(vec![self.create_cpu_backend()?]),
            create_backend_runner::<CudaBackend>(gpus),
        ];
        let mut runner = LocalRunner::new(runners, plan.kv_cache.capacity);

        for (file, placements) in files.iter().zip(&plan.placements) {
            let is_on_gpu = check_gpus(file, placements.iter().map(|placement| placement.device))?.is_some();
            let create_stage = |Placement { device, layers }: &Placement| Stage {
                backend_index: device
                    .get_gpu_ordinal()
                    .map_or(0, |ordinal| ordinals.range(..ordinal).count()),
                layers: layers.clone(),
            };
            runner.load_model(
                file,
                if is_on_gpu { CUDA_RUNNER } else { CPU_RUNNER },
                &Vec::from_iter(placements.iter().map(create_stage)),
                monitor,
            )?;
        }
        Ok(runner)
    }

    /// Returns the device of each local model, indexed by model id.
    fn resolve_devices(self, setup: &EvalSetup) -> Result<Vec<Device>, Error> {
        setup.models.devices.iter().map(|device| Ok(device.unwrap_or(self.device).resolve()?)).collect()
    }
}

/// Blocks on [`ModelRouter::validate_remote_models`]. `observer` receives the warnings, and can interrupt it.
pub(super) fn validate_servers(
    router: &ModelRouter,
    max_sequence_length: usize,
    observer: &dyn Observer,
) -> Result<(), Error> {
    let on_progress = || notify_observer(observer, router, Status::default());
    Ok(router.engine().block_on(router.validate_remote_models(max_sequence_length), on_progress)??)
}

/// Runs the self-check for the kernels of `file` on each GPU among `devices`, and returns their common fingerprint.
fn check_gpus(
    file: &ModelFile,
    devices: impl IntoIterator<Item = Device>,
) -> Result<Option<u64>, DeviceError> {
    let mut first_result = None;
    for second in devices.into_iter().filter_map(Device::get_gpu_ordinal) {
        let fingerprint = cuda::get_fingerprint(second, &file.kernels)?;
        let (first, expected) = *first_result.get_or_insert((second, fingerprint));
        if fingerprint != expected {
            return Err(DeviceError::MixedGpus { first, second });
        }
    }
    Ok(first_result.map(|(_, fingerprint)| fingerprint))
}

fn format_device_kinds(devices: &[Device], remote_model_count: usize) -> String {
    let kinds = devices.iter().map(|device| device.get_kind_name());
    let kinds = Vec::from_iter(kinds.chain(std::iter::repeat_n("server", remote_model_count)));
    if kinds.iter().all(|&kind| kind == kinds[0]) { kinds[0].into() } else { kinds.join(",") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_kinds_omit_ordinals() {
        assert_eq!(format_device_kinds(&[Device::Cuda(0), Device::Cuda(3)], 0), "cuda");
    }

    #[test]
    fn mixed_device_kinds_are_listed_per_model() {
        assert_eq!(format_device_kinds(&[Device::Cuda(2), Device::Cpu], 1), "cuda,cpu,server");
    }
}
