//! A mock Hub on the loopback interface. Like the real one, it paginates listings and redirects LFS files to
//! a file server at another origin, which redirects once more to a signed URL.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::digest::{self, encode_hex};
use super::{Hub, Repo};

/// Small, so that a listing of four files has a second page.
const TREE_PAGE_SIZE: usize = 3;
/// The mock returns 401 for every request with this token.
pub(crate) const EXPIRED_TOKEN: &str = "hf_expired";

/// A failure injected into a response.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ResponseFault {
    Status(u16),
    /// Status 429, with a quota that resets after this many seconds.
    RateLimited(u64),
    /// The connection closes halfway through the body.
    TruncatedBody,
    /// The connection stays open, but only half of the body is sent.
    StalledBody,
    /// The connection stays open, but nothing is sent.
    NoResponse,
    /// One bit of the body is flipped.
    CorruptedBody,
    /// The whole file is sent regardless of the `Range` header.
    RangeIgnored,
}

#[derive(Clone, Debug)]
pub(crate) struct RecordedRequest {
    /// Percent-decoded, including the query.
    pub path: String,
    pub is_at_hub: bool,
    pub authorization: Option<String>,
    /// The start of the `Range` header, or 0.
    pub byte_offset: usize,
    /// The exclusive end of the `Range` header.
    pub byte_end: Option<usize>,
}

struct FaultRule {
    /// A substring of the request paths that the rule applies to.
    path_pattern: String,
    fault: ResponseFault,
    remaining_count: usize,
}

struct MockResponse {
    status: u16,
    /// Each header line ends with CRLF.
    headers: String,
    body: Vec<u8>,
}

impl MockResponse {
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into() }
    }

    fn from_error_code(status: u16, error_code: &str) -> Self {
        Self::new(status, "").with_header("x-error-code", error_code)
    }

    fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

#[derive(Default)]
struct MockHubState {
    repos: HashMap<Repo, BTreeMap<String, Vec<u8>>>,
    /// The token that grants access to each gated repository.
    gate_tokens: HashMap<Repo, String>,
    card_configs: HashMap<Repo, serde_json::Value>,
    fault_rules: Vec<FaultRule>,
    requests: Vec<RecordedRequest>,
    is_closed: bool,
}

pub(crate) struct MockHub {
    state: Arc<Mutex<MockHubState>>,
    /// `[hub, file_server]`.
    addresses: [SocketAddr; 2],
    pub cache: TempDir,
}

impl MockHub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        let mock = Self { state: Arc::default(), addresses, cache: TempDir::new().unwrap() };
        for listener in listeners {
            let state = mock.state.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten().take_while(|_| !state.lock().unwrap().is_closed) {
                    let state = state.clone();
                    thread::spawn(move || serve_connection(&stream, &state, addresses[1]));
                }
            });
        }
        mock
    }

    fn lock_state(&self) -> MutexGuard<'_, MockHubState> {
        self.state.lock().unwrap()
    }

    /// Adds or replaces a file, in a new commit.
    pub fn add_file(&self, repo: &Repo, path: &str, bytes: impl AsRef<[u8]>) {
        self.lock_state().repos.entry(repo.clone()).or_default().insert(path.into(), bytes.as_ref().into());
    }

    pub fn set_card_configs(&self, repo: &Repo, configs: serde_json::Value) {
        self.lock_state().card_configs.insert(repo.clone(), configs);
    }

    /// Serves the repository's files only with `token`.
    pub fn gate_repo(&self, repo: &Repo, token: &str) {
        self.lock_state().gate_tokens.insert(repo.clone(), token.into());
    }

    /// Applies `fault` to the next `count` responses, except redirects, whose path contains `path_pattern`.
    pub fn inject_fault(&self, path_pattern: &str, fault: ResponseFault, count: usize) {
        let rule = FaultRule { path_pattern: path_pattern.into(), fault, remaining_count: count };
        self.lock_state().fault_rules.push(rule);
    }

    /// Returns the requests received since the last call.
    pub fn take_requests(&self) -> Vec<RecordedRequest> {
        std::mem::take(&mut self.lock_state().requests)
    }

    /// Creates a client that uses this mock's cache directory and retries without backoff.
    pub fn create_hub(&self) -> Hub {
        self.create_hub_with(None, false)
    }

    pub fn create_offline_hub(&self) -> Hub {
        self.create_hub_with(None, true)
    }

    pub fn create_hub_with(&self, token: Option<&str>, offline: bool) -> Hub {
        let endpoint = format!("http://{}", self.addresses[0]);
        let mut hub = Hub::new(endpoint, self.cache.path(), token.map(String::from), offline);
        hub.settings.initial_backoff = Duration::ZERO;
        hub
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.lock_state().is_closed = true;
        // One more connection unblocks each listener's `accept`.
        self.addresses.iter().for_each(|address| drop(TcpStream::connect(address)));
    }
}

/// Serves one request on a raw socket, because an HTTP server library cannot truncate or stall a response.
fn serve_connection(
    mut stream: &TcpStream,
    state: &Mutex<MockHubState>,
    file_server: SocketAddr,
) -> Option<()> {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let find_header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let target = lines.first()?.split(' ').nth(1)?;
    let byte_range = find_header("range: bytes=").and_then(|range| range.split_once('-'));
    let request = RecordedRequest {
        path: target.replace("%20", " ").replace("%23", "#"),
        is_at_hub: stream.local_addr().ok()? != file_server,
        authorization: find_header("authorization: ").map(String::from),
        byte_offset: byte_range.map_or(0, |(start, _)| start.parse().unwrap()),
        byte_end: byte_range.map(|(_, last)| last.parse::<usize>().unwrap() + 1),
    };
    let file_server_url = format!("http://{file_server}{target}");
    let (response, fault) = state.lock().unwrap().handle_request(request, &file_server_url);

    let MockResponse { status, headers, body } = response;
    let head = format!(
        "HTTP/1.1 {status} -\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    let message = [head.as_bytes(), &body].concat();
    let sent_len = match fault {
        Some(ResponseFault::NoResponse) => 0,
        Some(ResponseFault::TruncatedBody | ResponseFault::StalledBody) => head.len() + body.len() / 2,
        _ => message.len(),
    };
    stream.write_all(&message[..sent_len]).ok()?;
    if matches!(fault, Some(ResponseFault::StalledBody | ResponseFault::NoResponse)) {
        // Keeps the connection open until the client closes it.
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

impl MockHubState {
    /// Records `request`, and returns its response and fault. The caller applies connection-level faults.
    /// `file_server_url` is the same request at the file server's origin.
    fn handle_request(
        &mut self,
        request: RecordedRequest,
        file_server_url: &str,
    ) -> (MockResponse, Option<ResponseFault>) {
        self.requests.push(request.clone());
        let mut response = self.build_response(&request, file_server_url);
        let fault = if response.status == 302 { None } else { self.take_fault(&request.path) };
        match fault {
            Some(ResponseFault::Status(status)) => response = MockResponse::new(status, "error"),
            Some(ResponseFault::RateLimited(seconds)) => {
                response =
                    MockResponse::new(429, "").with_header("ratelimit", &format!("\"api\";r=0;t={seconds}"));
            }
            Some(ResponseFault::CorruptedBody) => {
                let middle = response.body.len() / 2;
                response.body[middle] ^= 1;
            }
            Some(ResponseFault::RangeIgnored) => {
                response =
                    self.build_response(&RecordedRequest { byte_end: None, ..request }, file_server_url);
            }
            _ => {}
        }
        (response, fault)
    }

    fn take_fault(&mut self, path: &str) -> Option<ResponseFault> {
        let rule = self
            .fault_rules
            .iter_mut()
            .find(|rule| rule.remaining_count > 0 && path.contains(&rule.path_pattern))?;
        rule.remaining_count -= 1;
        Some(rule.fault)
    }

    fn build_response(&self, request: &RecordedRequest, file_server_url: &str) -> MockResponse {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        if request.authorization == Some(format!("Bearer {EXPIRED_TOKEN}")) {
            return MockResponse::new(401, "");
        }
        for (repo, files) in &self.repos {
            let commit = compute_git_object_id(format!("{files:?}").as_bytes());
            let api_path = format!("/api/{}s/{}", repo.kind.as_str(), repo.id);
            let gate_token = self.gate_tokens.get(repo).filter(|_| request.is_at_hub);
            if path == api_path {
                let card = json!({"configs": self.card_configs.get(repo)});
                return MockResponse::new(
                    200,
                    json!({"id": repo.id, "sha": commit, "cardData": card}).to_string(),
                );
            }
            if path == format!("{api_path}/tree/{commit}") {
                let masks_hash = gate_token.is_some() && request.authorization.is_none();
                return build_tree_page(files, query, masks_hash, file_server_url);
            }
            let resolve_prefix = format!("/{}{}/resolve/{commit}/", repo.kind.get_url_prefix(), repo.id);
            let Some(file_path) = path.strip_prefix(&resolve_prefix) else { continue };
            if gate_token.is_some_and(|token| request.authorization != Some(format!("Bearer {token}"))) {
                return MockResponse::from_error_code(401, "GatedRepo");
            }
            return match files.get(file_path) {
                None => MockResponse::from_error_code(404, "EntryNotFound"),
                Some(_) if is_lfs_file(file_path) && query != "signature=secret" => {
                    let signature = if request.is_at_hub { "" } else { "?signature=secret" };
                    MockResponse::new(302, "")
                        .with_header("location", &format!("{file_server_url}{signature}"))
                }
                Some(bytes) if let Some(end) = request.byte_end => {
                    MockResponse::new(206, &bytes[request.byte_offset..end])
                }
                Some(bytes) => MockResponse::new(200, bytes.as_slice()),
            };
        }
        MockResponse::from_error_code(404, "RepoNotFound")
    }
}

/// Builds the page that starts at the `cursor` in `query`. Its `next` link points to the file server's origin.
fn build_tree_page(
    files: &BTreeMap<String, Vec<u8>>,
    query: &str,
    masks_hash: bool,
    file_server_url: &str,
) -> MockResponse {
    let start = query.split("cursor=").nth(1).map_or(0, |cursor| cursor.parse().unwrap());
    let mut entries: Vec<_> = files.iter().skip(start).take(TREE_PAGE_SIZE).map(build_tree_entry).collect();
    if masks_hash {
        entries[0]["oid"] = "*".repeat(40).into();
    }
    let response = MockResponse::new(200, json!(entries).to_string());
    let (base_url, next_start) = (file_server_url.split('?').next().unwrap(), start + TREE_PAGE_SIZE);
    if next_start >= files.len() {
        return response;
    }
    response.with_header("link", &format!("<{base_url}?recursive=true&cursor={next_start}>; rel=\"next\""))
}

fn is_lfs_file(path: &str) -> bool {
    [".gguf", ".safetensors", ".parquet"].iter().any(|extension| path.ends_with(extension))
}

fn build_tree_entry((path, bytes): (&String, &Vec<u8>)) -> serde_json::Value {
    let lfs =
        is_lfs_file(path).then(|| json!({"oid": encode_hex(&Sha256::digest(bytes)), "size": bytes.len()}));
    json!({"type": "file", "path": path, "oid": compute_git_object_id(bytes), "size": bytes.len(), "lfs": lfs})
}

fn compute_git_object_id(content: &[u8]) -> String {
    digest::compute_git_object_id(content.len() as u64, content).unwrap()
}
