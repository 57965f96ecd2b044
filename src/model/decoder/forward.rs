//! The sequence of backend operations in one step.

use std::ops::ControlFlow;

use super::buffers::{BlockBuffers, Buffers, PerLayerBuffers};
use crate::backend::{
    AttentionParams, Backend, Batch, Branch, DeltaRuleLayer, DeviceError, ExpertLayer, PerLayerInput,
    QkTransform, ResidualUpdate,
};
use crate::model::ModelConfig;
use crate::model::config::AttentionConfig;
use crate::model::weights::{
    AttentionWeights, BlockWeights, DeltaRuleWeights, ExpertWeights, LinearIndex, MixerWeights, VectorIndex,
    Weights,
};

/// One step in progress. A layer's `offset` counts from `first_layer`.
pub struct ForwardPass<'a, 'step, B: Backend> {
    pub backend: &'a B,
    pub config: &'a ModelConfig,
    pub first_layer: usize,
    pub weights: &'a Weights<B::Vector, B::Linear>,
    pub batch: &'a Batch<'a>,
    pub step: &'a mut B::Step<'step>,
    pub buffers: &'a mut Buffers<B>,
    /// Whether the current rows are `batch.logit_rows`, whose residual stream is `buffers.logit_residual`.
    pub has_selected_logit_rows: bool,
}

/// How `buffers.update` joins the residual stream.
#[derive(Clone, Copy)]
struct UpdateParams {
    norm: Option<VectorIndex>,
    residual_scale: f32,
}

impl<'a, B: Backend> ForwardPass<'a, '_, B> {
    pub fn run_layers(mut self) -> Result<(), DeviceError> {
        let (backend, config, weights) = (self.backend, self.config, self.weights);
        for tables in &mut self.buffers.rope_tables {
            backend.update_rope_tables(self.step, tables)?;
        }
        self.embed_tokens()?;
        self.normalize_residual(None, Some(weights.layers[0].mixer_norm))?;

        for (offset, layer) in weights.layers.iter().enumerate() {
            if self.first_layer + offset == config.get_hidden_state_depth()
                && !self.batch.hidden_state_rows.is_empty()
            {
                backend.gather_rows(self.step, &self.buffers.residual, &mut self.buffers.hidden_states)?;
            }
            if self.run_mixer(offset)?.is_break() {
                return Ok(());
            }
            let update = UpdateParams { norm: layer.post_mixer_norm, residual_scale: 1.0 };
            self.normalize_residual(Some(update), Some(layer.feed_forward_norm))?;

            self.run_feed_forward(offset)?;
            let mut last_norm = layer.post_feed_forward_norm;
            if let Some(per_layer) = &layer.per_layer_input {
                self.normalize_residual(Some(UpdateParams { norm: last_norm, residual_scale: 1.0 }), None)?;
                self.run_per_layer_block(offset, per_layer.block)?;
                last_norm = Some(per_layer.post_norm);
            }
            // If another device has the next layer, it reads only `residual`, so the choice of `next_norm`
            // has no effect.
            let next_norm = weights.layers.get(offset + 1).map(|next| next.mixer_norm);
            let next_norm =
                next_norm.or(weights.head.as_ref().map(|head| head.norm)).unwrap_or(layer.mixer_norm);
            let update = UpdateParams { norm: last_norm, residual_scale: layer.output_scale };
            self.normalize_residual(Some(update), Some(next_norm))?;
        }

        let Some(head) = &weights.head else { return Ok(()) };
        let Buffers { normalized, logits, .. } = self.buffers;
        backend.apply_linear(self.step, &weights.linears[head.linear], normalized, logits)?;
        config.logit_limit.map_or(Ok(()), |limit| backend.cap_logits(self.step, limit, logits))
    }

    fn get_vector(&self, index: Option<VectorIndex>) -> Option<&'a B::Vector> {
        index.map(|index| &self.weights.vectors[index])
    }

    fn get_linear(&self, index: LinearIndex) -> &'a B::Linear {
        &self.weights.linears[index]
    }

    /// Writes the residual stream and the per-layer inputs, if this decoder has the first layer.
    fn embed_tokens(&mut self) -> Result<(), DeviceError> {
        let (backend, weights) = (self.backend, self.weights);
        let Some(table) = weights.embedding.map(|index| self.get_linear(index)) else { return Ok(()) };
        backend.embed_tokens(self.step, table, self.config.embedding_scale, &mut self.buffers.residual)?;

        let Some(per_layer) = &weights.per_layer_embedding else { return Ok(()) };
        self.normalize_residual(None, None)?;
        let Buffers { normalized, per_layer_inputs, .. } = self.buffers;
        let PerLayerBuffers { embeddings, projections, .. } =
            per_layer_inputs.as_mut().expect("the buffers follow the configuration");
        backend.embed_tokens(self.step, &weights.linears[per_layer.table], per_layer.scale, embeddings)?;
        backend.apply_linear(self.step, &weights.linears[per_layer.projection], normalized, projections)
    }

    /// Adds `buffers.update` to the residual stream if `update` is present, and writes `buffers.normalized`.
    fn normalize_residual(
        &mut self,
        update: Option<UpdateParams>,
        gains: Option<VectorIndex>,
    ) -> Result<(), DeviceError> {
        let (gains, norm) = (self.get_vector(gains), self.get_vector(update.and_then(|update| update.norm)));
        let Buffers { residual, logit_residual, normalized, update: values, .. } = self.buffers;
        let update = update.map(|UpdateParams { residual_scale, .. }| ResidualUpdate {
            values,
            norm,
            scale: self.config.update_scale,
            residual_scale,
        });
        let residual = if self.has_selected_logit_rows { logit_residual } else { residual };
        self.backend.add_and_normalize(
            self.step,
            residual,
            update,
            gains,
            self.config.norm_epsilon,
            normalized,
        )
    }

    /// Writes `buffers.update`, or breaks if no row needs the rest of the step.
    fn run_mixer(&mut self, offset: usize) -> Result<ControlFlow<()>, DeviceError> {
        let (layer, block_index) = (&self.weights.layers[offset], self.buffers.layers[offset].mixer);
        let [first, second] =
            [layer.mixer_block.first, layer.mixer_block.second].map(|index| self.get_linear(index));
        let Buffers { normalized, blocks, .. } = self.buffers;
        self.backend.apply_linear(self.step, first, normalized, &mut blocks[block_index].projections)?;
        match &layer.mixer {
            MixerWeights::Attention(config, weights) => {
                if self.run_attention(offset, config, weights)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            MixerWeights::DeltaRule(weights) => self.run_delta_rule(offset, weights)?,
        }
        let Buffers { blocks, update, .. } = self.buffers;
        self.backend.apply_linear(self.step, second, &mut blocks[block_index].result, update)?;
        Ok(ControlFlow::Continue(()))
    }

    fn run_attention(
        &mut self,
        offset: usize,
        config: &AttentionConfig,
        weights: &AttentionWeights,
    ) -> Result<ControlFlow<()>, DeviceError> {
        let (backend, indices) = (self.backend, self.buffers.layers[offset]);
        let [query_norm, key_norm, value_norm, sinks] =
            [weights.query_norm, weights.key_norm, weights.value_norm, weights.sinks]
                .map(|index| self.get_vector(index));
        let Buffers { kv_caches, rope_tables, residual, logit_residual, blocks, .. } = self.buffers;
        let (BlockBuffers { projections, result, .. }, cache) =
            (&mut blocks[indices.mixer], &mut kv_caches[indices.kv_cache]);
        let &AttentionConfig { head_count, window, scale, rope_index, query_scaling, .. } = config;
        let params = AttentionParams { layer: indices.cache_layer, head_count, window, scale };
        let transform = QkTransform {
            query_norm,
            key_norm,
            value_norm,
            epsilon: self.config.norm_epsilon,
            rope: rope_index.map(|index| &rope_tables[index]),
            query_scaling,
        };
        backend.store_keys_values(self.step, params, transform, projections, cache)?;

        // Once all keys and values are stored, only `batch.logit_rows` are computed.
        if self.first_layer + offset == self.config.get_last_storing_layer() {
            if self.batch.logit_rows.is_empty() {
                return Ok(ControlFlow::Break(()));
            }
            backend.select_logit_rows(self.step);
            backend.gather_rows(self.step, residual, logit_residual)?;
            self.has_selected_logit_rows = true;
        }
        backend.compute_attention(self.step, params, sinks, projections, cache, result)?;
        Ok(ControlFlow::Continue(()))
    }

    fn run_delta_rule(&mut self, offset: usize, weights: &DeltaRuleWeights) -> Result<(), DeviceError> {
        let (indices, vectors) = (self.buffers.layers[offset], &self.weights.vectors);
        let layer = DeltaRuleLayer {
            layer: indices.cache_layer,
            convolution: &vectors[weights.convolution],
            decay_rates: &vectors[weights.decay_rates],
            decay_biases: &vectors[weights.decay_biases],
            norm: &vectors[weights.norm],
            epsilon: self.config.norm_epsilon,
        };
        let BlockBuffers { projections, result, .. } = &mut self.buffers.blocks[indices.mixer];
        let states = self.buffers.recurrent_states.as_mut().expect("the buffers follow the configuration");
        self.backend.apply_delta_rule(self.step, layer, projections, states, result)
    }

    /// Writes `buffers.update`: the dense block's output, the experts', or their sum.
    fn run_feed_forward(&mut self, offset: usize) -> Result<(), DeviceError> {
        let (backend, layer, linears) = (self.backend, &self.weights.layers[offset], &self.weights.linears);
        if let Some((dense, block_index)) = layer.dense.zip(self.buffers.layers[offset].dense) {
            let Buffers { normalized, blocks, experts, update, .. } = self.buffers;
            let BlockBuffers { projections, result, .. } = &mut blocks[block_index];
            let output = match experts {
                Some(experts) if layer.experts.is_some() => &mut experts.shared_update,
                _ => update,
            };
            backend.apply_linear(self.step, &linears[dense.first], normalized, projections)?;
            backend.apply_gate(self.step, self.config.activation, projections, result)?;
            backend.apply_linear(self.step, &linears[dense.second], result, output)?;
        }
        layer.experts.as_ref().map_or(Ok(()), |weights| self.run_experts(weights, layer.dense.is_some()))
    }

    fn run_experts(&mut self, weights: &ExpertWeights, has_shared_expert: bool) -> Result<(), DeviceError> {
        const EXPECTED_BUFFERS: &str = "the buffers follow the configuration";
        let (backend, linears) = (self.backend, &self.weights.linears);
        let [output_scales, routed_norm, shared_norm] =
            [weights.output_scales, weights.routed_norm, weights.shared_norm]
                .map(|index| self.get_vector(index));

        if let Some(gate) = weights.shared_gate {
            let Buffers { normalized, experts, .. } = self.buffers;
            let shared_gate = &mut experts.as_mut().expect(EXPECTED_BUFFERS).shared_gate;
            backend.apply_linear(self.step, &linears[gate], normalized, shared_gate)?;
        }
        if weights.router_norm.is_some() {
            self.normalize_residual(None, weights.router_norm)?;
        }
        let Buffers { normalized, experts, .. } = self.buffers;
        let router_logits = &mut experts.as_mut().expect(EXPECTED_BUFFERS).router_logits;
        backend.apply_linear(self.step, &linears[weights.router], normalized, router_logits)?;
        if weights.input_norm.is_some() {
            self.normalize_residual(None, weights.input_norm)?;
        }

        let Buffers { normalized, experts, update, .. } = self.buffers;
        let buffers = experts.as_mut().expect(EXPECTED_BUFFERS);
        let layer = ExpertLayer {
            gate_up: &linears[weights.block.first],
            down: &linears[weights.block.second],
            activation: self.config.activation,
            weighting: weights.weighting,
            output_scales,
        };
        backend.apply_experts(
            self.step,
            layer,
            &buffers.router_logits,
            normalized,
            &mut buffers.workspace,
            update,
        )?;
        if !has_shared_expert {
            return Ok(());
        }
        backend.merge_branches(
            self.step,
            Branch { values: update, norm: routed_norm },
            Branch { values: &mut buffers.shared_update, norm: shared_norm },
            weights.shared_gate.map(|_| &buffers.shared_gate),
            self.config.norm_epsilon,
        )
    }

    /// Writes `buffers.update` from the unnormalized residual stream and the layer's own input.
    fn run_per_layer_block(&mut self, offset: usize, weights: BlockWeights) -> Result<(), DeviceError> {
        let (backend, Weights { vectors, linears, per_layer_embedding, .. }) = (self.backend, self.weights);
        let Buffers { normalized, per_layer_inputs, update, .. } = self.buffers;
        let (PerLayerBuffers { embeddings, projections, block }, embedding) =
            (per_layer_inputs.as_mut().zip(per_layer_embedding.as_ref()))
                .expect("a model with per-layer inputs is not split");
        let input = PerLayerInput {
            layer: offset,
            embeddings,
            projections,
            norm: &vectors[embedding.norm],
            epsilon: embedding.epsilon,
        };
        backend.apply_linear(self.step, &linears[weights.first], normalized, &mut block.projections)?;
        backend.apply_per_layer_gate(
            self.step,
            self.config.activation,
            &block.projections,
            input,
            &mut block.result,
        )?;
        backend.apply_linear(self.step, &linears[weights.second], &mut block.result, update)
    }
}
