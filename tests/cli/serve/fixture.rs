//! Starts a server, and sends it HTTP/1.0 requests, whose responses end with the connection.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::mock_server::{MockServer, ResponseHook, create_mock_team};
use crate::support::{Sandbox, as_array};

pub const CHAT_PATH: &str = "/v1/chat/completions";
pub const TEXT_PATH: &str = "/v1/completions";
/// Ends a test that would otherwise hang.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Kills the process on drop.
pub struct Server {
    pub process: Child,
    pub stderr: BufReader<ChildStderr>,
    pub address: String,
    _sandbox: Sandbox,
}

pub struct Response {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

/// A short, seeded chat request with one trajectory, and with `fields` added or replaced.
pub fn build_body(fields: Value) -> Value {
    let messages = json!([{ "role": "user", "content": "Name a river." }]);
    let mut body =
        json!({ "model": "rrmaj", "messages": messages, "max_tokens": 24, "seed": 5, "trajectories": 1 });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub fn get_content(response: &Value) -> &str {
    response["choices"][0]["message"]["content"].as_str().unwrap()
}

/// Concatenates the strings at `pointer` in the choice `index` of each chunk.
pub fn join_chunks(chunks: &[Value], index: usize, pointer: &str) -> String {
    let choices = chunks.iter().flat_map(|chunk| as_array(&chunk["choices"]));
    choices
        .filter(|choice| choice["index"] == index)
        .filter_map(|choice| choice.pointer(pointer)?.as_str())
        .collect()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timeout");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Server {
    /// Serves the tiny model.
    pub fn start(flags: &str) -> Self {
        Self::start_in(Sandbox::new(), &format!("-m tiny.gguf {flags}"), |_| {})
    }

    /// Serves the team of [`create_mock_team`].
    pub fn start_with_mock(flags: &str, generation_prompt: &str, hook: ResponseHook) -> (Self, MockServer) {
        let sandbox = Sandbox::new();
        let mock = create_mock_team(&sandbox, generation_prompt, hook);
        (Self::start_in(sandbox, &format!("--team team.toml --max-tokens 80 {flags}"), |_| {}), mock)
    }

    pub fn start_in(sandbox: Sandbox, flags: &str, configure_command: impl FnOnce(&mut Command)) -> Self {
        let mut command = sandbox.build_command(&format!("serve --port 0 --threads 1 {flags}"));
        configure_command(command.env_remove("RRMAJ_API_KEY").stderr(Stdio::piped()));
        let mut process = command.spawn().unwrap();
        let (mut stderr, mut output) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        while !output.contains("listening: ") {
            assert_ne!(stderr.read_line(&mut output).unwrap(), 0, "the server exited: {output}");
        }
        let address = output.rsplit_once("http://").unwrap().1.trim_end_matches("/v1\n").to_owned();
        Self { process, stderr, address, _sandbox: sandbox }
    }

    /// Connects, and sends `bytes`.
    pub fn send_bytes(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    /// `request_line` is the method and the path. Each of `headers` ends with CRLF.
    pub fn send_request(&self, request_line: &str, headers: &str, body: &[u8]) -> TcpStream {
        let head = format!("{request_line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        self.send_bytes(&[head.as_bytes(), body].concat())
    }

    pub fn send_json(&self, path: &str, body: &Value) -> TcpStream {
        self.send_request(&format!("POST {path}"), "", body.to_string().as_bytes())
    }

    pub fn get_path(&self, path: &str, headers: &str) -> Response {
        Response::read(self.send_request(&format!("GET {path}"), headers, b""))
    }

    /// Posts [`build_body`] of `fields`.
    pub fn post_fields(&self, path: &str, fields: Value) -> Response {
        Response::read(self.send_json(path, &build_body(fields)))
    }

    #[track_caller]
    pub fn complete_chat(&self, fields: Value) -> Value {
        self.post_fields(CHAT_PATH, fields).parse_json(200)
    }

    #[track_caller]
    pub fn stream_chunks(&self, path: &str, mut fields: Value) -> Vec<Value> {
        fields["stream"] = true.into();
        self.post_fields(path, fields).parse_chunks()
    }

    /// `name` is without the prefix `rrmaj_`.
    pub fn read_metric(&self, name: &str) -> usize {
        let (text, prefix) = (self.get_path("/metrics", "").body, format!("rrmaj_{name} "));
        text.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .unwrap_or_else(|| panic!("{text}"))
            .parse()
            .unwrap()
    }

    /// Waits until no request is active and no page is referenced.
    pub fn wait_until_idle(&self) {
        wait_until(|| self.read_metric("active_requests") + self.read_metric("kv_referenced_pages") == 0);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Response {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no response: {text:?}"));
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.to_lowercase(),
            body: body.into(),
        }
    }

    #[track_caller]
    pub fn parse_json(&self, expected_status: u16) -> Value {
        assert_eq!(self.status, expected_status, "{}", self.body);
        self.body.parse().unwrap()
    }

    /// Asserts that the body has OpenAI's error shape, and returns its `error` object.
    #[track_caller]
    pub fn parse_error(&self, expected_status: u16) -> Value {
        let error = self.parse_json(expected_status)["error"].take();
        assert_eq!(Vec::from_iter(error.as_object().unwrap().keys()), ["message", "type", "param", "code"]);
        error
    }

    /// The events before `[DONE]`, which must be the last.
    #[track_caller]
    pub fn parse_chunks(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        let mut events = Vec::from_iter(self.body.lines().filter_map(|line| line.strip_prefix("data: ")));
        assert_eq!(events.pop(), Some("[DONE]"));
        events.into_iter().map(|event| event.parse().unwrap()).collect()
    }
}
