//! Why a device cannot be opened or has failed.

use std::io;

use super::Device;
use crate::util::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error(
        "this rrmaj was built without CUDA; build it with the cargo feature \"cuda\" (see docs/cuda.md), or set `device` to cpu"
    )]
    NotBuilt,
    #[error(
        "there is no working NVIDIA driver ({0}); install one so that nvidia-smi runs, give the container access to \
         the GPUs, or set `device` to cpu"
    )]
    NoDriver(String),
    #[error(
        "the NVIDIA driver supports CUDA {driver}, but {required} is required; update the driver, or set `device` to cpu"
    )]
    OldDriver { driver: String, required: String },
    #[error(
        "cannot load {0} from CUDA 12 or 13; install the CUDA toolkit and add its library directory to \
         LD_LIBRARY_PATH (see docs/cuda.md), or set `device` to cpu"
    )]
    MissingLibrary(&'static str),
    #[error(
        "there is no device cuda:{ordinal}: the driver reports {count} GPU(s), numbered from 0; choose one that \
         exists, check CUDA_VISIBLE_DEVICES, or set `device` to cpu"
    )]
    NoSuchDevice { ordinal: usize, count: usize },
    #[error("{name} is sm_{architecture}, but sm_80 or later is required; set `device` to cpu")]
    OldGpu { name: String, architecture: i32 },
    #[error(
        "the installed NVRTC cannot compile for sm_{architecture}; update the CUDA toolkit, or set `device` to cpu"
    )]
    OldCompiler { architecture: i32 },
    #[error("a step has {row_count} rows, but this GPU's buffers have {max_rows}; lower `agent_count`")]
    StepTooLarge { row_count: usize, max_rows: usize },
    #[error(
        "the models need {weight_mb} MB of weights, {cache_mb} MB of KV cache and {overhead_mb} MB of buffers, but only \
         {available_mb} MB are available on {device}; choose smaller models or a smaller quantization, lower \
         `max_tokens`, or change `device`"
    )]
    InsufficientMemory {
        device: Device,
        weight_mb: usize,
        cache_mb: usize,
        overhead_mb: usize,
        available_mb: usize,
    },
    #[error("cannot reserve memory for the KV cache ({0}); lower `cache_mb`")]
    CacheAllocation(io::Error),
    #[error("the GPU ran out of memory; lower `cache_mb`, or stop the other programs that use it")]
    OutOfMemory,
    #[error(
        "{device} failed its self-check in \"{operation}\" (error {error:.1e}, tolerance {tolerance:.1e}), so its results \
         cannot be trusted; update the driver and the CUDA toolkit, or set `device` to cpu"
    )]
    SelfCheckFailed { device: String, operation: String, error: f64, tolerance: f64 },
    #[error(
        "a model must be split over cuda:{first} and cuda:{second}, but they compute different bits; use \
         CUDA_VISIBLE_DEVICES to select GPUs of one kind"
    )]
    MixedGpus { first: usize, second: usize },
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the device failed: {0}")]
    Failed(String),
}

impl DeviceError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotBuilt
            | Self::NoDriver(_)
            | Self::OldDriver { .. }
            | Self::MissingLibrary(_)
            | Self::OldGpu { .. }
            | Self::OldCompiler { .. }
            | Self::StepTooLarge { .. }
            | Self::MixedGpus { .. } => ErrorKind::Unsupported,
            Self::NoSuchDevice { .. } => ErrorKind::NotFound,
            Self::InsufficientMemory { .. } | Self::CacheAllocation(_) | Self::OutOfMemory => {
                ErrorKind::InsufficientMemory
            }
            Self::Io(_) => ErrorKind::Io,
            Self::SelfCheckFailed { .. } | Self::Failed(_) => ErrorKind::Device,
        }
    }
}
