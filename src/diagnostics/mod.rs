//! Checks a device's results against the CPU backend's, and measures its speed, on models with random weights.

mod benchmark;
mod decoder;
mod determinism;
mod workload;

use std::time::Instant;

pub use self::benchmark::Measurement;
use self::workload::RandomTeam;
pub use crate::backend::conformance::Comparison;
use crate::backend::conformance::{Case, ConformanceRun, KernelSelection};
use crate::backend::cuda::{self, GemmCoverage, WeightExpansion};
use crate::backend::{Activation, CpuBackend, CudaBackend, Device, Isa};
use crate::config::Machine;
use crate::error::Error;
use crate::gguf::WeightType;
use crate::model::random_model::{RandomExperts, RandomModelConfig};

/// The checks of one machine's device. The CPU is compared with its own portable kernels.
#[derive(Clone, Copy)]
pub struct DeviceCheck {
    /// With a resolved device.
    machine: Machine,
}

impl DeviceCheck {
    pub fn new(machine: Machine) -> Result<Self, Error> {
        Ok(Self { machine: Machine { device: machine.device.resolve()?, ..machine } })
    }

    pub fn get_device(self) -> Device {
        self.machine.device
    }

    pub fn describe_device(self) -> Result<String, Error> {
        Ok(match self.machine.device {
            device @ Device::Cuda(ordinal) => {
                format!("{device}, {}", CudaBackend::open(ordinal)?.get_gpu_name())
            }
            _ => format!("the CPU ({}), not a GPU", self.machine.create_cpu_backend()?.isa().name()),
        })
    }

    /// Times the check that precedes every run on a GPU, here for a Q4_K_M file. Call it first, so that the time
    /// includes compilation. `None` for the CPU.
    pub fn time_self_check(self) -> Result<Option<Measurement>, Error> {
        let Device::Cuda(ordinal) = self.machine.device else { return Ok(None) };
        let start = Instant::now();
        let weight_types = vec![WeightType::Q4K, WeightType::Q6K];
        let selection = KernelSelection { weight_types, head_sizes: vec![128], ..KernelSelection::default() };
        let fingerprint = cuda::get_fingerprint(ordinal, &selection)?;
        let name = format!("self-check, fingerprint {fingerprint:016x}");
        Ok(Some(Measurement { name, value: 1000.0 * start.elapsed().as_secs_f64(), unit: "ms" }))
    }

    /// Every operation and weight type, for accuracy and for batch invariance.
    pub fn check_operations(self) -> Result<Vec<Comparison>, Error> {
        let portable = *Isa::available().last().expect("the portable kernels run anywhere");
        let (reference, cases) = (CpuBackend::with_isa(portable, 1)?, Case::list_all());
        let mut run = ConformanceRun::new(&reference);
        let Device::Cuda(ordinal) = self.machine.device else {
            let backend = self.machine.create_cpu_backend()?;
            run.check_operations(&backend, &cases)?;
            run.check_sampler(&backend)?;
            return Ok(run.comparisons);
        };
        let mut backend = CudaBackend::open(ordinal)?;
        backend.compile_cases(&cases)?;
        backend.set_weight_expansion(WeightExpansion::Resident);
        run.check_operations(&backend, &cases)?;
        run.check_sampler(&backend)?;
        let resident_count = run.comparisons.len();
        backend.set_weight_expansion(WeightExpansion::PerStep { scratch_bytes: 0 });
        run.check_operations(&backend, &[Case::Linear(WeightType::Q4K), Case::Gate(Activation::Silu)])?;
        run.comparisons[resident_count..]
            .iter_mut()
            .for_each(|comparison| comparison.name += ", expanded per step");
        // A row count without a verified algorithm is only slower, but a broken expansion would leave none.
        let GemmCoverage { verified_count, total_count } = backend.get_gemm_coverage();
        let name = format!("cuBLASLt gives the same bits for {verified_count} of {total_count} shapes");
        run.comparisons.push(Comparison::from_conditions(name, [verified_count > 0]));
        Ok(run.comparisons)
    }

    /// Runs a sample of the operations on our own GPU kernels, with none of cuBLASLt's. On the CPU it equals [`Self::check_operations`].
    pub fn check_own_kernels(self) -> Result<Vec<Comparison>, Error> {
        let Device::Cuda(ordinal) = self.machine.device else { return self.check_operations() };
        let (reference, cases) = (self.machine.create_cpu_backend()?, Case::list_representative());
        let (mut run, mut backend) = (ConformanceRun::new(&reference), CudaBackend::open(ordinal)?);
        backend.compile_cases(&cases)?;
        backend.set_weight_expansion(WeightExpansion::Resident);
        backend.disable_cublaslt();
        run.check_operations(&backend, &cases)?;
        run.check_sampler(&backend)?;
        Ok(run.comparisons)
    }

    /// Small decoders through the engine: against the CPU, with their layers split, and beside another prompt.
    pub fn check_decoder(self) -> Result<Vec<Comparison>, Error> {
        let [dense, experts, hybrid] = list_variants(RandomModelConfig::SMALL);
        // Backends round differently, so on nearly equal logits they would select different experts.
        let all_experts =
            experts.experts.map(|shape| RandomExperts { active_count: shape.expert_count, ..shape });
        let mut comparisons = Vec::new();
        for (model, weight_type) in [
            (dense, WeightType::F16),
            (dense, WeightType::Q8_0),
            (dense, WeightType::Q4K),
            (RandomModelConfig { experts: all_experts, ..experts }, WeightType::F16),
            (hybrid, WeightType::F16),
        ] {
            let team = RandomTeam::generate(RandomModelConfig { weight_type, ..model }, 1)?;
            comparisons.extend(add_model_name(model, decoder::compare_with_cpu(&team, self.machine)?));
        }
        for model in [dense, experts, hybrid] {
            let team = RandomTeam::generate(model, 1)?;
            comparisons.extend(add_model_name(model, decoder::check_invariance(&team, self.machine)?));
        }
        Ok(comparisons)
    }

    /// The same sweep with other batches, another cache size and an interruption.
    pub fn check_determinism(self) -> Result<Vec<Comparison>, Error> {
        // On a GPU, enough to fill the largest step.
        let (model, question_count, max_tokens) = if self.is_gpu() {
            (RandomModelConfig::MEDIUM, 24, 96)
        } else {
            (RandomModelConfig::SMALL, 2, 24)
        };
        let mut comparisons = Vec::new();
        for model in list_variants(model) {
            let team = RandomTeam::generate(model, max_tokens)?;
            comparisons.extend(add_model_name(
                model,
                determinism::check_sweeps(&team, self.machine, question_count)?,
            ));
        }
        Ok(comparisons)
    }

    /// On a GPU the model has the shape of Llama 3.1 8B, and its temporary file takes up to 9 GB.
    pub fn run_benchmark(self, weight_type: WeightType) -> Result<Vec<Measurement>, Error> {
        let (model, question_count, max_tokens) = if self.is_gpu() {
            (RandomModelConfig::LLAMA_8B, 40, 320)
        } else {
            (RandomModelConfig::SMALL, 1, 40)
        };
        let team = RandomTeam::generate(RandomModelConfig { weight_type, ..model }, max_tokens)?;
        benchmark::measure_speed(&team, self.machine, question_count)
    }

    fn is_gpu(self) -> bool {
        matches!(self.machine.device, Device::Cuda(_))
    }
}

/// `model`, and a mixture of experts and a hybrid of about its size.
fn list_variants(model: RandomModelConfig) -> [RandomModelConfig; 3] {
    let experts = Some(RandomExperts { expert_count: 8, active_count: 2 });
    [
        RandomModelConfig { name: "dense", ..model },
        RandomModelConfig {
            name: "experts",
            experts,
            intermediate_size: model.intermediate_size.min(2048),
            ..model
        },
        RandomModelConfig { name: "hybrid", is_hybrid: true, ..model },
    ]
}

fn add_model_name(
    model: RandomModelConfig,
    comparisons: impl IntoIterator<Item = Comparison>,
) -> impl Iterator<Item = Comparison> {
    let add_name = move |comparison: Comparison| Comparison {
        name: format!("{}: {}", model.name, comparison.name),
        ..comparison
    };
    comparisons.into_iter().map(add_name)
}
