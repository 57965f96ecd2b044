//! Validates a checkpoint's mixture-of-experts settings and translates them to GGUF metadata.

use std::num::{NonZeroU16, NonZeroU32};

use candle_core::quantized::gguf_file::Value;
use serde::Deserialize;

use super::model_type::Variant;
use super::text_config::{MetadataEntries, TextConfig};
use crate::gguf::FileError;
use crate::model::architecture::{is_period_end, validate_expert_counts};

/// Model types name the same setting differently. Of two such keys, only the second has a default.
#[derive(Deserialize)]
struct ExpertJson {
    num_local_experts: Option<NonZeroU32>,
    num_experts: Option<NonZeroU32>,
    top_k_experts: Option<NonZeroU32>,
    num_experts_per_tok: Option<NonZeroU32>,
    moe_intermediate_size: Option<NonZeroU32>,
    intermediate_size: Option<NonZeroU32>,
    shared_intermediate_size: Option<u32>,
    shared_expert_intermediate_size: Option<NonZeroU32>,
    norm_topk_prob: Option<bool>,
    interleave_moe_layer_step: Option<NonZeroU16>,
    moe_layers: Option<Vec<usize>>,
}

#[derive(Clone, Copy)]
pub struct ExpertSettings {
    pub count: usize,
    /// The intermediate size of one expert.
    pub size: usize,
    pub shared_size: Option<usize>,
    /// The last of every `layer_period` layers has experts.
    layer_period: usize,
}

impl ExpertSettings {
    /// Returns `None` for a dense model. Appends the settings to `metadata`.
    pub fn from_config(
        config: &TextConfig,
        layer_count: usize,
        metadata: &mut MetadataEntries,
    ) -> Result<Option<Self>, FileError> {
        if config.model_type.expert_layouts.is_empty()
            || config.get_value("enable_moe_block").is_some_and(|value| *value == false)
        {
            return Ok(None);
        }
        let json: ExpertJson = config.deserialize()?;
        let count = config.require_size(json.num_local_experts.or(json.num_experts), "num_experts")?;
        let active_count =
            config.require_size(json.top_k_experts.or(json.num_experts_per_tok), "num_experts_per_tok")?;
        validate_expert_counts(config.path, count, active_count)?;
        let size = config
            .require_size(json.moe_intermediate_size.or(json.intermediate_size), "moe_intermediate_size")?;
        let mut settings = Self { count, size, shared_size: None, layer_period: 1 };
        metadata.extend([
            ("expert_count", Value::U32(count as u32)),
            ("expert_used_count", Value::U32(active_count as u32)),
            ("expert_feed_forward_length", Value::U32(size as u32)),
        ]);
        if json.norm_topk_prob == Some(false) && config.model_type.name == "qwen3_moe" {
            metadata.push(("expert_weights_norm", Value::Bool(false)));
        }
        if let Some(shared_size) =
            json.shared_intermediate_size.and_then(NonZeroU32::new).or(json.shared_expert_intermediate_size)
        {
            metadata.push(("expert_shared_feed_forward_length", Value::U32(shared_size.get())));
            settings.shared_size = Some(shared_size.get() as usize);
        }
        if config.model_type.variant == Variant::Llama4 {
            settings.shared_size = Some(size);
            settings.layer_period = json.interleave_moe_layer_step.map_or(1, |period| period.get().into());
            metadata.push(("interleave_moe_layer_step", Value::U32(settings.layer_period as u32)));
            let layers =
                Vec::from_iter((0..layer_count).filter(|&layer_index| settings.is_expert_layer(layer_index)));
            if layers.is_empty() || json.moe_layers.is_some_and(|listed_layers| listed_layers != layers) {
                let reason = format!(
                    "its moe_layers are empty, or not the last of every {} layers",
                    settings.layer_period
                );
                return Err(FileError::unsupported(config.path, reason));
            }
        }
        Ok(Some(settings))
    }

    pub fn is_expert_layer(&self, layer_index: usize) -> bool {
        is_period_end(layer_index, Some(self.layer_period))
    }
}
