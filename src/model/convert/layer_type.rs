//! Determines the positions that each layer attends to, and translates that to GGUF metadata.

use std::num::NonZeroU32;

use candle_core::quantized::gguf_file::Value;
use serde::Deserialize;

use super::model_type::{Variant, WindowedLayers};
use super::text_config::{MetadataEntries, TextConfig};
use crate::gguf::FileError;
use crate::model::architecture::is_period_end;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayerType {
    Full,
    /// A sliding window, or Llama 4's chunks.
    Windowed,
    Linear,
}

#[derive(Deserialize)]
struct LayerTypeJson {
    layer_types: Option<Vec<String>>,
    sliding_window: Option<u32>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    sliding_window_pattern: Option<usize>,
    attention_chunk_size: Option<NonZeroU32>,
    full_attention_interval: Option<usize>,
    /// Despite the name, 1 means that the layer uses RoPE. An empty list means the default.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<usize>,
}

/// Returns the type of each layer, and appends the keys that describe them to `metadata`.
pub fn read_layer_types(
    config: &TextConfig,
    layer_count: usize,
    metadata: &mut MetadataEntries,
) -> Result<Vec<LayerType>, FileError> {
    let json: LayerTypeJson = config.deserialize()?;
    json.validate_rope_layers(config, layer_count)?;
    let (model_type, architecture) = (config.model_type, config.model_type.architecture);
    let is_enabled = match model_type.windowed_layers {
        WindowedLayers::None => false,
        WindowedLayers::All | WindowedLayers::Periodic => true,
        WindowedLayers::AllIfEnabled | WindowedLayers::FromMaxWindowLayers | WindowedLayers::WithoutRope => {
            json.use_sliding_window == Some(true)
        }
    };
    // The type of the layers without full attention, and its name in `layer_types`.
    let (special_type, special_name) = match (model_type.variant, json.sliding_window.filter(|_| is_enabled))
    {
        (Variant::Qwen35, _) => (LayerType::Linear, "linear_attention"),
        (Variant::Llama4, _) => {
            metadata.push((
                "attention.chunk_size",
                Value::U32(json.attention_chunk_size.map_or(u32::MAX >> 1, NonZeroU32::get)),
            ));
            (LayerType::Windowed, "chunked_attention")
        }
        (_, Some(window)) => {
            metadata.push(("attention.sliding_window", Value::U32(window)));
            (LayerType::Windowed, "sliding_attention")
        }
        (_, None) => return Ok(vec![LayerType::Full; layer_count]),
    };
    let is_special = |layer_index: usize| {
        let Some(names) = &json.layer_types else {
            return Ok(json.is_special_by_default(config, layer_index));
        };
        match names.get(layer_index).map_or("missing", String::as_str) {
            "full_attention" => Ok(false),
            name if name == special_name => Ok(true),
            name => {
                Err(FileError::unsupported(config.path, format!("the type of layer {layer_index} is {name}")))
            }
        }
    };
    let mut flags: Vec<bool> = (0..layer_count).map(is_special).collect::<Result<_, _>>()?;
    // transformers overrides the type of Gemma 4's last layer.
    flags[layer_count - 1] &= model_type.variant != Variant::Gemma4;

    let has_period = |period| {
        flags.iter().enumerate().all(|(layer_index, &flag)| flag != is_period_end(layer_index, period))
    };
    let flag_array = Value::Array(flags.iter().copied().map(Value::Bool).collect());
    if special_type == LayerType::Linear {
        if flags[layer_count - 1] {
            return Err(FileError::unsupported(config.path, "its last layer has no attention"));
        }
        let period = flags.iter().take_while(|&&flag| flag).count() + 1;
        metadata.push(("full_attention_interval", Value::U32(period as u32)));
        metadata.extend((!has_period(Some(period))).then_some(("attention.recurrent_layers", flag_array)));
    } else if model_type.variant == Variant::Gemma4 || !has_period(architecture.global_attention_period) {
        metadata.push(("attention.sliding_window_pattern", flag_array));
    }
    Ok(flags.into_iter().map(|flag| if flag { special_type } else { LayerType::Full }).collect())
}

impl LayerTypeJson {
    fn validate_rope_layers(&self, config: &TextConfig, layer_count: usize) -> Result<(), FileError> {
        let lacks_rope = |layer_index| match self.no_rope_layers.as_deref() {
            None | Some([]) => is_period_end(layer_index, self.no_rope_layer_interval),
            Some(flags) => flags.get(layer_index) == Some(&0),
        };
        let period = config.model_type.architecture.no_rope_period;
        if (0..layer_count).any(|layer_index| lacks_rope(layer_index) != is_period_end(layer_index, period)) {
            let reason = format!("its no_rope_layers differ from the default of {}", config.model_type.name);
            return Err(FileError::unsupported(config.path, reason));
        }
        Ok(())
    }

    /// Whether a layer has a window or linear attention if `layer_types` is missing.
    fn is_special_by_default(&self, config: &TextConfig, layer_index: usize) -> bool {
        let lacks_rope = is_period_end(layer_index, config.model_type.architecture.no_rope_period);
        match (config.model_type.variant, config.model_type.windowed_layers) {
            (Variant::Qwen35, _) => !is_period_end(layer_index, self.full_attention_interval),
            (Variant::Llama4, _) => !lacks_rope,
            (_, WindowedLayers::FromMaxWindowLayers) => Some(layer_index) >= self.max_window_layers,
            (_, WindowedLayers::WithoutRope) => lacks_rope,
            (_, WindowedLayers::Periodic) => !is_period_end(layer_index, self.sliding_window_pattern),
            (_, WindowedLayers::All | WindowedLayers::AllIfEnabled | WindowedLayers::None) => true,
        }
    }
}
