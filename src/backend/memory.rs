//! How much memory a device has, and how much a model needs on it.

use super::{BatchLimits, DeviceError, ExpertShape, LinearSpec};

/// A device's memory, and the policy for dividing it.
#[derive(Clone, Copy, Debug)]
pub struct MemoryInfo {
    pub available_bytes: usize,
    /// What the process needs on the device whichever models it loads.
    pub reserved_bytes: usize,
    /// The fraction of the memory left by the models that the KV cache takes by default.
    pub default_cache_share: f64,
    /// The fraction that it takes at most.
    pub max_cache_share: f64,
}

/// The memory that some linear layers need, apart from the KV cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryEstimate {
    pub weight_bytes: usize,
    /// The activation buffers of the largest step.
    pub workspace_bytes: usize,
    /// An optional second copy of the weights, which makes large steps faster and changes no result.
    pub expanded_weight_bytes: usize,
}

/// The part of a backend that memory planning uses. Unlike [`Backend`](super::Backend), it is dyn-compatible.
pub trait DeviceMemory {
    /// The limits of a dense model.
    fn get_limits(&self) -> BatchLimits;

    /// The step sizes for experts of `shape`. They differ only on a device whose buffers have no fixed size.
    fn get_expert_limits(&self, _shape: ExpertShape) -> BatchLimits {
        self.get_limits()
    }

    fn get_memory_info(&self) -> Result<MemoryInfo, DeviceError>;

    fn estimate_memory(&self, linears: &[LinearSpec]) -> MemoryEstimate;
}
