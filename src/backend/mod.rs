//! The operations of a decoder: the [`Backend`] trait, its CPU and CUDA implementations, and their conformance checks.
//!
//! On both backends every sum has one fixed order, so a row's result has the same bits in any batch. On the CPU they
//! are also independent of the thread count and the instruction set.

// This is the only layer that may use `unsafe`.
#![allow(unsafe_code)]
// Tiles are arrays of registers; index loops show their shape and unroll reliably.
#![allow(clippy::needless_range_loop)]

mod batch;
pub mod conformance;
mod cpu;
pub mod cuda;
mod device;
mod error;
mod experts;
mod layer;
mod linear;
mod memory;
mod quant_format;
mod recurrent;
mod sampling;
mod traits;

pub use batch::{
    AttentionRow, Batch, BatchLimits, CacheCapacity, KvShape, PAGE_TOKENS, PageCopy, PageId, StateRun,
    StateSlot, StateSource,
};
pub use cpu::{CpuBackend, CpuError, Host, Isa, MAX_THREADS, limit_malloc_arenas};
pub use cuda::CudaBackend;
pub use device::Device;
pub use error::DeviceError;
pub use experts::{
    Branch, ExpertLayer, ExpertShape, ExpertWeighting, MAX_ACTIVE_EXPERT_COUNT, MAX_EXPERT_COUNT,
};
pub use layer::{
    Activation, AttentionParams, AttentionWindow, PerLayerInput, QkTransform, QueryScaling, ResidualUpdate,
    RopeConfig, RopePairs,
};
pub use linear::{LinearPart, LinearSource, LinearSpec};
pub use memory::{DeviceMemory, MemoryEstimate, MemoryInfo};
pub use recurrent::{DeltaRuleLayer, MAX_CONVOLUTION_WIDTH, MAX_RECURRENT_HEAD_SIZE, RecurrentShape};
pub use sampling::{
    PendingSamples, Pooling, SampledToken, SamplerOperation, SamplerOutput, SamplerRequest, Sampling,
};
pub use traits::Backend;
