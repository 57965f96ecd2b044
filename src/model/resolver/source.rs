//! Parses a model spec into a local path or a Hub repository, and an optional tag.

use std::path::{Path, PathBuf};

use super::ResolveError;
use super::checkpoint::CONFIG_FILE;
use super::installed::split_scheme;
use crate::hub::Repo;
use crate::model::presets::list_presets;

/// Prefixes that mark `owner/repo` as a Hub repository rather than a relative path.
const HUB_PREFIXES: [&str; 4] = ["https://huggingface.co/", "https://hf.co/", "huggingface.co/", "hf.co/"];

/// Ollama's and llama.cpp's name for the default tag.
pub(super) const DEFAULT_TAG_ALIAS: &str = "latest";

#[derive(Debug, PartialEq)]
pub(super) enum ModelOrigin {
    File(PathBuf),
    Directory(PathBuf),
    Hub(Repo),
    /// A name that only another application can define.
    Name,
}

#[derive(Debug, PartialEq)]
pub(super) struct ModelSource<'a> {
    pub origin: ModelOrigin,
    /// The text after the colon: a quantization or a GGUF file name.
    pub tag: Option<&'a str>,
}

impl<'a> ModelSource<'a> {
    pub fn parse(spec: &'a str) -> Result<Self, ResolveError> {
        let (name, tag) = if expand_home(spec).exists() { (spec, None) } else { split_tag(spec) };
        match parse_origin(name)? {
            ModelOrigin::File(path) if tag.is_some() => Err(ResolveError::QuantizationOnFile(path)),
            origin => Ok(Self { origin, tag }),
        }
    }
}

/// Splits `spec` into a name and the tag after its last colon, unless that is the default.
pub(super) fn split_tag(spec: &str) -> (&str, Option<&str>) {
    match spec.rsplit_once(':') {
        Some((name, "" | DEFAULT_TAG_ALIAS)) => (name, None),
        Some((name, tag)) if !tag.starts_with(['/', '\\']) => (name, Some(tag)),
        _ => (spec, None),
    }
}

/// Expands a leading `~/`, because paths in a team file do not pass through a shell.
fn expand_home(name: &str) -> PathBuf {
    name.strip_prefix("~/")
        .zip(std::env::home_dir())
        .map_or_else(|| name.into(), |(rest, home)| home.join(rest))
}

fn contains_model(directory: &Path) -> bool {
    let mut entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.any(|entry| {
        entry.file_name() == CONFIG_FILE
            || entry.path().extension().is_some_and(|extension| extension == "gguf")
    })
}

fn parse_origin(name: &str) -> Result<ModelOrigin, ResolveError> {
    if let Some(id) = HUB_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        return Ok(ModelOrigin::Hub(Repo::model(id.trim_end_matches('/'))));
    }
    let (path, presets) = (expand_home(name), list_presets());
    // A directory with a preset's name shadows the preset only if it contains a model. It may be a run directory.
    let preset = presets.iter().find(|preset| preset.name.eq_ignore_ascii_case(name));
    if let Some(preset) = preset.filter(|_| !contains_model(&path)) {
        return Ok(ModelOrigin::Hub(Repo::model(&preset.source)));
    }
    let has_extension =
        |expected: &str| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(expected));
    let is_checkpoint_file = has_extension("safetensors") || has_extension("json");
    let repo = Repo::model(name);
    let is_valid_name = repo.is_valid() && !is_checkpoint_file && !has_extension("gguf");
    match (path.metadata(), name.split_once('/')) {
        (Ok(metadata), _) if metadata.is_dir() => Ok(ModelOrigin::Directory(path)),
        (Ok(_), _) if is_checkpoint_file => Err(ResolveError::CheckpointFile(path)),
        (Ok(_), _) => Ok(ModelOrigin::File(path)),
        (Err(_), Some((owner, _))) if is_valid_name && !Path::new(owner).is_dir() => {
            Ok(ModelOrigin::Hub(repo))
        }
        (Err(_), None) if is_valid_name || name.is_empty() => Ok(ModelOrigin::Name),
        (Err(_), _) if split_scheme(name).0.is_some() => Ok(ModelOrigin::Name),
        (Err(cause), _) if cause.kind() == std::io::ErrorKind::PermissionDenied => {
            Err(ResolveError::Read { path, cause })
        }
        (Err(_), _) => Err(ResolveError::PathNotFound(name.into())),
    }
}
