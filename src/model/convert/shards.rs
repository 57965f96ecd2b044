//! Indexes the safetensors files of a checkpoint without reading their weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::stored_tensor::StoredTensor;
use super::text_config::{deserialize_object, read_json_object};
use crate::gguf::{FileError, WeightsFile};

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const SHARD_INDEX_FILE: &str = "model.safetensors.index.json";
/// The limit that the safetensors format specifies.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Substrings of the names of tensors that the text model does not use: other modalities, multi-token
/// prediction, and the scales of FP8 activations.
const IGNORED_TENSOR_PATTERNS: [&str; 10] = [
    "rotary_emb.inv_freq",
    "vision_tower.",
    "vision_model.",
    "visual.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "multi_modal_projector.",
    "mtp.",
    "activation_scale",
];

#[derive(Deserialize)]
struct ShardIndex {
    /// Maps each tensor name to its shard's file name.
    weight_map: BTreeMap<String, String>,
}

/// Returns the text model's tensors, keyed by name without the `model.` and `language_model.` prefixes.
pub fn read_tensors(directory: &Path) -> Result<BTreeMap<String, StoredTensor>, FileError> {
    let mut tensors = BTreeMap::new();
    for file_name in list_weight_files(directory)? {
        for tensor in read_shard(&directory.join(file_name))? {
            let is_wrapper_module = |part: &&str| matches!(*part, "model" | "language_model");
            let name = tensor.name.split('.').skip_while(is_wrapper_module).collect::<Vec<_>>().join(".");
            if let Some(duplicate) = tensors.insert(name, tensor) {
                return Err(FileError::corrupted(
                    directory,
                    format!("tensor {} is defined twice", duplicate.name),
                ));
            }
        }
    }
    Ok(tensors)
}

fn list_weight_files(directory: &Path) -> Result<BTreeSet<String>, FileError> {
    if directory.join(WEIGHTS_FILE).exists() {
        return Ok([WEIGHTS_FILE.into()].into());
    }
    let path = directory.join(SHARD_INDEX_FILE);
    if !path.exists() {
        return Err(FileError::unsupported(
            directory,
            format!("it has neither {WEIGHTS_FILE} nor {SHARD_INDEX_FILE}"),
        ));
    }
    read_shard_names(&path)
}

/// Returns the shard file names in the `model.safetensors.index.json` at `path`.
pub fn read_shard_names(path: &Path) -> Result<BTreeSet<String>, FileError> {
    let index: ShardIndex = deserialize_object(path, &read_json_object(path)?)?;
    let names: BTreeSet<String> = index.weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(FileError::corrupted(
            path,
            format!("it lists {name}, which is not a file in the same directory"),
        )),
        None => Ok(names),
    }
}

fn read_shard(path: &Path) -> Result<Vec<StoredTensor>, FileError> {
    let file = Arc::new(WeightsFile::open(path)?);
    let read_at = |offset, buffer: &mut [u8]| {
        file.read_at(offset, buffer).map_err(|cause| FileError::from_io(path, cause))
    };
    let mut header_size = [0; 8];
    read_at(0, &mut header_size)?;
    let header_size = u64::from_le_bytes(header_size);
    if header_size > MAX_HEADER_BYTES {
        return Err(FileError::corrupted(path, "it is not a safetensors file"));
    }
    let mut header = vec![0; header_size as usize];
    read_at(8, &mut header)?;
    // Deserialization checks that shapes, dtypes and offsets are consistent.
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|cause| FileError::corrupted(path, cause.to_string()))?;

    let entries: BTreeMap<_, _> = header.tensors().into_iter().collect();
    let used_entries = entries
        .into_iter()
        .filter(|(name, _)| !IGNORED_TENSOR_PATTERNS.iter().any(|pattern| name.contains(pattern)));
    used_entries.map(|(name, info)| StoredTensor::new(name, info, file.clone(), 8 + header_size)).collect()
}
