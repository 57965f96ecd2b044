//! The [`Backend`] operations on a GPU. Each checks the extents of its buffers, and then launches its kernels.

use std::sync::{Arc, PoisonError};

use super::CudaBackend;
use super::attention::{KvCache, RopeTables};
use super::delta_rule::RecurrentStates;
use super::driver::Address;
use super::driver::Argument::{Count, Float, Pointer};
use super::experts::ExpertWorkspace;
use super::linear::Linear;
use super::linear_loader::LinearLoader;
use super::metadata::pad_row_count;
use super::packing::{PADDING, pad_width};
use super::step::{Step, StepState};
use super::tensor::{InputScale, LinearInput, LinearOutput, Matrix, Vector, get_optional_values};
use crate::backend::{
    Activation, AttentionParams, Backend, Batch, Branch, CacheCapacity, DeltaRuleLayer, DeviceError,
    ExpertLayer, ExpertShape, KvShape, LinearSpec, PendingSamples, PerLayerInput, QkTransform,
    RecurrentShape, ResidualUpdate, RopeConfig, SamplerRequest,
};

impl Backend for CudaBackend {
    type Vector = Vector;
    type Linear = Linear;
    type Tensor = Matrix<f32>;
    type LinearInput = LinearInput;
    type LinearOutput = LinearOutput;
    type RopeTables = RopeTables;
    type KvCache = KvCache;
    type ExpertWorkspace = ExpertWorkspace;
    type RecurrentStates = RecurrentStates;
    type StepState = StepState;
    type Step<'a> = Step;

    const IS_ASYNCHRONOUS: bool = true;

    fn load_vector(&self, values: Vec<f32>) -> Result<Vector, DeviceError> {
        Vector::new(&self.driver, values)
    }

    fn load_linears(&self, specs: &[LinearSpec]) -> Result<Vec<Linear>, DeviceError> {
        LinearLoader::load_all(self, specs)
    }

    fn create_tensor(&self, width: usize) -> Result<Matrix<f32>, DeviceError> {
        Matrix::new(&self.driver, self.limits.max_rows, &[width])
    }

    fn create_linear_input(&self, input_size: usize) -> Result<LinearInput, DeviceError> {
        LinearInput::new(&self.driver, self.limits.max_rows, input_size)
    }

    fn create_linear_output(
        &self,
        max_rows: usize,
        output_sizes: &[usize],
    ) -> Result<LinearOutput, DeviceError> {
        LinearOutput::new(&self.driver, pad_row_count(max_rows), output_sizes)
    }

    fn create_rope_tables(&self, config: &RopeConfig) -> Result<RopeTables, DeviceError> {
        RopeTables::new(self, config)
    }

    fn create_kv_cache(&self, shape: KvShape, page_count: usize) -> Result<KvCache, DeviceError> {
        KvCache::new(self, shape, page_count)
    }

    fn create_expert_workspace(&self, shape: ExpertShape) -> Result<ExpertWorkspace, DeviceError> {
        ExpertWorkspace::new(self, shape)
    }

    fn create_recurrent_states(
        &self,
        shape: RecurrentShape,
        slot_count: usize,
    ) -> Result<RecurrentStates, DeviceError> {
        RecurrentStates::new(self, shape, slot_count)
    }

    fn create_step_state(&self, capacity: CacheCapacity) -> StepState {
        StepState::new(capacity)
    }

    fn run_step(
        &self,
        state: &mut StepState,
        batch: &Batch,
        forward: impl FnMut(&mut Step) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        state.run_step(self, batch, forward)
    }

    fn embed_tokens(
        &self,
        step: &Step,
        table: &Linear,
        scale: f32,
        residual: &mut Matrix<f32>,
    ) -> Result<(), DeviceError> {
        let segment = &table.segments[0];
        let arguments = [
            Pointer(residual.get_rows(step.row_count, table.input_size)),
            Pointer(table.get_packed_weights(segment, &segment.outputs)),
            Pointer(step.metadata),
            Count(segment.outputs.len()),
            Count(table.input_size / PADDING),
            Float(scale),
        ];
        // SAFETY: the extents are checked above, and the kernel clamps token ids to the table.
        unsafe { segment.kernels.launch("embed_tokens", [step.row_count, 1], &arguments) }
    }

    fn add_and_normalize(
        &self,
        step: &Step,
        residual: &mut Matrix<f32>,
        update: Option<ResidualUpdate<Self>>,
        gains: Option<&Vector>,
        epsilon: f32,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let (row_count, stride, update) = (step.row_count, residual.stride, update.as_ref());
        output.scale = gains.map_or(InputScale::PerRow, |gains| InputScale::Uniform(gains.output_scale));
        let arguments = [
            Pointer(output.values.get_rows(row_count, stride)),
            Pointer(output.row_scales.get_address(0, 4 * row_count)),
            Pointer(residual.get_rows(row_count, stride)),
            Pointer(update.map_or(0, |update| update.values.values.get_rows(row_count, stride))),
            Pointer(update.map_or(0, |update| update.values.get_pending_scales(row_count))),
            Pointer(get_optional_values(update.and_then(|update| update.norm), stride)),
            Pointer(get_optional_values(gains, stride)),
            Count(stride / 4),
            Count(residual.part_widths[0]),
            Float(epsilon),
            Float(update.map_or(1.0, |update| update.scale)),
            Float(update.map_or(1.0, |update| update.residual_scale)),
            Float(gains.map_or(1.0, |gains| 1.0 / gains.output_scale)),
        ];
        // SAFETY: the extents are checked above.
        unsafe { step.elementwise.launch("add_and_normalize", [row_count, 1], &arguments) }
    }

    fn apply_linear(
        &self,
        step: &Step,
        linear: &Linear,
        input: &mut LinearInput,
        output: &mut LinearOutput,
    ) -> Result<(), DeviceError> {
        let row_count = step.row_count;
        if row_count > output.values.max_rows {
            return Err(DeviceError::StepTooLarge { row_count, max_rows: output.values.max_rows });
        }
        let (alpha, row_scales) = match input.scale {
            InputScale::Uniform(scale) => (scale, None),
            InputScale::PerRow | InputScale::Deferred => (1.0, Some(Arc::clone(&input.row_scales))),
        };
        let rows = output.values.get_rows(row_count, linear.output_size);
        // SAFETY: `get_rows` checks both shapes.
        unsafe {
            linear.multiply_rows(rows, input.values.get_rows(row_count, linear.input_size), row_count, alpha)
        }?;
        output.pending_scales = row_scales;

        if linear.bias.is_none() && !matches!(input.scale, InputScale::PerRow) {
            return Ok(());
        }
        let arguments = [
            Pointer(rows),
            Pointer(output.get_pending_scales(row_count)),
            Pointer(linear.bias.as_ref().map_or(0, |bias| bias.get_address(0, 4 * linear.output_size))),
            Count(linear.output_size / 4),
        ];
        output.pending_scales = None;
        // SAFETY: the extents are checked above.
        unsafe { step.elementwise.launch("scale_and_add_bias", [row_count, 1], &arguments) }
    }

    fn apply_gate(
        &self,
        step: &Step,
        activation: Activation,
        gate_up: &LinearOutput,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        launch_gate(step, step.row_count, activation, gate_up, output)
    }

    fn apply_per_layer_gate(
        &self,
        step: &Step,
        activation: Activation,
        gate: &LinearOutput,
        PerLayerInput { layer, embeddings, projections, norm, epsilon }: PerLayerInput<Self>,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let (row_count, stride, input_stride) = (step.row_count, pad_width(norm.len), embeddings.stride);
        assert!((layer + 1) * norm.len <= input_stride);
        let layer_offset = (4 * layer * norm.len) as Address;
        output.scale = InputScale::Deferred;
        let arguments = [
            Pointer(output.values.get_rows(row_count, stride)),
            Pointer(output.row_scales.get_address(0, 4 * row_count)),
            Pointer(gate.get_rows(row_count, stride)),
            Pointer(projections.get_rows(step.shape.row_count, input_stride) + layer_offset),
            Pointer(embeddings.get_rows(step.shape.row_count, input_stride) + layer_offset),
            Pointer(norm.get_values(norm.len)),
            Pointer(step.row_indices),
            Count(input_stride),
            Count(stride / 4),
            Count(norm.len),
            Count(activation as usize),
            Float(epsilon),
        ];
        // SAFETY: the extents are checked above, and the row indices by `encode_batch`.
        unsafe { step.elementwise.launch("apply_per_layer_gate", [row_count, 1], &arguments) }
    }

    fn apply_experts(
        &self,
        step: &Step,
        experts: ExpertLayer<Self>,
        router_logits: &LinearOutput,
        input: &mut LinearInput,
        workspace: &mut ExpertWorkspace,
        output: &mut LinearOutput,
    ) -> Result<(), DeviceError> {
        workspace.apply_experts(step, experts, router_logits, input, output)
    }

    fn merge_branches(
        &self,
        step: &Step,
        routed: Branch<Self>,
        shared: Branch<Self>,
        shared_gate: Option<&LinearOutput>,
        epsilon: f32,
    ) -> Result<(), DeviceError> {
        let (row_count, stride) = (step.row_count, routed.values.values.stride);
        let arguments = [
            Pointer(routed.values.values.get_rows(row_count, stride)),
            Pointer(routed.values.get_pending_scales(row_count)),
            Pointer(get_optional_values(routed.norm, stride)),
            Pointer(shared.values.values.get_rows(row_count, stride)),
            Pointer(shared.values.get_pending_scales(row_count)),
            Pointer(get_optional_values(shared.norm, stride)),
            Pointer(shared_gate.map_or(0, |gate| gate.get_rows(row_count, PADDING))),
            Count(PADDING),
            Count(stride / 4),
            Count(routed.values.values.part_widths[0]),
            Float(epsilon),
        ];
        routed.values.pending_scales = None;
        // SAFETY: the extents are checked above.
        unsafe { step.elementwise.launch("merge_branches", [row_count, 1], &arguments) }
    }

    fn apply_delta_rule(
        &self,
        step: &Step,
        layer: DeltaRuleLayer<Self>,
        projections: &mut LinearOutput,
        states: &mut RecurrentStates,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        states.apply_delta_rule(step, layer, projections, output)
    }

    fn cap_logits(&self, step: &Step, limit: f32, logits: &mut LinearOutput) -> Result<(), DeviceError> {
        let stride = logits.values.stride;
        let arguments = [Pointer(logits.get_rows(step.row_count, stride)), Count(stride / 4), Float(limit)];
        let grid = [step.row_count, (stride / 4).div_ceil(step.elementwise.count_threads())];
        // SAFETY: the extents are checked above.
        unsafe { step.elementwise.launch("cap_logits", grid, &arguments) }
    }

    fn update_rope_tables(&self, step: &Step, tables: &mut RopeTables) -> Result<(), DeviceError> {
        tables.compute_rotations(step)
    }

    fn store_keys_values(
        &self,
        step: &Step,
        params: AttentionParams,
        transform: QkTransform<Self>,
        qkv: &mut LinearOutput,
        cache: &mut KvCache,
    ) -> Result<(), DeviceError> {
        cache.store_keys_values(step, params, transform, qkv)
    }

    fn compute_attention(
        &self,
        step: &mut Step,
        params: AttentionParams,
        sinks: Option<&Vector>,
        qkv: &mut LinearOutput,
        cache: &KvCache,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        cache.compute_attention(step, params, sinks, qkv, output)
    }

    fn select_logit_rows(&self, step: &mut Step) {
        step.row_count = step.shape.logit_row_count;
        step.row_indices = step.get_metadata_address(step.shape.get_logit_rows_offset());
    }

    fn gather_rows(
        &self,
        step: &Step,
        source: &Matrix<f32>,
        destination: &mut Matrix<f32>,
    ) -> Result<(), DeviceError> {
        let arguments = [
            Pointer(destination.get_rows(step.row_count, source.stride)),
            Pointer(source.get_rows(step.shape.row_count, source.stride)),
            Pointer(step.row_indices),
            Count(source.stride / 4),
        ];
        // SAFETY: the extents are checked above, and the row indices by `encode_batch`.
        unsafe { step.elementwise.launch("gather_rows", [step.row_count, 1], &arguments) }
    }

    fn copy_from_peer(
        &self,
        _: &Self,
        source: &Matrix<f32>,
        row_count: usize,
        destination: &mut Matrix<f32>,
    ) -> Result<(), DeviceError> {
        destination.buffer.copy_from_peer(&source.buffer, 4 * pad_row_count(row_count) * source.stride)
    }

    fn read_tensor(&self, tensor: &Matrix<f32>, row_count: usize) -> Result<Vec<f32>, DeviceError> {
        tensor.read_rows(0, row_count)
    }

    fn read_logits(&self, logits: &LinearOutput, row: usize) -> Result<Vec<f32>, DeviceError> {
        logits.values.read_rows(row, 1)
    }

    fn launch_sampler(
        &self,
        requests: &[SamplerRequest<(&LinearOutput, usize)>],
    ) -> Result<PendingSamples, DeviceError> {
        self.sampler.lock().unwrap_or_else(PoisonError::into_inner).launch(self, requests)
    }
}

/// [`Backend::apply_gate`] for the first `row_count` rows.
pub(super) fn launch_gate(
    step: &Step,
    row_count: usize,
    activation: Activation,
    gate_up: &LinearOutput,
    output: &mut LinearInput,
) -> Result<(), DeviceError> {
    let stride = output.values.stride;
    output.scale = InputScale::Deferred;
    let arguments = [
        Pointer(output.values.get_rows(row_count, stride)),
        Pointer(output.row_scales.get_address(0, 4 * row_count)),
        Pointer(gate_up.get_rows(row_count, 2 * stride)),
        Count(stride / 4),
        Count(activation as usize),
    ];
    // SAFETY: the extents are checked above.
    unsafe { step.elementwise.launch("apply_gate", [row_count, 1], &arguments) }
}
