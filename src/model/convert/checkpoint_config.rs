//! Validates a checkpoint's `config.json` and translates it to GGUF metadata.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::Path;

use candle_core::quantized::gguf_file::Value;
use serde::Deserialize;

use super::expert_settings::ExpertSettings;
use super::layer_shape::{
    AttentionShape, Gemma4Json, KvProjections, LayerShape, MixerShape, read_recurrent_shape,
};
use super::layer_type::{LayerType, read_layer_types};
use super::model_type::{ModelType, Variant};
use super::rope::RopeMetadata;
use super::text_config::{MetadataEntries, TextConfig};
use crate::gguf::FileError;
use crate::model::architecture::{is_positive, validate_heads};

/// The keys of `config.json` that no other module reads.
#[derive(Deserialize)]
struct ConfigJson {
    hidden_size: NonZeroU32,
    intermediate_size: Option<NonZeroU32>,
    /// Llama 4's dense blocks have this size, and its experts `intermediate_size`.
    intermediate_size_mlp: Option<NonZeroU32>,
    num_hidden_layers: NonZeroU16,
    num_attention_heads: NonZeroU16,
    num_key_value_heads: Option<NonZeroU16>,
    head_dim: Option<NonZeroU16>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    query_pre_attn_scalar: Option<f64>,
    quantization_config: Option<QuantizationJson>,
}

#[derive(Deserialize)]
struct QuantizationJson {
    weight_block_size: Option<[NonZeroU32; 2]>,
}

#[derive(Deserialize)]
struct Llama4Json {
    use_qk_norm: bool,
    /// A boolean, or an integer in the first published checkpoints.
    attn_temperature_tuning: serde_json::Value,
    floor_scale: NonZeroU32,
    attn_scale: f32,
}

pub struct CheckpointConfig {
    pub model_type: &'static ModelType,
    pub hidden_size: usize,
    pub head_count: usize,
    pub layers: Vec<LayerShape>,
    pub experts: Option<ExpertSettings>,
    pub per_layer_input_size: Option<usize>,
    /// Whether the token embedding is also the output head when `lm_head.weight` is missing.
    pub has_tied_embeddings: bool,
    /// The weights that share a scale in an FP8 matrix. `None` is the whole matrix.
    pub fp8_block_shape: Option<[usize; 2]>,
    pub metadata: MetadataEntries,
    /// The RoPE factor tensors, as (GGUF name, values).
    pub rope_factors: Vec<(&'static str, Vec<f32>)>,
}

impl CheckpointConfig {
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        let config = TextConfig::from_file(path)?;
        let (json, variant): (ConfigJson, _) = (config.deserialize()?, config.model_type.variant);
        let hidden_size = json.hidden_size.get() as usize;
        let [layer_count, head_count] =
            [json.num_hidden_layers, json.num_attention_heads].map(|count| usize::from(count.get()));
        let gemma4: Option<Gemma4Json> =
            (variant == Variant::Gemma4).then(|| config.deserialize()).transpose()?;
        let local = AttentionShape {
            kv_head_count: json.num_key_value_heads.map_or(head_count, |count| count.get().into()),
            head_dim: json.head_dim.map_or(hidden_size / head_count, |size| size.get().into()),
            kv_projections: KvProjections::Both,
        };
        let global = gemma4.as_ref().map_or(local, |gemma4| gemma4.get_global_shape(local, layer_count));
        for shape in [local, global] {
            validate_heads(path, head_count, shape.kv_head_count, shape.head_dim)?;
        }

        let mut entries = json.build_scale_metadata(&config)?;
        let types = read_layer_types(&config, layer_count, &mut entries)?;
        let experts = ExpertSettings::from_config(&config, layer_count, &mut entries)?;
        let recurrent =
            (variant == Variant::Qwen35).then(|| read_recurrent_shape(&config, &mut entries)).transpose()?;
        let get_attention = |layer_type| if layer_type == LayerType::Windowed { local } else { global };
        let dense_size = json.intermediate_size_mlp.or(json.intermediate_size);
        let mut layers = Vec::new();
        for (layer_index, &layer_type) in types.iter().enumerate() {
            let has_experts = experts.is_some_and(|experts| experts.is_expert_layer(layer_index));
            let has_dense_block = !has_experts || variant == Variant::Gemma4;
            layers.push(LayerShape {
                mixer: recurrent
                    .filter(|_| layer_type == LayerType::Linear)
                    .map_or(MixerShape::Attention(get_attention(layer_type)), MixerShape::DeltaRule),
                dense_size: has_dense_block
                    .then(|| config.require_size(dense_size, "intermediate_size"))
                    .transpose()?,
                has_experts,
            });
        }
        if let Some(gemma4) = &gemma4 {
            gemma4.apply_kv_sharing(&config, &types, &mut layers)?;
            entries.extend(gemma4.build_metadata(local));
        }
        let rope = RopeMetadata::from_config(&config, global.head_dim)?;

        // llama.cpp reads the size of some architectures' experts from `feed_forward_length`.
        let default_size = dense_size.map(|size| size.get() as usize).or(experts.map(|experts| experts.size));
        let mut metadata = vec![
            ("block_count", Value::U32(layer_count as u32)),
            ("context_length", Value::U32(rope.context_length)),
            ("embedding_length", Value::U32(json.hidden_size.get())),
            (
                "feed_forward_length",
                encode_layer_sizes(layers.iter().filter_map(|layer| layer.dense_size.or(default_size))),
            ),
            ("attention.head_count", Value::U32(head_count as u32)),
            (
                "attention.head_count_kv",
                encode_layer_sizes(types.iter().map(|&layer_type| get_attention(layer_type).kv_head_count)),
            ),
            ("attention.key_length", Value::U32(global.head_dim as u32)),
            ("attention.value_length", Value::U32(global.head_dim as u32)),
            ("attention.layer_norm_rms_epsilon", Value::F32(json.rms_norm_eps.unwrap_or(1e-6))),
        ];
        metadata.extend(entries.into_iter().chain(rope.entries));
        let block_size = json.quantization_config.and_then(|quantization| quantization.weight_block_size);
        Ok(Self {
            model_type: config.model_type,
            hidden_size,
            head_count,
            layers,
            experts,
            per_layer_input_size: gemma4.and_then(|gemma4| gemma4.get_per_layer_input_size()),
            has_tied_embeddings: json.tie_word_embeddings == Some(true),
            fp8_block_shape: block_size.map(|shape| shape.map(|size| size.get() as usize)),
            metadata,
            rope_factors: rope.factors,
        })
    }
}

/// Returns one size if all layers have the same, and otherwise an array.
fn encode_layer_sizes(sizes: impl Iterator<Item = usize>) -> Value {
    let sizes = Vec::from_iter(sizes.map(|size| size as u32));
    if sizes.iter().all(|&size| size == sizes[0]) {
        Value::U32(sizes[0])
    } else {
        Value::Array(sizes.into_iter().map(Value::U32).collect())
    }
}

impl ConfigJson {
    /// Returns the settings that scale or normalize attention scores, updates and logits.
    fn build_scale_metadata(&self, config: &TextConfig) -> Result<MetadataEntries, FileError> {
        let mut entries = Vec::new();
        if let Some(scalar) = self.query_pre_attn_scalar {
            entries.push(("attention.scale", Value::F32((1.0 / scalar.sqrt()) as f32)));
        }
        for &(key, gguf_key) in config.model_type.copied_keys {
            let Some(value) = config.get_value(key) else { continue };
            let Some(number) =
                value.as_f64().map(|number| number as f32).filter(|&number| is_positive(number))
            else {
                return Err(FileError::corrupted(
                    config.path,
                    format!("its {key} is {value}, not a positive number"),
                ));
            };
            entries.push((gguf_key, Value::F32(number)));
        }
        if config.model_type.variant == Variant::Llama4 {
            let json: Llama4Json = config.deserialize()?;
            let is_tuned =
                json.attn_temperature_tuning == true || json.attn_temperature_tuning.as_u64() > Some(0);
            entries.extend([
                ("use_qk_norm", Value::Bool(json.use_qk_norm)),
                ("attention.temperature_length", Value::U32(json.floor_scale.get())),
                ("attention.temperature_scale", Value::F32(if is_tuned { json.attn_scale } else { 0.0 })),
            ]);
        }
        Ok(entries)
    }
}
