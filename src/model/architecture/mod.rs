//! Parses a [`ModelConfig`] from GGUF metadata.

mod feed_forward;
mod metadata_reader;
mod mixer;
mod rope;
mod table;
#[cfg(test)]
mod tests;

use super::ModelConfig;
use super::config::LayerConfig;
use crate::gguf::{FileError, Gguf};
pub(super) use feed_forward::validate_expert_counts;
use metadata_reader::MetadataReader;
pub use metadata_reader::is_positive;
use mixer::MixerReader;
pub(super) use mixer::{validate_heads, validate_recurrent_shape};
pub use rope::{
    FIXED_FACTORS_TENSOR, LONG_FACTORS_TENSOR, SHORT_FACTORS_TENSOR, UNROTATED_FACTOR, compute_frequencies,
    compute_yarn_magnitude,
};
use table::ARCHITECTURES;
pub(super) use table::*;

/// Keys whose nonzero value enables a feature that the decoder does not implement, with the error's reason.
const UNSUPPORTED_KEYS: [(&str, &str); 2] = [
    ("attn_logit_softcapping", "it soft-caps attention scores"),
    ("pooling_type", "it is an embedding model"),
];

impl ModelConfig {
    /// Reads and validates the configuration of the model in `gguf`. Sizes are checked against tensor shapes, so
    /// that the file size bounds every allocation that uses them.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self, FileError> {
        let architecture = Architecture::from_gguf(gguf)?;
        let metadata = MetadataReader { gguf, architecture: architecture.name };
        for (key, reason) in UNSUPPORTED_KEYS {
            if metadata.get_float(key)?.is_some_and(|value| value != 0.0) {
                return Err(
                    metadata.create_unsupported_error(format!("{reason} ({})", metadata.qualify_key(key)))
                );
            }
        }

        let hidden_size = metadata.require_size("embedding_length")?;
        let vocab_size = metadata.get_row_count("token_embd.weight", hidden_size)?;
        let layer_count = read_layer_count(&metadata)?;
        let mixer_reader = MixerReader::new(&metadata, architecture, hidden_size, layer_count)?;
        let mixers = mixer_reader.read_mixers()?;
        let feed_forward_configs =
            feed_forward::read_feed_forward_configs(&metadata, architecture, hidden_size, layer_count)?;
        let layers = mixers.into_iter().zip(feed_forward_configs);
        let per_layer_input_size = metadata.get_nonzero_size("embedding_length_per_layer_input")?;
        if let Some(size) = per_layer_input_size {
            gguf.require_tensor_with_shape(
                "per_layer_model_proj.weight",
                &[layer_count * size, hidden_size],
            )?;
        }

        let (global_rope, original_context_length) =
            rope::read_global_rope(&metadata, architecture, mixer_reader.read_head_size(false)?)?;
        let local_rope = rope::read_local_rope(&metadata, architecture, mixer_reader.read_head_size(true)?)?;

        let read_multiplier = |key| match architecture.has_multipliers {
            true => Ok::<_, FileError>(metadata.get_nonzero_float(key)?.unwrap_or(1.0) as f32),
            false => Ok(1.0),
        };
        let embedding_scale = if architecture.scales_embeddings { (hidden_size as f32).sqrt() } else { 1.0 };
        let norm_epsilon =
            metadata.require_value("attention.layer_norm_rms_epsilon", MetadataReader::get_positive_float)?;
        Ok(Self {
            vocab_size,
            hidden_size,
            context_length: metadata.require_size("context_length")?,
            original_context_length,
            norm_epsilon: norm_epsilon as f32,
            activation: architecture.activation,
            embedding_scale: embedding_scale * read_multiplier("embedding_scale")?,
            update_scale: read_multiplier("residual_scale")?,
            logit_scale: 1.0 / read_multiplier("logit_scale")?,
            logit_limit: metadata.get_nonzero_float("final_logit_softcapping")?.map(|limit| limit as f32),
            per_layer_input_size,
            ropes: [global_rope].into_iter().chain(local_rope).collect(),
            layers: layers
                .map(|(mixer, (dense_size, experts))| LayerConfig { mixer, dense_size, experts })
                .collect(),
        })
    }
}

impl Architecture {
    pub(super) fn from_gguf(gguf: &Gguf) -> Result<&'static Self, FileError> {
        let Some(name) = gguf.get_string("general.architecture")? else {
            return Err(FileError::corrupted(gguf.path(), "it has no general.architecture"));
        };
        ARCHITECTURES.into_iter().find(|architecture| architecture.name == name).ok_or_else(|| {
            let supported = list_architecture_names().join(", ");
            FileError::unsupported(gguf.path(), format!("its architecture is {name}, not one of {supported}"))
        })
    }

    /// The tensor name prefixes of the multi-token prediction layers that follow the decoder's `layer_count` layers.
    pub(super) fn list_prediction_layer_prefixes(
        &self,
        gguf: &Gguf,
        layer_count: usize,
    ) -> Result<Vec<String>, FileError> {
        let block_count = MetadataReader { gguf, architecture: self.name }.require_size("block_count")?;
        Ok((layer_count..block_count).map(|index| format!("blk.{index}.")).collect())
    }
}

/// The supported values of `general.architecture`.
pub(super) fn list_architecture_names() -> [&'static str; ARCHITECTURES.len()] {
    ARCHITECTURES.map(|architecture| architecture.name)
}

/// Whether the 0-based `layer_index` is the last of a group of `period` layers.
pub(super) fn is_period_end(layer_index: usize, period: Option<usize>) -> bool {
    period.is_some_and(|period| (layer_index + 1).is_multiple_of(period))
}

/// Excludes the multi-token prediction layers, which only draft tokens.
fn read_layer_count(metadata: &MetadataReader) -> Result<usize, FileError> {
    let (block_count, tensor_count) =
        (metadata.require_size("block_count")?, metadata.gguf.iter_tensors().len());
    let prediction_count = metadata.get_nonzero_size("nextn_predict_layers")?.unwrap_or(0);
    if block_count > tensor_count || prediction_count >= block_count {
        return Err(metadata.create_corrupted_error(format!(
            "it has {block_count} layers, of which {prediction_count} predict further tokens, and {tensor_count} tensors"
        )));
    }
    Ok(block_count - prediction_count)
}
