//! HTTP requests to the Hub: authentication, redirects and the classification of response statuses.
//!
//! hf-hub's client is not used: it omits the `RateLimit` header and each file's SHA-256, sends the token to any host
//! named in a pagination link, and neither resumes nor verifies downloads.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use reqwest::header::{LINK, LOCATION, RANGE};
use reqwest::{Client, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::cache::{Blob, Revision, is_hex_hash};
use super::error::NetworkError;
use super::{HubError, Repo};
use crate::util::http::{self, ConnectionError, HttpRuntime, RetryError, RetryLimit, RetryPolicy};
use crate::util::{Progress, Seed};

/// Low, because a user is waiting and a failed listing falls back to the cache.
const MAX_FAILURES: u32 = 3;
/// Covers the Hub's rate limit window of 5 minutes.
pub(super) const MAX_RETRY_AFTER: Duration = Duration::from_secs(310);
/// A longer delay before a retry is reported as progress. The backoff alone never exceeds it.
pub(super) const MAX_SILENT_DELAY: Duration = Duration::from_secs(1);
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
const DEFAULT_READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
/// Bounds a listing whose pagination never ends. A page has 1,000 entries.
const MAX_TREE_PAGES: usize = 1000;

pub(super) type AttemptError = http::AttemptError<HubError, NetworkError>;

/// Does not implement `Debug`, because it contains the token.
#[derive(Clone)]
pub(super) struct HubSettings {
    pub endpoint: String,
    pub token: Option<String>,
    /// The maximum wait for each read from a connection. It does not bound a whole download.
    pub read_timeout: Duration,
    pub initial_backoff: Duration,
}

impl HubSettings {
    pub fn new(endpoint: &str, token: Option<&str>) -> Self {
        Self {
            endpoint: endpoint.trim().trim_end_matches('/').into(),
            token: token.map(str::trim).filter(|token| !token.is_empty()).map(String::from),
            read_timeout: DEFAULT_READ_TIMEOUT,
            initial_backoff: INITIAL_BACKOFF,
        }
    }
}

/// A response of the Hub's model and dataset info APIs.
#[derive(Deserialize)]
struct RepoInfo {
    /// The commit at the head of the main branch.
    sha: Option<String>,
    /// The YAML header of the repository's README.md.
    #[serde(default, rename = "cardData")]
    card: serde_json::Value,
}

/// One entry in a response of the Hub's tree API.
#[derive(Deserialize)]
struct TreeEntry {
    /// `file` or `directory`.
    #[serde(rename = "type")]
    kind: String,
    path: String,
    /// The git object id.
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LfsPointer>,
}

#[derive(Deserialize)]
struct LfsPointer {
    /// The SHA-256 of the file's content.
    oid: String,
}

pub(super) struct HubClient {
    settings: HubSettings,
    endpoint: Url,
    http_client: Client,
    runtime: HttpRuntime,
}

impl HubClient {
    /// Validates `settings`. Sends no request.
    pub fn new(settings: HubSettings) -> Result<Self, HubError> {
        let endpoint = http::parse_http_url(&settings.endpoint).ok_or(HubError::InvalidEndpoint)?;
        if settings.token.as_ref().is_some_and(|token| !http::is_valid_bearer_token(token)) {
            return Err(HubError::InvalidToken);
        }
        let builder = http::create_client_builder().read_timeout(settings.read_timeout);
        let http_client = builder.build().map_err(|_| HubError::TlsSetup)?;
        let runtime = HttpRuntime::new().map_err(HubError::RuntimeStart)?;
        Ok(Self { settings, endpoint, http_client, runtime })
    }

    /// Blocks until `send` succeeds, fails permanently or [`MAX_FAILURES`] times, or the Hub requests a delay above
    /// `max_retry_after`. `progress` receives the delays.
    pub fn send_with_retry<T: Send, F>(
        &self,
        repo: &Repo,
        max_retry_after: Duration,
        progress: &dyn Progress,
        send: impl Fn() -> F + Sync,
    ) -> Result<T, HubError>
    where
        F: Future<Output = Result<T, AttemptError>> + Send,
    {
        let limit = RetryLimit::Attempts { max_failures: MAX_FAILURES, max_retry_after };
        let policy = RetryPolicy { initial_backoff: self.settings.initial_backoff, limit };
        let is_waiting = AtomicBool::new(false);
        let report_delay = |cause: &NetworkError, delay: Duration| {
            if delay > MAX_SILENT_DELAY {
                is_waiting.store(true, Relaxed);
                progress.start(&format!("Waiting {} s, because {cause}", delay.as_secs()), 0);
            }
        };
        let send_attempt = |_| {
            if is_waiting.swap(false, Relaxed) {
                progress.finish();
            }
            send()
        };
        // The shards of a sweep start together; the process id spreads their retries.
        let jitter_key = Seed::new(std::process::id().into());
        let request = policy.send_with_retry(jitter_key, send_attempt, report_delay);
        let result =
            self.runtime.block_on_unless(request, || progress.is_cancelled()).ok_or(HubError::Cancelled)?;
        result.map_err(|error| match error {
            RetryError::Permanent(error) => error,
            RetryError::Exhausted { cause, .. } => self.create_network_error(repo, cause),
        })
    }

    /// Fetches the commit at the head of the main branch and its list of files. The other parameters are those of
    /// [`Self::send_with_retry`].
    pub fn fetch_revision(
        &self,
        repo: &Repo,
        max_retry_after: Duration,
        progress: &dyn Progress,
    ) -> Result<Revision, HubError> {
        let api_path = format!("api/{}s/{}", repo.kind.as_str(), repo.id);
        let info_url = self.build_url(&api_path);
        let (RepoInfo { sha, card }, _) =
            self.send_with_retry(repo, max_retry_after, progress, || self.fetch_json(repo, &info_url))?;
        let commit = sha.filter(|commit| is_hex_hash(commit));
        let commit = commit.ok_or_else(|| self.create_network_error(repo, NetworkError::MissingCommit))?;
        let mut page_url = self.build_url(&format!("{api_path}/tree/{commit}"));
        page_url.set_query(Some("recursive=true"));
        let mut revision = Revision { commit, files: BTreeMap::new(), card_configs: card["configs"].clone() };
        for _ in 0..MAX_TREE_PAGES {
            let (entries, next_url): (Vec<TreeEntry>, _) =
                self.send_with_retry(repo, max_retry_after, progress, || self.fetch_json(repo, &page_url))?;
            for entry in entries.into_iter().filter(|entry| entry.kind == "file") {
                // The Hub lists a gated repository without authorization, but may mask its hashes with `*`.
                let hash = entry.lfs.map_or(entry.oid, |pointer| pointer.oid);
                if hash.contains('*') {
                    return Err(self.create_gated_error(repo));
                }
                revision.files.insert(entry.path, Blob { size: entry.size, hash });
            }
            match next_url {
                Some(url) => page_url = url,
                None if revision.has_safe_paths() => return Ok(revision),
                None => return Err(self.create_network_error(repo, NetworkError::UnsafeListing)),
            }
        }
        Err(self.create_network_error(repo, NetworkError::TooManyPages { max_pages: MAX_TREE_PAGES }))
    }

    /// Returns the body at `url` and the URL of the next page, if any.
    async fn fetch_json<T: DeserializeOwned>(
        &self,
        repo: &Repo,
        url: &Url,
    ) -> Result<(T, Option<Url>), AttemptError> {
        let response = self.get_with_redirects(repo, url.clone(), None).await?;
        let next_url = http::get_header(&response, LINK)
            .and_then(|links| links.split(',').find(|link| link.contains("rel=\"next\"")))
            .and_then(|link| url.join(link.split(['<', '>']).nth(1)?).ok());
        let body = http::read_body(response).await.map_err(classify_transport_error)?;
        let value = serde_json::from_slice(&body).map_err(|_| NetworkError::InvalidResponse)?;
        Ok((value, next_url))
    }

    /// Requests `byte_range` of the file at `path`, or else all of it. Unless the status is 206, the response body is
    /// the whole file.
    pub async fn request_file(
        &self,
        repo: &Repo,
        commit: &str,
        path: &str,
        byte_range: Option<Range<u64>>,
    ) -> Result<Response, AttemptError> {
        let url =
            self.build_url(&format!("{}{}/resolve/{commit}/{path}", repo.kind.get_url_prefix(), repo.id));
        self.get_with_redirects(repo, url, byte_range).await
    }

    /// Follows redirects manually, so that the token is attached only to requests for the Hub's origin.
    ///
    /// The Hub returns 401 for an expired token even if the repository is public, so the request is then repeated
    /// without the token.
    async fn get_with_redirects(
        &self,
        repo: &Repo,
        mut url: Url,
        byte_range: Option<Range<u64>>,
    ) -> Result<Response, AttemptError> {
        let mut token = self.settings.token.as_ref();
        for _ in 0..=MAX_REDIRECTS {
            let is_hub_origin = url.origin() == self.endpoint.origin();
            let mut request = self.http_client.get(url.clone());
            if is_hub_origin && let Some(token) = token {
                request = request.bearer_auth(token);
            }
            if let Some(range) = &byte_range {
                request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = request.send().await.map_err(classify_transport_error)?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            match http::get_header(&response, LOCATION).and_then(|location| url.join(location).ok()) {
                Some(location) if status.is_redirection() => url = location,
                _ if !is_hub_origin => {
                    let retry_after = http::parse_retry_after(response.headers());
                    return Err(AttemptError::transient_after(
                        NetworkError::FileServerStatus(status),
                        retry_after,
                    ));
                }
                _ if status == StatusCode::UNAUTHORIZED && token.is_some() => token = None,
                _ => return Err(self.classify_response(repo, &response, token.is_some())),
            }
        }
        Err(NetworkError::TooManyRedirects { max_redirects: MAX_REDIRECTS }.into())
    }

    /// Classifies a non-success response of the Hub. `is_authenticated` is whether the request had the token.
    fn classify_response(&self, repo: &Repo, response: &Response, is_authenticated: bool) -> AttemptError {
        let (status, has_token) = (response.status(), self.settings.token.is_some());
        let error = match (status.as_u16(), http::get_header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => self.create_gated_error(repo),
            (401 | 403 | 404, _) if has_token && !is_authenticated => {
                HubError::TokenRejected { repo: repo.clone() }
            }
            (404, _) | (_, Some("RepoNotFound")) => {
                HubError::RepoNotFound { repo: repo.clone(), endpoint: self.format_endpoint() }
            }
            (401 | 403, _) => HubError::AccessDenied {
                repo: repo.clone(),
                status,
                repo_url: self.format_repo_url(repo),
                has_token,
            },
            _ => {
                let cause = NetworkError::HubStatus { status, is_authenticated };
                return AttemptError::transient_after(cause, http::parse_retry_after(response.headers()));
            }
        };
        AttemptError::Permanent(error)
    }

    fn create_gated_error(&self, repo: &Repo) -> HubError {
        let has_token = self.settings.token.is_some();
        HubError::Gated { repo: repo.clone(), repo_url: self.format_repo_url(repo), has_token }
    }

    fn create_network_error(&self, repo: &Repo, cause: NetworkError) -> HubError {
        HubError::Network { repo: repo.clone(), endpoint: self.format_endpoint(), cause }
    }

    /// Formats the endpoint for messages, without any user name or password.
    fn format_endpoint(&self) -> String {
        self.endpoint.origin().ascii_serialization() + self.endpoint.path().trim_end_matches('/')
    }

    fn format_repo_url(&self, repo: &Repo) -> String {
        format!("{}/{}{}", self.format_endpoint(), repo.kind.get_url_prefix(), repo.id)
    }

    /// Appends `path` to the endpoint, percent-encoding each segment.
    fn build_url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path.split('/'));
        url
    }
}

impl From<NetworkError> for AttemptError {
    fn from(cause: NetworkError) -> Self {
        Self::transient(cause)
    }
}

fn classify_transport_error(error: reqwest::Error) -> AttemptError {
    NetworkError::Connection(ConnectionError::new(&error)).into()
}
