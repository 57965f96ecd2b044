//! Detects, fetches and fingerprints the files of a safetensors checkpoint.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use xxhash_rust::xxh3::Xxh3;

use super::ResolveError;
use crate::gguf::FileError;
use crate::hub::{RemoteFile, Repo};
use crate::model::convert::{self, SHARD_INDEX_FILE, WEIGHTS_FILE};
use crate::util::fs::read_text_file;

pub(super) const CONFIG_FILE: &str = "config.json";
pub(super) const TOKENIZER_FILE: &str = "tokenizer.json";
const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
pub(super) const METADATA_FILES: [&str; 7] = [
    CONFIG_FILE,
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// The number of trailing bytes of each file that the fingerprint covers.
const FINGERPRINT_TAIL_BYTES: u64 = 1 << 18;

pub(super) fn contains_file(files: &[RemoteFile], path: &str) -> bool {
    files.iter().any(|file| file.path == path)
}

pub(super) fn contains_checkpoint(files: &[RemoteFile]) -> bool {
    contains_file(files, CONFIG_FILE)
        && (contains_file(files, WEIGHTS_FILE) || contains_file(files, SHARD_INDEX_FILE))
}

/// Whether `files` has a checkpoint and its tokenizer. Another tool may have cached only the weights.
pub(super) fn has_required_files(files: &[RemoteFile]) -> bool {
    contains_checkpoint(files)
        && contains_file(files, TOKENIZER_FILE)
        && contains_file(files, TOKENIZER_CONFIG_FILE)
}

/// Calls `fetch_file` for each file that the conversion reads but the weights, starting with the configuration, which it
/// validates. Returns their directory and the names of the weight files.
pub(super) fn fetch_metadata_files(
    repo: &Repo,
    files: &[RemoteFile],
    fetch_file: impl Fn(&str) -> Result<PathBuf, ResolveError>,
) -> Result<(PathBuf, Vec<String>), ResolveError> {
    let config_path = fetch_file(CONFIG_FILE)?;
    convert::validate_config(&config_path)?;
    if !contains_file(files, TOKENIZER_FILE) {
        return Err(ResolveError::NoModel {
            model: repo.to_string(),
            missing: format!("no {TOKENIZER_FILE}"),
        });
    }
    for name in METADATA_FILES.into_iter().filter(|name| contains_file(files, name)) {
        fetch_file(name)?;
    }
    let weight_files = if contains_file(files, WEIGHTS_FILE) {
        [WEIGHTS_FILE.into()].into()
    } else {
        convert::read_shard_names(&fetch_file(SHARD_INDEX_FILE)?)?
    };
    Ok((config_path.with_file_name(""), weight_files.into_iter().collect()))
}

/// A lower bound on the number of weights that a conversion keeps of `byte_count` bytes in `directory`.
pub(super) fn estimate_weight_count(directory: &Path, byte_count: u64) -> u64 {
    let config = read_text_file(&directory.join(CONFIG_FILE)).unwrap_or_default();
    let config: serde_json::Value = serde_json::from_str(&config).unwrap_or_default();
    let mut types = [&config, &config["text_config"]]
        .into_iter()
        .flat_map(|config| [&config["dtype"], &config["torch_dtype"]]);
    let is_16_bit = types.any(|name| name.as_str().is_some_and(|name| name.ends_with("float16")));
    // A fifth of the weights may belong to vision and audio encoders.
    byte_count / if is_16_bit { 2 } else { 4 } / 5 * 4
}

/// Computes a hash that detects edits without reading all weights. It covers each file's name, size and
/// modification time, and its trailing bytes because copying or extracting can preserve the modification
/// time.
pub(super) fn compute_fingerprint(directory: &Path, files: &[RemoteFile]) -> Result<u64, FileError> {
    let is_converter_input = |name: &&str| {
        METADATA_FILES.contains(name) || *name == SHARD_INDEX_FILE || name.ends_with(".safetensors")
    };
    let mut hasher = Xxh3::new();
    for name in files.iter().map(|file| file.path.as_str()).filter(is_converter_input) {
        let path = directory.join(name);
        hasher.update(name.as_bytes());
        hasher.update(&read_fingerprint_input(&path).map_err(|cause| FileError::from_io(&path, cause))?);
    }
    Ok(hasher.digest())
}

fn read_fingerprint_input(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    let modified_time = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut bytes = format!(" {} {} ", metadata.len(), modified_time.as_nanos()).into_bytes();
    file.seek(SeekFrom::Start(metadata.len().saturating_sub(FINGERPRINT_TAIL_BYTES)))?;
    file.take(FINGERPRINT_TAIL_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
