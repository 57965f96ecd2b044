//! Lists and downloads Hugging Face Hub files. The cache layout is shared with `huggingface_hub`.

mod cache;
mod client;
mod digest;
mod download;
mod error;
#[cfg(test)]
pub(crate) mod mock;
mod range_reader;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crate::util::Progress;

use cache::{RepoCache, Revision};
use client::{HubClient, HubSettings, MAX_RETRY_AFTER, MAX_SILENT_DELAY};
pub use error::HubError;
pub(crate) use range_reader::RangeReader;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The Hub's limit on an owner or a repository name, in bytes.
const MAX_NAME_LEN: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum RepoKind {
    Model,
    Dataset,
}

impl RepoKind {
    /// Its plural is the prefix of API paths and cache directory names.
    fn as_str(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Dataset => "dataset",
        }
    }

    /// The prefix of a repository id in page and download URLs.
    fn get_url_prefix(self) -> &'static str {
        match self {
            Self::Model => "",
            Self::Dataset => "datasets/",
        }
    }
}

/// A model or a dataset on the Hub, at its main branch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Repo {
    kind: RepoKind,
    id: String,
}

impl Repo {
    /// The model repository with the id `owner/name`.
    pub fn model(id: impl Into<String>) -> Self {
        Self { kind: RepoKind::Model, id: id.into() }
    }

    /// The dataset repository with the id `owner/name`.
    pub fn dataset(id: impl Into<String>) -> Self {
        Self { kind: RepoKind::Dataset, id: id.into() }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether the id follows the Hub's naming rules, which also makes it safe in a URL and in a file name.
    pub fn is_valid(&self) -> bool {
        let is_valid_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
                && part.len() <= MAX_NAME_LEN
                && !part.contains("--")
        };
        self.id.splitn(2, '/').all(is_valid_name)
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.as_str(), self.id.escape_debug())
    }
}

/// One file of a [`Repo`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteFile {
    /// Relative to the repository root, with `/` as the separator.
    pub path: String,
    /// In bytes.
    pub size: u64,
}

/// A Hub endpoint and its local cache. It connects only to list a repository or to download a missing file.
pub struct Hub {
    settings: HubSettings,
    cache_directory: PathBuf,
    offline: bool,
    /// Created by the first request.
    client: OnceLock<Arc<HubClient>>,
    /// The resolved revision of each listed repository, so that all its files come from one commit.
    revisions: Mutex<HashMap<Repo, Arc<Revision>>>,
}

/// Copies the settings. The clone has its own connections and resolves revisions again.
impl Clone for Hub {
    fn clone(&self) -> Self {
        Self {
            settings: self.settings.clone(),
            cache_directory: self.cache_directory.clone(),
            offline: self.offline,
            client: OnceLock::new(),
            revisions: Mutex::default(),
        }
    }
}

impl Hub {
    pub fn new(
        endpoint: impl Into<String>,
        cache_directory: impl Into<PathBuf>,
        token: Option<String>,
        offline: bool,
    ) -> Self {
        Self {
            settings: HubSettings::new(&endpoint.into(), token.as_deref()),
            cache_directory: cache_directory.into(),
            offline,
            client: OnceLock::new(),
            revisions: Mutex::default(),
        }
    }

    /// Reads the standard `HF_*` environment variables and the token file of `hf auth login`.
    pub fn from_env(offline: bool) -> Self {
        Self::from_variables(offline, |name| std::env::var(name).ok())
    }

    fn from_variables(offline: bool, get_variable: impl Fn(&str) -> Option<String>) -> Self {
        let get_text = |name| get_variable(name).filter(|value| !value.trim().is_empty());
        let is_enabled = |name| {
            get_text(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
        };
        let user_home = std::env::home_dir().unwrap_or_default();
        let get_path = |name| {
            let path = PathBuf::from(get_text(name)?);
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home.join(rest)))
        };
        let hf_home = get_path("HF_HOME").unwrap_or_else(|| {
            get_path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache")).join("huggingface")
        });
        let cache_directory = get_path("HF_HUB_CACHE").or_else(|| get_path("HUGGINGFACE_HUB_CACHE"));
        let token_file = get_path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"));
        let token = get_text("HF_TOKEN").or_else(|| crate::util::fs::read_text_file(&token_file).ok());
        let mut hub = Self::new(
            get_text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            cache_directory.unwrap_or_else(|| hf_home.join("hub")),
            token.filter(|_| !is_enabled("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline || is_enabled("HF_HUB_OFFLINE"),
        );
        if let Some(seconds @ 1..) =
            get_text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok())
        {
            hub.settings.read_timeout = Duration::from_secs(seconds.into());
        }
        hub
    }

    /// Lists the repository's files, sorted by path. If the Hub is unreachable or `offline` is set, falls
    /// back to the cached listing and then, for a cache that another tool filled, to the cached files.
    pub fn list_files(&self, repo: &Repo, progress: &dyn Progress) -> Result<Vec<RemoteFile>, HubError> {
        self.list_files_or_cached(repo, |cached| !cached.is_empty(), progress)
    }

    /// Like [`Hub::list_files`], but falls back to the cached files only if `is_sufficient` accepts them.
    pub(crate) fn list_files_or_cached(
        &self,
        repo: &Repo,
        is_sufficient: impl Fn(&[RemoteFile]) -> bool,
        progress: &dyn Progress,
    ) -> Result<Vec<RemoteFile>, HubError> {
        let cached_files = self
            .read_cached_listing(repo)
            .or_else(|| Some(self.list_cached_files(repo)).filter(|cached| is_sufficient(cached)));
        // With a fallback, a rate limit is not worth a wait. A later download waits if it has to.
        let max_retry_after = if cached_files.is_some() { MAX_SILENT_DELAY } else { MAX_RETRY_AFTER };
        match self.resolve_revision(repo, max_retry_after, progress) {
            Ok(revision) => Ok(revision.list_files()),
            Err(error) if error.is_outage() => cached_files.ok_or(error),
            Err(error) => Err(error),
        }
    }

    /// Opens the file at `path` for reads that bypass the cache. `None` until the Hub has listed the repository.
    pub(crate) fn open_remote_file(&self, repo: &Repo, path: &str) -> Option<RangeReader> {
        let revision = self.lock_revisions().get(repo)?.clone();
        let file = RemoteFile { path: path.into(), size: revision.files.get(path)?.size };
        Some(RangeReader::new(self.client.get()?.clone(), repo.clone(), revision.commit.clone(), file))
    }

    /// The number of bytes that fetching the file at `path` adds to the cache. `None` until the Hub has listed the
    /// repository.
    pub(crate) fn count_missing_bytes(&self, repo: &Repo, path: &str) -> Option<u64> {
        let (cache, revision) = (self.open_repo_cache(repo).ok()?, self.lock_revisions().get(repo)?.clone());
        let blob = revision.files.get(path)?;
        let partial_bytes = cache.get_partial_path(blob).metadata().map_or(0, |metadata| metadata.len());
        Some(if cache.contains_blob(&revision.commit, path, blob) {
            0
        } else {
            blob.size.saturating_sub(partial_bytes)
        })
    }

    pub(crate) fn cache_directory(&self) -> &Path {
        &self.cache_directory
    }

    /// Lists all files of the cached revision, downloaded or not. `None` if rrmaj has stored no listing for
    /// it.
    pub(crate) fn read_cached_listing(&self, repo: &Repo) -> Option<Vec<RemoteFile>> {
        Some(self.open_repo_cache(repo).ok()?.read_revision()?.list_files())
    }

    /// The `configs` field of the card of a listed or cached dataset, or null.
    pub(crate) fn read_card_configs(&self, repo: &Repo) -> serde_json::Value {
        let listed = self.lock_revisions().get(repo).map(|revision| revision.card_configs.clone());
        listed
            .or_else(|| Some(self.open_repo_cache(repo).ok()?.read_revision()?.card_configs))
            .unwrap_or_default()
    }

    /// Lists the downloaded files, sorted by path.
    pub fn list_cached_files(&self, repo: &Repo) -> Vec<RemoteFile> {
        self.open_repo_cache(repo).map(|cache| cache.list_files()).unwrap_or_default()
    }

    /// Returns the local path of the file at `path` if it is cached.
    pub(crate) fn find_cached_file(&self, repo: &Repo, path: &str) -> Option<PathBuf> {
        self.open_repo_cache(repo).ok()?.find_file(path)
    }

    /// Returns the local path of the file at `path`, downloading and verifying it if necessary. After the
    /// repository has been listed, all its files come from that revision's snapshot directory.
    pub fn fetch_file(&self, repo: &Repo, path: &str, progress: &dyn Progress) -> Result<PathBuf, HubError> {
        let cache = self.open_repo_cache(repo)?;
        if !self.lock_revisions().contains_key(repo)
            && let Some(cached_path) = cache.find_file(path)
        {
            return Ok(cached_path);
        }
        let revision = self.resolve_revision(repo, MAX_RETRY_AFTER, progress)?;
        let Some(blob) = revision.files.get(path) else {
            return Err(HubError::FileNotFound { repo: repo.clone(), path: path.into() });
        };
        if !cache.contains_blob(&revision.commit, path, blob) {
            let download = download::BlobDownload {
                client: self.get_client()?,
                cache: &cache,
                repo,
                commit: &revision.commit,
                path,
                blob,
            };
            download.download_to_cache(progress)?;
        }
        cache.publish_revision(&revision, path).map_err(|source| cache.create_write_error(source))
    }

    fn open_repo_cache(&self, repo: &Repo) -> Result<RepoCache, HubError> {
        if repo.is_valid() {
            Ok(RepoCache::new(&self.cache_directory, repo))
        } else {
            Err(HubError::InvalidRepoId(repo.clone()))
        }
    }

    fn lock_revisions(&self) -> MutexGuard<'_, HashMap<Repo, Arc<Revision>>> {
        self.revisions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the head of the main branch, which is fetched once per `Hub`. Every network access goes
    /// through this method first, so it enforces `offline`.
    fn resolve_revision(
        &self,
        repo: &Repo,
        max_retry_after: Duration,
        progress: &dyn Progress,
    ) -> Result<Arc<Revision>, HubError> {
        if !repo.is_valid() {
            return Err(HubError::InvalidRepoId(repo.clone()));
        }
        if self.offline {
            return Err(HubError::Offline {
                repo: repo.clone(),
                cache_directory: self.cache_directory.clone(),
            });
        }
        if let Some(revision) = self.lock_revisions().get(repo) {
            return Ok(revision.clone());
        }
        let revision = Arc::new(self.get_client()?.fetch_revision(repo, max_retry_after, progress)?);
        Ok(self.lock_revisions().entry(repo.clone()).or_insert(revision).clone())
    }

    fn get_client(&self) -> Result<&HubClient, HubError> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = HubClient::new(self.settings.clone())?;
        Ok(self.client.get_or_init(|| Arc::new(client)))
    }
}
