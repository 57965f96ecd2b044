//! The recurrent states of linear-attention layers, and the launches of delta_rule.cu.

use std::sync::Arc;

use super::CudaBackend;
use super::driver::Argument::{Count, Float, Pointer};
use super::driver::{Address, DeviceBuffer};
use super::modules::{Kernels, ModuleKind};
use super::packing::pad_width;
use super::step::Step;
use super::tensor::{InputScale, LinearInput, LinearOutput};
use crate::backend::recurrent::L2_NORM_EPSILON;
use crate::backend::{DeltaRuleLayer, DeviceError, RecurrentShape};

/// The chains that run in parallel. With a block for each part of each head, that fills a GPU.
const MAX_PARALLEL_CHAINS: usize = 32;
/// The threads that share a column of a head's matrix.
const COLUMN_THREADS: usize = 4;

pub struct RecurrentStates {
    /// f32 `[layer][slot]`; delta_rule.cu describes a slot.
    buffer: DeviceBuffer,
    shape: RecurrentShape,
    slot_count: usize,
    kernels: Arc<Kernels>,
}

impl RecurrentStates {
    pub(super) fn new(
        backend: &CudaBackend,
        shape: RecurrentShape,
        slot_count: usize,
    ) -> Result<Self, DeviceError> {
        let RecurrentShape { head_size, convolution_width, .. } = shape;
        Ok(Self {
            buffer: DeviceBuffer::new(&backend.driver, slot_count * shape.state_bytes())?,
            shape,
            slot_count,
            kernels: backend.load_kernels(ModuleKind::DeltaRule { head_size, convolution_width })?,
        })
    }

    pub(super) fn apply_delta_rule(
        &mut self,
        step: &Step,
        layer: DeltaRuleLayer<CudaBackend>,
        projections: &mut LinearOutput,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        assert!(
            step.shape.has_states && step.row_indices == 0 && step.capacity.state_count <= self.slot_count
        );
        let RecurrentShape { key_head_count, value_head_count, head_size, convolution_width, .. } =
            self.shape;
        let (row_count, channel_count) = (step.row_count, self.shape.count_channels());
        let [gate_offset, gate_width, beta_width, alpha_width] =
            self.shape.list_projection_sizes().map(pad_width);
        let beta_offset = gate_offset + gate_width;
        let stride = beta_offset + beta_width + alpha_width;
        let (history_size, slot_size) =
            ((convolution_width - 1) * channel_count, self.shape.count_layer_values());
        let layer_bytes = 4 * self.slot_count * slot_size;
        let states = self.buffer.get_address(layer.layer * layer_bytes, layer_bytes);
        let projections = Pointer(projections.get_rows(row_count, stride));
        let [chains, updates] =
            step.shape.get_state_offsets().map(|offset| Pointer(step.get_metadata_address(offset)));

        let convolution = [
            projections,
            Pointer(states),
            Pointer(layer.convolution.get_values(channel_count * convolution_width)),
            chains,
            updates,
            Count(stride),
            Count(slot_size),
            Count(channel_count),
        ];
        let update = [
            projections,
            Pointer(states + 4 * history_size as Address),
            Pointer(layer.decay_rates.get_values(value_head_count)),
            Pointer(layer.decay_biases.get_values(value_head_count)),
            chains,
            updates,
            Count(stride),
            Count(slot_size),
            Count(beta_offset),
            Count(beta_offset + beta_width),
            Count(key_head_count),
            Float(L2_NORM_EPSILON),
        ];
        output.scale = InputScale::Deferred;
        let gate = [
            Pointer(output.values.get_rows(row_count, gate_width)),
            Pointer(output.row_scales.get_address(0, 4 * row_count)),
            projections,
            Pointer(layer.norm.get_values(head_size)),
            Count(stride),
            Count(2 * key_head_count * head_size),
            Count(gate_offset),
            Count(value_head_count),
            Count(gate_width / 4),
            Float(layer.epsilon),
        ];
        let (chain_count, thread_count) = (row_count.min(MAX_PARALLEL_CHAINS), self.kernels.count_threads());
        let head_blocks = (head_size * COLUMN_THREADS).div_ceil(thread_count);
        // SAFETY: the extents are checked above, and the rows and slots of the updates by `encode_batch`.
        unsafe {
            let grid = [chain_count, channel_count.div_ceil(thread_count)];
            self.kernels.launch("convolve_channels", grid, &convolution)?;
            self.kernels.launch("update_states", [chain_count, value_head_count * head_blocks], &update)?;
            self.kernels.launch("normalize_and_gate", [row_count, 1], &gate)
        }
    }
}
