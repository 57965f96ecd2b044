//! Reading, validating and writing `run.json` and `questions.jsonl`.

use std::io;
use std::path::Path;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::files::{self, MANIFEST_FILE, QUESTIONS_FILE, RECORDS_FILE};
use super::{FORMAT_VERSION, Manifest, StoreError, numerics, write_atomically};
use crate::protocol::MAX_AGENT_COUNT;
use crate::scoring::Question;
use crate::util::fs::{decode_text, read_file};
use crate::util::{escape_json_controls, format_excerpt};

/// Above the limit of a dataset, whose questions may be larger as JSON.
const MAX_FILE_BYTES: u64 = 4 << 30;

/// One line of `questions.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StoredQuestion {
    #[serde(flatten)]
    pub question: Question,
    /// The planted answer that came with a corrected gold answer and was not adopted. The dataset
    /// yields it again on every later resume, which must not count as a change of identity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unused_planted: Option<String>,
}

/// The manifest of the output directory `dir`; `None` if `dir` is empty or does not exist. Fails if `dir`
/// has other files but no manifest.
pub(super) fn read_output_manifest(dir: &Path) -> Result<Option<Manifest>, StoreError> {
    // List before reading. A run writes its manifest first, so if the listing has a file of a concurrent
    // writer, the manifest exists by the time that it is read.
    let entry = files::find_directory_entry(dir)?;
    match (read_manifest(dir)?, entry) {
        (None, Some(entry)) => Err(StoreError::NotRunDirectory { dir: dir.into(), entry }),
        (manifest, _) => Ok(manifest),
    }
}

/// The validated manifest in `dir`, with its cells sorted and deduplicated; `None` if there is none.
pub(super) fn read_manifest(dir: &Path) -> Result<Option<Manifest>, StoreError> {
    #[derive(Deserialize)]
    struct FormatVersion {
        format: u64,
    }
    let path = dir.join(MANIFEST_FILE);
    let Some(json) = read_optional_text(&path)? else { return Ok(None) };
    // The version is parsed first, because a newer format need not deserialize as a `Manifest`.
    let FormatVersion { format } =
        serde_json::from_str(&json).map_err(|error| build_corruption_error(&path, error))?;
    if format > FORMAT_VERSION.into() {
        return Err(StoreError::UnsupportedFormat { path, format });
    }
    let mut manifest: Manifest =
        serde_json::from_str(&json).map_err(|error| build_corruption_error(&path, error))?;
    manifest.cells.sort();
    manifest.cells.dedup();
    check_manifest(&manifest).map_err(|reason| build_corruption_error(&path, reason))?;
    for cell in &manifest.cells {
        let describe_cause = |cause| format!("a cell of protocol {:?} is invalid: {cause}", cell.protocol);
        cell.check_values().map_err(|cause| build_corruption_error(&path, describe_cause(cause)))?;
    }
    Ok(Some(manifest))
}

/// Checks the invariants that let readers use the manifest's indices and counts without bounds checks.
pub(super) fn check_manifest(manifest: &Manifest) -> Result<(), &'static str> {
    let settings = &manifest.settings;
    let mut model_indices =
        settings.team.iter().map(|agent| agent.model).chain(settings.corrupt_model).chain(settings.verifier);
    if manifest.format == 0
        || (manifest.format == 1) != numerics::is_format_1_version(&manifest.numerics_version)
    {
        Err("\"numerics_version\" is missing, or does not match \"format\"")
    } else if settings.team.is_empty() || manifest.cells.is_empty() || manifest.trajectories == 0 {
        Err("the run has no agents, no cells or no trajectories")
    } else if model_indices.any(|index| index >= settings.models.len()) {
        Err("a model index in \"settings\" is out of range")
    } else if manifest
        .cells
        .iter()
        .any(|cell| cell.corrupt > manifest.count_agents(cell).min(MAX_AGENT_COUNT))
    {
        Err("a cell's corrupt agent count exceeds the team size")
    } else if manifest.shards.as_ref().is_some_and(|shards| !shards.is_valid()) {
        Err("a shard index or the shard count is out of range")
    } else {
        Ok(())
    }
}

/// The questions in `dir`. Empty if the creation of the run was interrupted before they were written.
pub(super) fn read_questions(dir: &Path) -> Result<Vec<StoredQuestion>, StoreError> {
    let path = dir.join(QUESTIONS_FILE);
    let has_records_file = dir.join(RECORDS_FILE).exists();
    let json_lines = match read_optional_text(&path)? {
        None if has_records_file => return Err(build_corruption_error(&path, "the file is missing")),
        text => text.unwrap_or_default(),
    };
    let entries: Result<Vec<StoredQuestion>, _> =
        serde_json::Deserializer::from_str(&json_lines).into_iter().collect();
    let entries = entries.map_err(|error| build_corruption_error(&path, error))?;
    check_unique_ids(entries.iter().map(|entry| &entry.question))
        .map_err(|reason| build_corruption_error(&path, reason))?;
    Ok(entries)
}

pub(super) fn check_unique_ids<'a>(mut questions: impl Iterator<Item = &'a Question>) -> Result<(), String> {
    let mut ids = FxHashSet::default();
    let duplicate = questions.find(|question| !ids.insert(&question.id));
    duplicate.map_or(Ok(()), |question| Err(format!("duplicate question id {:?}", question.id)))
}

/// Writes the manifest and then the questions, skipping a file whose content is unchanged. The old and
/// the new version of each file cover every existing record, so a crash between the writes leaves a valid run.
pub(super) fn write_metadata(
    dir: &Path,
    manifest: &Manifest,
    entries: &[StoredQuestion],
) -> Result<(), StoreError> {
    let manifest_json = serde_json::to_string_pretty(manifest).map(|json| json + "\n");
    let question_lines = entries.iter().map(|entry| Ok(serde_json::to_string(entry)? + "\n")).collect();
    for (file_name, content) in [(MANIFEST_FILE, manifest_json), (QUESTIONS_FILE, question_lines)] {
        let path = dir.join(file_name);
        let content = content.map_err(|error| StoreError::map_io("write", &path)(error.into()))?;
        let content = escape_json_controls(&content);
        if !read_file(&path, MAX_FILE_BYTES).is_ok_and(|existing| existing == content.as_bytes()) {
            write_atomically(&path, |writer| writer.write_all(content.as_bytes()))?;
        }
    }
    Ok(())
}

/// `None` if `path` does not exist.
fn read_optional_text(path: &Path) -> Result<Option<String>, StoreError> {
    files::ignore_not_found(read_file(path, MAX_FILE_BYTES).and_then(|bytes| decode_text(&bytes))).map_err(
        |error| match error.kind() {
            io::ErrorKind::InvalidData => build_corruption_error(path, error),
            _ => StoreError::map_io("read", path)(error),
        },
    )
}

fn build_corruption_error(path: &Path, reason: impl ToString) -> StoreError {
    StoreError::CorruptedFile { path: path.into(), reason: format_excerpt(&reason.to_string()) }
}
