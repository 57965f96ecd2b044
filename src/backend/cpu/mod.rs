//! The CPU backend: a SIMD instruction set and a thread pool.

mod address_space;
mod attention;
mod delta_rule;
mod experts;
mod gemm;
mod host;
mod memory;
mod microkernel;
mod operations;
mod preemption;
mod rope;
mod row_ops;
mod sampler;
mod simd;
mod slurm;
mod softmax;
#[cfg(test)]
mod test_support;
mod thread_pool;

use memory::{AlignedBuffer, SharedMutSlice};
use thread_pool::ThreadPool;

pub use address_space::limit_malloc_arenas;
pub use host::Host;
pub use sampler::{compute_logprob, sample_token};
pub use simd::Isa;

pub const MAX_THREADS: usize = 1024;

/// The environment variable that overrides the instruction set, for benchmarks and tests. Results do not
/// depend on it.
const ISA_VARIABLE: &str = "RRMAJ_SIMD";

#[derive(Debug, thiserror::Error)]
pub enum CpuError {
    #[error("{ISA_VARIABLE}={requested} is not available on this CPU; unset it, or use one of: {available}")]
    Isa { requested: String, available: String },
    #[error("cannot start {threads} threads ({source}); lower `threads`")]
    Threads { threads: usize, source: std::io::Error },
}

pub struct CpuBackend {
    pub(super) isa: Isa,
    pub(super) pool: ThreadPool,
}

impl CpuBackend {
    /// Creates a pool of `threads` threads. Selects the instruction set that `RRMAJ_SIMD` names, or else the
    /// fastest available.
    pub fn new(threads: usize) -> Result<Self, CpuError> {
        let available = Isa::available();
        let requested = std::env::var(ISA_VARIABLE).unwrap_or_default();
        match available.iter().find(|isa| requested.is_empty() || isa.name() == requested) {
            Some(&isa) => Self::with_isa(isa, threads),
            None => {
                let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
                Err(CpuError::Isa { requested, available: names.join(", ") })
            }
        }
    }

    pub fn with_isa(isa: Isa, threads: usize) -> Result<Self, CpuError> {
        let pool = ThreadPool::new(threads.clamp(1, MAX_THREADS))
            .map_err(|source| CpuError::Threads { threads, source })?;
        Ok(Self { isa, pool })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Runs `job` on every item, in parallel.
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, job: impl Fn(T) + Sync) {
        let mut items: Vec<Option<T>> = items.into_iter().map(Some).collect();
        let item_count = items.len();
        let slots = SharedMutSlice::new(&mut items);
        self.pool.for_each_index(item_count, |index| {
            // SAFETY: `for_each_index` passes each index to exactly one call.
            let slot = unsafe { slots.slice_mut(index, 1) };
            slot[0].take().into_iter().for_each(&job)
        });
    }
}
