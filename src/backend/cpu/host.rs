//! The cores and memory that the CPU backend may use.

use sysinfo::{MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use super::address_space::get_mappable_bytes;
use super::experts::ExpertWorkspace;
use super::gemm::MatrixStack;
use super::slurm::SlurmAllocation;
use super::{CpuBackend, Isa, MAX_THREADS};
use crate::backend::{
    BatchLimits, DeviceError, DeviceMemory, ExpertShape, LinearSpec, MemoryEstimate, MemoryInfo,
};

/// Memory reserved for activation buffers, tokenizers and the executable.
const RESERVED_BYTES: usize = 300 << 20;

/// The mean number of rows per expert at which a step is compute-bound.
const TARGET_ROWS_PER_EXPERT: usize = 24;
/// Bounds the duration of a step, during which no token is delivered.
const MAX_EXPERT_TARGET_ROWS: usize = 512;

/// The machine's CPUs and memory. Unlike a [`CpuBackend`], it starts no threads.
pub struct Host;

impl Host {
    /// The CPUs within the affinity mask, the cgroup quota and the Slurm allocation.
    pub fn count_usable_cpus() -> usize {
        let cpu_count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        SlurmAllocation::from_env().cpu_count.map_or(cpu_count, |limit| limit.min(cpu_count as u64) as usize)
    }
}

impl DeviceMemory for Host {
    /// Throughput does not improve above `max_rows`, because the activations exceed the CPU caches.
    /// `max_logits` corresponds to 64 MB of `f32`.
    fn get_limits(&self) -> BatchLimits {
        BatchLimits { target_rows: 96, max_rows: 252, max_logits: 16 << 20, max_draft_step_rows: 0 }
    }

    /// An expert multiplies only its share of the rows, so a step needs more of them.
    fn get_expert_limits(&self, shape: ExpertShape) -> BatchLimits {
        let dense = self.get_limits();
        let target_rows = (TARGET_ROWS_PER_EXPERT * shape.expert_count / shape.active_count)
            .clamp(dense.target_rows, MAX_EXPERT_TARGET_ROWS);
        let max_logits = dense.max_logits * (target_rows / dense.target_rows).min(2);
        BatchLimits { target_rows, max_rows: dense.max_rows.max(2 * target_rows), max_logits, ..dense }
    }

    /// By default the KV cache leaves half of the free memory to other programs.
    fn get_memory_info(&self) -> Result<MemoryInfo, DeviceError> {
        Ok(MemoryInfo {
            available_bytes: get_available_bytes(),
            reserved_bytes: RESERVED_BYTES,
            default_cache_share: 0.5,
            max_cache_share: 1.0,
        })
    }

    fn estimate_memory(&self, linears: &[LinearSpec]) -> MemoryEstimate {
        let stacks = MatrixStack::list_for_specs(linears);
        let expert_bytes = linears
            .iter()
            .find_map(|spec| Some(ExpertWorkspace::estimate_bytes(spec.experts?, spec.max_rows)));
        MemoryEstimate {
            weight_bytes: stacks.into_iter().map(MatrixStack::count_packed_bytes).sum(),
            workspace_bytes: expert_bytes.unwrap_or(0),
            expanded_weight_bytes: 0,
        }
    }
}

impl DeviceMemory for CpuBackend {
    fn get_limits(&self) -> BatchLimits {
        // Higher integer throughput keeps a step memory-bound up to more rows.
        let max_draft_step_rows = match self.isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => 16,
            Isa::Portable(_) => 0,
            _ => 8,
        };
        BatchLimits { max_draft_step_rows, ..Host.get_limits() }
    }

    fn get_expert_limits(&self, shape: ExpertShape) -> BatchLimits {
        BatchLimits {
            max_draft_step_rows: self.get_limits().max_draft_step_rows,
            ..Host.get_expert_limits(shape)
        }
    }

    fn get_memory_info(&self) -> Result<MemoryInfo, DeviceError> {
        Host.get_memory_info()
    }

    fn estimate_memory(&self, linears: &[LinearSpec]) -> MemoryEstimate {
        Host.estimate_memory(linears)
    }
}

/// Returns the bytes that can be allocated without swapping, within the cgroup limit, the Slurm allocation and
/// the limits on mapped memory.
fn get_available_bytes() -> usize {
    let mut system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    );
    let process = sysinfo::get_current_pid().ok().and_then(|pid| {
        let refresh_kind = ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, refresh_kind);
        system.process(pid)
    });
    let resident_bytes = process.map_or(0, Process::memory);
    // Without a cgroup namespace, a container mounts its own cgroup at the root, and the process's path does not exist.
    let cgroup_limits = process.and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
    let limits = [
        cgroup_limits.map(|limits| limits.total_memory.saturating_sub(limits.rss)),
        SlurmAllocation::from_env().memory_bytes.map(|bytes| bytes.saturating_sub(resident_bytes)),
        get_mappable_bytes(),
    ];
    usize::try_from(limits.into_iter().flatten().fold(system.available_memory(), u64::min))
        .unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn step_sizes_grow_with_expert_sparsity_up_to_a_limit() {
        let get_step_sizes = |(expert_count, active_count)| {
            let shape = ExpertShape { expert_count, active_count, hidden_size: 32, intermediate_size: 32 };
            let limits = Host.get_expert_limits(shape);
            (limits.target_rows, limits.max_rows, limits.get_max_logit_rows(1 << 17))
        };
        assert_eq!(
            [(1, 1), (8, 2), (128, 8), (1024, 1)].map(get_step_sizes),
            [(96, 252, 128), (96, 252, 128), (384, 768, 256), (512, 1024, 256)]
        );
    }
}
