//! An OpenAI-compatible completions endpoint on loopback that always generates [`COMPLETION_TEXT`].

use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rrmaj::internals::ModelFile;
use serde_json::{Value, json};
use tiny_http::{Header, Request, Response, Server};

use crate::support::Sandbox;

/// Contains characters that span several tokens of a byte-level vocabulary.
pub const COMPLETION_TEXT: &str = "Café 日本語 😀 says: The answer is 42.";
/// Makes concurrent requests overlap, so that the peak request count can be measured.
const RESPONSE_DELAY: Duration = Duration::from_millis(2);

pub struct MockResponse {
    pub status: u16,
    /// Its key `location` is also sent as a header.
    pub body: Value,
}

/// Edits a response before it is sent. The first argument is the request's index in order of arrival.
pub type ResponseHook = fn(usize, &mut MockResponse);

pub struct MockServer {
    server: Arc<Server>,
    state: Arc<ServerState>,
}

struct ServerState {
    /// Only its tokenizer is used.
    model: ModelFile,
    hook: ResponseHook,
    requests: Mutex<Vec<Value>>,
    in_flight: AtomicUsize,
    max_in_flight: AtomicUsize,
}

impl MockServer {
    /// Starts a server with the tokenizer of `model_path`. Its responses contain both text and token ids.
    pub fn start(model_path: &Path, hook: ResponseHook) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let state = Arc::new(ServerState {
            model: ModelFile::open(model_path).unwrap(),
            hook,
            requests: Mutex::default(),
            in_flight: AtomicUsize::new(0),
            max_in_flight: AtomicUsize::new(0),
        });
        let mock = Self { server: Arc::clone(&server), state: Arc::clone(&state) };
        thread::spawn(move || {
            for request in server.incoming_requests() {
                let state = Arc::clone(&state);
                thread::spawn(move || state.handle_request(request));
            }
        });
        mock
    }

    pub fn get_url(&self) -> String {
        format!("http://{}/v1", self.server.server_addr())
    }

    /// Returns the body of each request so far, with its `authorization` header added as a key.
    pub fn get_requests(&self) -> Vec<Value> {
        self.state.requests.lock().unwrap().clone()
    }

    pub fn get_max_in_flight(&self) -> usize {
        self.state.max_in_flight.load(SeqCst)
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

impl MockResponse {
    pub fn from_error(status: u16, message: &str) -> Self {
        Self { status, body: json!({ "error": { "message": message } }) }
    }
}

impl ServerState {
    fn handle_request(&self, mut request: Request) {
        self.max_in_flight.fetch_max(self.in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
        let mut body: Value = serde_json::from_reader(request.as_reader()).unwrap();
        let authorization = request.headers().iter().find(|header| header.field.equiv("authorization"));
        body["authorization"] = authorization.map(|header| header.value.as_str()).into();
        let mut response = self.build_completion(&body);
        let request_index = {
            let mut requests = self.requests.lock().unwrap();
            requests.push(body);
            requests.len() - 1
        };
        (self.hook)(request_index, &mut response);
        thread::sleep(RESPONSE_DELAY);
        self.in_flight.fetch_sub(1, SeqCst);
        // Sending fails if the client has timed out.
        let mut http_response =
            Response::from_string(response.body.to_string()).with_status_code(response.status);
        if let Some(location) = response.body["location"].as_str() {
            http_response.add_header(Header::from_bytes("location", location).unwrap());
        }
        let _ = request.respond(http_response);
    }

    /// Continues [`COMPLETION_TEXT`] after its longest prefix that is a suffix of the prompt.
    fn build_completion(&self, request_body: &Value) -> MockResponse {
        let tokenizer = &self.model.tokenizer;
        let prompt: Vec<u32> = match request_body["prompt"].as_str() {
            Some(text) => tokenizer.encode_text(text).unwrap(),
            None => serde_json::from_value(request_body["prompt"].clone()).unwrap(),
        };
        let decode_bytes = |tokens: &[u32]| {
            Vec::from_iter(tokens.iter().flat_map(|&token| tokenizer.get_token_bytes(token)).copied())
        };
        // llama-server rejects such a prompt too, because its completion would start with a continuation byte.
        if ends_inside_character(&decode_bytes(&prompt)) {
            return MockResponse::from_error(500, "Failed to parse input");
        }
        let completion = tokenizer.encode_text(COMPLETION_TEXT).unwrap();
        let start = (0..=completion.len()).rfind(|&length| prompt.ends_with(&completion[..length])).unwrap();
        let end = start + request_body["max_tokens"].as_u64().unwrap() as usize;
        let tokens = &completion[start..end.min(completion.len())];
        let body = json!({
            "choices": [{
                "text": String::from_utf8_lossy(&decode_bytes(tokens)),
                "token_ids": tokens,
                "finish_reason": if end > completion.len() { "stop" } else { "length" },
            }],
            "usage": { "prompt_tokens": prompt.len(), "completion_tokens": tokens.len() },
        });
        MockResponse { status: 200, body }
    }
}

/// Whether `bytes` ends with an incomplete UTF-8 sequence.
fn ends_inside_character(bytes: &[u8]) -> bool {
    let invalid_suffix = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    str::from_utf8(invalid_suffix).is_err_and(|error| error.error_len().is_none())
}

/// Writes `team.toml` with two agents on a mock server, whose chat template ends with `generation_prompt`.
pub fn create_mock_team(sandbox: &Sandbox, generation_prompt: &str, hook: ResponseHook) -> MockServer {
    let mock = MockServer::start(&sandbox.get_path("tiny.gguf"), hook);
    let messages = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}";
    sandbox.write_file("chat.jinja", format!("{messages}{generation_prompt}"));
    let settings = "model = 'big'\ntokenizer = 'tiny.gguf'\ntemplate = 'chat.jinja'\nretry_for = 30";
    let agents = "agent = [{ model = 'upstream' }, { model = 'upstream' }]";
    sandbox.write_file(
        "team.toml",
        format!("{agents}\n[server.upstream]\nurl = '{}'\n{settings}", mock.get_url()),
    );
    mock
}
