//! Errors from resolving a model spec.

use std::io;
use std::path::PathBuf;

use crate::gguf::FileError;
use crate::hub::HubError;
use crate::model::ModelError;
use crate::model::convert::UnknownQuantization;
use crate::util::{ErrorKind, format_excerpt, format_path, quote_external};

#[derive(Debug, thiserror::Error)]
pub enum ResolveError {
    #[error(
        "file or directory {0:?} does not exist; check the path, or specify a Hub model as hf.co/owner/repo"
    )]
    PathNotFound(String),
    #[error(
        "{name:?} is not a file, directory, owner/repo, preset, or model of Ollama or LM Studio; the presets are {}. \
         Ollama and LM Studio have {}",
        presets.join(", "),
        format_installed_hint(installed, problems)
    )]
    UnknownModel { name: String, presets: Vec<String>, installed: Vec<String>, problems: Vec<String> },
    #[error("{name:?} matches several models; specify one of {}", quote_external(candidates.join(", ")))]
    AmbiguousName { name: String, candidates: Vec<String> },
    #[error(
        "cannot use {}: {}. Pull it again or choose another model, or serve it and use it as a remote model \
         (docs/backends.md)",
        quote_external(name),
        format_excerpt(reason)
    )]
    UnusableModel { name: String, reason: String },
    #[error(
        "{} is a single file, so :QUANT does not apply; remove the suffix, or pass the directory",
        format_path(.0)
    )]
    QuantizationOnFile(PathBuf),
    #[error("{} is part of a checkpoint; pass the checkpoint's directory instead", format_path(.0))]
    CheckpointFile(PathBuf),
    #[error(
        "{model} has {missing}; choose a GGUF model, or a safetensors checkpoint with tokenizer.json",
        model = quote_external(model)
    )]
    NoModel { model: String, missing: String },
    #[error(
        "{} has no tokenizer.json; specify the original checkpoint, or a local GGUF file",
        quote_external(.0)
    )]
    NoTokenizer(String),
    #[error(
        "{model} has no GGUF file for {requested_tag:?}; append one of these tags: :{}",
        quote_external(available_tags.join(", :")),
        model = quote_external(model)
    )]
    NoMatchingFile { model: String, requested_tag: String, available_tags: Vec<String> },
    #[error(
        "the weights of {} need at least {} of memory, but {} are available; choose smaller models or a smaller \
         quantization, change `device`, or download them for another machine with `rrmaj pull`",
        names.join(" and "),
        format_gigabytes(*required_bytes),
        format_gigabytes(*available_bytes)
    )]
    InsufficientMemory { names: Vec<String>, required_bytes: u64, available_bytes: u64 },
    #[error(
        "the model files need at least {} of disk space, but {} are free in {}; free disk space, or set HF_HOME \
         (downloads) and RRMAJ_CACHE (conversions) to other directories",
        format_gigabytes(*required_bytes),
        format_gigabytes(*available_bytes),
        format_path(directory)
    )]
    InsufficientDiskSpace { directory: PathBuf, required_bytes: u64, available_bytes: u64 },
    #[error("cannot read {}: {cause}; check its permissions", format_path(path))]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "cannot write to {}: {cause}; free disk space, or set RRMAJ_CACHE to another directory",
        format_path(directory)
    )]
    CacheWrite { directory: PathBuf, cause: io::Error },
    #[error(transparent)]
    Quantization(#[from] UnknownQuantization),
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Model(#[from] ModelError),
}

impl ResolveError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::PathNotFound(_)
            | Self::UnknownModel { .. }
            | Self::NoModel { .. }
            | Self::NoTokenizer(_)
            | Self::NoMatchingFile { .. } => ErrorKind::NotFound,
            Self::AmbiguousName { .. }
            | Self::QuantizationOnFile(_)
            | Self::CheckpointFile(_)
            | Self::Quantization(_) => ErrorKind::InvalidArgument,
            Self::UnusableModel { .. } => ErrorKind::Unsupported,
            Self::InsufficientMemory { .. } => ErrorKind::InsufficientMemory,
            Self::Read { cause, .. } => ErrorKind::from_path_error(cause),
            Self::CacheWrite { .. } | Self::InsufficientDiskSpace { .. } => ErrorKind::Io,
            Self::Hub(error) => error.kind(),
            Self::File(error) => error.kind(),
            Self::Model(error) => error.kind(),
        }
    }
}

fn format_gigabytes(byte_count: u64) -> String {
    format!("{:.1} GB", byte_count as f64 / 1e9)
}

fn format_installed_hint(specs: &[String], problems: &[String]) -> String {
    let hint = if specs.is_empty() { "no models".into() } else { format_excerpt(&specs.join(", ")) };
    problems.iter().fold(hint, |hint, problem| format!("{hint}; {problem}"))
}
