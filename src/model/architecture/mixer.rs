//! Parses each layer's attention or delta rule from GGUF metadata.

use std::path::Path;

use super::metadata_reader::{LayerValues, MetadataReader};
use super::table::AttentionKind;
use super::{Architecture, is_period_end};
use crate::backend::{
    AttentionWindow, MAX_CONVOLUTION_WIDTH, MAX_RECURRENT_HEAD_SIZE, QueryScaling, RecurrentShape,
};
use crate::gguf::FileError;
use crate::model::config::{AttentionConfig, Mixer};

/// The kernels process a head in vectors of 16 lanes.
const HEAD_SIZE_MULTIPLE: usize = 16;
const MAX_HEAD_SIZE: usize = 512;
const GEMMA3_27B_LAYER_COUNT: usize = 62;
/// Llama 4's constants, which llama.cpp's files do not record.
const LLAMA4_CHUNK_LENGTH: usize = 8192;
const LLAMA4_QUERY_SLOPE: f64 = 0.1;
/// Maverick, the model with this expert count, does not normalize queries and keys.
const LLAMA4_MAVERICK_EXPERT_COUNT: usize = 128;
const DEFAULT_FULL_ATTENTION_INTERVAL: usize = 4;

/// Checks that the attention kernels support this head configuration. `path` is used in errors.
pub fn validate_heads(
    path: &Path,
    head_count: usize,
    kv_head_count: usize,
    head_size: usize,
) -> Result<(), FileError> {
    if !head_count.is_multiple_of(kv_head_count) {
        let reason =
            format!("its head count {head_count} is not a multiple of its KV head count {kv_head_count}");
        return Err(FileError::corrupted(path, reason));
    }
    if !(1..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(HEAD_SIZE_MULTIPLE) {
        let reason = format!(
            "its head size is {head_size}, not a multiple of {HEAD_SIZE_MULTIPLE} up to {MAX_HEAD_SIZE}"
        );
        return Err(FileError::unsupported(path, reason));
    }
    Ok(())
}

/// Checks that the delta rule's kernels support `shape`, with `inner_size` values in all heads together.
pub fn validate_recurrent_shape(
    path: &Path,
    shape: RecurrentShape,
    inner_size: usize,
) -> Result<(), FileError> {
    let RecurrentShape { key_head_count, value_head_count, head_size, convolution_width, .. } = shape;
    validate_heads(path, value_head_count, key_head_count, head_size)?;
    if head_size > MAX_RECURRENT_HEAD_SIZE
        || inner_size != value_head_count * head_size
        || !(2..=MAX_CONVOLUTION_WIDTH).contains(&convolution_width)
    {
        return Err(FileError::unsupported(
            path,
            format!(
                "its linear attention has keys of size {head_size}, values of size {} and a convolution of width \
             {convolution_width}, but the sizes must be equal and at most {MAX_RECURRENT_HEAD_SIZE}, and the width \
             in 2..={MAX_CONVOLUTION_WIDTH}",
                inner_size / value_head_count
            ),
        ));
    }
    Ok(())
}

pub(super) struct MixerReader<'a> {
    metadata: &'a MetadataReader<'a>,
    architecture: &'a Architecture,
    hidden_size: usize,
    layer_count: usize,
    head_counts: LayerValues<'a>,
    kv_head_counts: LayerValues<'a>,
}

impl<'a> MixerReader<'a> {
    pub fn new(
        metadata: &'a MetadataReader<'a>,
        architecture: &'a Architecture,
        hidden_size: usize,
        layer_count: usize,
    ) -> Result<Self, FileError> {
        let head_counts = metadata.get_layer_values("attention.head_count")?;
        let kv_head_counts = metadata.get_layer_values("attention.head_count_kv")?;
        Ok(Self { metadata, architecture, hidden_size, layer_count, head_counts, kv_head_counts })
    }

    pub fn read_mixers(&self) -> Result<Vec<Mixer>, FileError> {
        let (windows, rope_flags) = (self.read_windows()?, self.read_rope_flags()?);
        let recurrent_flags = self.read_recurrent_flags()?;
        let storing_count = self.count_storing_layers()?;
        if recurrent_flags[self.layer_count - 1] {
            return Err(self.metadata.create_unsupported_error("its last layer has no attention".into()));
        }

        let mut mixers = Vec::new();
        for layer_index in 0..self.layer_count {
            if recurrent_flags[layer_index] {
                mixers.push(Mixer::DeltaRule(self.read_recurrent_shape(layer_index)?));
                continue;
            }
            let mut attention =
                self.read_attention(layer_index, windows[layer_index], rope_flags[layer_index])?;
            if layer_index >= storing_count {
                let source =
                    mixers[..storing_count].iter().rposition(|&mixer| mixer == Mixer::Attention(attention));
                attention.kv_source_layer = Some(source.ok_or_else(|| {
                    let reason = format!(
                        "layer {layer_index} shares keys and values, but no layer of its kind has any"
                    );
                    self.metadata.create_corrupted_error(reason)
                })?);
            }
            mixers.push(Mixer::Attention(attention));
        }
        Ok(mixers)
    }

    /// The head size of the layers with or without a window.
    pub fn read_head_size(&self, is_windowed: bool) -> Result<usize, FileError> {
        let metadata = self.metadata;
        let has_own_size = is_windowed
            && self.architecture.attention == AttentionKind::Gemma4
            && metadata.get_size("attention.key_length_swa")?.is_some();
        let suffix = if has_own_size { "_swa" } else { "" };
        let head_size = match metadata.get_size(&format!("attention.key_length{suffix}"))? {
            Some(head_size) => head_size,
            None => self.hidden_size / self.head_counts.require_size(self.layer_count - 1)?,
        };
        validate_heads(metadata.gguf.path(), 1, 1, head_size)?;
        match metadata.get_size(&format!("attention.value_length{suffix}"))? {
            Some(value_head_size) if value_head_size != head_size => Err(metadata.create_unsupported_error(
                format!("its key head size {head_size} differs from its value head size {value_head_size}"),
            )),
            _ => Ok(head_size),
        }
    }

    fn read_attention(
        &self,
        layer_index: usize,
        window: AttentionWindow,
        has_rope: bool,
    ) -> Result<AttentionConfig, FileError> {
        let (metadata, kind) = (self.metadata, self.architecture.attention);
        let is_windowed = window != AttentionWindow::Full;
        let head_count = self.head_counts.require_size(layer_index)?;
        let kv_head_count = self.kv_head_counts.get_size(layer_index)?.unwrap_or(head_count);
        let head_size = self.read_head_size(is_windowed)?;
        validate_heads(metadata.gguf.path(), head_count, kv_head_count, head_size)?;
        self.check_output_projection(layer_index, "attn_output", head_count.saturating_mul(head_size))?;

        let query_size = match kind {
            AttentionKind::Gemma3 if self.layer_count == GEMMA3_27B_LAYER_COUNT => {
                self.hidden_size / head_count
            }
            AttentionKind::Gemma4 => 1,
            _ => head_size,
        };
        let scale =
            metadata.get_nonzero_float("attention.scale")?.unwrap_or(1.0 / (query_size as f64).sqrt());
        let is_maverick = metadata.get_nonzero_size("expert_count")? == Some(LLAMA4_MAVERICK_EXPERT_COUNT);
        Ok(AttentionConfig {
            head_count,
            kv_head_count,
            head_size,
            scale: scale as f32,
            rope_index: has_rope
                .then_some(usize::from(is_windowed && self.architecture.local_rope_base.is_some())),
            window,
            query_scaling: self.read_query_scaling(has_rope)?,
            // Llama 4 normalizes after the rotation, which preserves the norm.
            has_unit_qk_norm: kind == AttentionKind::Llama4
                && has_rope
                && metadata.get_bool("use_qk_norm")?.unwrap_or(!is_maverick),
            has_unit_value_norm: kind == AttentionKind::Gemma4,
            has_output_gate: kind == AttentionKind::Qwen35,
            kv_source_layer: None,
        })
    }

    /// The file size then bounds every allocation of `input_size` values.
    fn check_output_projection(
        &self,
        layer_index: usize,
        name: &str,
        input_size: usize,
    ) -> Result<(), FileError> {
        let name = format!("blk.{layer_index}.{name}.weight");
        self.metadata.gguf.require_tensor_with_shape(&name, &[self.hidden_size, input_size]).map(drop)
    }

    fn read_query_scaling(&self, has_rope: bool) -> Result<Option<QueryScaling>, FileError> {
        const SLOPE_KEY: &str = "attention.temperature_scale";
        let metadata = self.metadata;
        let (default_slope, offset) = match self.architecture.attention {
            AttentionKind::Llama4 if !has_rope => (Some(LLAMA4_QUERY_SLOPE), 1),
            AttentionKind::Mistral3 => (None, 0),
            _ => return Ok(None),
        };
        if metadata.get_float(SLOPE_KEY)? == Some(0.0) {
            return Ok(None);
        }
        let Some(slope) = metadata.get_positive_float(SLOPE_KEY)?.or(default_slope) else { return Ok(None) };
        let period = match metadata.get_size("attention.temperature_length")? {
            Some(period) => period,
            None if default_slope.is_some() => LLAMA4_CHUNK_LENGTH,
            None => metadata.read_original_context_length()?,
        };
        Ok(Some(QueryScaling { slope: slope as f32, period, offset }))
    }

    /// Whether Llama 4's file disables its chunks, and with them its layers without RoPE.
    fn has_no_chunks(&self) -> Result<bool, FileError> {
        Ok(self.architecture.attention == AttentionKind::Llama4
            && self.metadata.get_float("attention.sliding_window")? == Some(0.0))
    }

    fn read_windows(&self) -> Result<Vec<AttentionWindow>, FileError> {
        let metadata = self.metadata;
        let window = if self.architecture.attention != AttentionKind::Llama4 {
            let length = metadata.gguf.get_integer(&metadata.qualify_key("attention.sliding_window"))?;
            length.filter(|&length| length > 0).map_or(AttentionWindow::Full, AttentionWindow::Sliding)
        } else if self.has_no_chunks()? {
            AttentionWindow::Full
        } else {
            AttentionWindow::Chunked(
                metadata.get_size("attention.chunk_size")?.unwrap_or(LLAMA4_CHUNK_LENGTH),
            )
        };
        let flags =
            self.read_pattern("attention.sliding_window_pattern", self.architecture.global_attention_period)?;
        Ok(flags.into_iter().map(|flag| if flag { window } else { AttentionWindow::Full }).collect())
    }

    fn read_rope_flags(&self) -> Result<Vec<bool>, FileError> {
        if self.architecture.has_multipliers
            && self.metadata.get_bool("rope.scaling.finetuned")? == Some(false)
        {
            return Ok(vec![false; self.layer_count]);
        }
        let period = if self.has_no_chunks()? { None } else { self.architecture.no_rope_period };
        self.read_pattern("attention.rope_pattern", period)
    }

    fn read_recurrent_flags(&self) -> Result<Vec<bool>, FileError> {
        if self.architecture.attention != AttentionKind::Qwen35 {
            return Ok(vec![false; self.layer_count]);
        }
        let period =
            self.metadata.get_size("full_attention_interval")?.unwrap_or(DEFAULT_FULL_ATTENTION_INTERVAL);
        self.read_pattern("attention.recurrent_layers", Some(period))
    }

    /// Returns a flag per layer. The value of `key` is either those flags or a period, whose last layer is unset.
    fn read_pattern(&self, key: &str, default_period: Option<usize>) -> Result<Vec<bool>, FileError> {
        let (metadata, layer_count) = (self.metadata, self.layer_count);
        let build_flags =
            |period| (0..layer_count).map(|layer_index| !is_period_end(layer_index, period)).collect();
        let key = metadata.qualify_key(key);
        match metadata.gguf.get_integers(&key)?.as_deref() {
            None => Ok(build_flags(default_period)),
            Some(flags)
                if (layer_count..=metadata.require_size("block_count")?).contains(&flags.len())
                    && flags.iter().all(|flag| matches!(flag, 0 | 1)) =>
            {
                Ok(flags[..layer_count].iter().map(|&flag| flag == 1).collect())
            }
            Some(&[period]) if period >= 0 => Ok(build_flags(Some(period as usize))),
            Some(_) => Err(metadata.create_corrupted_error(format!(
                "{key} is neither a period nor a list of {layer_count} flags"
            ))),
        }
    }

    /// The layers before those that read an earlier layer's keys and values.
    fn count_storing_layers(&self) -> Result<usize, FileError> {
        if self.architecture.attention != AttentionKind::Gemma4 {
            return Ok(self.layer_count);
        }
        let shared_count = self.metadata.get_nonzero_size("attention.shared_kv_layers")?;
        Ok(self.layer_count.saturating_sub(shared_count.unwrap_or(0)))
    }

    fn read_recurrent_shape(&self, layer_index: usize) -> Result<RecurrentShape, FileError> {
        let metadata = self.metadata;
        let shape = RecurrentShape {
            layer_count: 1,
            key_head_count: metadata.require_size("ssm.group_count")?,
            value_head_count: metadata.require_size("ssm.time_step_rank")?,
            head_size: metadata.require_size("ssm.state_size")?,
            convolution_width: metadata.require_size("ssm.conv_kernel")?,
        };
        let inner_size = metadata.require_size("ssm.inner_size")?;
        validate_recurrent_shape(metadata.gguf.path(), shape, inner_size)?;
        self.check_output_projection(layer_index, "ssm_out", inner_size)?;
        Ok(shape)
    }
}
