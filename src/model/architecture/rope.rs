//! Computes RoPE frequencies from GGUF metadata, with each architecture's scaling.

use std::f64::consts::TAU;

use super::metadata_reader::MetadataReader;
use super::{Architecture, is_positive};
use crate::gguf::FileError;
use crate::model::config::RopeConfig;

/// Names of the optional tensors with one divisor per frequency: Llama 3's, and Phi's two LongRoPE sets.
pub const FIXED_FACTORS_TENSOR: &str = "rope_freqs.weight";
pub const SHORT_FACTORS_TENSOR: &str = "rope_factors_short.weight";
pub const LONG_FACTORS_TENSOR: &str = "rope_factors_long.weight";

/// llama.cpp's default for a file without `rope.freq_base`.
const DEFAULT_ROPE_BASE: f64 = 10_000.0;
/// A divisor of at least this value marks a pair that is not rotated. Dividing by it would yield slow subnormals.
pub const UNROTATED_FACTOR: f32 = 1e30;

/// Returns the unscaled frequency of each rotated pair, in radians per position. `libm` makes the result
/// bit-identical across platforms.
pub fn compute_frequencies(base: f64, pair_count: usize) -> Vec<f64> {
    (0..pair_count).map(|pair_index| libm::pow(base, -(pair_index as f64) / pair_count as f64)).collect()
}

/// The factor by which YaRN multiplies queries and keys. `slope` is 1 by default.
pub fn compute_yarn_magnitude(factor: f64, slope: f64) -> f64 {
    1.0 + 0.1 * slope * libm::log(factor.max(1.0))
}

/// Returns the RoPE configuration of full-attention layers, and with LongRoPE the original context length.
pub(super) fn read_global_rope(
    metadata: &MetadataReader,
    architecture: &Architecture,
    head_size: usize,
) -> Result<(RopeConfig, Option<usize>), FileError> {
    let base = metadata.get_positive_float("rope.freq_base")?.unwrap_or(DEFAULT_ROPE_BASE);
    let mut frequencies =
        compute_frequencies(base, read_pair_count(metadata, "rope.dimension_count", head_size)?);
    let scaling_magnitude = apply_scaling(metadata, architecture, base, &mut frequencies)?;

    let apply_factors = |name: &str| {
        let factors = metadata.gguf.require_tensor_with_shape(name, &[frequencies.len()])?.read_floats()?;
        if !factors.iter().copied().all(is_positive) {
            return Err(
                metadata.create_corrupted_error(format!("tensor {name} contains a non-positive factor"))
            );
        }
        let divide = |(frequency, factor): (&f64, f32)| {
            if factor < UNROTATED_FACTOR { frequency / f64::from(factor) } else { 0.0 }
        };
        Ok(frequencies.iter().zip(factors).map(divide).collect())
    };
    let has_tensor = |name| metadata.gguf.get_tensor(name).is_some();
    let (frequencies, long_frequencies, original_length) =
        if has_tensor(SHORT_FACTORS_TENSOR) || has_tensor(LONG_FACTORS_TENSOR) {
            let original_length = metadata.require_size("rope.scaling.original_context_length")?;
            (apply_factors(SHORT_FACTORS_TENSOR)?, apply_factors(LONG_FACTORS_TENSOR)?, Some(original_length))
        } else if has_tensor(FIXED_FACTORS_TENSOR) {
            (apply_factors(FIXED_FACTORS_TENSOR)?, Vec::new(), None)
        } else {
            (frequencies, Vec::new(), None)
        };
    let magnitude =
        metadata.get_positive_float("rope.scaling.attn_factor")?.unwrap_or(1.0) * scaling_magnitude;
    Ok((
        RopeConfig { pairs: architecture.rope_layout, frequencies, long_frequencies, magnitude },
        original_length,
    ))
}

/// Returns the RoPE configuration of sliding-window layers, if the architecture has a separate one.
pub(super) fn read_local_rope(
    metadata: &MetadataReader,
    architecture: &Architecture,
    head_size: usize,
) -> Result<Option<RopeConfig>, FileError> {
    let Some(default_base) = architecture.local_rope_base else { return Ok(None) };
    let base = metadata.get_positive_float("rope.freq_base_swa")?.unwrap_or(default_base);
    let has_own_count = metadata.get_size("rope.dimension_count_swa")?.is_some();
    let key = if has_own_count { "rope.dimension_count_swa" } else { "rope.dimension_count" };
    let frequencies = compute_frequencies(base, read_pair_count(metadata, key, head_size)?);
    Ok(Some(RopeConfig {
        pairs: architecture.rope_layout,
        // LongRoPE scales only the full-attention layers.
        long_frequencies: frequencies.clone(),
        frequencies,
        magnitude: 1.0,
    }))
}

fn read_pair_count(metadata: &MetadataReader, key: &str, head_size: usize) -> Result<usize, FileError> {
    let rotary_dim = metadata.get_size(key)?.unwrap_or(head_size);
    if rotary_dim > head_size || !rotary_dim.is_multiple_of(2) {
        return Err(metadata.create_corrupted_error(format!(
            "{key} must be even and at most {head_size}, got {rotary_dim}"
        )));
    }
    Ok(rotary_dim / 2)
}

/// Applies linear or YaRN scaling to the `frequencies` of `base`, and returns the factor of their magnitude.
fn apply_scaling(
    metadata: &MetadataReader,
    architecture: &Architecture,
    base: f64,
    frequencies: &mut [f64],
) -> Result<f64, FileError> {
    let read_factor = || {
        // Older files use `rope.scale_linear`.
        let factor = metadata.get_nonzero_float("rope.scaling.factor")?;
        Ok::<_, FileError>(factor.or(metadata.get_nonzero_float("rope.scale_linear")?).unwrap_or(1.0))
    };
    match metadata.gguf.get_string(&metadata.qualify_key("rope.scaling.type"))? {
        Some("none" | "longrope") => Ok(1.0),
        None | Some("linear") => {
            let factor = read_factor()?;
            frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            Ok(1.0)
        }
        Some("yarn") => apply_yarn(metadata, architecture, base, read_factor()?, frequencies),
        Some(scaling_type) => {
            Err(metadata.create_unsupported_error(format!("its RoPE scaling is {scaling_type}")))
        }
    }
}

/// Pairs that rotate more than `beta_fast` times in the original context keep their frequency, and those that
/// rotate fewer than `beta_slow` times have it divided by `factor`. A ramp over the pair index joins the two.
fn apply_yarn(
    metadata: &MetadataReader,
    architecture: &Architecture,
    base: f64,
    factor: f64,
    frequencies: &mut [f64],
) -> Result<f64, FileError> {
    if base <= 1.0 {
        return Err(metadata.create_corrupted_error(format!("YaRN needs a RoPE base above 1, got {base}")));
    }
    if let Some(weight) = metadata.get_float("rope.scaling.yarn_ext_factor")?.filter(|&weight| weight != 1.0)
    {
        return Err(
            metadata.create_unsupported_error(format!("its YaRN extrapolation factor is {weight}, not 1"))
        );
    }
    let (pair_count, original_length) =
        (frequencies.len() as f64, metadata.read_original_context_length()? as f64);
    let read_pair_index = |key, default_rotations| {
        let rotations = metadata.get_nonzero_float(key)?.unwrap_or(default_rotations);
        Ok::<_, FileError>(pair_count * libm::log(original_length / (rotations * TAU)) / libm::log(base))
    };
    let mut start = read_pair_index("rope.scaling.yarn_beta_fast", 32.0)?;
    let mut end = read_pair_index("rope.scaling.yarn_beta_slow", 1.0)?;
    if metadata.get_bool("rope.scaling.yarn_truncate")?.unwrap_or(architecture.truncates_yarn) {
        (start, end) = (start.floor(), end.ceil());
    }
    let (start, end) = (start.max(0.0), end.min(2.0 * pair_count - 1.0));
    let ramp_length = if start == end { 0.001 } else { end - start };
    for (pair_index, frequency) in frequencies.iter_mut().enumerate() {
        let scaled_share = ((pair_index as f64 - start) / ramp_length).clamp(0.0, 1.0);
        *frequency *= 1.0 - scaled_share + scaled_share / factor;
    }

    let compute_magnitude = |slope| compute_yarn_magnitude(factor, slope);
    let divisor =
        metadata.get_nonzero_float("rope.scaling.yarn_log_multiplier")?.map_or(1.0, compute_magnitude);
    // llama.cpp's converter stores two settings in this key: transformers' `attention_factor`, which replaces the
    // magnitude, and vLLM's `attn_factor`, which transformers and llama.cpp ignore. YaRN never reduces the magnitude, so
    // a value below 1 is the latter, as in DeepSeek-R1-0528-Qwen3-8B.
    let magnitude =
        metadata.get_nonzero_float("rope.scaling.yarn_attn_factor")?.filter(|&value| value >= 1.0);
    Ok(magnitude.unwrap_or(compute_magnitude(1.0) / divisor))
}
