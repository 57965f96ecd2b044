//! The CUDA backend: f16 tensor-core kernels that NVRTC compiles at run time, and cuBLASLt for large matrix products.
//!
//! Only `nvidia/` needs the `cuda` feature. Everything else also runs on the emulator, in tests.

mod attention;
mod delta_rule;
mod driver;
#[cfg(test)]
mod emulator;
mod experts;
mod linear;
mod linear_loader;
mod metadata;
mod modules;
#[cfg_attr(feature = "cuda", path = "nvidia/mod.rs")]
#[cfg_attr(not(feature = "cuda"), path = "nvidia/disabled.rs")]
mod nvidia;
mod operations;
mod packing;
mod sampler;
mod self_check;
mod step;
mod tensor;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, PoisonError};

use self::driver::Driver;
pub use self::linear_loader::{GemmCoverage, WeightExpansion};
use self::modules::{Kernels, ModuleCache, ModuleKind};
pub use self::nvidia::validate_gpu;
use self::sampler::SamplerBuffers;
pub use self::self_check::get_fingerprint;
use super::{BatchLimits, DeviceError, DeviceMemory, LinearSpec, MemoryEstimate, MemoryInfo};

/// The kernels' code, cuBLASLt's workspace, graphs, page tables and the sampler's buffers.
const RESERVED_BYTES: usize = 640 << 20;

/// One stream on one GPU.
pub struct CudaBackend {
    driver: Arc<dyn Driver>,
    modules: ModuleCache,
    sampler: Mutex<SamplerBuffers>,
    limits: BatchLimits,
    expansion: WeightExpansion,
    uses_cublaslt: bool,
    gemm_coverage: Mutex<GemmCoverage>,
}

impl CudaBackend {
    pub fn open(ordinal: usize) -> Result<Self, DeviceError> {
        Ok(Self::from_driver(nvidia::open_gpu(ordinal)?))
    }

    fn from_driver(driver: Arc<dyn Driver>) -> Self {
        // Larger steps amortize more, but their buffers take memory from the KV cache.
        let max_rows = match driver.get_properties().total_bytes >> 30 {
            ..20 => 512,
            20..38 => 1024,
            _ => 2048,
        };
        let limits = BatchLimits {
            target_rows: max_rows,
            max_rows,
            max_logits: max_rows << 17,
            max_draft_step_rows: 32,
        };
        Self {
            driver,
            modules: ModuleCache::default(),
            sampler: Mutex::default(),
            limits,
            expansion: WeightExpansion::PER_STEP,
            uses_cublaslt: true,
            gemm_coverage: Mutex::default(),
        }
    }

    /// Applies to the weights that are loaded afterwards.
    pub fn set_weight_expansion(&mut self, expansion: WeightExpansion) {
        self.expansion = expansion;
    }

    /// Multiplies the weights that are loaded afterwards with the packed route alone.
    pub fn disable_cublaslt(&mut self) {
        self.uses_cublaslt = false;
    }

    pub fn get_gemm_coverage(&self) -> GemmCoverage {
        *self.gemm_coverage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get_gpu_name(&self) -> &str {
        &self.driver.get_properties().name
    }

    fn load_kernels(&self, kind: ModuleKind) -> Result<Arc<Kernels>, DeviceError> {
        self.modules.load(&*self.driver, kind)
    }
}

impl DeviceMemory for CudaBackend {
    fn get_limits(&self) -> BatchLimits {
        self.limits
    }

    /// The KV cache is allocated at once, so a tenth of the spare memory stays free for other programs.
    fn get_memory_info(&self) -> Result<MemoryInfo, DeviceError> {
        let available_bytes = self.driver.get_free_bytes()?;
        Ok(MemoryInfo {
            available_bytes,
            reserved_bytes: RESERVED_BYTES,
            default_cache_share: 0.9,
            max_cache_share: 0.9,
        })
    }

    fn estimate_memory(&self, linears: &[LinearSpec]) -> MemoryEstimate {
        linear_loader::estimate_memory(linears, self.limits.max_rows)
    }
}
