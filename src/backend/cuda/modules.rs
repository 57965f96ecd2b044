//! The kernels' source, specialized for a weight format or a head size, and the cache of compiled modules.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;

use super::attention::count_value_slices;
use super::driver::{Argument, Driver, Module};
use super::packing::PackedFormat;
use crate::backend::{DeviceError, MAX_EXPERT_COUNT};

pub const WARP_SIZE: usize = 32;

/// One compilation unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ModuleKind {
    Elementwise,
    Sampler,
    Attention { head_size: usize },
    Linear(PackedFormat),
    Routing,
    Experts(PackedFormat),
    DeltaRule { head_size: usize, convolution_width: usize },
}

impl ModuleKind {
    /// The block size of all its kernels. Some reduction orders depend on it, so it is the same on every GPU.
    pub const fn get_thread_count(self) -> usize {
        match self {
            Self::Elementwise | Self::Routing => 512,
            Self::Sampler => 1024,
            Self::Attention { .. } | Self::Experts(_) | Self::DeltaRule { .. } => 128,
            // Two warps, so that a matrix with 4,096 outputs still occupies 128 multiprocessors.
            Self::Linear(_) => 64,
        }
    }

    pub fn list_kernel_names(self) -> &'static [&'static str] {
        match self {
            Self::Elementwise => &[
                "add_and_normalize",
                "merge_branches",
                "apply_gate",
                "apply_per_layer_gate",
                "scale_and_add_bias",
                "cap_logits",
                "gather_rows",
                "compare_rows",
                "compute_rotations",
            ],
            Self::Sampler => &["run_sampler"],
            Self::Attention { .. } => &["store_keys_values", "copy_slots", "compute_attention"],
            Self::Linear(_) => {
                &["multiply_8_rows", "multiply_16_rows", "multiply_32_rows", "expand_weights", "embed_tokens"]
            }
            Self::Routing => &["route_rows", "group_assignments", "sum_experts"],
            Self::Experts(_) => &["multiply_groups_of_8", "multiply_groups_of_16", "multiply_groups_of_64"],
            Self::DeltaRule { .. } => &["convolve_channels", "update_states", "normalize_and_gate"],
        }
    }

    /// Without the definitions of ptx.cuh, which the driver supplies.
    pub fn build_source(self) -> String {
        let define = |name: &str, value: usize| format!("#define {name} {value}\n");
        let (rows, packed) = (include_str!("kernels/rows.cuh"), include_str!("kernels/packed.cuh"));
        let (definitions, header, kernels) = match self {
            Self::Elementwise => (String::new(), rows, include_str!("kernels/elementwise.cu")),
            Self::Sampler => (String::new(), "", include_str!("kernels/sampler.cu")),
            Self::Attention { head_size } => (
                define("HEAD_SIZE", head_size) + &define("VALUE_SLICES", count_value_slices(head_size)),
                "",
                include_str!("kernels/attention.cu"),
            ),
            Self::Linear(format) => (format.build_definitions(), packed, include_str!("kernels/linear.cu")),
            Self::Routing => {
                (define("MAX_EXPERT_COUNT", MAX_EXPERT_COUNT), rows, include_str!("kernels/routing.cu"))
            }
            Self::Experts(format) => (format.build_definitions(), packed, include_str!("kernels/experts.cu")),
            Self::DeltaRule { head_size, convolution_width } => (
                define("HEAD_SIZE", head_size) + &define("CONVOLUTION_WIDTH", convolution_width),
                rows,
                include_str!("kernels/delta_rule.cu"),
            ),
        };
        let thread_count = define("THREAD_COUNT", self.get_thread_count());
        [&thread_count, &definitions, include_str!("kernels/common.cuh"), header, kernels].concat()
    }
}

/// A compiled module.
pub struct Kernels {
    kind: ModuleKind,
    module: Box<dyn Module>,
}

impl Kernels {
    pub fn count_threads(&self) -> usize {
        self.kind.get_thread_count()
    }

    pub fn count_warps(&self) -> usize {
        self.count_threads() / WARP_SIZE
    }

    /// # Safety
    /// `arguments` must match the signature of the kernel `name`, and cover all that it accesses with this grid.
    pub unsafe fn launch(
        &self,
        name: &str,
        grid: [usize; 2],
        arguments: &[Argument],
    ) -> Result<(), DeviceError> {
        let index = self.kind.list_kernel_names().iter().position(|&known| known == name);
        // SAFETY: guaranteed by the caller.
        unsafe {
            self.module.launch(
                index.expect("the kernel is listed"),
                grid,
                self.kind.get_thread_count(),
                arguments,
            )
        }
    }
}

/// The modules of one driver.
#[derive(Default)]
pub struct ModuleCache(Mutex<HashMap<ModuleKind, Arc<Kernels>>>);

impl ModuleCache {
    /// Compiles the module on first use, which must not be while a graph is being captured.
    pub fn load(&self, driver: &dyn Driver, kind: ModuleKind) -> Result<Arc<Kernels>, DeviceError> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernels) = lock().get(&kind) {
            return Ok(Arc::clone(kernels));
        }
        let module = driver.load_module(&kind.build_source(), kind.list_kernel_names())?;
        Ok(Arc::clone(lock().entry(kind).or_insert_with(|| Arc::new(Kernels { kind, module }))))
    }

    /// Compiles several distinct modules in parallel.
    pub fn load_in_parallel(&self, driver: &dyn Driver, kinds: Vec<ModuleKind>) -> Result<(), DeviceError> {
        kinds.into_par_iter().try_for_each(|kind| self.load(driver, kind).map(drop))
    }
}
