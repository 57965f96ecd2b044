//! The update of a value head's state matrix, and its gated output.
//!
//! A matrix is stored as `[block][key dimension][LANES value dimensions]`. Blocks are independent, so each stays in the
//! L1 cache for a chunk of rows. One pass over a block applies a row's update, and multiplies the result by that row's
//! query and by the next row's key.

use std::ops::Range;

use super::{LayerContext, Projections};
use crate::backend::cpu::row_ops::{apply_gated_activation, rms_norm};
use crate::backend::cpu::simd::{LANES, Simd, dispatch, prefetch};
use crate::backend::cpu::{AlignedBuffer, SharedMutSlice};
use crate::backend::recurrent::MAX_RECURRENT_HEAD_SIZE;
use crate::backend::{Activation, RecurrentShape, StateRun, StateSource};

/// The rows that are applied to one block before the next. Their queries and keys take at most 16 KB.
const CHUNK_ROWS: usize = 16;

/// Two consecutive key dimensions of a block. Products are summed separately for each, to hide the FMA latency.
type DimensionPair = [[f32; LANES]; 2];

/// One head's inputs at one position.
#[derive(Clone, Copy, Default)]
struct RowInput<'a> {
    query: &'a [[f32; 2]],
    key: &'a [[f32; 2]],
    /// By block.
    value: &'a [[f32; LANES]],
    decay: f32,
    beta: f32,
}

impl LayerContext<'_> {
    /// Runs `chain` for one value `head`, after the convolution.
    ///
    /// # Safety
    /// No other thread may access this head's outputs in the chain's rows or its matrices in the chain's
    /// destinations, or write its matrices in the chain's sources.
    pub(super) unsafe fn run_chain(
        &self,
        chain: &[StateRun],
        head: usize,
        projections: &Projections,
        output: &SharedMutSlice<f32>,
    ) {
        let matrix_len = self.shape.head_size.pow(2);
        // SAFETY: the caller guarantees that no other thread writes a source or accesses a destination. A source is
        // borrowed only to copy it to a different destination.
        let (read_slot, write_slot) = unsafe {
            (
                |slot| self.states.slice(self.get_matrix_offset(slot, head), matrix_len),
                |slot| self.states.slice_mut(self.get_matrix_offset(slot, head), matrix_len),
            )
        };
        // A run updates its destination in place. A slot of `None` denotes `scratch`.
        let (mut scratch, mut previous_slot) = (AlignedBuffer::default(), None);
        for run in chain {
            let source = if let StateSource::Slot(slot) = run.source { Some(slot) } else { previous_slot };
            let matrix = match (source, run.destination) {
                (None, Some(slot)) if run.source == StateSource::PreviousRun => {
                    let matrix = write_slot(slot);
                    matrix.copy_from_slice(&scratch);
                    matrix
                }
                (_, Some(slot)) => write_slot(slot),
                (_, None) => scratch.resize(matrix_len),
            };
            if run.source == StateSource::Zero {
                matrix.fill(0.0);
            } else if let Some(slot) = source.filter(|_| source != run.destination) {
                matrix.copy_from_slice(read_slot(slot));
            }
            for start in run.rows.clone().step_by(CHUNK_ROWS) {
                let rows = start..run.rows.end.min(start + CHUNK_ROWS);
                // SAFETY: the caller guarantees exclusive access to these outputs.
                unsafe { self.run_chunk(matrix, rows, head, projections, output) };
            }
            previous_slot = run.destination;
        }
    }

    /// # Safety
    /// No other thread may access the outputs of `head` in `rows`.
    unsafe fn run_chunk(
        &self,
        matrix: &mut [f32],
        rows: Range<usize>,
        head: usize,
        projections: &Projections,
        output: &SharedMutSlice<f32>,
    ) {
        let RecurrentShape { value_head_count, head_size, .. } = self.shape;
        let (mut inputs, mut products) =
            ([RowInput::default(); CHUNK_ROWS], [[0.0; MAX_RECURRENT_HEAD_SIZE]; CHUNK_ROWS]);
        for (input, row) in inputs.iter_mut().zip(rows.clone()) {
            *input = self.gather_input(projections, row, head);
        }
        dispatch!(self.isa, |simd| update_matrix(simd, matrix, &inputs[..rows.len()], &mut products));
        for (product, row) in products.iter_mut().zip(rows) {
            let (product, offset) = (&mut product[..head_size], (row * value_head_count + head) * head_size);
            rms_norm(self.isa, product, self.weights.norm, self.weights.epsilon);
            // SAFETY: the caller guarantees exclusive access.
            let output = unsafe { output.slice_mut(offset, head_size) };
            let gates = &projections.gates[offset..][..head_size];
            apply_gated_activation(self.isa, Activation::Silu, gates, product, output);
        }
    }

    fn gather_input<'a>(&self, projections: &'a Projections, row: usize, head: usize) -> RowInput<'a> {
        let RecurrentShape { key_head_count, value_head_count, head_size, .. } = self.shape;
        let get_channels = |head: usize| {
            &projections.channels[row * self.shape.count_channels() + head * head_size..][..head_size]
        };
        let index = row * value_head_count + head;
        let alpha = projections.alphas[index] + self.weights.decay_biases[head];
        let softplus = alpha.max(0.0) + libm::log1pf(libm::expf(-alpha.abs()));
        RowInput {
            query: get_channels(head % key_head_count).as_chunks().0,
            key: get_channels(key_head_count + head % key_head_count).as_chunks().0,
            value: get_channels(2 * key_head_count + head).as_chunks().0,
            decay: libm::expf(self.weights.decay_rates[head] * softplus),
            beta: 1.0 / (1.0 + libm::expf(-projections.betas[index])),
        }
    }
}

/// Applies `inputs` in order, and writes each one's `Sᵀq` to `products`.
#[inline(always)]
fn update_matrix<S: Simd>(
    simd: S,
    matrix: &mut [f32],
    inputs: &[RowInput],
    products: &mut [[f32; MAX_RECURRENT_HEAD_SIZE]],
) {
    let pairs: &mut [DimensionPair] = matrix.as_chunks_mut().0.as_chunks_mut().0;
    for (block_index, block) in pairs.chunks_exact_mut(inputs[0].key.len()).enumerate() {
        let mut key_product = multiply_block(simd, block, inputs[0].key);
        for (row, input) in inputs.iter().enumerate() {
            let value = simd.load(&input.value[block_index]);
            let error = simd.mul_add(key_product, simd.splat(-input.decay), value);
            let delta = simd.mul(error, simd.splat(input.beta));
            let query_product;
            [query_product, key_product] = match inputs.get(row + 1) {
                Some(next) => update_block::<S, false>(simd, block, input, delta, next.key),
                None => update_block::<S, true>(simd, block, input, delta, input.key),
            };
            products[row].as_chunks_mut().0[block_index] = simd.to_array(query_product);
        }
    }
}

/// `blockᵀ key`, in the summation order of [`update_block`].
#[inline(always)]
fn multiply_block<S: Simd>(simd: S, block: &[DimensionPair], key: &[[f32; 2]]) -> S::F32Vector {
    let mut sums = [simd.splat(0.0); 2];
    for (pair, key) in block.iter().zip(key) {
        for index in 0..2 {
            sums[index] = simd.mul_add(simd.load(&pair[index]), simd.splat(key[index]), sums[index]);
        }
    }
    simd.add(sums[0], sums[1])
}

/// `block = decay × block + key deltaᵀ`. Returns `blockᵀ query` and `blockᵀ next_key`. For the last row of a chunk,
/// it prefetches the next block instead of computing the latter.
#[inline(always)]
fn update_block<S: Simd, const IS_LAST_ROW: bool>(
    simd: S,
    block: &mut [DimensionPair],
    input: &RowInput,
    delta: S::F32Vector,
    next_key: &[[f32; 2]],
) -> [S::F32Vector; 2] {
    let (decay, block_len) = (simd.splat(input.decay), block.len());
    let (mut query_sums, mut key_sums) = ([simd.splat(0.0); 2], [simd.splat(0.0); 2]);
    for (((pair, key), query), next_key) in block.iter_mut().zip(input.key).zip(input.query).zip(next_key) {
        for index in 0..2 {
            let state = simd.mul_add(simd.splat(key[index]), delta, simd.mul(simd.load(&pair[index]), decay));
            pair[index] = simd.to_array(state);
            query_sums[index] = simd.mul_add(state, simd.splat(query[index]), query_sums[index]);
            if IS_LAST_ROW {
                prefetch(pair.as_ptr().wrapping_add(2 * block_len + index));
            } else {
                key_sums[index] = simd.mul_add(state, simd.splat(next_key[index]), key_sums[index]);
            }
        }
    }
    [simd.add(query_sums[0], query_sums[1]), simd.add(key_sums[0], key_sums[1])]
}
