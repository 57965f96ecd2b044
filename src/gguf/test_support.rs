//! Model file fixtures and error assertions for tests.

use std::path::{Path, PathBuf};

use candle_core::quantized::gguf_file::Value;
use tempfile::TempDir;

use super::{ALIGNMENT, FileError, Gguf, WeightType, encode_header};

/// Returns the directory of the tiny random-weight model `name`.
pub fn get_fixture_directory(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/families").join(name)
}

/// Returns the names of all tiny random-weight models, in alphabetical order.
pub fn list_fixture_names() -> Vec<String> {
    let entries = get_fixture_directory("").read_dir().unwrap().map(Result::unwrap);
    let fixtures = entries.filter(|entry| entry.path().join("config.json").exists());
    let mut names = Vec::from_iter(fixtures.map(|entry| entry.file_name().into_string().unwrap()));
    names.sort();
    names
}

/// Opens the GGUF file, single or split, that the Python `gguf` package wrote in a fixture `directory`.
pub fn open_fixture(directory: &Path) -> Gguf {
    let mut paths = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    Gguf::open(&paths.find(|path| path.extension().is_some_and(|extension| extension == "gguf")).unwrap())
        .unwrap()
}

/// Opens the fixture `name` as if its file did not have `tensor_name`.
pub fn open_fixture_without_tensor(name: &str, tensor_name: &str) -> Gguf {
    let mut gguf = open_fixture(&get_fixture_directory(name));
    assert!(gguf.tensors.remove(tensor_name).is_some(), "{name} has no {tensor_name}");
    gguf
}

/// Copies a fixture to a temporary directory, where a test may modify it.
pub fn copy_fixture(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in get_fixture_directory(name).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

/// Asserts that `result` is [`FileError::Corrupted`], with `detail` in its reason.
#[track_caller]
pub fn assert_corrupted<T>(result: Result<T, FileError>, detail: &str) {
    match result.err() {
        Some(FileError::Corrupted { reason, .. }) if reason.contains(detail) => {}
        error => panic!("expected Corrupted with {detail:?}, got {error:?}"),
    }
}

/// Asserts that `result` is [`FileError::Unsupported`], with `detail` in its reason.
#[track_caller]
pub fn assert_unsupported<T>(result: Result<T, FileError>, detail: &str) {
    match result.err() {
        Some(FileError::Unsupported { reason, .. }) if reason.contains(detail) => {}
        error => panic!("expected Unsupported with {detail:?}, got {error:?}"),
    }
}

/// Asserts that `result` is [`FileError::NotFound`] for a path that ends in `file_name`.
#[track_caller]
pub fn assert_not_found<T>(result: Result<T, FileError>, file_name: &str) {
    match result.err() {
        Some(FileError::NotFound { path }) if path.ends_with(file_name) => {}
        error => panic!("expected NotFound for {file_name}, got {error:?}"),
    }
}

/// Builds a GGUF file whose weights are all zero.
#[derive(Default)]
pub struct GgufBuilder {
    metadata: Vec<(String, Value)>,
    tensors: Vec<(String, WeightType, Vec<usize>)>,
}

impl GgufBuilder {
    /// Adds or replaces a key.
    pub fn with_metadata(mut self, key: &str, value: Value) -> Self {
        self.metadata.retain(|(existing_key, _)| existing_key != key);
        self.metadata.push((key.into(), value));
        self
    }

    pub fn with_tensor(mut self, name: &str, weight_type: WeightType, shape: &[usize]) -> Self {
        self.tensors.push((name.into(), weight_type, shape.into()));
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let entries = self
            .tensors
            .iter()
            .map(|(name, weight_type, shape)| (name.as_str(), *weight_type, shape.as_slice()));
        let mut bytes = encode_header(&self.metadata, entries);
        for (_, weight_type, shape) in &self.tensors {
            bytes.resize(
                bytes.len().next_multiple_of(ALIGNMENT)
                    + weight_type.compute_stored_bytes(shape.iter().product()),
                0,
            );
        }
        bytes
    }

    pub fn open(&self) -> Result<Gguf, FileError> {
        open_bytes(&self.to_bytes())
    }
}

/// Writes `bytes` to a temporary file and opens it. The result keeps the file open.
pub fn open_bytes(bytes: &[u8]) -> Result<Gguf, FileError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Gguf::open(file.path())
}
