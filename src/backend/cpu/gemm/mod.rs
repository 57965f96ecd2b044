//! Linear layers. At load time, each weight matrix is packed into panels of consecutive outputs, in the order
//! that its GEMM kernel reads them.

mod float;
mod input;
mod input_quantization;
mod panel_layout;
mod panel_weights;
mod quantized;
#[cfg(test)]
mod tests;
mod tile;

use std::io;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use half::{bf16, f16};
use memmap2::MmapMut;

use self::float::FloatKernel;
use self::input_quantization::QuantParams;
use self::quantized::QuantizedKernel;
use super::memory::AlignedBuffer;
use super::{CpuBackend, Isa, memory};
use crate::backend::quant_format::match_quant_format;
use crate::backend::{LinearSource, LinearSpec};
use crate::gguf::WeightType;
pub use input::{LinearInput, RowGroup};

const CACHE_LINE_BYTES: usize = 64;
/// The time to read and unpack a panel, in units of the time to multiply it by one row.
const PANEL_COST_ROWS: usize = 3;

/// The packing and the GEMM of one weight type.
trait LinearKernel: Sync {
    /// The number of outputs (weight rows) in a panel.
    fn get_panel_outputs(&self) -> usize;
    /// The size of a panel in bytes. It is a multiple of 64, or of 32 for MXFP4.
    fn get_panel_bytes(&self, input_size: usize) -> usize;
    /// Packs the GGUF rows in `stored` into the zeroed `panel`. The last panel of a matrix may get fewer
    /// rows. Returns false if a scale is infinite or NaN, which the GEMM would not propagate.
    fn pack_panel(&self, isa: Isa, stored: &[u8], input_size: usize, panel: &mut [u8]) -> bool;
    /// Dequantizes the weights of `output_index`, which must be in `panel`, into `row`.
    fn read_row(&self, isa: Isa, panel: &[u8], output_index: usize, row: &mut [f32]);
    /// How the input must be quantized, if at all.
    fn get_quant_params(&self, isa: Isa) -> Option<QuantParams>;
    /// Computes `output`, `[row][output_size]`, for at least one row.
    fn multiply_input(&self, cpu: &CpuBackend, linear: &Linear, input: &LinearInput, output: &mut [f32]);
}

fn select_kernel(weight_type: WeightType) -> &'static dyn LinearKernel {
    match_quant_format!(weight_type, |Format| &QuantizedKernel::<Format>(PhantomData), {
        WeightType::F32 => &FloatKernel::<f32>(PhantomData),
        WeightType::F16 => &FloatKernel::<f16>(PhantomData),
        WeightType::Bf16 => &FloatKernel::<bf16>(PhantomData),
    })
}

/// `matrix_count` matrices of equal shape, stored one after another in `source`.
#[derive(Clone, Copy)]
pub struct MatrixStack<'a> {
    pub source: &'a dyn LinearSource,
    pub matrix_count: usize,
}

/// The packed `[output_size][input_size]` matrices of a [`MatrixStack`]. They must be used with the instruction set
/// that packed them.
pub struct Linear {
    geometry: PanelGeometry,
    /// One mapping for all of a model's matrices, so that small ones also use huge pages.
    arena: Arc<MmapMut>,
    /// The offset of the first panel, in bytes.
    arena_offset: usize,
}

/// The division of each matrix of a stack into panels. No panel spans two matrices.
#[derive(Clone, Copy)]
struct PanelGeometry {
    kernel: &'static dyn LinearKernel,
    output_size: usize,
    input_size: usize,
    /// Of one matrix.
    panel_count: usize,
    panel_bytes: usize,
}

impl<'a> MatrixStack<'a> {
    /// One stack for each part of each spec.
    pub fn list_for_specs(specs: &'a [LinearSpec]) -> Vec<Self> {
        let stacks = specs.iter().flat_map(|spec| {
            let matrix_count = spec.experts.map_or(1, |shape| shape.expert_count);
            spec.parts.iter().map(move |part| Self { source: &*part.source, matrix_count })
        });
        stacks.collect()
    }

    pub fn count_packed_bytes(self) -> usize {
        let PanelGeometry { panel_count, panel_bytes, .. } = self.get_geometry();
        (self.matrix_count * panel_count * panel_bytes).next_multiple_of(CACHE_LINE_BYTES)
    }

    fn get_geometry(self) -> PanelGeometry {
        let (kernel, [row_count, input_size]) =
            (select_kernel(self.source.weight_type()), self.source.shape());
        let output_size = row_count / self.matrix_count;
        let panel_count = output_size.div_ceil(kernel.get_panel_outputs());
        PanelGeometry {
            kernel,
            output_size,
            input_size,
            panel_count,
            panel_bytes: kernel.get_panel_bytes(input_size),
        }
    }

    /// `panel_index` counts the panels of all matrices.
    fn load_panel(self, isa: Isa, panel_index: usize, panel: &mut [u8]) -> io::Result<()> {
        let PanelGeometry { kernel, output_size, input_size, panel_count, .. } = self.get_geometry();
        let first_output = panel_index % panel_count * kernel.get_panel_outputs();
        let row_bytes = self.source.weight_type().compute_stored_bytes(input_size);
        let byte_count = kernel.get_panel_outputs().min(output_size - first_output) * row_bytes;
        // A `u32` buffer, so that the bytes are aligned for a cast to `f32`.
        let mut buffer = vec![0_u32; byte_count.div_ceil(4)];
        let stored = &mut bytemuck::cast_slice_mut(&mut buffer)[..byte_count];
        self.source.read_at((panel_index / panel_count * output_size + first_output) * row_bytes, stored)?;
        if kernel.pack_panel(isa, stored, input_size, panel) {
            Ok(())
        } else {
            Err(io::Error::new(io::ErrorKind::InvalidData, "a weight's scale is NaN or overflows"))
        }
    }
}

impl Linear {
    /// Reads and packs `stacks` on all threads. List them in execution order, because each matrix's last
    /// panel prefetches the first panel of the next.
    pub fn load_all(cpu: &CpuBackend, stacks: &[MatrixStack]) -> io::Result<Vec<Self>> {
        let mut arena = memory::map_anonymous(stacks.iter().map(|stack| stack.count_packed_bytes()).sum())?;
        let mut unassigned = &mut arena[..];
        let panels = stacks.iter().flat_map(|stack| {
            let PanelGeometry { panel_count, panel_bytes, .. } = stack.get_geometry();
            let packed = unassigned
                .split_off_mut(..stack.count_packed_bytes())
                .expect("the arena is sized for all matrices");
            let panels = packed.chunks_exact_mut(panel_bytes).take(stack.matrix_count * panel_count);
            panels.enumerate().map(move |panel| (stack, panel))
        });
        let (isa, first_error) = (cpu.isa, OnceLock::new());
        cpu.for_each(panels, |(stack, (panel_index, panel))| {
            if first_error.get().is_none()
                && let Err(error) = stack.load_panel(isa, panel_index, panel)
            {
                first_error.get_or_init(|| error);
            }
        });
        first_error.into_inner().map_or(Ok(()), Err)?;

        let (arena, mut arena_end) = (Arc::new(arena), 0);
        let linears = stacks.iter().map(|stack| {
            let arena_offset = arena_end;
            arena_end += stack.count_packed_bytes();
            Self { geometry: stack.get_geometry(), arena: Arc::clone(&arena), arena_offset }
        });
        Ok(linears.collect())
    }

    /// Computes `output = input × weightsᵀ`, with the shape `[row][output_size]`. Each [`RowGroup`] of `input`
    /// selects its matrix.
    pub fn multiply_input(&self, cpu: &CpuBackend, input: &mut LinearInput, output: &mut AlignedBuffer) {
        let PanelGeometry { kernel, output_size, input_size, .. } = self.geometry;
        assert_eq!(input.width(), input_size);
        let output = output.resize(input.get_row_count() * output_size);
        if !output.is_empty() {
            if let Some(params) = kernel.get_quant_params(cpu.isa) {
                input.quantize_rows(cpu, params);
            }
            kernel.multiply_input(cpu, self, input, output);
        }
    }

    /// For each product, [`Self::multiply_input`] on the `source_rows` of `source`, in `groups`. `gathered` is
    /// overwritten.
    pub fn multiply_gathered<'a>(
        cpu: &CpuBackend,
        source: &mut LinearInput,
        (source_rows, groups): (&[usize], &[RowGroup]),
        gathered: &mut LinearInput,
        products: impl IntoIterator<Item = (&'a Self, &'a mut AlignedBuffer)>,
    ) {
        let mut gathered_params = None;
        for (linear, output) in products {
            let params = linear.geometry.kernel.get_quant_params(cpu.isa);
            if gathered_params.replace(params) != Some(params) {
                gathered.gather_rows(cpu, source, source_rows, groups, params);
            }
            linear.multiply_input(cpu, gathered, output);
        }
    }

    /// Dequantizes the weights of `output_index` into `row`. With it, a tied output head also serves as the
    /// embedding table without a second copy.
    pub fn read_row(&self, isa: Isa, output_index: usize, row: &mut [f32]) {
        let PanelGeometry { kernel, output_size, input_size, .. } = self.geometry;
        assert!(output_index < output_size && row.len() == input_size);
        kernel.read_row(isa, self.get_panel(0, output_index / kernel.get_panel_outputs()), output_index, row);
    }

    fn get_matrix(&self, matrix_index: usize) -> &[u8] {
        let matrix_bytes = self.geometry.panel_count * self.geometry.panel_bytes;
        &self.arena[self.arena_offset + matrix_index * matrix_bytes..][..matrix_bytes]
    }

    fn get_panel(&self, matrix_index: usize, panel_index: usize) -> &[u8] {
        let panel_bytes = self.geometry.panel_bytes;
        &self.get_matrix(matrix_index)[panel_index * panel_bytes..][..panel_bytes]
    }
}

/// Calls `job(group_index, item_index)` for `item_count` work items of each group, in parallel. Threads start with
/// ranges of equal cost, because stolen items are not consecutive and so defeat prefetching.
fn for_each_group_item(
    cpu: &CpuBackend,
    groups: &[RowGroup],
    item_count: usize,
    job: impl Fn(usize, usize) + Sync,
) {
    let get_item_cost = |group: &RowGroup| group.rows.len() + PANEL_COST_ROWS;
    let (total_cost, thread_count) =
        (item_count * groups.iter().map(get_item_cost).sum::<usize>(), cpu.pool.thread_count());
    let (mut group_index, mut group_start_cost) = (0, 0);
    let range_ends = (1..=thread_count).map(|thread_number| {
        let end_cost = total_cost * thread_number / thread_count;
        while group_start_cost + item_count * get_item_cost(&groups[group_index]) < end_cost {
            group_start_cost += item_count * get_item_cost(&groups[group_index]);
            group_index += 1;
        }
        group_index * item_count + (end_cost - group_start_cost).div_ceil(get_item_cost(&groups[group_index]))
    });
    cpu.pool.for_each_index_in_ranges(groups.len() * item_count, range_ends, |index| {
        job(index / item_count, index % item_count)
    });
}
