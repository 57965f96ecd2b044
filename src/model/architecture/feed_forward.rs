//! Parses the dense blocks and the experts of each layer from GGUF metadata.

use std::path::Path;

use super::metadata_reader::MetadataReader;
use super::{Architecture, SharedExpert, is_period_end};
use crate::backend::{ExpertShape, ExpertWeighting, MAX_ACTIVE_EXPERT_COUNT, MAX_EXPERT_COUNT};
use crate::gguf::FileError;
use crate::model::config::ExpertConfig;

/// `LayerConfig::dense_size` and `LayerConfig::experts`.
pub(super) type FeedForwardConfig = (Option<usize>, Option<ExpertConfig>);

/// Checks that the backends support `active_count` of `expert_count` experts. `path` is used in errors.
pub fn validate_expert_counts(
    path: &Path,
    expert_count: usize,
    active_count: usize,
) -> Result<(), FileError> {
    if active_count > expert_count {
        let reason = format!("it uses {active_count} experts per token, but has only {expert_count}");
        return Err(FileError::corrupted(path, reason));
    }
    if expert_count > MAX_EXPERT_COUNT || active_count > MAX_ACTIVE_EXPERT_COUNT {
        return Err(FileError::unsupported(
            path,
            format!(
                "it uses {active_count} of {expert_count} experts, and the limit is {MAX_ACTIVE_EXPERT_COUNT} of \
             {MAX_EXPERT_COUNT}"
            ),
        ));
    }
    Ok(())
}

pub(super) fn read_feed_forward_configs(
    metadata: &MetadataReader,
    architecture: &Architecture,
    hidden_size: usize,
    layer_count: usize,
) -> Result<Vec<FeedForwardConfig>, FileError> {
    let dense_sizes = metadata.get_layer_values("feed_forward_length")?;
    let expert_period = metadata.get_nonzero_size("interleave_moe_layer_step")?.unwrap_or(1);
    let experts = read_expert_config(metadata, architecture, hidden_size, expert_period)?;
    let shared_size = metadata.get_nonzero_size("expert_shared_feed_forward_length")?;

    let read_layer = |layer_index| {
        let check_size = |name: &str, size| {
            let name = format!("blk.{layer_index}.{name}.weight");
            metadata.gguf.require_tensor_with_shape(&name, &[hidden_size, size]).map(|_| Some(size))
        };
        let experts = experts.filter(|_| is_period_end(layer_index, Some(expert_period)));
        let Some(ExpertConfig { shape, .. }) =
            experts.filter(|_| architecture.shared_expert != SharedExpert::DenseBlock)
        else {
            return Ok((check_size("ffn_down", dense_sizes.require_size(layer_index)?)?, experts));
        };
        let default_size =
            (architecture.shared_expert != SharedExpert::Optional).then_some(shape.intermediate_size);
        let dense_size =
            shared_size.or(default_size).map_or(Ok(None), |size| check_size("ffn_down_shexp", size))?;
        Ok((dense_size, experts))
    };
    (0..layer_count).map(read_layer).collect()
}

/// Layers whose 1-based index is a multiple of `period` have the experts.
fn read_expert_config(
    metadata: &MetadataReader,
    architecture: &Architecture,
    hidden_size: usize,
    period: usize,
) -> Result<Option<ExpertConfig>, FileError> {
    let Some(expert_count) = metadata.get_nonzero_size("expert_count")? else { return Ok(None) };
    let Some(mut weighting) = architecture.expert_weighting else {
        let reason = format!("it has {expert_count} experts, which {} models do not have", architecture.name);
        return Err(metadata.create_corrupted_error(reason));
    };
    let active_count = metadata.require_size("expert_used_count")?;
    validate_expert_counts(metadata.gguf.path(), expert_count, active_count)?;
    for key in ["expert_weights_scale", "expert_group_count"] {
        if let Some(value) = metadata.get_float(key)?.filter(|&value| value != 0.0 && value != 1.0) {
            return Err(
                metadata.create_unsupported_error(format!("its {} is {value}", metadata.qualify_key(key)))
            );
        }
    }
    if weighting == ExpertWeighting::SoftmaxOverSelected
        && metadata.get_bool("expert_weights_norm")? == Some(false)
    {
        weighting = ExpertWeighting::SoftmaxOverAll;
    }

    let intermediate_size = match metadata.get_nonzero_size("expert_feed_forward_length")? {
        Some(size) => size,
        None => metadata.require_size("feed_forward_length")?,
    };
    // The first layer with experts bounds the shape by the file size.
    let name = format!("blk.{}.ffn_down_exps.weight", period - 1);
    metadata.gguf.require_tensor_with_shape(&name, &[expert_count, hidden_size, intermediate_size])?;
    Ok(Some(ExpertConfig {
        shape: ExpertShape { expert_count, active_count, hidden_size, intermediate_size },
        weighting,
    }))
}
