//! The inference engine: continuous batching over a paged KV cache with prefix sharing.
//!
//! An [`Engine`] is a handle to a thread that owns a [`ModelRunner`]. Callers on any thread open a
//! [`RequestGroup`] and submit requests through its clients. In each step, the thread schedules rows for the
//! pending requests, runs one batch per model, samples, and sends each request its output.

mod admission;
mod batch_builder;
mod client;
mod config;
mod drafter;
mod engine_thread;
mod error;
mod executor;
mod handle;
mod kv_cache;
mod model_runner;
mod ngram_table;
mod recurrent;
mod request_group;
mod request_state;
mod response;
mod scheduler;
mod scheduler_output;
mod shared_state;
mod stats;
#[cfg(test)]
mod tests;
mod validation;

pub use client::{
    ClientFuture, ClientStream, GenerateOutput, GenerateRequest, ModelClient, ModelId, Sequence, Vocabulary,
};
pub use config::{EngineConfig, SchedulingPolicy};
pub use error::EngineError;
pub use handle::Engine;
pub use kv_cache::{CacheFootprint, CacheRequirement, KvCacheConfig, MEGABYTE};
pub use model_runner::{LocalRunner, Stage, create_backend_runner};
#[cfg(any(test, feature = "internals"))]
pub use model_runner::{LogitsRow, ModelInfo, ModelRunner, SamplerOutput, SamplerTask, StepOutput};
pub use request_group::{GroupClient, PrefixGuard, RequestGroup};
pub use request_state::RequestId;
pub use response::{OutputMode, ResponseStream};
pub use stats::EngineStats;

pub use crate::backend::{Pooling, Sampling};
