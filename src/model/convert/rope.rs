//! Translates a checkpoint's RoPE settings, in the transformers 4 or 5 layout, to GGUF metadata.

use std::f64::consts::TAU;
use std::num::NonZeroU32;
use std::path::Path;

use candle_core::quantized::gguf_file::Value;
use serde::Deserialize;

use super::model_type::Variant;
use super::text_config::{MetadataEntries, TextConfig};
use crate::gguf::FileError;
use crate::model::architecture::{
    FIXED_FACTORS_TENSOR, LONG_FACTORS_TENSOR, SHORT_FACTORS_TENSOR, UNROTATED_FACTOR, compute_frequencies,
    compute_yarn_magnitude, is_positive,
};

/// The top-level RoPE keys of `config.json`.
#[derive(Deserialize)]
struct RopeJson {
    max_position_embeddings: NonZeroU32,
    original_max_position_embeddings: Option<u32>,
    rope_theta: Option<f64>,
    rope_local_base_freq: Option<f64>,
    partial_rotary_factor: Option<f64>,
    /// Written by transformers 4 and earlier.
    rope_scaling: Option<RopeParameters>,
    /// Written by transformers 5 and later.
    rope_parameters: Option<RopeParameters>,
}

#[derive(Clone, Default, Deserialize)]
struct RopeParameters {
    rope_type: Option<String>,
    /// The legacy name of `rope_type`. A file may have both.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<u32>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    llama_4_scaling_beta: Option<f32>,
    /// The pairs that each axis of an image position rotates. For text, the axes are equal.
    mrope_section: Option<[i32; 3]>,
    /// Gemma nests separate parameters for each layer type.
    full_attention: Option<Box<RopeParameters>>,
    sliding_attention: Option<Box<RopeParameters>>,
}

impl RopeParameters {
    fn get_scaling_type(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }
}

pub struct RopeMetadata {
    pub context_length: u32,
    pub entries: MetadataEntries,
    /// Tensors with one divisor per frequency, as (GGUF name, values).
    pub factors: Vec<(&'static str, Vec<f32>)>,
}

impl RopeMetadata {
    /// `head_dim` is that of the full-attention layers.
    pub fn from_config(config: &TextConfig, head_dim: usize) -> Result<Self, FileError> {
        let (path, model_type) = (config.path, config.model_type);
        let mut json: RopeJson = config.deserialize()?;
        let mut parameters = json.rope_scaling.take().or(json.rope_parameters.take()).unwrap_or_default();
        let local_parameters = parameters.sliding_attention.take().unwrap_or_default();
        let global_parameters =
            parameters.full_attention.take().map_or(parameters, |global_parameters| *global_parameters);

        let rotary_fraction =
            global_parameters.partial_rotary_factor.or(json.partial_rotary_factor).unwrap_or(1.0);
        // Proportional RoPE keeps the whole head's pairs and frequencies, but rotates only the first ones.
        let is_proportional = global_parameters.get_scaling_type() == "proportional";
        let rotary_dim =
            if is_proportional { head_dim } else { (head_dim as f64 * rotary_fraction) as usize };
        let valid_dims = if model_type.allows_partial_rope { 2 } else { head_dim }..=head_dim;
        if !valid_dims.contains(&rotary_dim) || !rotary_dim.is_multiple_of(2) {
            return Err(FileError::unsupported(
                path,
                format!("its partial_rotary_factor is {rotary_fraction}"),
            ));
        }
        let base = global_parameters.rope_theta.or(json.rope_theta).unwrap_or(10_000.0);
        let mut entries = vec![
            ("rope.dimension_count", Value::U32(rotary_dim as u32)),
            ("rope.freq_base", Value::F32(base as f32)),
        ];
        if local_parameters.get_scaling_type() != "default" {
            let reason = format!(
                "its sliding-window layers have {} RoPE scaling",
                local_parameters.get_scaling_type()
            );
            return Err(FileError::unsupported(path, reason));
        }
        if let Some(base) = local_parameters.rope_theta.or(json.rope_local_base_freq) {
            entries.push(("rope.freq_base_swa", Value::F32(base as f32)));
        }

        if model_type.variant == Variant::Qwen35 {
            let sections = global_parameters.mrope_section.unwrap_or([11, 11, 10]).into_iter().chain([0]);
            entries.push(("rope.dimension_sections", Value::Array(sections.map(Value::I32).collect())));
        }

        let mut metadata =
            Self { context_length: json.max_position_embeddings.get(), entries, factors: Vec::new() };
        let parameters = RopeParameters { partial_rotary_factor: Some(rotary_fraction), ..global_parameters };
        metadata.add_scaling(path, &json, parameters, &compute_frequencies(base, rotary_dim / 2))?;
        // Gemma 4's files must have this tensor.
        if model_type.variant == Variant::Gemma4 && metadata.factors.is_empty() {
            metadata.factors.push((FIXED_FACTORS_TENSOR, vec![1.0; rotary_dim / 2]));
        }
        let is_valid =
            |factors: &[f32]| factors.len() == rotary_dim / 2 && factors.iter().copied().all(is_positive);
        if !metadata.factors.iter().all(|(_, factors)| is_valid(factors)) {
            let reason = format!("its RoPE scaling does not have {} positive factors", rotary_dim / 2);
            return Err(FileError::corrupted(path, reason));
        }
        Ok(metadata)
    }

    fn add_scaling(
        &mut self,
        path: &Path,
        json: &RopeJson,
        parameters: RopeParameters,
        frequencies: &[f64],
    ) -> Result<(), FileError> {
        let require_value = |value: Option<f64>, key| {
            value.ok_or_else(|| FileError::corrupted(path, format!("its RoPE scaling has no {key}")))
        };
        let context_length = self.context_length;
        let original_length = json
            .original_max_position_embeddings
            .or(parameters.original_max_position_embeddings)
            .unwrap_or(context_length);
        if let Some(slope) = parameters.llama_4_scaling_beta {
            self.entries.extend([
                ("attention.temperature_scale", Value::F32(slope)),
                ("attention.temperature_length", Value::U32(original_length)),
            ]);
        }
        match parameters.get_scaling_type() {
            "default" => {}
            "linear" => self.entries.extend([
                ("rope.scaling.type", Value::String("linear".into())),
                ("rope.scaling.factor", Value::F32(require_value(parameters.factor, "factor")? as f32)),
            ]),
            "yarn" => self.add_yarn(path, &parameters, original_length)?,
            "proportional" => {
                let rotated_count =
                    (frequencies.len() as f64 * parameters.partial_rotary_factor.unwrap_or(1.0)) as usize;
                let factor = parameters.factor.unwrap_or(1.0) as f32;
                let factors = (0..frequencies.len())
                    .map(|pair_index| if pair_index < rotated_count { factor } else { UNROTATED_FACTOR });
                self.factors.push((FIXED_FACTORS_TENSOR, factors.collect()));
            }
            "llama3" => {
                let factor = require_value(parameters.factor, "factor")?;
                let low_freq_factor = require_value(parameters.low_freq_factor, "low_freq_factor")?;
                let high_freq_factor = require_value(parameters.high_freq_factor, "high_freq_factor")?;
                // Frequencies with more than `high_freq_factor` rotations over the original context length
                // are unchanged, those with fewer than `low_freq_factor` are divided by `factor`, and the
                // rest are interpolated.
                let compute_divisor = |frequency: &f64| {
                    let rotation_count = f64::from(original_length) * frequency / TAU;
                    let unscaled_weight = ((rotation_count - low_freq_factor)
                        / (high_freq_factor - low_freq_factor))
                        .clamp(0.0, 1.0);
                    (1.0 / (unscaled_weight + (1.0 - unscaled_weight) / factor)) as f32
                };
                self.factors.push((FIXED_FACTORS_TENSOR, frequencies.iter().map(compute_divisor).collect()));
            }
            // Early Phi-3 checkpoints use the name "su".
            "longrope" | "su" => {
                let context_scale = parameters
                    .factor
                    .unwrap_or(f64::from(context_length) / f64::from(original_length))
                    .max(1.0);
                let default_factor =
                    (1.0 + libm::log(context_scale) / libm::log(original_length.into())).sqrt();
                self.entries.extend([
                    ("rope.scaling.original_context_length", Value::U32(original_length)),
                    (
                        "rope.scaling.attn_factor",
                        Value::F32(parameters.attention_factor.unwrap_or(default_factor) as f32),
                    ),
                ]);
                self.factors.push((LONG_FACTORS_TENSOR, parameters.long_factor.unwrap_or_default()));
                self.factors.push((SHORT_FACTORS_TENSOR, parameters.short_factor.unwrap_or_default()));
            }
            scaling_type => {
                return Err(FileError::unsupported(path, format!("its RoPE scaling is {scaling_type}")));
            }
        }
        Ok(())
    }

    fn add_yarn(
        &mut self,
        path: &Path,
        parameters: &RopeParameters,
        original_length: u32,
    ) -> Result<(), FileError> {
        let factor = parameters.factor.unwrap_or(f64::from(self.context_length) / f64::from(original_length));
        // transformers treats 0 like a missing value.
        let [beta_fast, beta_slow, mscale, mscale_all_dim] =
            [parameters.beta_fast, parameters.beta_slow, parameters.mscale, parameters.mscale_all_dim]
                .map(|value| value.filter(|&value| value != 0.0));
        let compute_magnitude = |slope| compute_yarn_magnitude(factor, slope);
        let magnitude = parameters
            .attention_factor
            .or_else(|| Some(compute_magnitude(mscale?) / compute_magnitude(mscale_all_dim?)));
        let numbers = [
            ("rope.scaling.factor", factor),
            ("rope.scaling.yarn_beta_fast", beta_fast.unwrap_or(32.0)),
            ("rope.scaling.yarn_beta_slow", beta_slow.unwrap_or(1.0)),
            // llama.cpp ignores `yarn_attn_factor`, but multiplies the default magnitude by this key.
            (
                "rope.scaling.attn_factor",
                magnitude.map_or(1.0, |magnitude| magnitude / compute_magnitude(1.0)),
            ),
        ];
        if original_length == 0 || !numbers.iter().all(|&(_, number)| is_positive(number as f32)) {
            return Err(FileError::corrupted(path, "a parameter of its YaRN scaling is not positive"));
        }
        self.entries.extend(numbers.map(|(key, number)| (key, Value::F32(number as f32))));
        self.entries.extend([
            ("rope.scaling.type", Value::String("yarn".into())),
            ("rope.scaling.original_context_length", Value::U32(original_length)),
            ("rope.scaling.yarn_truncate", Value::Bool(parameters.truncate.unwrap_or(true))),
        ]);
        // Qwen's instructions for enabling YaRN leave `max_position_embeddings` at the original length.
        self.context_length = self.context_length.max((f64::from(original_length) * factor) as u32);
        Ok(())
    }
}
