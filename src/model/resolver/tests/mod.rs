//! Model resolution against a mock Hub and temporary cache directories.

/// Asserts that `$result` is an error that matches `$pattern` and is classified as bad input.
macro_rules! assert_input_error {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error = $result.unwrap_err();
        assert!(matches!(&error, $pattern $(if $guard)?), "{error:?}");
        assert!(error.kind().is_bad_input(), "{error:?}");
    }};
}

mod download;
mod installed;

use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::TempDir;

use super::*;
use crate::gguf::test_support::{copy_fixture, get_fixture_directory};
use crate::hub::HubError;
use crate::hub::mock::{MockHub, ResponseFault};
use crate::model::{ModelError, convert};
use crate::util::ErrorKind;

/// A mock Hub with the repository `acme/tiny`, and an empty conversion cache. As a [`Progress`] sink, it
/// counts conversions.
struct ResolverFixture {
    mock: MockHub,
    repo: Repo,
    cache_directory: TempDir,
    home_directory: TempDir,
    conversion_count: AtomicUsize,
}

impl Progress for ResolverFixture {
    fn start(&self, label: &str, _total_bytes: u64) {
        self.conversion_count.fetch_add(label.starts_with("Quantizing").into(), Ordering::Relaxed);
    }
}

impl ResolverFixture {
    /// Serves one file per path, whose content is that path.
    fn with_files(paths: &[&str]) -> Self {
        let (mock, repo) = (MockHub::start(), Repo::model("acme/tiny"));
        paths.iter().for_each(|path| mock.add_file(&repo, path, path));
        let [cache_directory, home_directory] = [(); 2].map(|()| TempDir::new().unwrap());
        Self { mock, repo, cache_directory, home_directory, conversion_count: 0.into() }
    }

    fn with_checkpoint(directory: &Path) -> Self {
        let fixture = Self::with_files(&["consolidated.safetensors", "pytorch_model.bin"]);
        for name in list_file_names(directory).iter().filter(|name| !name.ends_with(".gguf")) {
            fixture.mock.add_file(&fixture.repo, name, fs::read(directory.join(name)).unwrap());
        }
        fixture
    }

    fn create_resolver<'a>(&self, hub: &'a Hub) -> ModelResolver<'a> {
        ModelResolver {
            hub,
            cache: ConversionCache { root: self.cache_directory.path().into() },
            store_directories: StoreDirectories::new(self.home_directory.path(), None, None),
            installed_models: OnceLock::new(),
        }
    }

    fn resolve_model(&self, spec: impl AsRef<Path>) -> Result<PathBuf, ResolveError> {
        self.resolve_with_hub(spec.as_ref().to_str().unwrap(), &self.mock.create_hub())
    }

    fn resolve_with_hub(&self, spec: &str, hub: &Hub) -> Result<PathBuf, ResolveError> {
        Ok(self.create_resolver(hub).resolve_models(&[spec], || None, self)?.remove(0))
    }

    fn is_cached(&self, spec: &str) -> bool {
        self.create_resolver(&self.mock.create_hub()).is_cached(spec)
    }

    fn list_cached_files(&self) -> Vec<String> {
        self.mock.create_hub().list_cached_files(&self.repo).into_iter().map(|file| file.path).collect()
    }

    /// Simulates a Hub cache that another tool populated, which has no file listing.
    fn delete_listing(&self) {
        fs::remove_file(self.mock.cache.path().join("models--acme--tiny/rrmaj-listing.json")).unwrap();
    }

    #[track_caller]
    fn assert_cached(&self, spec: &str, path: &Path) {
        self.mock.take_requests();
        assert_eq!(self.resolve_model(spec).unwrap(), path);
        assert!(self.is_cached(spec));
        assert!(self.mock.take_requests().is_empty());
    }

    /// Asserts that `spec` selects no file, and that the error suggests `expected_tags`.
    #[track_caller]
    fn assert_no_matching_file(&self, spec: &str, expected_tags: &[&str]) {
        match self.resolve_model(spec) {
            Err(ResolveError::NoMatchingFile { available_tags, .. }) => {
                assert_eq!(available_tags, expected_tags)
            }
            result => panic!("expected NoMatchingFile, got {result:?}"),
        }
    }
}

fn list_file_names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> = directory
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn convert_to_bytes(directory: &Path, quantization: &str) -> Vec<u8> {
    let mut output = tempfile::NamedTempFile::new().unwrap();
    convert::convert_checkpoint(directory, quantization.parse().unwrap(), output.as_file_mut(), &()).unwrap();
    fs::read(output.path()).unwrap()
}

#[test]
fn tag_selects_matching_file() {
    let fixture = ResolverFixture::with_files(&[
        "a-mmproj-f16.gguf",
        "m-BF16.gguf",
        "m-IQ4_XS.gguf",
        "m-Q4_K_L.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-Q4_K_M.gguf",
        "m.f16.gguf",
        "m-tuned.gguf",
    ]);
    let cases = [
        ("", "m-Q4_K_M.gguf"),
        (":latest", "m-Q4_K_M.gguf"),
        (":F16", "m.f16.gguf"),
        (":iq4_xs", "m-IQ4_XS.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":m-tuned.gguf", "m-tuned.gguf"),
    ];
    for (tag, file) in cases {
        assert_eq!(
            fs::read_to_string(fixture.resolve_model(format!("acme/tiny{tag}")).unwrap()).unwrap(),
            file
        );
    }
    fixture.assert_no_matching_file(
        "acme/tiny:Q4_K",
        &["BF16", "F16", "IQ4_XS", "Q4_K_L", "Q4_K_M", "UD-Q4_K_M", "m-tuned.gguf"],
    );
}

#[test]
fn several_files_without_default_tag_are_rejected() {
    let fixture = ResolverFixture::with_files(&["m-Q2_K.gguf", "m-Q6_K.gguf"]);
    fixture.assert_no_matching_file("acme/tiny", &["Q2_K", "Q6_K"]);
}

#[test]
fn sidecar_file_is_not_a_model() {
    let fixture = ResolverFixture::with_files(&["mmproj-Q4_K_M.gguf", "config.json"]);
    assert_input_error!(
        fixture.resolve_model("acme/tiny"),
        ResolveError::NoModel { missing, .. } if missing.contains("GGUF")
    );
}

#[test]
fn draft_heads_are_selected_only_by_path() {
    let draft_heads = ["dflash-z-Q8_0.gguf", "dspark-z-Q8_0.gguf", "eagle3-z-Q8_0.gguf", "mtp-z-Q4_K_M.gguf"];
    let fixture = ResolverFixture::with_files(&[&draft_heads[..], &["z-MTP-Q8_0.gguf"]].concat());
    for (tag, expected) in
        [("", "z-MTP-Q8_0.gguf"), (":Q8_0", "z-MTP-Q8_0.gguf"), (":mtp-z-Q4_K_M.gguf", draft_heads[3])]
    {
        let path = fixture.resolve_model(format!("acme/tiny{tag}")).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), expected);
    }
    fixture.assert_no_matching_file("acme/tiny:Q4_K_M", &["Q8_0"]);
}

#[test]
fn single_model_is_selected_without_tag() {
    let fixture = ResolverFixture::with_files(&["m-Q6_K.gguf", "mmproj-Q4_K_M.gguf"]);
    let path = fixture.resolve_model("hf.co/acme/tiny").unwrap();
    fixture.assert_cached("acme/tiny", &path);
    fixture.delete_listing();
    fixture.assert_cached("acme/tiny:Q6_K", &path);
    fixture.resolve_model("acme/tiny").unwrap();
    fixture.assert_cached("acme/tiny", &path);
}

#[test]
fn split_model_is_cached_only_with_all_parts() {
    let parts = ["Q4_K_M/m-Q4_K_M-00001-of-00002.gguf", "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf"];
    let fixture = ResolverFixture::with_files(&[parts[0], parts[1], "m-Q8_0.gguf"]);
    fixture.resolve_model("acme/tiny:Q8_0").unwrap();
    fixture.mock.inject_fault("00002-of", ResponseFault::Status(500), 3);
    assert!(!fixture.resolve_model("acme/tiny").unwrap_err().kind().is_bad_input());
    assert!(!fixture.is_cached("acme/tiny"));
    let offline_result = fixture.resolve_with_hub("acme/tiny", &fixture.mock.create_offline_hub());
    assert_input_error!(offline_result, ResolveError::Hub(HubError::Offline { .. }));

    let path = fixture.resolve_model("acme/tiny").unwrap();
    assert!(path.ends_with(parts[0]));
    assert_eq!(fixture.list_cached_files()[..2], parts);
    fixture.assert_cached("acme/tiny", &path);
}

#[test]
fn checkpoint_converts_once_and_survives_hub_cache_deletion() {
    let fixture = ResolverFixture::with_checkpoint(&get_fixture_directory("llama3"));
    assert!(!fixture.is_cached("acme/tiny"));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| fixture.resolve_model("acme/tiny").unwrap());
        }
    });
    let path = fixture.resolve_model("acme/tiny").unwrap();
    assert_eq!(fs::read(&path).unwrap(), convert_to_bytes(&get_fixture_directory("llama3"), "Q8_0"));
    assert_eq!(
        fixture.list_cached_files(),
        ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    );
    fs::remove_dir_all(fixture.mock.cache.path()).unwrap();
    fixture.assert_cached("acme/tiny:q8_0", &path);
    assert_eq!(fixture.conversion_count.into_inner(), 1);
}

#[test]
fn sharded_checkpoint_without_listing_converts_offline() {
    let directory = copy_fixture("llama3");
    fs::rename(directory.path().join("model.safetensors"), directory.path().join("shard.safetensors"))
        .unwrap();
    let index = r#"{"weight_map": {"model.norm.weight": "shard.safetensors"}}"#;
    fs::write(directory.path().join("model.safetensors.index.json"), index).unwrap();
    let fixture = ResolverFixture::with_checkpoint(directory.path());
    fixture.resolve_model("acme/tiny").unwrap();
    fixture.delete_listing();
    assert!(fixture.is_cached("acme/tiny:F16"));
    let path = fixture.resolve_with_hub("acme/tiny:F16", &fixture.mock.create_offline_hub()).unwrap();
    assert_eq!(fs::read(path).unwrap(), convert_to_bytes(directory.path(), "F16"));
}

#[test]
fn unsupported_conversion_fails_before_weight_download() {
    let fixture = ResolverFixture::with_checkpoint(&get_fixture_directory("llama3"));
    assert_input_error!(fixture.resolve_model("acme/tiny:Q9"), ResolveError::Quantization(_));
    fixture.mock.add_file(&fixture.repo, "config.json", r#"{"model_type": "bert"}"#);
    assert_input_error!(
        fixture.resolve_model("acme/tiny"),
        ResolveError::File(FileError::Unsupported { reason, .. }) if reason.contains("bert")
    );
    assert_eq!(fixture.list_cached_files(), ["config.json"]);
}

#[test]
fn checkpoint_without_tokenizer_fails_before_weight_download() {
    let directory = copy_fixture("llama3");
    fs::remove_file(directory.path().join("tokenizer.json")).unwrap();
    let fixture = ResolverFixture::with_checkpoint(directory.path());
    assert_input_error!(
        fixture.resolve_model("acme/tiny"),
        ResolveError::NoModel { missing, .. } if missing.contains("tokenizer.json")
    );
    assert_eq!(fixture.list_cached_files(), ["config.json"]);
}

#[test]
fn modified_checkpoint_replaces_stale_conversion() {
    let (fixture, directory) = (ResolverFixture::with_files(&[]), copy_fixture("llama3"));
    let spec = format!("{}:F32", directory.path().display());
    let stale_path = fixture.resolve_model(&spec).unwrap();
    fixture.assert_cached(&spec, &stale_path);
    let entry_directory = stale_path.parent().unwrap();
    fs::write(entry_directory.join("incomplete"), "partial output").unwrap();

    // Change one weight, but preserve the file size and modification time.
    let weights = directory.path().join("model.safetensors");
    let (mut bytes, modified_time) =
        (fs::read(&weights).unwrap(), weights.metadata().unwrap().modified().unwrap());
    *bytes.last_mut().unwrap() ^= 0x80;
    fs::write(&weights, &bytes).unwrap();
    fs::File::options().write(true).open(&weights).unwrap().set_modified(modified_time).unwrap();
    assert_eq!(
        fs::read(fixture.resolve_model(&spec).unwrap()).unwrap(),
        convert_to_bytes(directory.path(), "F32")
    );
    assert_eq!((list_file_names(entry_directory).len(), stale_path.exists()), (2, false));

    fs::write(&weights, &bytes[..1000]).unwrap();
    assert_input_error!(
        fixture.resolve_model(&spec),
        ResolveError::Model(ModelError::File(FileError::Corrupted { .. }))
    );
    assert_eq!((list_file_names(entry_directory).len(), fixture.conversion_count.into_inner()), (2, 2));
}

#[test]
fn invalid_local_spec_fails_without_hub_request() {
    let (fixture, directory) = (ResolverFixture::with_files(&[]), TempDir::new().unwrap());
    for spec in ["./x.gguf", "x.gguf", "weights/x.gguf", "src/x", "../x", "/no/x:Q8_0", "a/b/c", r"C:\x.gguf"]
    {
        assert_input_error!(fixture.resolve_model(spec), ResolveError::PathNotFound(_));
    }
    assert_input_error!(
        fixture.resolve_model("smollm"),
        ResolveError::UnknownModel { presets, .. } if presets[0] == "smollm2-135m"
    );
    assert_input_error!(fixture.resolve_model(directory.path()), ResolveError::NoModel { .. });
    let weights_path = get_fixture_directory("llama3").join("model.safetensors");
    assert_input_error!(fixture.resolve_model(weights_path), ResolveError::CheckpointFile(_));
    let path = directory.path().join("m:1-Q5_0.gguf");
    fs::write(&path, "").unwrap();
    let tagged_path = format!("{}:Q8_0", path.display());
    assert_input_error!(fixture.resolve_model(tagged_path), ResolveError::QuantizationOnFile(_));
    assert!(fixture.mock.take_requests().is_empty());
}

#[test]
fn local_file_or_directory_resolves_without_hub_request() {
    let (fixture, directory) = (ResolverFixture::with_files(&[]), TempDir::new().unwrap());
    let path = directory.path().join("m:1-Q5_0.gguf");
    fs::write(&path, "").unwrap();
    assert_eq!(fixture.resolve_model(&path).unwrap(), path);
    assert_eq!(fixture.resolve_model(directory.path()).unwrap(), path);
    assert!(fixture.mock.take_requests().is_empty());
}

#[test]
fn preset_parses_to_its_repository() {
    let origin = ModelOrigin::Hub(Repo::model("HuggingFaceTB/SmolLM2-135M-Instruct"));
    assert_eq!(ModelSource::parse("SmolLM2-135M:Q4_0").unwrap(), ModelSource { origin, tag: Some("Q4_0") });
}
