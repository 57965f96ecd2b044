//! Loads a tokenizer without downloading weights, for a remote model.

use std::path::{Path, PathBuf};

use super::checkpoint::{METADATA_FILES, TOKENIZER_FILE, contains_file};
use super::source::{ModelOrigin, ModelSource};
use super::{ResolveError, resolve_model};
use crate::gguf::Gguf;
use crate::hub::{Hub, RemoteFile, Repo};
use crate::tokenizer::Tokenizer;
use crate::util::Progress;

/// Loads the tokenizer of `spec`, which has the syntax of [`resolve_model`]. `template` overrides the chat
/// template, as (path for error messages, template source).
pub fn load_tokenizer(
    spec: &str,
    template: Option<(&Path, &str)>,
    hub: &Hub,
    progress: &dyn Progress,
) -> Result<Tokenizer, ResolveError> {
    Ok(match ModelSource::parse(spec).map(|source| source.origin) {
        Ok(ModelOrigin::Hub(repo)) => {
            Tokenizer::from_checkpoint(&download_tokenizer_files(&repo, hub, progress)?, template)?
        }
        Ok(ModelOrigin::Directory(directory)) if directory.join(TOKENIZER_FILE).exists() => {
            Tokenizer::from_checkpoint(&directory, template)?
        }
        _ => Tokenizer::with_template(&Gguf::open(&resolve_model(spec, hub, progress)?)?, template)?,
    })
}

/// Downloads the tokenizer and configuration files of `repo`, and returns their directory.
fn download_tokenizer_files(
    repo: &Repo,
    hub: &Hub,
    progress: &dyn Progress,
) -> Result<PathBuf, ResolveError> {
    let has_tokenizer = |files: &[RemoteFile]| contains_file(files, TOKENIZER_FILE);
    let files = hub.list_files_or_cached(repo, has_tokenizer, progress)?;
    if !has_tokenizer(&files) {
        return Err(ResolveError::NoTokenizer(repo.to_string()));
    }
    for name in METADATA_FILES.into_iter().filter(|name| contains_file(&files, name)) {
        hub.fetch_file(repo, name, progress)?;
    }
    Ok(hub.fetch_file(repo, TOKENIZER_FILE, progress)?.with_file_name(""))
}
