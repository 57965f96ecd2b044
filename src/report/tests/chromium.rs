//! A minimal DevTools Protocol client that controls headless Chromium over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const NOT_RUNNING_HINT: &str = "Chromium is not running; add it to PATH or set CHROMIUM to its path";
/// Commands are sent one at a time, so they can all have the same id.
const COMMAND_ID: u32 = 1;

pub struct Browser {
    process: Child,
    responses: BufReader<ChildStdout>,
    /// The DevTools session of the only tab, once it is attached.
    session_id: Option<Value>,
    _profile_directory: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let profile_directory = TempDir::new().unwrap();
        let is_root = profile_directory.path().metadata().unwrap().uid() == 0;
        // Chromium reads commands from file descriptor 3 and writes responses to file descriptor 4.
        let mut process = Command::new("sh")
            .args(["-c", r#"exec "${CHROMIUM:-chromium}" "$@" 3<&0 4>&1 </dev/null >/dev/null"#, "sh"])
            .args(["--headless", "--remote-debugging-pipe", "--no-first-run"])
            .args(["--disable-gpu", "--disable-quic", "--disable-sync"])
            .args(["--disable-background-networking", "--disable-component-update"])
            .arg(format!("--user-data-dir={}", profile_directory.path().display()))
            .args(is_root.then_some("--no-sandbox"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let responses = BufReader::new(process.stdout.take().unwrap());
        let mut browser =
            Self { process, responses, session_id: None, _profile_directory: profile_directory };
        let tab = browser.send_command("Target.createTarget", json!({"url": "about:blank"}));
        let mut session = browser
            .send_command("Target.attachToTarget", json!({"targetId": tab["targetId"], "flatten": true}));
        browser.session_id = Some(session["sessionId"].take());
        browser
    }

    /// Sends a command, skips events until its response arrives, and returns the response's `result`.
    fn send_command(&mut self, method: &str, params: Value) -> Value {
        let mut command = json!({"id": COMMAND_ID, "method": method, "params": params});
        if let Some(session_id) = &self.session_id {
            command["sessionId"] = session_id.clone();
        }
        // Messages are NUL-terminated in both directions.
        write!(self.process.stdin.as_ref().unwrap(), "{command}\0").expect(NOT_RUNNING_HINT);
        let mut response = (&mut self.responses)
            .split(0)
            .map(|bytes| serde_json::from_slice::<Value>(&bytes.unwrap()).unwrap())
            .find(|message| message["id"] == COMMAND_ID)
            .expect(NOT_RUNNING_HINT);
        assert_eq!(response["error"], Value::Null, "{command}");
        assert_eq!(response["result"]["exceptionDetails"], Value::Null, "{command}");
        response["result"].take()
    }

    pub fn evaluate_script(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        self.send_command("Runtime.evaluate", params)["result"]["value"].take()
    }

    /// Makes later pages ignore their Content-Security-Policy, so that only escaping prevents script injection.
    pub fn bypass_content_security_policy(&mut self) {
        self.send_command("Page.enable", json!({}));
        self.send_command("Page.setBypassCSP", json!({"enabled": true}));
    }

    /// Loads the HTML file at `path`, and expands all `<details>` elements.
    pub fn open_page(&mut self, path: &Path) {
        self.send_command("Page.enable", json!({}));
        self.send_command("Page.navigate", json!({"url": format!("file://{}", path.display())}));
        self.evaluate_script(
            "document.readyState == 'complete' || new Promise(done => addEventListener('load', () => done()))",
        );
        self.evaluate_script("document.querySelectorAll('details').forEach(details => details.open = true)");
    }

    /// Returns the text content of each visible element that matches the CSS `selector`.
    pub fn query_visible_texts(&mut self, selector: &str) -> Vec<String> {
        let elements =
            format!("[...document.querySelectorAll('{selector}')].filter(e => e.checkVisibility())");
        serde_json::from_value(self.evaluate_script(&format!("{elements}.map(e => e.textContent)"))).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // `wait` closes the command pipe, which makes Chromium exit.
        self.process.wait().unwrap();
    }
}
