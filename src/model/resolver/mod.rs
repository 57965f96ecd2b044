//! Resolves a model spec (a path, preset, Hub repository or another application's model) to a local GGUF file.

mod checkpoint;
mod conversion_cache;
mod download;
mod error;
mod file_selection;
mod installed;
mod listing;
mod source;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::ModelConfig;
use super::convert::{Quantization, UnknownQuantization};
use super::presets::list_presets;
use crate::gguf::{FileError, Gguf};
use crate::hub::{Hub, RemoteFile, Repo};
use crate::util::Progress;
use conversion_cache::{CacheEntry, ConversionCache};
use download::Download;
pub use error::ResolveError;
use installed::{Application, InstalledModel, InstalledModels, StoreDirectories};
pub use listing::list_models;
use source::{ModelOrigin, ModelSource, split_tag};
pub use tokenizer::load_tokenizer;

/// Returns the path of the GGUF file for `spec`; for a split model, of one part.
///
/// `spec` is a file, or a directory, preset, `owner/repo` or model of Ollama or LM Studio, with an optional `:QUANT` suffix.
/// Downloads and conversions are cached.
pub fn resolve_model(spec: &str, hub: &Hub, progress: &dyn Progress) -> Result<PathBuf, ResolveError> {
    Ok(resolve_models(&[spec], hub, || None, progress)?.swap_remove(0))
}

/// [`resolve_model`] for each of `specs`. All are validated before the weights of any are downloaded, and together those
/// weights must fit in the bytes that `get_available_memory` returns, if it returns any.
pub fn resolve_models(
    specs: &[&str],
    hub: &Hub,
    get_available_memory: impl FnOnce() -> Option<u64>,
    progress: &dyn Progress,
) -> Result<Vec<PathBuf>, ResolveError> {
    ModelResolver::from_env(hub).resolve_models(specs, get_available_memory, progress)
}

/// Whether `spec`, with or without its `:QUANT` suffix, is an existing file or directory.
pub fn is_local_path(spec: &str) -> bool {
    Path::new(spec).exists() || Path::new(split_tag(spec).0).exists()
}

/// Whether [`resolve_model`] needs no download for `spec`.
pub fn is_cached(spec: &str, hub: &Hub) -> bool {
    ModelResolver::from_env(hub).is_cached(spec)
}

/// Checks that `gguf` has a supported architecture and tokenizer. It reads no matrix and builds no vocabulary.
fn validate_header(gguf: &Gguf) -> Result<(), FileError> {
    ModelConfig::from_gguf(gguf)?;
    crate::tokenizer::validate_scheme(gguf)
}

/// The work that remains to obtain a model's GGUF file.
enum Plan {
    Ready(PathBuf),
    /// Converts the checkpoint in a local directory.
    Conversion(PathBuf, CacheEntry),
    Download(Download),
}

struct ModelResolver<'a> {
    hub: &'a Hub,
    cache: ConversionCache,
    store_directories: StoreDirectories,
    /// Scanned on first use.
    installed_models: OnceLock<InstalledModels>,
}

impl<'a> ModelResolver<'a> {
    fn from_env(hub: &'a Hub) -> Self {
        Self {
            hub,
            cache: ConversionCache::from_env(),
            store_directories: StoreDirectories::from_env(),
            installed_models: OnceLock::new(),
        }
    }

    fn resolve_models(
        &self,
        specs: &[&str],
        get_available_memory: impl FnOnce() -> Option<u64>,
        progress: &dyn Progress,
    ) -> Result<Vec<PathBuf>, ResolveError> {
        let mut plans = HashMap::new();
        for &spec in specs {
            if !plans.contains_key(spec) {
                plans.insert(spec, self.plan_model(spec, progress)?);
            }
        }
        let downloads = plans
            .values()
            .filter_map(|plan| if let Plan::Download(download) = plan { Some(download) } else { None });
        download::check_capacity(downloads, self.hub, get_available_memory)?;
        let execute_plan = |spec| match &plans[spec] {
            Plan::Ready(path) => Ok(path.clone()),
            Plan::Conversion(directory, cache_entry) => cache_entry.get_or_convert(directory, progress),
            Plan::Download(download) => download.fetch_model(self.hub, progress),
        };
        specs.iter().map(execute_plan).collect()
    }

    fn plan_model(&self, spec: &str, progress: &dyn Progress) -> Result<Plan, ResolveError> {
        let source = ModelSource::parse(spec);
        if let Ok(ModelSource { origin: ModelOrigin::Hub(repo), tag }) = &source
            && let Some(path) = self.find_cached_model(repo, *tag)
        {
            return Ok(Plan::Ready(path));
        }
        if let Some(model) = self.find_installed_model(spec)? {
            let create_error =
                |reason| ResolveError::UnusableModel { name: model.format_qualified_spec(), reason };
            return model.path.clone().map(Plan::Ready).map_err(create_error);
        }
        let ModelSource { origin, tag } = source?;
        match origin {
            ModelOrigin::File(path) => Ok(Plan::Ready(path)),
            ModelOrigin::Directory(directory) => self.plan_directory(directory, tag),
            ModelOrigin::Hub(repo) => self.plan_download(repo, tag, progress),
            ModelOrigin::Name => {
                let InstalledModels { models, problems } = self.get_installed_models();
                Err(ResolveError::UnknownModel {
                    name: spec.into(),
                    presets: list_presets().into_iter().map(|preset| preset.name).collect(),
                    installed: models.iter().map(InstalledModel::format_spec).collect(),
                    problems: problems.iter().cloned().collect(),
                })
            }
        }
    }

    fn get_installed_models(&self) -> &InstalledModels {
        self.installed_models.get_or_init(|| InstalledModels::scan(&self.store_directories))
    }

    /// A path shadows every installed model. A preset or a Hub URL selects only a copy of its repository's file.
    fn find_installed_model(&self, spec: &str) -> Result<Option<&InstalledModel>, ResolveError> {
        match ModelSource::parse(spec) {
            Ok(ModelSource { origin: ModelOrigin::Hub(repo), tag }) => {
                let models = self.get_installed_models();
                // Ollama's `user/model` has the syntax of a repository.
                let is_ambiguous = split_tag(spec).0 == repo.id();
                let ollama_spec = format!("{}{spec}", Application::Ollama.get_scheme());
                let ollama_model = if is_ambiguous { models.find_by_spec(&ollama_spec)? } else { None };
                Ok(models.find_copy(&repo, tag).or(ollama_model))
            }
            Ok(ModelSource { origin: ModelOrigin::Name, .. }) | Err(ResolveError::PathNotFound(_)) => {
                self.get_installed_models().find_by_spec(spec)
            }
            _ => Ok(None),
        }
    }

    fn is_cached(&self, spec: &str) -> bool {
        let is_installed = || matches!(self.find_installed_model(spec), Ok(Some(_)));
        let (repo, tag) = match ModelSource::parse(spec) {
            Ok(ModelSource { origin: ModelOrigin::Hub(repo), tag }) => (repo, tag),
            Ok(ModelSource { origin: ModelOrigin::File(_) | ModelOrigin::Directory(_), .. }) => return true,
            _ => return is_installed(),
        };
        let find_cached_file = |path: &str| {
            self.hub.find_cached_file(&repo, path).ok_or(ResolveError::PathNotFound(path.into()))
        };
        let is_convertible = || {
            let list_cached_files = || {
                Some(self.hub.list_cached_files(&repo)).filter(|files| checkpoint::has_required_files(files))
            };
            self.hub.read_cached_listing(&repo).or_else(list_cached_files).is_some_and(|files| {
                file_selection::select_files(&files, tag).is_none()
                    && checkpoint::fetch_metadata_files(&repo, &files, find_cached_file)
                        .is_ok_and(|(_, paths)| paths.iter().all(|path| find_cached_file(path).is_ok()))
            })
        };
        self.find_cached_model(&repo, tag).is_some()
            || (parse_quantization(tag).is_ok() && is_convertible())
            || is_installed()
    }

    /// A checkpoint takes precedence over GGUF files in the same directory, which may be stale conversions.
    fn plan_directory(&self, directory: PathBuf, tag: Option<&str>) -> Result<Plan, ResolveError> {
        let create_read_error = |cause| ResolveError::Read { path: directory.clone(), cause };
        let entries = fs::read_dir(&directory).map_err(create_read_error)?.flatten();
        let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let mut files: Vec<_> = names.map(|path| RemoteFile { path, size: 0 }).collect();
        files.sort();
        if checkpoint::contains_checkpoint(&files) {
            let fingerprint = checkpoint::compute_fingerprint(&directory, &files)?;
            let cache_entry = self.cache.get_directory_entry(
                &directory.canonicalize().map_err(create_read_error)?,
                parse_quantization(tag)?,
                fingerprint,
            );
            return Ok(Plan::Conversion(directory, cache_entry));
        }
        let parts = file_selection::select_files(&files, tag)
            .ok_or_else(|| create_no_match_error(directory.display(), &files, tag))?;
        Ok(Plan::Ready(directory.join(&parts[0])))
    }

    /// Returns the model's path if it needs neither a download nor a conversion.
    fn find_cached_model(&self, repo: &Repo, tag: Option<&str>) -> Option<PathBuf> {
        let parts = match self.hub.read_cached_listing(repo) {
            Some(files) => file_selection::select_files(&files, tag),
            // Without a listing, a preferred file may exist on the Hub but not in the cache, so accept only
            // the first default tag.
            None => file_selection::select_files(
                &self.hub.list_cached_files(repo),
                tag.or(Some(file_selection::DEFAULT_TAGS[0])),
            ),
        };
        match parts {
            Some(parts) => {
                let paths: Option<Vec<_>> =
                    parts.iter().map(|part| self.hub.find_cached_file(repo, part)).collect();
                paths?.into_iter().next()
            }
            None => self.cache.get_repo_entry(repo, parse_quantization(tag).ok()?).get_cached_path(),
        }
    }

    fn plan_download(
        &self,
        repo: Repo,
        tag: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Plan, ResolveError> {
        let files = self.hub.list_files_or_cached(&repo, checkpoint::has_required_files, progress)?;
        if let Some(parts) = file_selection::select_files(&files, tag) {
            // The listing may select a file that another application has under a tag that is not the default.
            let selected_tag =
                file_selection::list_tagged_models(&files).into_iter().find(|(_, path)| *path == parts[0]);
            let copy =
                selected_tag.and_then(|(tag, _)| self.get_installed_models().find_copy(&repo, Some(&tag)));
            match copy.map(|model| model.path.clone()) {
                Some(Ok(path)) => Ok(Plan::Ready(path)),
                _ => Download::plan_gguf(self.hub, repo, &files, parts).map(Plan::Download),
            }
        } else if checkpoint::contains_checkpoint(&files) {
            let cache_entry = self.cache.get_repo_entry(&repo, parse_quantization(tag)?);
            Download::plan_checkpoint(self.hub, repo, &files, cache_entry, progress).map(Plan::Download)
        } else {
            Err(create_no_match_error(repo, &files, tag))
        }
    }
}

fn parse_quantization(tag: Option<&str>) -> Result<Quantization, UnknownQuantization> {
    tag.map_or(Ok(Quantization::default()), str::parse)
}

fn create_no_match_error(model: impl ToString, files: &[RemoteFile], tag: Option<&str>) -> ResolveError {
    let (model, available_tags) = (model.to_string(), file_selection::list_tags(files));
    if available_tags.is_empty() {
        ResolveError::NoModel {
            model,
            missing: "neither a GGUF file nor config.json with safetensors weights".into(),
        }
    } else {
        ResolveError::NoMatchingFile {
            model,
            requested_tag: tag.unwrap_or(file_selection::DEFAULT_TAGS[0]).into(),
            available_tags,
        }
    }
}
