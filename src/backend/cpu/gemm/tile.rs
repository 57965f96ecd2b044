//! The inner loop of the quantized GEMM, for every weight type and instruction set.

use std::hint::black_box;

use bytemuck::Zeroable;

use super::CACHE_LINE_BYTES;
use super::input_quantization::InputBlock;
use super::panel_layout::PANEL_VECTORS;
use super::panel_weights::{BlockWeights, PanelWeights};
use crate::backend::cpu::microkernel::with_tile_rows;
use crate::backend::cpu::simd::{DotArgs, IntegerSimd, LANES, STEP_INPUTS, prefetch};
use crate::backend::quant_format::{BLOCK_SIZE, QuantFormat};

/// The minimum prefetch distance. It exceeds the bytes in flight at full memory bandwidth.
const PREFETCH_DISTANCE_BYTES: usize = 6144;
/// More streams than this are faster with the hardware prefetcher alone.
pub const MAX_PREFETCHED_STREAMS: usize = 2;

/// One row's sums for the outputs of a panel.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct RowSums(pub [[f32; LANES]; PANEL_VECTORS]);

/// A [`PrefetchCursor`] that would start at or after `source` starts as far after `target` instead.
#[derive(Clone, Copy)]
pub struct PrefetchJump {
    pub source: *const u8,
    pub target: *const u8,
}

/// The weights that tiles prefetch while they compute, so that memory traffic is spread evenly.
pub struct PrefetchCursor {
    /// In the first stream.
    address: *const u8,
    /// The distance from each stream to the next, in bytes.
    stream_stride: usize,
    /// Zero disables prefetching.
    bytes_per_block: usize,
}

impl PrefetchCursor {
    /// Prefetches as many bytes as `chunks` have, while `tile_count` tiles read their `block_count` blocks. There is
    /// one chunk per stream, at equal distances.
    pub fn new(chunks: &[&[u8]], block_count: usize, tile_count: usize, jump: PrefetchJump) -> Self {
        let (start, chunk_bytes) = (chunks[0].as_ptr(), chunks[0].len());
        // With several tiles, each prefetches an equal part of the next chunk. A single tile is faster with a
        // short, fixed distance.
        let distance =
            (PREFETCH_DISTANCE_BYTES / chunks.len()).max(if tile_count == 1 { 0 } else { chunk_bytes });
        let last_address = chunks[chunks.len() - 1].as_ptr().wrapping_add(distance);
        if jump.target != jump.source && last_address < jump.source {
            // The cursor does not jump within a chunk, so the part after the jump is prefetched now.
            let overrun_bytes = (last_address.addr() + chunk_bytes).saturating_sub(jump.source.addr());
            prefetch_lines(jump.target, overrun_bytes.min(distance) / CACHE_LINE_BYTES);
        }
        let prefetched_bytes = if chunks.len() <= MAX_PREFETCHED_STREAMS { chunk_bytes } else { 0 };
        Self {
            address: jump.translate_address(start.wrapping_add(distance)),
            stream_stride: chunks.get(1).map_or(0, |chunk| chunk.as_ptr().addr() - start.addr()),
            bytes_per_block: prefetched_bytes.div_ceil(block_count * tile_count),
        }
    }
}

impl PrefetchJump {
    fn translate_address(self, address: *const u8) -> *const u8 {
        if address < self.source {
            address
        } else {
            self.target.wrapping_add(address.addr() - self.source.addr())
        }
    }
}

#[inline(always)]
fn prefetch_lines(first_line: *const u8, line_count: usize) {
    for line in 0..line_count {
        prefetch(first_line.wrapping_add(line * CACHE_LINE_BYTES));
    }
}

/// Adds `inputs × panels` to `sums`. `inputs` is `[block][row]` and `sums` is `[panel][row]`, with `row_count`
/// rows, at most `S::TILE_ROWS`. There is one panel unless `HAS_STREAMS` is set, which costs up to 5% more time.
///
/// # Safety
/// Each panel must have format `F` and as many blocks as `inputs`.
#[inline(always)]
pub unsafe fn accumulate_tile<S: IntegerSimd, F: QuantFormat, const HAS_STREAMS: bool>(
    simd: S,
    panels: &[impl PanelWeights<S>],
    (inputs, row_count): (&[InputBlock], usize),
    sums: &mut [RowSums],
    cursor: &mut PrefetchCursor,
) {
    with_tile_rows!(row_count, S::TILE_ROWS, |ROWS| {
        let (inputs, sums) = (inputs.as_chunks().0, sums.as_chunks_mut().0);
        // SAFETY: by this function's contract.
        unsafe {
            if const { ROWS * PANEL_VECTORS <= S::DOT_ACCUMULATORS } {
                run_passes::<S, F, HAS_STREAMS, ROWS, PANEL_VECTORS>(simd, panels, inputs, sums, cursor);
            } else {
                run_passes::<S, F, HAS_STREAMS, ROWS, 1>(simd, panels, inputs, sums, cursor);
            }
        }
    })
}

/// Implements [`accumulate_tile`] with `VECTORS` vectors of outputs at a time.
///
/// # Safety
/// As for [`accumulate_tile`].
#[inline(always)]
unsafe fn run_passes<
    S: IntegerSimd,
    F: QuantFormat,
    const HAS_STREAMS: bool,
    const ROWS: usize,
    const VECTORS: usize,
>(
    simd: S,
    panels: &[impl PanelWeights<S>],
    inputs: &[[InputBlock; ROWS]],
    panel_sums: &mut [[RowSums; ROWS]],
    cursor: &mut PrefetchCursor,
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            // A panel has one or two parts of `VECTORS` vectors. With streams, one pass computes them all, because
            // memory would be idle during a second. Otherwise a pass per part is 3% faster.
            let (pass_count, pass_parts) = const {
                if HAS_STREAMS { (1, PANEL_VECTORS / VECTORS) } else { (PANEL_VECTORS / VECTORS, 1) }
            };
            let single_tile_lines = F::LAYOUT
                .get_group_bytes()
                .div_ceil(F::LAYOUT.get_group_blocks() * pass_count * CACHE_LINE_BYTES);
            // If the sums fit in registers, a local copy lets the optimizer keep them there. Otherwise the
            // register allocator would spill them to unaligned slots, and integer accumulators too.
            let has_register_sums =
                const { !HAS_STREAMS && VECTORS == PANEL_VECTORS && 2 * ROWS * VECTORS <= S::ACCUMULATORS };
            let first_panel = [panels[0]];
            let panels = if HAS_STREAMS { panels } else { &first_panel };
            let panel_sums = &mut panel_sums[..panels.len()];
            let mut local_sums = panel_sums[0];
            let PrefetchCursor { address: mut prefetch_address, stream_stride, .. } = *cursor;
            let prefetch_bytes = cursor.bytes_per_block.div_ceil(pass_count);
            let line_count = prefetch_bytes.div_ceil(CACHE_LINE_BYTES);
            for pass in 0..pass_count {
                for (group_index, inputs) in inputs.chunks_exact(F::LAYOUT.get_group_blocks()).enumerate() {
                    for (block_index, inputs) in inputs.iter().enumerate() {
                        for (stream, (panel, row_sums)) in panels.iter().zip(&mut *panel_sums).enumerate() {
                            let first_line = prefetch_address.wrapping_add(stream * stream_stride);
                            // The first branch unrolls the loop for a group with one tile, which has few instructions per line.
                            if line_count == single_tile_lines {
                                prefetch_lines(first_line, single_tile_lines);
                            } else {
                                prefetch_lines(first_line, line_count);
                            }
                            for part in pass..pass + pass_parts {
                                // Otherwise the optimizer would hoist the broadcasts of the inputs, and spill them.
                                let inputs = if HAS_STREAMS { black_box(inputs) } else { inputs };
                                // SAFETY: the caller guarantees the block, and the part is within the panel.
                                let block =
                                    unsafe { panel.get_block(group_index, block_index, part * VECTORS) };
                                let sums = if has_register_sums {
                                    &mut local_sums
                                } else {
                                    black_box(&mut *row_sums)
                                };
                                accumulate_block::<S, F, ROWS, VECTORS>(
                                    simd,
                                    block,
                                    inputs,
                                    sums,
                                    part * VECTORS,
                                );
                            }
                        }
                        prefetch_address = prefetch_address.wrapping_add(prefetch_bytes);
                    }
                }
            }
            cursor.address = prefetch_address;
            if has_register_sums {
                panel_sums[0] = local_sums;
            }
        },
    );
}

/// Adds one block to the vectors of `sums` from `first_vector`.
#[inline(always)]
fn accumulate_block<S: IntegerSimd, F: QuantFormat, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    weights: impl BlockWeights<S>,
    inputs: &[InputBlock; ROWS],
    sums: &mut [RowSums; ROWS],
    first_vector: usize,
) {
    accumulate_sub_block::<S, F, ROWS, VECTORS>(simd, weights, 0, inputs, sums, first_vector);
    if const { F::LAYOUT.sub_block_size < BLOCK_SIZE } {
        // Otherwise the optimizer would load the second sub-block's operands early, and the tallest tile would spill them.
        let inputs = if const { ROWS == S::TILE_ROWS } { black_box(inputs) } else { inputs };
        accumulate_sub_block::<S, F, ROWS, VECTORS>(simd, weights, 1, inputs, sums, first_vector);
    }
}

/// Adds one sub-block to `sums`. These floating-point operations and their order
/// define the result's bits.
#[inline(always)]
fn accumulate_sub_block<S: IntegerSimd, F: QuantFormat, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    weights: impl BlockWeights<S>,
    sub_block: usize,
    inputs: &[InputBlock; ROWS],
    sums: &mut [RowSums; ROWS],
    first_vector: usize,
) {
    let (weight_range, step_count) =
        const { (F::LAYOUT.get_weight_range(), F::LAYOUT.sub_block_size / STEP_INPUTS) };
    let mut args = DotArgs {
        weight_range,
        weights,
        inputs: [&inputs[0].quants; ROWS],
        biases: [simd.encode_bias(weight_range, 0, &[]); ROWS],
        steps: sub_block * step_count..(sub_block + 1) * step_count,
    };
    for row in 0..ROWS {
        args.inputs[row] = &inputs[row].quants;
        if const { F::LAYOUT.get_packed_zero_point::<S>() != 0 } {
            args.biases[row] = inputs[row].biases[sub_block];
        }
    }
    let dots = simd.compute_dots::<_, ROWS, VECTORS>(args);

    let mut scales = [simd.splat(0.0); VECTORS];
    let mut mins = scales;
    for vector in 0..VECTORS {
        scales[vector] = weights.load_scales(simd, vector, sub_block);
        if F::LAYOUT.has_min() {
            mins[vector] = weights.load_mins(simd, vector, sub_block);
        }
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            let products = simd.scale_dots(weight_range, dots[row][vector], &inputs[row].multiplier);
            let mut sum =
                simd.mul_add(products, scales[vector], simd.load(&sums[row].0[first_vector + vector]));
            if F::LAYOUT.has_min() {
                sum = simd.mul_add(mins[vector], simd.splat(inputs[row].sums[sub_block]), sum);
            }
            sums[row].0[first_vector + vector] = simd.to_array(sum);
        }
    }
}
