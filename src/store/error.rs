//! Errors from reading, resuming, writing or merging a run directory or a probe file.

use std::io;
use std::path::{Path, PathBuf};

use super::identity::IdentityChange;
use super::probe_file::PROBE_FORMAT_VERSION;
use super::validator::RecordError;
use super::{FORMAT_VERSION, NUMERICS_VERSION};
use crate::prompt::PromptError;
use crate::util::{ErrorKind, format_excerpt, format_path, quote_external};

/// Maximum number of identity changes that a message lists.
const MAX_LISTED_CHANGES: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "{} is not a run directory; pass a directory that `rrmaj sweep` wrote, or several with `output` to \
         merge them",
        format_path(dir)
    )]
    NoRun { dir: PathBuf },
    #[error(
        "{} contains {entry:?} and is not a run directory; set `output` to a new or empty directory",
        format_path(dir)
    )]
    NotRunDirectory { dir: PathBuf, entry: String },
    #[error(
        "{} contains {entry:?} and is not a study directory; set `output` to a new or empty directory",
        format_path(dir)
    )]
    NotStudyDirectory { dir: PathBuf, entry: String },
    #[error(
        "another rrmaj process is writing to {}; wait for it to exit, or set `output` to another directory",
        format_path(dir)
    )]
    Locked { dir: PathBuf },
    #[error(
        "{} has format {format}, but this version supports formats up to {FORMAT_VERSION}; upgrade rrmaj",
        format_path(path)
    )]
    UnsupportedFormat { path: PathBuf, format: u64 },
    #[error(
        "{} is corrupted or was not written by rrmaj: {reason}; restore it from a backup, or use another directory",
        format_path(path)
    )]
    CorruptedFile { path: PathBuf, reason: String },
    /// `line_number` counts from 1.
    #[error(
        "{} is corrupted at line {line_number}: {cause}; delete that line and rerun the sweep to regenerate it",
        format_path(path)
    )]
    CorruptedLine { path: PathBuf, line_number: usize, cause: RecordError },
    #[error(
        "{} contains a different run: {}; restore the original settings, or set `output` to a new directory",
        format_path(dir),
        format_changes(changes, "was", "and is now")
    )]
    IdentityMismatch { dir: PathBuf, changes: Vec<IdentityChange> },
    #[error(
        "{} cannot be merged with the preceding directories: {}; to compare different runs, use `rrmaj report` \
         with `compare`",
        format_path(dir),
        format_changes(changes, "is", "in those, but in this one")
    )]
    MergeConflict { dir: PathBuf, changes: Vec<IdentityChange> },
    #[error(
        "{dir} has numerics version {stored_version}, but the new records have numerics version {new_version}, \
         which generates other tokens; set `output` to a new directory, or continue with the release that \
         wrote it (rrmaj {program}). `rrmaj report` still reads it, and compares it with new runs",
        dir = format_path(dir),
        program = format_excerpt(program)
    )]
    NumericsMismatch { dir: PathBuf, program: String, stored_version: u32, new_version: u32 },
    /// Each field has a run directory and its numerics version.
    #[error(
        "{} has numerics version {} and {} has numerics version {}, so their tokens cannot be merged; sweep \
         the older one again into a new directory, or use `rrmaj report` with `compare`",
        format_path(&first.0),
        first.1,
        format_path(&second.0),
        second.1
    )]
    MergeNumericsMismatch { first: (PathBuf, u32), second: (PathBuf, u32) },
    #[error(
        "{} has results on {}, and `data` is another dataset, which would be pooled with it into one accuracy; set \
         `output` to a new directory. To continue with a revised file, select the questions that the run already \
         has too",
        format_path(dir),
        format_excerpt(&names.join(" and "))
    )]
    DatasetMismatch { dir: PathBuf, names: Vec<String> },
    #[error(
        "protocol {protocol:?} no longer reproduces its record of question {question_id:?} in {}, so it was edited or \
         is not deterministic; restore its code, or set `output` to a new directory",
        format_path(dir)
    )]
    ProtocolChanged { dir: PathBuf, protocol: String, question_id: String },
    /// The data to be written would fail validation when read back.
    #[error("invalid data was not written to {}: {reason}", format_path(path))]
    InvalidWrite { path: PathBuf, reason: String },
    #[error("cannot {action} {}: {source}; {}", format_path(path), get_io_hint(source))]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("{shard_count} shards are too many for {question_count} questions; lower N in `shard`")]
    TooManyShards { shard_count: usize, question_count: usize },
    #[error("this version has no attack {name:?}; upgrade rrmaj")]
    UnknownAttack { name: String },
    #[error(transparent)]
    InvalidAttackTemplate(#[from] PromptError),

    #[error("cannot read the probe file {}: {source}; check the path and its permissions", format_path(path))]
    UnreadableProbeFile { path: PathBuf, source: io::Error },
    #[error("{} is not a probe file ({reason}); create one with `rrmaj probe`", format_path(path))]
    InvalidProbeFile { path: PathBuf, reason: String },
    #[error(
        "{} has format {format}, but this version supports probe formats up to {PROBE_FORMAT_VERSION}; fit the probe \
         again with `rrmaj probe`",
        format_path(path)
    )]
    UnsupportedProbeFormat { path: PathBuf, format: u32 },
    #[error(
        "{} was fitted under numerics version {version}, but this program has numerics version \
         {NUMERICS_VERSION}, which computes other hidden states; fit the probe again with `rrmaj probe`",
        format_path(path)
    )]
    ProbeNumericsMismatch { path: PathBuf, version: u32 },
    #[error(
        "the probe was fitted under other settings: {}; use those settings, or fit the probe again with \
         `rrmaj probe`",
        format_changes(changes, "was", "and is now")
    )]
    ProbeSettingsMismatch { changes: Vec<IdentityChange> },
    #[error(
        "{} is a directory, or a file that is not a probe file; set `output` to another path",
        format_path(path)
    )]
    ProbeOutputExists { path: PathBuf },
    #[error("cannot write {}: {source}; set `output` to another path", format_path(path))]
    UnwritableProbeOutput { path: PathBuf, source: io::Error },
    #[error(
        "the probe file has no probe for the weights of {model}, only for those of {}; run `rrmaj probe` with \
         `models` for each model of the team, at the same quantization",
        quote_external(available.join(", ")),
        model = quote_external(model)
    )]
    ProbeNotFound { model: String, available: Vec<String> },
    #[error(
        "the probe for {model} has {probe_size} weights, but the model's hidden size is {hidden_size}; fit the \
         probe again with `rrmaj probe`",
        model = quote_external(model)
    )]
    ProbeSizeMismatch { model: String, probe_size: usize, hidden_size: usize },
    #[error(
        "the probe was fitted on question {question_id}, so it cannot be evaluated on it; exclude its training \
         questions with `offset` or `filters`, or fit it on other questions with `rrmaj probe`",
        question_id = quote_external(question_id)
    )]
    ProbeTrainingOverlap { question_id: String },
}

impl StoreError {
    /// Returns a function for `map_err` that reports a failure to `action` the file at `path`.
    pub(super) fn map_io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { action, path: path.into(), source }
    }

    pub fn kind(&self) -> ErrorKind {
        use io::ErrorKind::*;
        match self {
            Self::NoRun { .. } | Self::ProbeNotFound { .. } => ErrorKind::NotFound,
            Self::NotRunDirectory { .. }
            | Self::NotStudyDirectory { .. }
            | Self::Locked { .. }
            | Self::IdentityMismatch { .. }
            | Self::MergeConflict { .. }
            | Self::DatasetMismatch { .. }
            | Self::ProtocolChanged { .. }
            | Self::NumericsMismatch { .. }
            | Self::MergeNumericsMismatch { .. }
            | Self::ProbeNumericsMismatch { .. }
            | Self::ProbeSettingsMismatch { .. }
            | Self::ProbeOutputExists { .. } => ErrorKind::Conflict,
            Self::UnsupportedFormat { .. }
            | Self::UnknownAttack { .. }
            | Self::UnsupportedProbeFormat { .. } => ErrorKind::Unsupported,
            Self::CorruptedFile { .. }
            | Self::CorruptedLine { .. }
            | Self::InvalidProbeFile { .. }
            | Self::ProbeSizeMismatch { .. } => ErrorKind::InvalidData,
            Self::TooManyShards { .. }
            | Self::InvalidAttackTemplate(_)
            | Self::ProbeTrainingOverlap { .. } => ErrorKind::InvalidArgument,
            Self::InvalidWrite { .. } => ErrorKind::Internal,

            Self::UnreadableProbeFile { source, .. } | Self::UnwritableProbeOutput { source, .. } => {
                ErrorKind::from_path_error(source)
            }
            Self::Io { source, .. } => match source.kind() {
                NotFound | NotADirectory | AlreadyExists | IsADirectory | InvalidFilename
                | PermissionDenied | ReadOnlyFilesystem => ErrorKind::from_path_error(source),
                _ => ErrorKind::Io,
            },
        }
    }
}

/// Formats each change as `NAME old_prefix OLD new_prefix NEW`.
fn format_changes(changes: &[IdentityChange], old_prefix: &str, new_prefix: &str) -> String {
    let format_change = |IdentityChange { name, old, new }: &IdentityChange| {
        format!("{name} {old_prefix} {old} {new_prefix} {new}")
    };
    let mut parts: Vec<_> = changes.iter().take(MAX_LISTED_CHANGES).map(format_change).collect();
    if changes.len() > MAX_LISTED_CHANGES {
        parts.push(format!("and {} more differences", changes.len() - MAX_LISTED_CHANGES));
    }
    parts.join("; ")
}

fn get_io_hint(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            "earlier records are intact, so free disk space or move the directory, then rerun the command to resume"
        }
        io::ErrorKind::NotADirectory | io::ErrorKind::AlreadyExists => "pass a directory, not a file",
        io::ErrorKind::Unsupported => "use a directory on another file system",
        _ => "check the path and its permissions, then rerun the command",
    }
}
