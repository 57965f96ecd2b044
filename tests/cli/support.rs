//! Runs the binary in a temporary directory, and parses its output files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Flags for a fast run. The model is byte-level, so few-shot examples would add about a thousand tokens.
pub const SMALL_RUN: &str = "-m tiny.gguf --shots 0 --max-tokens 40 -M 3";

/// The lines of `trajectories.jsonl`, by [`format_record_key`].
pub type Records = BTreeMap<String, Value>;

pub struct CommandOutput {
    pub stdout: String,
    pub stderr: String,
}

/// A working directory with the models `tiny.gguf` and `other.gguf`. Commands run offline, with empty caches.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        for (family, name) in [("llama3", "tiny.gguf"), ("qwen3", "other.gguf")] {
            fs::copy(get_fixture_path(&format!("families/{family}/model.gguf")), sandbox.get_path(name))
                .unwrap();
        }
        sandbox
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Creates the file's parent directories if they do not exist.
    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap()
    }

    pub fn read_json(&self, name: &str) -> Value {
        self.read_file(name).parse().unwrap()
    }

    pub fn read_summary(&self, run_directory: &str) -> Value {
        self.read_json(&format!("{run_directory}/summary.json"))
    }

    /// Also asserts that no record occurs twice.
    pub fn read_records(&self, run_directory: &str) -> Records {
        let mut records = Records::new();
        for line in self.read_file(&format!("{run_directory}/trajectories.jsonl")).lines() {
            let record: Value = line.parse().unwrap();
            assert!(records.insert(format_record_key(&record), record).is_none(), "duplicate record: {line}");
        }
        records
    }

    /// `arguments` is split at white space.
    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rrmaj"));
        command
            .current_dir(self.0.path())
            .args(arguments.split_whitespace())
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HUB_CACHE", self.get_path("hub"))
            .env("RRMAJ_CACHE", self.get_path("cache"));
        command
    }

    /// Asserts exit code 0.
    #[track_caller]
    pub fn run_command(&self, arguments: &str) -> CommandOutput {
        assert_success(&mut self.build_command(arguments))
    }

    /// Runs a command with `--json`, and parses its standard output.
    #[track_caller]
    pub fn run_json_command(&self, arguments: &str) -> Value {
        self.run_command(&format!("{arguments} --json")).stdout.parse().unwrap()
    }

    /// Asserts exit code 2, an empty standard output, and an error message that contains each of `expected`.
    /// Returns standard error.
    #[track_caller]
    pub fn assert_input_error(&self, arguments: &str, expected: &[&str]) -> String {
        let CommandOutput { stdout, stderr } = assert_exit_code(&mut self.build_command(arguments), 2);
        assert_eq!(stdout, "", "standard output of `{arguments}`");
        // Warnings before the error also name flags and paths, so they must not satisfy `expected`.
        let error_start = stderr.find("error:").unwrap_or_else(|| panic!("no error message in: {stderr}"));
        assert_contains_all(&stderr[error_start..], expected);
        stderr
    }
}

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

#[track_caller]
pub fn as_array(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Identifies a record within a run by its question, cell and trajectory index.
pub fn format_record_key(record: &Value) -> String {
    ["question_id", "corrupt", "attack", "protocol", "chunk", "settings", "trajectory"]
        .map(|key| record[key].to_string())
        .join(" ")
}

/// Returns the MAJ record with the same question, attack, corrupt count and trajectory index as `record`.
pub fn find_maj_record<'a>(records: &'a Records, record: &Value) -> &'a Value {
    let mut maj = record.clone();
    (maj["protocol"], maj["chunk"], maj["settings"]) = ("maj".into(), Value::Null, json!({}));
    &records[&format_record_key(&maj)]
}

#[track_caller]
pub fn assert_exit_code(command: &mut Command, expected_code: i32) -> CommandOutput {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(expected_code), "exit code of {command:?}: {stderr}");
    CommandOutput { stdout, stderr }
}

#[track_caller]
pub fn assert_success(command: &mut Command) -> CommandOutput {
    assert_exit_code(command, 0)
}

#[track_caller]
pub fn assert_contains_all(text: &str, substrings: &[&str]) {
    for substring in substrings {
        assert!(text.contains(substring), "{substring:?} does not occur in: {text}");
    }
}

/// Panics at the first record of `subset` that is missing from `superset` or differs there.
#[track_caller]
pub fn assert_records_subset(subset: &Records, superset: &Records) {
    for (key, record) in subset {
        assert_eq!(Some(record), superset.get(key), "record {key}");
    }
}

#[track_caller]
pub fn assert_records_equal(actual: &Records, expected: &Records) {
    assert_records_subset(actual, expected);
    assert_records_subset(expected, actual);
}
