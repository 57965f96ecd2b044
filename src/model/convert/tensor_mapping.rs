//! Lists the GGUF tensors that a configuration implies, with llama.cpp's names and layouts, and the source of each.

use super::checkpoint_config::CheckpointConfig;
use super::feed_forward_layout::{ExpertLayout, FeedForwardLayout};
use super::layer_shape::{AttentionShape, KvProjections, MixerShape};
use super::model_type::Variant;
use super::quantization::TensorRole;
use super::transform::{IndexMap, Transform, ValueMap};
use crate::backend::{RecurrentShape, RopePairs};

pub const EMBEDDING_TENSOR: &str = "embed_tokens.weight";
pub const OUTPUT_TENSOR: &str = "lm_head.weight";
/// Stands for the expert's index in the name of a per-expert tensor.
pub const EXPERT_PLACEHOLDER: &str = "{expert}";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Required,
    Optional,
    /// The checkpoint may have the tensor, but the model does not use it.
    Unused,
}

#[derive(Clone)]
pub struct TensorMapping {
    pub source_name: String,
    pub gguf_name: String,
    /// In GGUF: `[size]`, `[rows, columns]` or `[experts, rows, columns]`.
    pub shape: Vec<usize>,
    pub role: TensorRole,
    pub transform: Transform,
    pub presence: Presence,
}

impl TensorMapping {
    pub fn new(source_name: &str, gguf_name: &str, shape: &[usize], role: TensorRole) -> Self {
        Self {
            source_name: source_name.into(),
            gguf_name: gguf_name.into(),
            shape: shape.into(),
            role,
            transform: Transform::default(),
            presence: Presence::Required,
        }
    }

    /// Maps the `weight` of a module.
    fn from_module(source_module: &str, gguf_module: &str, shape: &[usize], role: TensorRole) -> Self {
        Self::new(&format!("{source_module}.weight"), &format!("{gguf_module}.weight"), shape, role)
    }

    fn with_transform(self, transform: Transform) -> Self {
        Self { transform, ..self }
    }

    /// Returns this weight's mapping, and that of its bias.
    fn with_bias(self, presence: Presence) -> Vec<Self> {
        let bias = Self {
            source_name: (self.source_name.strip_suffix(".weight"))
                .map_or_else(|| format!("{}_bias", self.source_name), |module| format!("{module}.bias")),
            gguf_name: self.gguf_name.replace(".weight", ".bias"),
            shape: self.shape[..self.shape.len() - 1].into(),
            role: TensorRole::Float,
            transform: Transform::from_columns(self.transform.rows),
            presence,
        };
        vec![self, bias]
    }

    /// Returns the number of stacked matrices, and the shape of each. A vector is one row.
    pub fn get_matrix_layout(&self) -> (usize, [usize; 2]) {
        let get_size = |axis_from_end| self.shape.iter().nth_back(axis_from_end).copied().unwrap_or(1);
        (get_size(2), [get_size(1), get_size(0)])
    }
}

/// Returns the mappings in output order, starting with the token embedding. `has_tensor` selects among the layouts that
/// a model type allows.
pub fn list_mappings(
    config: &CheckpointConfig,
    vocab_size: usize,
    has_tensor: &dyn Fn(&str) -> bool,
) -> Vec<TensorMapping> {
    let has_output_head = !config.has_tied_embeddings || has_tensor(OUTPUT_TENSOR);
    let embedding_shape = [vocab_size, config.hidden_size];
    let embedding_role = if has_output_head { TensorRole::Matrix } else { TensorRole::OutputHead };
    let mut mappings =
        vec![TensorMapping::new(EMBEDDING_TENSOR, "token_embd.weight", &embedding_shape, embedding_role)];
    if let Some(size) = config.per_layer_input_size {
        let total_size = config.layers.len() * size;
        mappings.extend([
            TensorMapping::from_module(
                "embed_tokens_per_layer",
                "per_layer_token_embd",
                &[vocab_size, total_size],
                TensorRole::Matrix,
            ),
            TensorMapping::from_module(
                "per_layer_model_projection",
                "per_layer_model_proj",
                &[total_size, config.hidden_size],
                TensorRole::Precise,
            ),
            map_norm(config, "per_layer_projection_norm", "per_layer_proj_norm", size),
        ]);
    }
    for layer_index in 0..config.layers.len() {
        let qualify_name = |name: &str| format!("layers.{layer_index}.{name}");
        let mapper = LayerMapper { config, layer_index };
        mappings.extend(mapper.map_layer(&|name| has_tensor(&qualify_name(name))).into_iter().map(
            |mapping| TensorMapping {
                source_name: qualify_name(&mapping.source_name),
                gguf_name: format!("blk.{layer_index}.{}", mapping.gguf_name),
                ..mapping
            },
        ));
    }
    mappings.push(map_norm(config, "norm", "output_norm", config.hidden_size));
    if has_output_head {
        let head =
            TensorMapping::new(OUTPUT_TENSOR, "output.weight", &embedding_shape, TensorRole::OutputHead);
        mappings.extend(head.with_bias(Presence::Optional));
    }
    mappings
}

fn map_norm(config: &CheckpointConfig, source_module: &str, gguf_module: &str, size: usize) -> TensorMapping {
    TensorMapping::from_module(source_module, gguf_module, &[size], TensorRole::Float).with_transform(
        Transform { values: ValueMap::Add(config.model_type.norm_offset), ..Transform::default() },
    )
}

/// A block's mappings, as those before its output projection and those of that projection. A layer stores the latter
/// last. The order affects the file's hash, by which a run identifies its model.
type BlockMappings = (Vec<TensorMapping>, Vec<TensorMapping>);

/// Names are relative to the layer.
struct LayerMapper<'a> {
    config: &'a CheckpointConfig,
    layer_index: usize,
}

impl LayerMapper<'_> {
    fn map_layer(&self, has_tensor: &dyn Fn(&str) -> bool) -> Vec<TensorMapping> {
        let &CheckpointConfig { model_type, hidden_size, .. } = self.config;
        let layer = &self.config.layers[self.layer_index];
        let norms = model_type
            .norm_names
            .iter()
            .map(|(source, gguf)| map_norm(self.config, source, gguf, hidden_size));
        let mut blocks = vec![match layer.mixer {
            MixerShape::Attention(shape) => self.map_attention(shape),
            MixerShape::DeltaRule(shape) => self.map_delta_rule(shape),
        }];
        if let Some(size) = layer.dense_size {
            blocks.push(self.map_feed_forward(&model_type.dense_layout, "", &[], size));
        }
        if layer.has_experts {
            let has_layout = |layout: &&ExpertLayout| {
                has_tensor(&layout.experts.source_names[2].replace(EXPERT_PLACEHOLDER, "0"))
            };
            blocks.extend(self.map_experts(
                model_type.expert_layouts.iter().find(has_layout).unwrap_or(&model_type.expert_layouts[0]),
            ));
        }
        if let Some(size) = self.config.per_layer_input_size {
            blocks.push((
                vec![TensorMapping::from_module(
                    "per_layer_input_gate",
                    "inp_gate",
                    &[size, hidden_size],
                    TensorRole::Precise,
                )],
                vec![
                    TensorMapping::from_module(
                        "per_layer_projection",
                        "proj",
                        &[hidden_size, size],
                        TensorRole::Precise,
                    ),
                    map_norm(self.config, "post_per_layer_input_norm", "post_norm", hidden_size),
                ],
            ));
        }
        let scalar = (model_type.variant == Variant::Gemma4).then(|| {
            TensorMapping::new("layer_scalar", "layer_output_scale.weight", &[1], TensorRole::Float)
        });
        let (inputs, outputs): (Vec<_>, Vec<_>) = blocks.into_iter().unzip();
        norms.chain(inputs.into_iter().chain(outputs).flatten()).chain(scalar).collect()
    }

    fn get_sensitive_role(&self) -> TensorRole {
        TensorRole::Sensitive { layer_index: self.layer_index, layer_count: self.config.layers.len() }
    }

    fn map_attention(&self, shape: AttentionShape) -> BlockMappings {
        let &CheckpointConfig { model_type, hidden_size, head_count, .. } = self.config;
        let AttentionShape { kv_head_count, head_dim, kv_projections } = shape;
        let (query_size, kv_size) = (head_count * head_dim, kv_head_count * head_dim);
        let map_projection = |source_module: &str, gguf_module, output_size, role, rows| {
            TensorMapping::from_module(
                &format!("self_attn.{source_module}"),
                gguf_module,
                &[output_size, hidden_size],
                role,
            )
            .with_transform(Transform::from_rows(rows))
            .with_bias(Presence::Optional)
        };
        let mut inputs = Vec::new();
        if model_type.has_qk_norm {
            inputs.push(map_norm(self.config, "self_attn.q_norm", "attn_q_norm", head_dim));
            inputs.push(map_norm(self.config, "self_attn.k_norm", "attn_k_norm", head_dim));
        }
        if model_type.variant == Variant::GptOss {
            inputs.push(TensorMapping::new(
                "self_attn.sinks",
                "attn_sinks.weight",
                &[head_count],
                TensorRole::Float,
            ));
        }
        let (matrix, sensitive) = (TensorRole::Matrix, self.get_sensitive_role());
        if model_type.has_fused_qkv {
            inputs.extend(map_projection(
                "qkv_proj",
                "attn_qkv",
                query_size + 2 * kv_size,
                sensitive,
                IndexMap::Identity,
            ));
        } else {
            let rope_rows = match (model_type.rope_layout, model_type.architecture.rope_layout) {
                (RopePairs::Halves, RopePairs::Interleaved) => {
                    IndexMap::SwapAxes { start: 0, shape: [2, head_dim / 2], block_size: 1 }
                }
                _ => IndexMap::Identity,
            };
            let gated_size = if model_type.variant == Variant::Qwen35 { 2 * query_size } else { query_size };
            inputs.extend(map_projection("q_proj", "attn_q", gated_size, matrix, rope_rows));
            if kv_projections == KvProjections::KeysOnly {
                inputs.extend(map_projection("k_proj", "attn_k", kv_size, sensitive, rope_rows));
            } else {
                inputs.extend(map_projection("k_proj", "attn_k", kv_size, matrix, rope_rows));
                inputs.extend(map_projection("v_proj", "attn_v", kv_size, sensitive, IndexMap::Identity));
            }
        }
        if kv_projections == KvProjections::None {
            let is_kv = |mapping: &&mut TensorMapping| {
                ["attn_k", "attn_v"].iter().any(|prefix| mapping.gguf_name.starts_with(prefix))
            };
            inputs.iter_mut().filter(is_kv).for_each(|mapping| mapping.presence = Presence::Unused);
        }
        let output =
            TensorMapping::from_module("self_attn.o_proj", "attn_output", &[hidden_size, query_size], matrix);
        (inputs, output.with_bias(Presence::Optional))
    }

    /// transformers orders value heads by their key head, while GGUF cycles through the key heads.
    fn map_delta_rule(&self, shape: RecurrentShape) -> BlockMappings {
        use TensorRole::{Float, Matrix};
        let RecurrentShape { key_head_count, value_head_count, head_size, convolution_width, .. } = shape;
        let (hidden_size, channel_count, value_size) =
            (self.config.hidden_size, shape.count_channels(), value_head_count * head_size);
        let [channels, values, heads] = [(channel_count - value_size, head_size), (0, head_size), (0, 1)]
            .map(|(start, block_size)| IndexMap::SwapAxes {
                start,
                shape: [key_head_count, value_head_count / key_head_count],
                block_size,
            });
        let map_tensor = |source_name, gguf_name, shape: &[usize], role, transform| {
            TensorMapping::new(&format!("linear_attn.{source_name}"), gguf_name, shape, role)
                .with_transform(transform)
        };
        let (by_rows, by_columns) = (Transform::from_rows, Transform::from_columns);
        let inputs = vec![
            map_tensor(
                "in_proj_qkv.weight",
                "attn_qkv.weight",
                &[channel_count, hidden_size],
                self.get_sensitive_role(),
                by_rows(channels),
            ),
            map_tensor(
                "in_proj_z.weight",
                "attn_gate.weight",
                &[value_size, hidden_size],
                Matrix,
                by_rows(values),
            ),
            map_tensor(
                "in_proj_b.weight",
                "ssm_beta.weight",
                &[value_head_count, hidden_size],
                Float,
                by_rows(heads),
            ),
            map_tensor(
                "in_proj_a.weight",
                "ssm_alpha.weight",
                &[value_head_count, hidden_size],
                Float,
                by_rows(heads),
            ),
            map_tensor(
                "conv1d.weight",
                "ssm_conv1d.weight",
                &[channel_count, convolution_width],
                Float,
                by_rows(channels),
            ),
            map_tensor("dt_bias", "ssm_dt.bias", &[value_head_count], Float, by_columns(heads)),
            map_tensor(
                "A_log",
                "ssm_a",
                &[value_head_count],
                Float,
                Transform { values: ValueMap::NegativeExp, ..by_columns(heads) },
            ),
            map_tensor("norm.weight", "ssm_norm.weight", &[head_size], Float, Transform::default()),
        ];
        (
            inputs,
            vec![map_tensor(
                "out_proj.weight",
                "ssm_out.weight",
                &[hidden_size, value_size],
                Matrix,
                by_columns(values),
            )],
        )
    }

    /// `gguf_suffix` follows `ffn_gate`, `ffn_up` and `ffn_down`. `stack_shape` is `[expert_count]` or empty.
    fn map_feed_forward(
        &self,
        layout: &FeedForwardLayout,
        gguf_suffix: &str,
        stack_shape: &[usize],
        size: usize,
    ) -> BlockMappings {
        let hidden_size = self.config.hidden_size;
        let map_matrix = |source_name, gguf_module: &str, shape: [usize; 2], role, rows| {
            TensorMapping::new(
                source_name,
                &format!("{gguf_module}{gguf_suffix}.weight"),
                &[stack_shape, &shape].concat(),
                role,
            )
            .with_transform(Transform { rows, is_transposed: layout.is_transposed, ..Transform::default() })
            .with_bias(layout.bias)
        };
        let [gate, up, down] = layout.source_names;
        let inputs = match layout.fused_gguf_module {
            Some(module) => {
                map_matrix(gate, module, [2 * size, hidden_size], TensorRole::Matrix, IndexMap::Identity)
            }
            None => [
                map_matrix(gate, "ffn_gate", [size, hidden_size], TensorRole::Matrix, layout.rows[0]),
                map_matrix(up, "ffn_up", [size, hidden_size], TensorRole::Matrix, layout.rows[1]),
            ]
            .concat(),
        };
        (
            inputs,
            map_matrix(down, "ffn_down", [hidden_size, size], self.get_sensitive_role(), IndexMap::Identity),
        )
    }

    fn map_experts(&self, layout: &ExpertLayout) -> Vec<BlockMappings> {
        let (hidden_size, experts) =
            (self.config.hidden_size, self.config.experts.expect("a layer has experts"));
        let map_vector = |&(source_name, gguf_name): &(&str, &str), size| {
            TensorMapping::new(source_name, gguf_name, &[size], TensorRole::Float)
        };
        let mut routing = TensorMapping::new(
            layout.router_name,
            "ffn_gate_inp.weight",
            &[experts.count, hidden_size],
            TensorRole::Float,
        )
        .with_bias(layout.experts.bias);
        routing.extend(layout.hidden_vector_names.iter().map(|names| map_vector(names, hidden_size)));
        routing.extend(layout.expert_vector_names.iter().map(|names| map_vector(names, experts.count)));
        let mut blocks = vec![
            (routing, Vec::new()),
            self.map_feed_forward(&layout.experts, "_exps", &[experts.count], experts.size),
        ];
        blocks.extend(
            experts.shared_size.map(|size| self.map_feed_forward(&layout.shared_expert, "_shexp", &[], size)),
        );
        blocks
    }
}
