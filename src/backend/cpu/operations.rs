//! The [`Backend`] operations on the CPU, which distribute the kernels over a batch.

use super::CpuBackend;
use super::attention::{AttentionPlan, KvPages};
use super::delta_rule::{Projections, RecurrentStates};
use super::experts::ExpertWorkspace;
use super::gemm::{Linear, LinearInput, MatrixStack};
use super::memory::AlignedBuffer;
use super::rope::RopeTables;
use super::row_ops::{
    add_in_place, add_scaled, apply_gated_activation, apply_soft_cap, multiply_by_sigmoid, rms_norm,
};
use crate::backend::{
    Activation, AttentionParams, AttentionWindow, Backend, Batch, Branch, CacheCapacity, DeltaRuleLayer,
    DeviceError, ExpertLayer, ExpertShape, KvShape, LinearSpec, PendingSamples, PerLayerInput, QkTransform,
    RecurrentShape, ResidualUpdate, RopeConfig, SamplerOutput, SamplerRequest,
};

/// `[row][width]`. Each write resizes it to the row count of the current step.
pub struct Tensor {
    values: AlignedBuffer,
    width: usize,
}

impl Tensor {
    fn new(width: usize) -> Self {
        Self { values: AlignedBuffer::default(), width }
    }

    fn get_row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    fn iter_rows_mut(&mut self) -> std::slice::ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.width)
    }

    fn gather_from(&mut self, source: &Self, rows: &[usize]) {
        self.values
            .resize(rows.len() * source.width)
            .chunks_exact_mut(source.width)
            .zip(rows)
            .for_each(|(destination, &row)| destination.copy_from_slice(source.get_row(row)));
    }
}

pub struct Step<'a> {
    batch: &'a Batch<'a>,
    /// The indices of the current rows in `batch`, ascending.
    rows: Vec<usize>,
    /// The attention plan of the current rows for each cache shape, query head count and window used so far.
    plans: Vec<((KvShape, usize, AttentionWindow), AttentionPlan)>,
}

impl Backend for CpuBackend {
    type Vector = Vec<f32>;
    /// Each part's matrix and bias. The parts share the quantized input, so fusing them would gain nothing.
    type Linear = Vec<(Linear, Option<Vec<f32>>)>;
    type Tensor = Tensor;
    type LinearInput = LinearInput;
    type LinearOutput = Vec<Tensor>;
    type RopeTables = RopeTables;
    type KvCache = KvPages;
    type ExpertWorkspace = ExpertWorkspace;
    type RecurrentStates = RecurrentStates;
    type StepState = ();
    type Step<'a> = Step<'a>;

    const IS_ASYNCHRONOUS: bool = false;

    fn load_vector(&self, values: Vec<f32>) -> Result<Vec<f32>, DeviceError> {
        Ok(values)
    }

    fn load_linears(&self, specs: &[LinearSpec]) -> Result<Vec<Self::Linear>, DeviceError> {
        let mut matrices = Linear::load_all(self, &MatrixStack::list_for_specs(specs))?.into_iter();
        let take_parts = |spec: &LinearSpec| {
            matrices
                .by_ref()
                .take(spec.parts.len())
                .zip(spec.parts.iter().map(|part| part.bias.clone()))
                .collect()
        };
        Ok(specs.iter().map(take_parts).collect())
    }

    fn create_tensor(&self, width: usize) -> Result<Tensor, DeviceError> {
        Ok(Tensor::new(width))
    }

    fn create_linear_input(&self, _input_size: usize) -> Result<LinearInput, DeviceError> {
        Ok(LinearInput::default())
    }

    fn create_linear_output(
        &self,
        _max_rows: usize,
        output_sizes: &[usize],
    ) -> Result<Vec<Tensor>, DeviceError> {
        Ok(output_sizes.iter().copied().map(Tensor::new).collect())
    }

    fn create_rope_tables(&self, config: &RopeConfig) -> Result<RopeTables, DeviceError> {
        Ok(RopeTables::new(config.clone()))
    }

    fn create_kv_cache(&self, shape: KvShape, page_count: usize) -> Result<KvPages, DeviceError> {
        KvPages::new(shape, page_count).map_err(DeviceError::CacheAllocation)
    }

    fn create_expert_workspace(&self, shape: ExpertShape) -> Result<ExpertWorkspace, DeviceError> {
        Ok(ExpertWorkspace::new(shape))
    }

    fn create_recurrent_states(
        &self,
        shape: RecurrentShape,
        slot_count: usize,
    ) -> Result<RecurrentStates, DeviceError> {
        RecurrentStates::new(shape, slot_count).map_err(DeviceError::CacheAllocation)
    }

    fn create_step_state(&self, _: CacheCapacity) {}

    fn run_step(
        &self,
        (): &mut (),
        batch: &Batch,
        mut forward: impl FnMut(&mut Step) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        forward(&mut Step { batch, rows: (0..batch.rows.len()).collect(), plans: Vec::new() })
    }

    fn embed_tokens(
        &self,
        step: &Step,
        table: &Self::Linear,
        scale: f32,
        residual: &mut Tensor,
    ) -> Result<(), DeviceError> {
        let (isa, (table, _)) = (self.isa, &table[0]);
        let rows = residual.values.resize(step.rows.len() * residual.width).chunks_exact_mut(residual.width);
        self.for_each(rows.zip(&step.batch.tokens), |(row, &token)| {
            table.read_row(isa, token as usize, row);
            row.iter_mut().for_each(|value| *value *= scale);
        });
        Ok(())
    }

    fn add_and_normalize(
        &self,
        step: &Step,
        residual: &mut Tensor,
        update: Option<ResidualUpdate<Self>>,
        gains: Option<&Vec<f32>>,
        epsilon: f32,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let (isa, width) = (self.isa, residual.width);
        let update_norm = update.as_ref().and_then(|update| update.norm);
        let (scale, residual_scale) =
            update.as_ref().map_or((1.0, 1.0), |update| (update.scale, update.residual_scale));
        let mut update_rows = update.map(|update| update.values[0].values.chunks_exact_mut(width));
        let rows = (residual.values.chunks_exact_mut(width))
            .zip(output.resize(step.rows.len(), width).chunks_exact_mut(width))
            .map(|(residual, output)| (residual, update_rows.as_mut().and_then(Iterator::next), output));
        self.for_each(rows, |(residual, update, output)| {
            if let Some(update) = update {
                if let Some(update_gains) = update_norm {
                    rms_norm(isa, update, update_gains, epsilon);
                }
                add_scaled(isa, residual, update, scale, residual_scale);
            }
            output.copy_from_slice(residual);
            if let Some(gains) = gains {
                rms_norm(isa, output, gains, epsilon);
            }
        });
        Ok(())
    }

    fn apply_linear(
        &self,
        _: &Step,
        linear: &Self::Linear,
        input: &mut LinearInput,
        output: &mut Vec<Tensor>,
    ) -> Result<(), DeviceError> {
        let isa = self.isa;
        for ((matrix, bias), part) in linear.iter().zip(output) {
            matrix.multiply_input(self, input, &mut part.values);
            if let Some(bias) = bias {
                self.for_each(part.values.chunks_exact_mut(bias.len()), |row| add_in_place(isa, row, bias));
            }
        }
        Ok(())
    }

    fn apply_gate(
        &self,
        step: &Step,
        activation: Activation,
        gate_up: &Vec<Tensor>,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let (isa, gate, up) = (self.isa, &gate_up[0], &gate_up[1]);
        let rows = output.resize(step.rows.len(), gate.width).chunks_exact_mut(gate.width).enumerate();
        self.for_each(rows, |(row, output)| {
            apply_gated_activation(isa, activation, gate.get_row(row), up.get_row(row), output)
        });
        Ok(())
    }

    fn apply_per_layer_gate(
        &self,
        step: &Step,
        activation: Activation,
        gate: &Vec<Tensor>,
        PerLayerInput { layer, embeddings, projections, norm, epsilon }: PerLayerInput<Self>,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let (isa, gate, size) = (self.isa, &gate[0], norm.len());
        let rows = output.resize(step.rows.len(), size).chunks_exact_mut(size).zip(&step.rows).enumerate();
        self.for_each(rows, |(index, (output, &row))| {
            let mut input = projections[0].get_row(row)[layer * size..][..size].to_vec();
            rms_norm(isa, &mut input, norm, epsilon);
            add_in_place(isa, &mut input, &embeddings.get_row(row)[layer * size..]);
            apply_gated_activation(isa, activation, gate.get_row(index), &input, output);
        });
        Ok(())
    }

    fn apply_experts(
        &self,
        _: &Step,
        experts: ExpertLayer<Self>,
        router_logits: &Vec<Tensor>,
        input: &mut LinearInput,
        workspace: &mut ExpertWorkspace,
        output: &mut Vec<Tensor>,
    ) -> Result<(), DeviceError> {
        workspace.apply_experts(self, &experts, &router_logits[0].values, input, &mut output[0].values);
        Ok(())
    }

    fn merge_branches(
        &self,
        _: &Step,
        routed: Branch<Self>,
        shared: Branch<Self>,
        shared_gate: Option<&Vec<Tensor>>,
        epsilon: f32,
    ) -> Result<(), DeviceError> {
        let (isa, norms) = (self.isa, [routed.norm, shared.norm]);
        let rows = routed.values[0].iter_rows_mut().zip(shared.values[0].iter_rows_mut()).enumerate();
        self.for_each(rows, |(row, (routed, shared))| {
            for (values, norm) in [&mut *routed, &mut *shared].into_iter().zip(norms) {
                if let Some(gains) = norm {
                    rms_norm(isa, values, gains, epsilon);
                }
            }
            let mut weight = [1.0];
            if let Some(gate) = shared_gate {
                multiply_by_sigmoid(isa, &mut weight, gate[0].get_row(row));
            }
            add_scaled(isa, routed, shared, weight[0], 1.0);
        });
        Ok(())
    }

    fn cap_logits(&self, _: &Step, limit: f32, logits: &mut Vec<Tensor>) -> Result<(), DeviceError> {
        const VALUES_PER_ITEM: usize = 16_384;
        let isa = self.isa;
        self.for_each(logits[0].values.chunks_mut(VALUES_PER_ITEM), |values| {
            apply_soft_cap(isa, values, limit)
        });
        Ok(())
    }

    fn apply_delta_rule(
        &self,
        step: &Step,
        layer: DeltaRuleLayer<Self>,
        parts: &mut Vec<Tensor>,
        states: &mut RecurrentStates,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let [channels, gates, betas, alphas] = &mut parts[..] else {
            panic!("a delta rule has four projections")
        };
        let output = output.resize(step.rows.len(), gates.width);
        let projections = Projections {
            channels: &mut channels.values,
            gates: &gates.values,
            betas: &betas.values,
            alphas: &alphas.values,
        };
        states.apply_delta_rule(self, step.batch, layer, projections, output);
        Ok(())
    }

    fn update_rope_tables(&self, step: &Step, tables: &mut RopeTables) -> Result<(), DeviceError> {
        for (index, row) in step.batch.rows.iter().enumerate() {
            tables.extend_to(row.position, step.batch.is_long_rope_row(index));
        }
        Ok(())
    }

    fn store_keys_values(
        &self,
        step: &Step,
        params: AttentionParams,
        QkTransform { query_norm, key_norm, value_norm, epsilon, rope, query_scaling }: QkTransform<Self>,
        qkv: &mut Vec<Tensor>,
        cache: &mut KvPages,
    ) -> Result<(), DeviceError> {
        let (isa, head_size, batch) = (self.isa, cache.shape.head_size, step.batch);
        // The current rows are all rows of the batch, unless `qkv` has only queries.
        let mut parts = qkv.iter_mut().map(Tensor::iter_rows_mut);
        let mut parts = [parts.next(), parts.next(), parts.next()];
        let rows = step.rows.iter().map(|&row| (row, parts.each_mut().map(|rows| rows.as_mut()?.next())));
        self.for_each(rows, |(row, [queries, keys, values])| {
            let position = batch.rows[row].position;
            let transforms = [
                (queries, query_norm, rope, query_scaling),
                (keys, key_norm, rope, None),
                (values, value_norm, None, None),
            ];
            for (heads, norm, rope, scaling) in transforms {
                let Some(heads) = heads else { continue };
                if let Some(gains) = norm {
                    heads.chunks_exact_mut(head_size).for_each(|head| rms_norm(isa, head, gains, epsilon));
                }
                if let Some(rope) = rope {
                    rope.rotate_heads(isa, heads, head_size, position, batch.is_long_rope_row(row));
                }
                if let Some(factor) = scaling.map(|scaling| scaling.compute_factor(position)) {
                    heads.iter_mut().for_each(|value| *value *= factor);
                }
            }
        });
        if let [_, keys, values, ..] = &qkv[..] {
            cache.store_kv(self, params.layer, &batch.rows, &keys.values, &values.values, &batch.copies);
        }
        Ok(())
    }

    fn compute_attention(
        &self,
        Step { batch, rows, plans }: &mut Step,
        AttentionParams { layer, head_count, window, scale }: AttentionParams,
        sinks: Option<&Vec<f32>>,
        qkv: &mut Vec<Tensor>,
        cache: &KvPages,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let plan_key = (cache.shape, head_count, window);
        let plan_index = plans.iter().position(|(key, _)| *key == plan_key).unwrap_or_else(|| {
            let attention_rows = Vec::from_iter(rows.iter().map(|&row| batch.rows[row]));
            plans.push((plan_key, AttentionPlan::new(cache.shape, head_count, window, &attention_rows)));
            plans.len() - 1
        });
        let (has_all_rows, width) = (qkv.len() > 1, qkv[0].width);
        // The rows are ascending, so the selected queries can be compacted in place.
        for (index, &row) in rows.iter().enumerate().filter(|&(index, &row)| has_all_rows && index != row) {
            qkv[0].values.copy_within(row * width..(row + 1) * width, index * width);
        }
        let (queries, output) = (&qkv[0].values[..rows.len() * width], output.resize(rows.len(), width));
        let scores = (scale, sinks.map(Vec::as_slice));
        cache.compute_attention(self, layer, &plans[plan_index].1, scores, queries, output);
        if let Some(gates) = qkv.get(3) {
            let (isa, rows) = (self.isa, output.chunks_exact_mut(width).zip(rows.iter()));
            self.for_each(rows, |(output, &row)| multiply_by_sigmoid(isa, output, gates.get_row(row)));
        }
        Ok(())
    }

    fn select_logit_rows(&self, step: &mut Step) {
        if step.rows != step.batch.logit_rows {
            step.rows.clone_from(&step.batch.logit_rows);
            step.plans.clear();
        }
    }

    fn gather_rows(&self, step: &Step, source: &Tensor, destination: &mut Tensor) -> Result<(), DeviceError> {
        destination.gather_from(source, &step.rows);
        Ok(())
    }

    fn copy_from_peer(
        &self,
        _: &Self,
        source: &Tensor,
        row_count: usize,
        destination: &mut Tensor,
    ) -> Result<(), DeviceError> {
        destination.gather_from(source, &Vec::from_iter(0..row_count));
        Ok(())
    }

    fn read_tensor(&self, tensor: &Tensor, row_count: usize) -> Result<Vec<f32>, DeviceError> {
        Ok(tensor.values[..row_count * tensor.width].to_vec())
    }

    fn read_logits(&self, logits: &Vec<Tensor>, row: usize) -> Result<Vec<f32>, DeviceError> {
        Ok(logits[0].get_row(row).to_vec())
    }

    fn launch_sampler(
        &self,
        requests: &[SamplerRequest<(&Vec<Tensor>, usize)>],
    ) -> Result<PendingSamples, DeviceError> {
        let (isa, mut outputs) = (self.isa, vec![SamplerOutput::NonFinite; requests.len()]);
        self.for_each(requests.iter().zip(&mut outputs), |(request, output)| {
            *output = request.map_rows(|&(logits, row)| logits[0].get_row(row)).compute_on_host(isa);
        });
        Ok(Box::new(|| Ok(outputs)))
    }
}
