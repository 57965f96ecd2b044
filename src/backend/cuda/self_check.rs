//! The check that a GPU passes before it runs a model, and the fingerprint of the bits that it computed there.

use std::sync::{Mutex, PoisonError};

use super::CudaBackend;
use super::modules::ModuleKind;
use super::packing::PackedFormat;
use crate::backend::conformance::{Case, ConformanceRun, DeltaRuleCase, KernelSelection};
use crate::backend::{CpuBackend, DeviceError, Isa};

/// Checks the selected kernels on a GPU, once per process, and returns the fingerprint of their results.
pub fn get_fingerprint(ordinal: usize, selection: &KernelSelection) -> Result<u64, DeviceError> {
    static FINGERPRINTS: Mutex<Vec<(usize, KernelSelection, u64)>> = Mutex::new(Vec::new());
    let mut fingerprints = FINGERPRINTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(.., fingerprint)) =
        fingerprints.iter().find(|entry| (entry.0, &entry.1) == (ordinal, selection))
    {
        return Ok(fingerprint);
    }
    let fingerprint = CudaBackend::open(ordinal)?.run_self_check(&selection.list_cases())?;
    fingerprints.push((ordinal, selection.clone(), fingerprint));
    Ok(fingerprint)
}

impl CudaBackend {
    /// Compares each operation with the CPU backend and across batch sizes. The error names the first that fails.
    pub(super) fn run_self_check(&self, cases: &[Case]) -> Result<u64, DeviceError> {
        self.compile_cases(cases)?;
        let reference = CpuBackend::with_isa(Isa::available()[0], 1)
            .map_err(|error| DeviceError::Failed(error.to_string()))?;
        let mut run = ConformanceRun::new(&reference);
        run.check_operations(self, cases)?;
        run.check_sampler(self)?;
        match run.comparisons.iter().find(|comparison| !comparison.is_passing()) {
            None => Ok(run.get_fingerprint()),
            Some(failure) => Err(DeviceError::SelfCheckFailed {
                device: self.get_gpu_name().into(),
                operation: failure.name.clone(),
                error: failure.error,
                tolerance: failure.tolerance,
            }),
        }
    }

    /// Compiles in parallel the modules that `cases` and the sampler would otherwise compile one by one.
    pub fn compile_cases(&self, cases: &[Case]) -> Result<(), DeviceError> {
        self.modules.load_in_parallel(&*self.driver, list_modules(cases))
    }
}

pub(super) fn list_modules(cases: &[Case]) -> Vec<ModuleKind> {
    let mut modules = vec![ModuleKind::Sampler, ModuleKind::Elementwise];
    for &case in cases {
        let required: &[ModuleKind] = match case {
            Case::Linear(weight_type) => &[ModuleKind::Linear(PackedFormat::from_weight_type(weight_type))],
            Case::Attention(case) => &[ModuleKind::Attention { head_size: case.head_size }],
            Case::Experts(case) => {
                &[ModuleKind::Routing, ModuleKind::Experts(PackedFormat::from_weight_type(case.weight_type))]
            }
            Case::DeltaRule(DeltaRuleCase { head_size, convolution_width }) => {
                &[ModuleKind::DeltaRule { head_size, convolution_width }]
            }
            _ => &[],
        };
        for module in required {
            if !modules.contains(module) {
                modules.push(*module);
            }
        }
    }
    modules
}
