//! Errors from listing, downloading and caching Hub files.
//!
//! No message includes a response body or a signed URL, so none can contain a credential.

use std::io;
use std::path::PathBuf;

use reqwest::StatusCode;

use super::{Repo, RepoKind};
use crate::util::http::ConnectionError;
use crate::util::{ErrorKind, format_path};

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("{0} is not a valid repository id; use the form owner/name")]
    InvalidRepoId(Repo),
    #[error("HF_ENDPOINT is not a URL; set it to a value such as https://huggingface.co")]
    InvalidEndpoint,
    #[error(
        "the Hub token contains whitespace or a character that is not printable ASCII; \
         set HF_TOKEN again, or run `hf auth login`"
    )]
    InvalidToken,
    #[error("cannot create the HTTPS client; check the system's CA certificates and HTTPS_PROXY")]
    TlsSetup,
    #[error("cannot start the HTTP runtime: {0}; check the limits on threads and open files")]
    RuntimeStart(io::Error),
    #[error(
        "{repo} is not in the cache at {}, or is incomplete, and offline mode is on; \
         run once without `offline` and HF_HUB_OFFLINE{}",
        format_path(cache_directory),
        get_pull_hint(repo)
    )]
    Offline { repo: Repo, cache_directory: PathBuf },
    #[error("{repo} was not found at {endpoint}; check the spelling, and set HF_TOKEN if it is private")]
    RepoNotFound { repo: Repo, endpoint: String },
    #[error("{repo} has no file {path:?}; check the file list on the Hub")]
    FileNotFound { repo: Repo, path: String },
    #[error("{repo} is gated: request access at {repo_url}, then {}", get_token_hint(*has_token))]
    Gated { repo: Repo, repo_url: String, has_token: bool },
    #[error(
        "access to {repo} was denied (HTTP {status}): it is misspelt, private or gated; \
         check the name, or request access at {repo_url} and {}",
        get_token_hint(*has_token)
    )]
    AccessDenied { repo: Repo, status: StatusCode, repo_url: String, has_token: bool },
    #[error(
        "the Hub rejected your token, which may have expired, and {repo} is not public; \
         check the spelling, or set HF_TOKEN to a new token or run `hf auth login`"
    )]
    TokenRejected { repo: Repo },
    #[error("cannot fetch {repo} from {endpoint}: {cause}; retry later, and partial downloads will resume")]
    Network { repo: Repo, endpoint: String, cause: NetworkError },
    #[error(
        "cannot write to the cache at {}: {source}; free disk space, or set HF_HOME to another directory",
        format_path(directory)
    )]
    CacheWrite { directory: PathBuf, source: io::Error },
    #[error("the download was cancelled; a later call resumes it")]
    Cancelled,
}

impl HubError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::InvalidRepoId(_) | Self::InvalidEndpoint | Self::InvalidToken | Self::TlsSetup => {
                ErrorKind::InvalidArgument
            }
            Self::Offline { .. } | Self::RepoNotFound { .. } | Self::FileNotFound { .. } => {
                ErrorKind::NotFound
            }
            Self::Gated { .. } | Self::TokenRejected { .. } | Self::AccessDenied { .. } => {
                ErrorKind::PermissionDenied
            }
            Self::Network { .. } => ErrorKind::Network,
            Self::Cancelled => ErrorKind::Interrupted,
            Self::RuntimeStart(_) | Self::CacheWrite { .. } => ErrorKind::Io,
        }
    }

    /// Whether the Hub was not reached, in which case a listing may fall back to the cache.
    pub(super) fn is_outage(&self) -> bool {
        matches!(self, Self::Offline { .. } | Self::Network { .. })
    }
}

/// The cause of a [`HubError::Network`].
#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error(transparent)]
    Connection(ConnectionError),
    #[error("the Hub returned HTTP {status}{}", get_status_hint(*status, *is_authenticated))]
    HubStatus { status: StatusCode, is_authenticated: bool },
    #[error("the file server returned HTTP {0}")]
    FileServerStatus(StatusCode),
    #[error("the request was redirected more than {max_redirects} times")]
    TooManyRedirects { max_redirects: usize },
    #[error("the response is truncated or not from the Hub API (check HF_ENDPOINT and any proxy)")]
    InvalidResponse,
    #[error("the response contains no commit hash")]
    MissingCommit,
    #[error("the file listing contains a malformed hash or a path outside the repository")]
    UnsafeListing,
    #[error("the file listing has more than {max_pages} pages")]
    TooManyPages { max_pages: usize },
    #[error(
        "the download of {path:?} was interrupted or timed out at {received_bytes} of {expected_bytes} bytes"
    )]
    IncompleteBody { path: String, received_bytes: u64, expected_bytes: u64 },
    #[error("the download of {path:?} is corrupted: its size or hash differs from the listing")]
    CorruptedBody { path: String },
}

fn get_pull_hint(repo: &Repo) -> &'static str {
    if repo.kind == RepoKind::Model { " (`rrmaj pull` prepares a model)" } else { "" }
}

fn get_token_hint(has_token: bool) -> &'static str {
    if has_token {
        "check that your token (from HF_TOKEN or `hf auth login`) is valid and belongs to that account"
    } else {
        "set HF_TOKEN to a token of that account, or run `hf auth login`"
    }
}

fn get_status_hint(status: StatusCode, is_authenticated: bool) -> &'static str {
    match status {
        StatusCode::TOO_MANY_REQUESTS if !is_authenticated => " (a valid HF_TOKEN raises the rate limit)",
        _ => "",
    }
}
