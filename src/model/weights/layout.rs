//! The names and shapes of a decoder's tensors in a GGUF file.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use super::finder::{LinearShape, TensorFinder};
use super::{
    AttentionWeights, BlockWeights, DeltaRuleWeights, ExpertWeights, HeadWeights, LayerWeights, LinearIndex,
    MixerWeights, PerLayerEmbedding, PerLayerWeights, StoredWeights,
};
use crate::backend::{
    AttentionWindow, BatchLimits, ExpertShape, ExpertWeighting, LinearPart, RecurrentShape,
};
use crate::gguf::{FileError, Gguf};
use crate::model::ModelConfig;
use crate::model::architecture::{Architecture, FIXED_FACTORS_TENSOR, SharedExpert};
use crate::model::config::{AttentionConfig, ExpertConfig, LayerConfig, Mixer};

impl<'a> StoredWeights<'a> {
    /// Locates the weights of `layers`, for steps within `limits`. It reads no matrix.
    pub fn from_gguf(
        gguf: &'a Gguf,
        config: &'a ModelConfig,
        layers: Range<usize>,
        limits: BatchLimits,
    ) -> Result<Self, FileError> {
        let (has_embedding, has_head) = (layers.start == 0, layers.end == config.layers.len());
        let architecture = Architecture::from_gguf(gguf)?;
        let finder = TensorFinder::new(gguf, architecture.required_tensors.concat());
        let mut layout = Layout { gguf, finder, config, architecture, limits };
        let layers = layers.map(|index| layout.find_layer(index)).collect::<Result<_, _>>()?;
        layout.finder.prefix.clear();

        if layout.finder.expects_tensor(FIXED_FACTORS_TENSOR) {
            gguf.require_tensor_with_shape(FIXED_FACTORS_TENSOR, &[config.ropes[0].frequencies.len()])?;
        }
        let is_tied = !layout.finder.expects_tensor("output.weight");
        let head = has_head.then(|| layout.find_head(is_tied)).transpose()?;
        let embedding = match &head {
            _ if !has_embedding => None,
            Some(head) if is_tied => Some(head.linear),
            _ => Some(layout.find_vocab_matrix("token_embd", config.hidden_size, 0)?),
        };
        let per_layer_embedding =
            config.per_layer_input_size.map(|size| layout.find_per_layer_embedding(size)).transpose()?;
        if has_embedding && has_head {
            // The RoPE factors are read into the configuration.
            let skipped_prefixes = architecture.list_prediction_layer_prefixes(gguf, config.layers.len())?;
            layout.finder.reject_unused_tensors(|name| {
                name.starts_with("rope_") || skipped_prefixes.iter().any(|prefix| name.starts_with(prefix))
            })?;
        }
        let TensorFinder { vectors, linears, .. } = layout.finder;
        Ok(Self { vectors, linears, embedding, per_layer_embedding, layers, head })
    }
}

struct Layout<'a> {
    gguf: &'a Gguf,
    finder: TensorFinder<'a>,
    config: &'a ModelConfig,
    architecture: &'static Architecture,
    limits: BatchLimits,
}

impl<'a> Layout<'a> {
    fn get_linear_shape(&self, input_size: usize) -> LinearShape {
        LinearShape { input_size, max_rows: self.limits.max_rows, experts: None }
    }

    fn find_layer(&mut self, index: usize) -> Result<LayerWeights, FileError> {
        let (layer, hidden_size) = (&self.config.layers[index], self.config.hidden_size);
        self.finder.prefix = format!("blk.{index}.");
        let (mixer_block, mixer) = match layer.mixer {
            Mixer::Attention(attention) => self.find_attention(layer, attention)?,
            Mixer::DeltaRule(shape) => self.find_delta_rule(layer, shape)?,
        };
        let is_shared_expert =
            layer.experts.is_some() && self.architecture.shared_expert != SharedExpert::DenseBlock;
        let suffix = if is_shared_expert { "_shexp" } else { "" };
        let feed_forward_norm = self.architecture.feed_forward_norm;
        let post_mixer_norm = Some("post_attention_norm.weight").filter(|&name| name != feed_forward_norm);
        let output_scale = "layer_output_scale.weight";
        Ok(LayerWeights {
            mixer_norm: self.finder.find_vector("attn_norm.weight", hidden_size)?,
            mixer_block,
            mixer,
            post_mixer_norm: post_mixer_norm
                .map_or(Ok(None), |name| self.finder.find_optional_vector(name, hidden_size))?,
            feed_forward_norm: self.finder.find_vector(feed_forward_norm, hidden_size)?,
            dense: layer.dense_size.map(|size| self.find_feed_forward(suffix, size, None)).transpose()?,
            experts: layer.experts.map(|experts| self.find_experts(experts)).transpose()?,
            post_feed_forward_norm: self.finder.find_optional_vector("post_ffw_norm.weight", hidden_size)?,
            per_layer_input: (self.config.per_layer_input_size)
                .map(|size| self.find_per_layer_block(size))
                .transpose()?,
            output_scale: match self.finder.has_tensor(output_scale) {
                true => self.finder.read_values(output_scale, &[1])?[0],
                false => 1.0,
            },
        })
    }

    /// Completes a block with the projection `second_name` from `inner_size` values to the hidden size.
    fn find_block(
        &mut self,
        first_parts: Vec<LinearPart<'a>>,
        second_name: &str,
        inner_size: usize,
        experts: Option<ExpertShape>,
    ) -> Result<BlockWeights, FileError> {
        let hidden_size = self.config.hidden_size;
        let [first_shape, second_shape] =
            [hidden_size, inner_size].map(|size| LinearShape { experts, ..self.get_linear_shape(size) });
        Ok(BlockWeights {
            first: self.finder.add_linear(first_parts, first_shape),
            second: self.finder.find_linear(second_name, hidden_size, second_shape)?,
        })
    }

    fn find_attention(
        &mut self,
        layer: &LayerConfig,
        attention: AttentionConfig,
    ) -> Result<(BlockWeights, MixerWeights), FileError> {
        let parts = self.find_attention_parts(&layer.list_projection_sizes(), attention)?;
        let block = self.find_block(parts, "attn_output", layer.get_mixer_size(), None)?;
        let AttentionConfig { head_count, head_size, has_unit_qk_norm, has_unit_value_norm, .. } = attention;
        let mut find_head_norm = |name| match has_unit_qk_norm {
            true => Ok(Some(self.finder.add_vector(vec![1.0; head_size]))),
            false => self.finder.find_optional_vector(name, head_size),
        };
        let weights = AttentionWeights {
            query_norm: find_head_norm("attn_q_norm.weight")?,
            key_norm: match attention.kv_source_layer {
                Some(_) => None,
                None => find_head_norm("attn_k_norm.weight")?,
            },
            value_norm: has_unit_value_norm.then(|| self.finder.add_vector(vec![1.0; head_size])),
            sinks: self.finder.find_optional_vector("attn_sinks.weight", head_count)?,
        };
        Ok((block, MixerWeights::Attention(attention, weights)))
    }

    /// The parts of [`LayerConfig::list_projection_sizes`], which are `sizes`.
    fn find_attention_parts(
        &mut self,
        sizes: &[usize],
        attention: AttentionConfig,
    ) -> Result<Vec<LinearPart<'a>>, FileError> {
        let shape = self.get_linear_shape(self.config.hidden_size);
        if attention.kv_source_layer.is_some() {
            // Some files keep these tensors, which the model never applies.
            for name in ["attn_k.weight", "attn_k_norm.weight", "attn_v.weight"] {
                self.finder.ignore_tensor(name);
            }
            return self.finder.find_parts("attn_q", sizes, shape);
        }
        if attention.has_output_gate {
            // Each head's query rows are followed by its gate rows.
            let AttentionConfig { head_count, head_size, .. } = attention;
            let mut parts = self.finder.split_tensor(
                "attn_q",
                &[2 * sizes[0]],
                shape.input_size,
                head_count,
                &[head_size; 2],
            )?;
            let kv_parts =
                self.finder.find_stacked_parts("attn_kv", &["attn_k", "attn_v"], &sizes[1..3], shape)?;
            parts.splice(1..1, kv_parts);
            return Ok(parts);
        }
        // A full-attention layer that normalizes its values may derive them from the key projection.
        let reuses_keys = attention.has_unit_value_norm
            && attention.window == AttentionWindow::Full
            && !self.finder.has_tensor("attn_v.weight");
        let names = ["attn_q", "attn_k", if reuses_keys { "attn_k" } else { "attn_v" }];
        self.finder.find_stacked_parts("attn_qkv", &names, sizes, shape)
    }

    fn find_delta_rule(
        &mut self,
        layer: &LayerConfig,
        recurrent: RecurrentShape,
    ) -> Result<(BlockWeights, MixerWeights), FileError> {
        let (sizes, shape) =
            (recurrent.list_projection_sizes(), self.get_linear_shape(self.config.hidden_size));
        let finder = &mut self.finder;
        let mut parts =
            finder.find_stacked_parts("attn_qkv_gate", &["attn_qkv", "attn_gate"], &sizes[..2], shape)?;
        parts.extend(finder.find_stacked_parts(
            "ssm_beta_alpha",
            &["ssm_beta", "ssm_alpha"],
            &sizes[2..],
            shape,
        )?);
        let convolution = finder
            .read_values("ssm_conv1d.weight", &[recurrent.count_channels(), recurrent.convolution_width])?;
        let weights = DeltaRuleWeights {
            convolution: finder.add_vector(convolution),
            decay_rates: finder.find_vector("ssm_a", recurrent.value_head_count)?,
            decay_biases: finder.find_vector("ssm_dt.bias", recurrent.value_head_count)?,
            norm: finder.find_vector("ssm_norm.weight", recurrent.head_size)?,
        };
        Ok((
            self.find_block(parts, "ssm_out", layer.get_mixer_size(), None)?,
            MixerWeights::DeltaRule(weights),
        ))
    }

    /// The matrices `ffn_gate`, `ffn_up` and `ffn_down`, with `suffix`.
    fn find_feed_forward(
        &mut self,
        suffix: &str,
        size: usize,
        experts: Option<ExpertShape>,
    ) -> Result<BlockWeights, FileError> {
        let [gate, up, down] = ["gate", "up", "down"].map(|name| format!("ffn_{name}{suffix}"));
        let fused_name = if experts.is_some() { "ffn_gate_up_exps" } else { &up };
        let shape = LinearShape { experts, ..self.get_linear_shape(self.config.hidden_size) };
        let parts = self.finder.find_stacked_parts(fused_name, &[&gate, &up], &[size; 2], shape)?;
        self.find_block(parts, &down, size, experts)
    }

    fn find_experts(
        &mut self,
        ExpertConfig { shape, weighting }: ExpertConfig,
    ) -> Result<ExpertWeights, FileError> {
        let (hidden_size, shared_expert) = (self.config.hidden_size, self.architecture.shared_expert);
        let router_shape = self.get_linear_shape(hidden_size);
        let mut weights = ExpertWeights {
            shared_gate: (shared_expert == SharedExpert::Gated)
                .then(|| self.finder.find_linear("ffn_gate_inp_shexp", 1, router_shape))
                .transpose()?,
            router_norm: None,
            router: self.finder.find_linear("ffn_gate_inp", shape.expert_count, router_shape)?,
            weighting,
            input_norm: None,
            block: self.find_feed_forward("_exps", shape.intermediate_size, Some(shape))?,
            output_scales: None,
            routed_norm: None,
            shared_norm: None,
        };
        let has_bias = self.finder.linears[weights.block.first].parts.iter().any(|part| part.bias.is_some());
        if has_bias && weighting == ExpertWeighting::SigmoidOnInput {
            return Err(FileError::unsupported(
                self.gguf.path(),
                "its experts have biases and weighted inputs",
            ));
        }
        if shared_expert == SharedExpert::DenseBlock {
            let (finder, router_scale) = (&mut self.finder, 1.0 / (hidden_size as f32).sqrt());
            weights.router_norm =
                Some(finder.find_scaled_vector("ffn_gate_inp.scale", hidden_size, router_scale)?);
            weights.input_norm = Some(finder.find_vector("pre_ffw_norm_2.weight", hidden_size)?);
            weights.output_scales = Some(finder.find_vector("ffn_down_exps.scale", shape.expert_count)?);
            weights.shared_norm = Some(finder.find_vector("post_ffw_norm_1.weight", hidden_size)?);
            weights.routed_norm = Some(finder.find_vector("post_ffw_norm_2.weight", hidden_size)?);
        }
        Ok(weights)
    }

    fn find_per_layer_block(&mut self, size: usize) -> Result<PerLayerWeights, FileError> {
        let hidden_size = self.config.hidden_size;
        let parts = self.finder.find_parts("inp_gate", &[size], self.get_linear_shape(hidden_size))?;
        Ok(PerLayerWeights {
            block: self.find_block(parts, "proj", size, None)?,
            post_norm: self.finder.find_vector("post_norm.weight", hidden_size)?,
        })
    }

    /// The input is `(rms_norm(projection / √hidden_size) + √size × embedding) / √2`. The constants are folded
    /// into the norm's epsilon, its gains and the embedding's scale.
    fn find_per_layer_embedding(&mut self, size: usize) -> Result<PerLayerEmbedding, FileError> {
        let (hidden_size, total_size) = (self.config.hidden_size, self.config.layers.len() * size);
        Ok(PerLayerEmbedding {
            table: self.find_vocab_matrix("per_layer_token_embd", total_size, 0)?,
            scale: (size as f32).sqrt() * FRAC_1_SQRT_2,
            projection: self.finder.find_linear(
                "per_layer_model_proj",
                total_size,
                self.get_linear_shape(hidden_size),
            )?,
            norm: self.finder.find_scaled_vector("per_layer_proj_norm.weight", size, FRAC_1_SQRT_2)?,
            epsilon: self.config.norm_epsilon * hidden_size as f32,
        })
    }

    /// The head is linear in its input, so the logit scale is folded into the norm.
    fn find_head(&mut self, is_tied: bool) -> Result<HeadWeights, FileError> {
        let &ModelConfig { vocab_size, hidden_size, logit_scale, .. } = self.config;
        let name = if is_tied { "token_embd" } else { "output" };
        Ok(HeadWeights {
            norm: self.finder.find_scaled_vector("output_norm.weight", hidden_size, logit_scale)?,
            linear: self.find_vocab_matrix(name, hidden_size, self.limits.get_max_logit_rows(vocab_size))?,
        })
    }

    /// A matrix with one row of `input_size` values per token.
    fn find_vocab_matrix(
        &mut self,
        name: &str,
        input_size: usize,
        max_rows: usize,
    ) -> Result<LinearIndex, FileError> {
        self.finder.find_linear(
            name,
            self.config.vocab_size,
            LinearShape { input_size, max_rows, experts: None },
        )
    }
}
