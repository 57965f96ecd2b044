//! The dimensions of each layer, and the settings by which Gemma 4 and Qwen3.5 vary them.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use candle_core::quantized::gguf_file::Value;
use serde::Deserialize;

use super::layer_type::LayerType;
use super::text_config::{MetadataEntries, TextConfig};
use crate::backend::RecurrentShape;
use crate::gguf::FileError;
use crate::model::architecture::validate_recurrent_shape;

#[derive(Clone, Copy)]
pub struct LayerShape {
    pub mixer: MixerShape,
    /// The intermediate size of the dense block, which is not a shared expert.
    pub dense_size: Option<usize>,
    pub has_experts: bool,
}

#[derive(Clone, Copy)]
pub enum MixerShape {
    Attention(AttentionShape),
    DeltaRule(RecurrentShape),
}

#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub kv_head_count: usize,
    pub head_dim: usize,
    pub kv_projections: KvProjections,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KvProjections {
    Both,
    /// The key projection also yields the values.
    KeysOnly,
    /// The layer reads an earlier layer's keys and values.
    None,
}

#[derive(Deserialize)]
struct DeltaRuleJson {
    linear_num_key_heads: NonZeroU16,
    linear_num_value_heads: NonZeroU16,
    linear_key_head_dim: NonZeroU16,
    linear_value_head_dim: NonZeroU16,
    linear_conv_kernel_dim: NonZeroU16,
}

/// Returns the shape of Qwen3.5's linear-attention layers, and appends it to `metadata`.
pub fn read_recurrent_shape(
    config: &TextConfig,
    metadata: &mut MetadataEntries,
) -> Result<RecurrentShape, FileError> {
    let json: DeltaRuleJson = config.deserialize()?;
    let shape = RecurrentShape {
        layer_count: 1,
        key_head_count: json.linear_num_key_heads.get().into(),
        value_head_count: json.linear_num_value_heads.get().into(),
        head_size: json.linear_key_head_dim.get().into(),
        convolution_width: json.linear_conv_kernel_dim.get().into(),
    };
    let inner_size = shape.value_head_count * usize::from(json.linear_value_head_dim.get());
    validate_recurrent_shape(config.path, shape, inner_size)?;
    let sizes = [
        ("ssm.group_count", shape.key_head_count),
        ("ssm.time_step_rank", shape.value_head_count),
        ("ssm.state_size", shape.head_size),
        ("ssm.conv_kernel", shape.convolution_width),
        ("ssm.inner_size", inner_size),
    ];
    metadata.extend(sizes.map(|(key, size)| (key, Value::U32(size as u32))));
    Ok(shape)
}

#[derive(Clone, Copy, Default, Deserialize)]
struct HeadOverrides {
    head_dim: Option<NonZeroU16>,
    num_key_value_heads: Option<NonZeroU16>,
}

#[derive(Deserialize)]
pub struct Gemma4Json {
    global_head_dim: Option<NonZeroU16>,
    num_global_key_value_heads: Option<NonZeroU16>,
    /// Replaces the two keys above. Its keys are layer indices.
    per_layer_config: Option<BTreeMap<String, HeadOverrides>>,
    #[serde(default)]
    attention_k_eq_v: bool,
    #[serde(default)]
    num_kv_shared_layers: u16,
    #[serde(default)]
    use_double_wide_mlp: bool,
    hidden_size_per_layer_input: Option<u16>,
}

impl Gemma4Json {
    pub fn get_per_layer_input_size(&self) -> Option<usize> {
        self.hidden_size_per_layer_input.map(usize::from).filter(|&size| size > 0)
    }

    /// Returns the shape of the full-attention layers, given that of the sliding-window layers.
    pub fn get_global_shape(&self, local: AttentionShape, layer_count: usize) -> AttentionShape {
        let overrides = match &self.per_layer_config {
            Some(layers) => layers
                .iter()
                .find(|(index, _)| index.parse() == Ok(layer_count - 1))
                .map(|(_, layer)| *layer)
                .unwrap_or_default(),
            None => HeadOverrides {
                head_dim: self.global_head_dim,
                num_key_value_heads: self.num_global_key_value_heads.filter(|_| self.attention_k_eq_v),
            },
        };
        AttentionShape {
            kv_head_count: overrides
                .num_key_value_heads
                .map_or(local.kv_head_count, |count| count.get().into()),
            head_dim: overrides.head_dim.map_or(local.head_dim, |size| size.get().into()),
            kv_projections: if self.attention_k_eq_v { KvProjections::KeysOnly } else { KvProjections::Both },
        }
    }

    /// Adjusts the last `layers`, which read earlier layers' keys and values.
    pub fn apply_kv_sharing(
        &self,
        config: &TextConfig,
        types: &[LayerType],
        layers: &mut [LayerShape],
    ) -> Result<(), FileError> {
        let shared_count = self.num_kv_shared_layers;
        let (storing_types, sharing_types) = types.split_at(types.len().saturating_sub(shared_count.into()));
        if [LayerType::Full, LayerType::Windowed]
            .iter()
            .any(|kind| sharing_types.contains(kind) && !storing_types.contains(kind))
        {
            let reason = format!(
                "its last {shared_count} layers share keys and values, but no earlier layer of their type has any"
            );
            return Err(FileError::corrupted(config.path, reason));
        }
        for layer in &mut layers[storing_types.len()..] {
            layer.dense_size =
                layer.dense_size.map(|size| if self.use_double_wide_mlp { 2 * size } else { size });
            if let MixerShape::Attention(attention) = &mut layer.mixer {
                attention.kv_projections = KvProjections::None;
            }
        }
        Ok(())
    }

    pub fn build_metadata(&self, local: AttentionShape) -> MetadataEntries {
        let head_dim = Value::U32(local.head_dim as u32);
        vec![
            ("attention.key_length_swa", head_dim.clone()),
            ("attention.value_length_swa", head_dim.clone()),
            ("rope.dimension_count_swa", head_dim),
            ("attention.shared_kv_layers", Value::U32(self.num_kv_shared_layers.into())),
            (
                "embedding_length_per_layer_input",
                Value::U32(self.hidden_size_per_layer_input.unwrap_or(0).into()),
            ),
        ]
    }
}
