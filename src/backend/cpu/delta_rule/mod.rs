//! Linear attention by the gated delta rule; see [`DeltaRuleLayer`].
//!
//! Every position is computed from the exact f32 state of the preceding one, in one fixed order. A row's bits are
//! therefore the same for any split of its sequence into runs.

mod convolution;
mod recurrence;
#[cfg(test)]
mod tests;

use std::io;

use bytemuck::cast_slice_mut;
use memmap2::MmapMut;

use super::{CpuBackend, Isa, SharedMutSlice, memory};
use crate::backend::{Batch, DeltaRuleLayer, RecurrentShape, StateSlot};

/// The state slots of one model, as `[slot][layer]`. A layer has a matrix per value head, and then the convolution
/// history of each query, key and value head.
pub struct RecurrentStates {
    shape: RecurrentShape,
    slot_count: usize,
    memory: MmapMut,
}

/// The parts of [`RecurrentShape::list_projection_sizes`], each `[row][width]`.
pub struct Projections<'a> {
    /// Overwritten with the queries, keys and values.
    pub channels: &'a mut [f32],
    pub gates: &'a [f32],
    pub betas: &'a [f32],
    pub alphas: &'a [f32],
}

/// What the work items of one layer share.
struct LayerContext<'a> {
    isa: Isa,
    shape: RecurrentShape,
    weights: DeltaRuleLayer<'a, CpuBackend>,
    states: SharedMutSlice<'a, f32>,
}

impl LayerContext<'_> {
    /// The index in `states` of a value head's matrix.
    fn get_matrix_offset(&self, slot: StateSlot, head: usize) -> usize {
        let layer_index = slot * self.shape.layer_count + self.weights.layer;
        layer_index * self.shape.count_layer_values() + head * self.shape.head_size.pow(2)
    }

    /// The index in `states` of the `[position][head_size]` history of a query, key or value head.
    fn get_history_offset(&self, slot: StateSlot, head: usize) -> usize {
        let RecurrentShape { value_head_count, head_size, convolution_width, .. } = self.shape;
        self.get_matrix_offset(slot, value_head_count) + head * (convolution_width - 1) * head_size
    }
}

impl RecurrentStates {
    /// A slot becomes resident when it is first written.
    pub fn new(shape: RecurrentShape, slot_count: usize) -> io::Result<Self> {
        Ok(Self {
            shape,
            slot_count,
            memory: memory::map_anonymous(slot_count.max(1) * shape.state_bytes())?,
        })
    }

    /// Runs the state chains of `batch` through one layer. `output` is `[row][value head][head_size]`.
    pub fn apply_delta_rule(
        &mut self,
        cpu: &CpuBackend,
        batch: &Batch,
        weights: DeltaRuleLayer<CpuBackend>,
        projections: Projections,
        output: &mut [f32],
    ) {
        let (shape, chains) = (self.shape, &batch.state_chains);
        assert!(weights.layer < shape.layer_count);
        batch.check_state_chains(self.slot_count);
        let states = SharedMutSlice::new(cast_slice_mut(&mut self.memory));
        let context = LayerContext { isa: cpu.isa, shape, weights, states };

        let channels = SharedMutSlice::new(&mut *projections.channels);
        cpu.pool.for_each_index(shape.count_channels() / shape.head_size, |head| {
            // SAFETY: each head is passed to exactly one call.
            unsafe { context.convolve_head(chains, head, &channels) }
        });

        let (output, head_count) = (SharedMutSlice::new(output), shape.value_head_count);
        cpu.pool.for_each_index(chains.len() * head_count, |index| {
            // SAFETY: each chain and head is passed to exactly one call, and the chains are checked above.
            unsafe {
                context.run_chain(&chains[index / head_count], index % head_count, &projections, &output)
            }
        });
    }
}
