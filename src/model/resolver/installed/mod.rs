//! Finds by name the models that other applications have downloaded. Their files are used in place.

mod lm_studio;
mod ollama;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::ResolveError;
use super::file_selection::DEFAULT_TAGS;
use super::source::{DEFAULT_TAG_ALIAS, split_tag};
use crate::hub::Repo;
use crate::util::format_path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Application {
    Ollama,
    LmStudio,
}

impl Application {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Ollama => "Ollama",
            Self::LmStudio => "LM Studio",
        }
    }

    /// The prefix that restricts a spec to this application's models.
    pub(super) fn get_scheme(self) -> &'static str {
        match self {
            Self::Ollama => "ollama://",
            Self::LmStudio => "lmstudio://",
        }
    }
}

#[derive(Debug)]
pub(super) struct InstalledModel {
    pub application: Application,
    /// Each selects the model, ignoring case. The first is the one that is displayed.
    names: Vec<String>,
    /// Ollama's tag, or the quantization of a file.
    tag: String,
    /// The GGUF file or its first part, or the reason why the model has none that can be run.
    pub path: Result<PathBuf, String>,
}

impl InstalledModel {
    pub fn format_spec(&self) -> String {
        format!("{}:{}", self.names[0], self.tag)
    }

    /// A spec that no path, preset or model of another application shadows.
    pub fn format_qualified_spec(&self) -> String {
        format!("{}{}", self.application.get_scheme(), self.format_spec())
    }

    fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|own_name| own_name.eq_ignore_ascii_case(name))
    }

    fn has_tag(&self, tag: &str) -> bool {
        self.tag.eq_ignore_ascii_case(tag)
    }
}

/// The directories in which the applications store models, in order of precedence.
pub(super) struct StoreDirectories {
    ollama: Vec<PathBuf>,
    lm_studio: Vec<PathBuf>,
    /// See [`InstalledModels::problems`].
    problems: Vec<String>,
}

impl StoreDirectories {
    /// `ollama_models` and `lm_studio_home` are the values of the applications' environment variables.
    pub fn new(home: &Path, ollama_models: Option<PathBuf>, lm_studio_home: Option<PathBuf>) -> Self {
        let mut problems = Vec::new();
        Self {
            ollama: ollama_models.into_iter().chain([home.join(".ollama/models")]).collect(),
            lm_studio: lm_studio::list_directories(home, lm_studio_home, &mut problems),
            problems,
        }
    }

    pub fn from_env() -> Self {
        let get_path = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = std::env::home_dir().unwrap_or_default();
        let mut directories = Self::new(&home, get_path("OLLAMA_MODELS"), get_path("LMSTUDIO_HOME"));
        // The service does not see the user's `OLLAMA_MODELS`.
        directories.ollama.extend(cfg!(target_os = "linux").then(|| ollama::SERVICE_DIRECTORY.into()));
        directories
    }
}

pub(super) struct InstalledModels {
    pub models: Vec<InstalledModel>,
    /// Why `models` may be incomplete, as clauses for a message.
    pub problems: BTreeSet<String>,
}

impl InstalledModels {
    /// Reads directories and manifests, but no model file.
    pub fn scan(directories: &StoreDirectories) -> Self {
        let ollama_models = directories.ollama.iter().flat_map(|directory| ollama::list_models(directory));
        let lm_studio_models =
            directories.lm_studio.iter().flat_map(|directory| lm_studio::list_models(directory));
        let mut models = Vec::from_iter(ollama_models.chain(lm_studio_models));
        // The sort is stable, so the first directory's model of each name remains.
        models.sort_by_cached_key(|model| model.format_qualified_spec().to_lowercase());
        models.dedup_by_key(|model| model.format_qualified_spec().to_lowercase());
        let is_denied = |directory: &&PathBuf| {
            fs::read_dir(directory).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        };
        let all_directories = directories.ollama.iter().chain(&directories.lm_studio);
        let denials = all_directories
            .filter(is_denied)
            .map(|path| format!("access to {} is denied", format_path(path)));
        Self { models, problems: BTreeSet::from_iter(denials.chain(directories.problems.iter().cloned())) }
    }

    /// Finds the one model that `spec`, a name with an optional scheme and tag, selects.
    pub fn find_by_spec(&self, spec: &str) -> Result<Option<&InstalledModel>, ResolveError> {
        let (application, unqualified_spec) = split_scheme(spec);
        // LM Studio writes `name@quantization`.
        let (name, tag) = unqualified_spec
            .split_once('@')
            .map_or(split_tag(unqualified_spec), |(name, tag)| (name, Some(tag)));
        let is_match = |model: &&InstalledModel| {
            application.is_none_or(|application| application == model.application)
                && model.has_name(name)
                && match (tag, model.application) {
                    (None, Application::LmStudio) => true,
                    _ => model.has_tag(tag.unwrap_or(DEFAULT_TAG_ALIAS)),
                }
        };
        match Vec::from_iter(self.models.iter().filter(is_match))[..] {
            [] => Ok(None),
            [model] => Ok(Some(model)),
            ref models => Err(ResolveError::AmbiguousName {
                name: spec.into(),
                candidates: models.iter().map(|model| model.format_qualified_spec()).collect(),
            }),
        }
    }

    /// Finds a usable copy of the file that `tag` selects in the Hub's `repo`. Without a tag, that must be the first default,
    /// or the default that the Hub selected for Ollama.
    pub fn find_copy(&self, repo: &Repo, tag: Option<&str>) -> Option<&InstalledModel> {
        let name = format_hub_name(repo.id());
        let tags = tag.map_or(vec![DEFAULT_TAGS[0], DEFAULT_TAG_ALIAS], |tag| vec![tag]);
        let mut copies = self.models.iter().filter(|model| model.path.is_ok() && model.has_name(&name));
        copies.find(|model| tags.iter().any(|tag| model.has_tag(tag)))
    }
}

/// Splits off the prefix that names an application, if `spec` has one.
pub(super) fn split_scheme(spec: &str) -> (Option<Application>, &str) {
    let strip_scheme =
        |application: Application| Some((Some(application), spec.strip_prefix(application.get_scheme())?));
    [Application::Ollama, Application::LmStudio].into_iter().find_map(strip_scheme).unwrap_or((None, spec))
}

fn format_hub_name(repo_id: &str) -> String {
    format!("hf.co/{repo_id}")
}

/// Lists the files at most `max_depth` levels below `directory`, sorted, as relative paths with `/` separators. It follows
/// symbolic links, and skips hidden and unreadable entries.
fn list_files(directory: &Path, max_depth: usize) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let Some(name) = entry.file_name().into_string().ok().filter(|name| !name.starts_with('.')) else {
            continue;
        };
        if entry.path().is_file() {
            paths.push(name);
        } else if max_depth > 1 {
            paths
                .extend(list_files(&entry.path(), max_depth - 1).iter().map(|path| format!("{name}/{path}")));
        }
    }
    paths.sort();
    paths
}
