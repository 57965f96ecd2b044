//! The GEMM of quantized weights: the loops over panels, chunks of inputs, and tiles of rows.

use std::cell::RefCell;
use std::iter::StepBy;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;
use smallvec::SmallVec;

use super::input_quantization::{Outlier, QuantParams};
use super::panel_layout::{PANEL_OUTPUTS, PANEL_VECTORS, pack_panel};
use super::panel_weights::{ExpandedBlock, PackedGroups};
use super::tile::{MAX_PREFETCHED_STREAMS, PrefetchCursor, PrefetchJump, RowSums, accumulate_tile};
use super::{Linear, LinearInput, LinearKernel, RowGroup, for_each_group_item};
use crate::backend::cpu::memory::SharedMutSlice;
use crate::backend::cpu::simd::{IntegerSimd, LANES, dispatch, prefetch};
use crate::backend::quant_format::{BLOCK_SIZE, QuantFormat};
use crate::backend::{CpuBackend, Isa};

/// The blocks of inputs that are expanded at a time, so that they stay in the L1 cache while every tile
/// reads them. A multiple of every group size.
const CHUNK_BLOCKS: usize = 8;

/// Streams make work items larger. This many still let a fast thread steal from a slow one.
const MIN_ITEMS_PER_THREAD: usize = 4;

/// One element for each panel of a work item.
type Streams<T> = SmallVec<[T; 4]>;

pub struct QuantizedKernel<F>(pub PhantomData<fn() -> F>);

impl<F: QuantFormat> LinearKernel for QuantizedKernel<F> {
    fn get_panel_outputs(&self) -> usize {
        PANEL_OUTPUTS
    }

    fn get_panel_bytes(&self, input_size: usize) -> usize {
        input_size / F::LAYOUT.group_size * F::LAYOUT.get_group_bytes()
    }

    fn pack_panel(&self, isa: Isa, stored: &[u8], input_size: usize, panel: &mut [u8]) -> bool {
        dispatch!(isa, |simd| pack_panel::<_, F>(simd, stored, input_size, panel))
    }

    fn read_row(&self, isa: Isa, panel: &[u8], output_index: usize, row: &mut [f32]) {
        dispatch!(isa, |simd| dequantize_row::<_, F>(simd, panel, output_index % PANEL_OUTPUTS, row));
    }

    fn get_quant_params(&self, isa: Isa) -> Option<QuantParams> {
        Some(dispatch!(isa, |simd| QuantParams::new(simd, F::LAYOUT)))
    }

    fn multiply_input(&self, cpu: &CpuBackend, linear: &Linear, input: &LinearInput, output: &mut [f32]) {
        dispatch!(cpu.isa, |simd| multiply_quantized::<_, F>(simd, cpu, linear, input, output));
    }
}

/// Implements [`LinearKernel::read_row`].
#[inline(always)]
fn dequantize_row<S: IntegerSimd, F: QuantFormat>(
    simd: S,
    panel: &[u8],
    output_index: usize,
    row: &mut [f32],
) {
    for (input_index, weight) in row.iter_mut().enumerate() {
        let column = PackedGroups::<F>::new(panel).load_column(simd, input_index);
        *weight = simd.to_array(column[output_index / LANES])[output_index % LANES];
    }
}

/// The buffers of one thread.
#[derive(Default)]
struct Scratch {
    expanded: Vec<ExpandedBlock>,
    /// For each panel and row, the products of its quants, in units of the row's scale.
    sums: Vec<RowSums>,
    /// Likewise for its outliers. They are summed separately, so that the order of additions does
    /// not depend on the chunk size.
    outlier_sums: Vec<RowSums>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

const fn can_expand<S: IntegerSimd, F: QuantFormat>() -> bool {
    F::LAYOUT.low_bits + F::LAYOUT.high_bits <= S::MAX_EXPANDED_BITS
}

/// Implements [`LinearKernel::multiply_input`]. Each work item computes all rows of one group, for one panel
/// or for one panel of each stream.
fn multiply_quantized<S: IntegerSimd, F: QuantFormat>(
    simd: S,
    cpu: &CpuBackend,
    linear: &Linear,
    input: &LinearInput,
    output: &mut [f32],
) {
    let gemm = QuantizedGemm::<S, F> {
        simd,
        linear,
        input,
        output: SharedMutSlice::new(output),
        format: PhantomData,
    };
    let (panel_count, item_count) =
        (linear.geometry.panel_count, count_group_items::<S, F>(cpu, linear, input));
    for_each_group_item(cpu, input.groups(), item_count, |group_index, item_index| {
        // With this stride, the next item continues each stream.
        let panel_indices = (item_index..panel_count).step_by(item_count);
        SCRATCH.with_borrow_mut(|scratch| gemm.multiply_panels(group_index, panel_indices, scratch));
    });
}

/// Returns the work items per group.
fn count_group_items<S: IntegerSimd, F: QuantFormat>(
    cpu: &CpuBackend,
    linear: &Linear,
    input: &LinearInput,
) -> usize {
    let (panel_count, groups) = (linear.geometry.panel_count, input.groups());
    let max_rows = groups.iter().map(|group| group.rows.len()).max().unwrap_or(0);
    // The hardware prefetcher suffices only for fast reads in nearly ascending order. Super-blocks and high bits jump
    // back and forth.
    let reads_in_order = max_rows == 1 && F::LAYOUT.get_group_blocks() == 1 && F::LAYOUT.high_bits == 0;
    let stream_count = if max_rows > S::TILE_ROWS {
        // Memory would be idle during the later tiles.
        1
    } else if reads_in_order {
        S::MAX_STREAMS
    } else {
        S::MAX_STREAMS.min(MAX_PREFETCHED_STREAMS)
    };
    let min_item_count = (MIN_ITEMS_PER_THREAD * cpu.pool.thread_count()).div_ceil(groups.len());
    panel_count.div_ceil(stream_count).max(min_item_count).min(panel_count)
}

/// The operands of one product.
struct QuantizedGemm<'a, S, F> {
    simd: S,
    linear: &'a Linear,
    input: &'a LinearInput,
    /// `[row][output_size]`.
    output: SharedMutSlice<'a, f32>,
    format: PhantomData<F>,
}

impl<'a, S: IntegerSimd, F: QuantFormat> QuantizedGemm<'a, S, F> {
    /// Several `panel_indices` require a group of one tile.
    fn multiply_panels(
        &self,
        group_index: usize,
        panel_indices: StepBy<Range<usize>>,
        scratch: &mut Scratch,
    ) {
        let Scratch { expanded, sums, outlier_sums } = scratch;
        let (simd, input) = (self.simd, self.input.get_quantized_group(group_index));
        let RowGroup { matrix_index, rows } = self.input.groups()[group_index].clone();
        let panels: Streams<_> =
            panel_indices.clone().map(|index| self.linear.get_panel(matrix_index, index)).collect();
        expanded.resize(CHUNK_BLOCKS, ExpandedBlock::zeroed());
        for sums in [&mut *sums, &mut *outlier_sums] {
            sums.clear();
            sums.resize(panels.len() * rows.len(), RowSums::zeroed());
        }

        // The weights have evicted the output since the last step, and a store that misses would stall the next panel.
        for panel_index in panel_indices.clone() {
            for row in rows.clone() {
                // SAFETY: this work item has the row and the panel.
                let output = unsafe { self.get_panel_output(panel_index, row) }.as_ptr();
                (0..PANEL_VECTORS).for_each(|vector| prefetch(output.wrapping_add(vector * LANES)));
            }
        }

        // The number of tiles from which expanding costs less than it saves, as measured with AVX2.
        let min_tiles_to_expand = if F::LAYOUT.high_bits > 0 { 2 } else { 5 };
        // Without expansion, a panel is one packed chunk.
        let expands = can_expand::<S, F>() && input.tiles.len() >= min_tiles_to_expand;
        let (jump, mut outliers) = (self.get_prefetch_jump(group_index), input.outliers);
        let chunk_blocks = if expands { CHUNK_BLOCKS } else { input.blocks_per_row };
        let get_offset = |block: usize| block / F::LAYOUT.get_group_blocks() * F::LAYOUT.get_group_bytes();
        for first_block in (0..input.blocks_per_row).step_by(chunk_blocks) {
            let blocks = first_block..input.blocks_per_row.min(first_block + chunk_blocks);
            let bytes = get_offset(blocks.start)..get_offset(blocks.end);
            let chunks: Streams<_> = panels.iter().map(|panel| &panel[bytes.clone()]).collect();
            let packed: Streams<_> = chunks.iter().copied().map(PackedGroups::<F>::new).collect();
            let cursor = &mut PrefetchCursor::new(&chunks, blocks.len(), input.tiles.len(), jump);
            let expanded =
                (const { can_expand::<S, F>() } && expands).then(|| packed[0].expand_into(simd, expanded));
            for tile in input.tiles {
                let inputs = (input.get_blocks(tile, blocks.clone()), tile.rows.len());
                let sums = &mut sums[tile.rows.start - rows.start..];
                // SAFETY: the weights and `inputs` both cover `blocks`.
                match expanded {
                    Some(expanded) if const { can_expand::<S, F>() } => unsafe {
                        accumulate_tile::<S, F, false>(simd, &[expanded], inputs, sums, cursor)
                    },
                    _ if const { S::MAX_STREAMS > 1 } && packed.len() > 1 => unsafe {
                        accumulate_tile::<S, F, true>(simd, &packed, inputs, sums, cursor)
                    },
                    _ => unsafe { accumulate_tile::<S, F, false>(simd, &packed, inputs, sums, cursor) },
                }
            }
            // The chunk is still in cache here.
            let (pending, end_index) = (outliers, blocks.end * BLOCK_SIZE);
            for (panel, sums) in panels.iter().zip(outlier_sums.chunks_exact_mut(rows.len())) {
                outliers = simd.vectorize(
                    #[inline(always)]
                    || accumulate_outliers::<S, F>(simd, panel, pending, end_index, rows.start, sums),
                );
            }
        }
        let panel_sums = sums.chunks_exact(rows.len()).zip(outlier_sums.chunks_exact(rows.len()));
        for (panel_index, (sums, outlier_sums)) in panel_indices.zip(panel_sums) {
            simd.vectorize(
                #[inline(always)]
                || self.store_results(panel_index, rows.clone(), input.row_scales, sums, outlier_sums),
            );
        }
    }

    /// Prefetching skips the matrices that have no rows.
    fn get_prefetch_jump(&self, group_index: usize) -> PrefetchJump {
        let get_matrix = |group: &RowGroup| self.linear.get_matrix(group.matrix_index).as_ptr_range();
        let source = get_matrix(&self.input.groups()[group_index]).end;
        let target = self.input.groups().get(group_index + 1).map_or(source, |group| get_matrix(group).start);
        PrefetchJump { source, target }
    }

    /// # Safety
    /// No other slice of `row` and `panel_index` may be live.
    #[inline(always)]
    unsafe fn get_panel_output(&self, panel_index: usize, row: usize) -> &'a mut [f32] {
        let (output_size, first_output) = (self.linear.geometry.output_size, panel_index * PANEL_OUTPUTS);
        // SAFETY: by this function's contract.
        unsafe {
            self.output
                .slice_mut(row * output_size + first_output, PANEL_OUTPUTS.min(output_size - first_output))
        }
    }

    /// Stores `sums × row_scale + outlier_sums` for `rows`, at which both sums start.
    #[inline(always)]
    fn store_results(
        &self,
        panel_index: usize,
        rows: Range<usize>,
        row_scales: &[f32],
        sums: &[RowSums],
        outlier_sums: &[RowSums],
    ) {
        let simd = self.simd;
        for (row, (sums, outlier_sums)) in rows.zip(sums.iter().zip(outlier_sums)) {
            let mut results = outlier_sums.0;
            let scale = row_scales[row];
            for (results, sums) in results.iter_mut().zip(&sums.0) {
                *results =
                    simd.to_array(simd.mul_add(simd.load(sums), simd.splat(scale), simd.load(results)));
            }
            // SAFETY: this work item has the row and the panel.
            let output = unsafe { self.get_panel_output(panel_index, row) };
            // Only a matrix's last panel may be partial; the others get a copy of constant size.
            match output.first_chunk_mut::<PANEL_OUTPUTS>() {
                Some(output) => *output = bytemuck::cast(results),
                None => output.copy_from_slice(&results.as_flattened()[..output.len()]),
            }
        }
    }
}

/// Adds the products of the leading `outliers` with an input index below `end_index` to `sums`, which start at
/// `first_row`. Returns the other outliers.
#[inline(always)]
fn accumulate_outliers<'a, S: IntegerSimd, F: QuantFormat>(
    simd: S,
    panel: &[u8],
    mut outliers: &'a [Outlier],
    end_index: usize,
    first_row: usize,
    sums: &mut [RowSums],
) -> &'a [Outlier] {
    // Rows tend to have their outliers in the same columns, so each column is dequantized once.
    let (mut column_index, mut column) = (usize::MAX, [simd.splat(0.0); PANEL_VECTORS]);
    while let [outlier, remaining @ ..] = outliers
        && outlier.input_index < end_index
    {
        if outlier.input_index != column_index {
            column_index = outlier.input_index;
            column = PackedGroups::<F>::new(panel).load_column(simd, column_index);
        }
        for (sums, weights) in sums[outlier.row - first_row].0.iter_mut().zip(column) {
            *sums = simd.to_array(simd.mul_add(weights, simd.splat(outlier.value), simd.load(sums)));
        }
        outliers = remaining;
    }
    outliers
}
