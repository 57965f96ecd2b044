//! The models of Ollama and LM Studio.

use serde_json::{Value, json};

use super::*;
use crate::gguf::test_support::GgufBuilder;
use crate::util::fs::create_parent_directory;

const LIBRARY: &str = "manifests/registry.ollama.ai/library";

impl ResolverFixture {
    fn write_home_file(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.home_directory.path().join(path);
        create_parent_directory(&path).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Returns the blob's digest.
    fn add_ollama_blob(&self, content: impl AsRef<[u8]>) -> String {
        let hash = format!("{:064x}", xxhash_rust::xxh3::xxh3_128(content.as_ref()));
        self.write_home_file(&format!(".ollama/models/blobs/sha256-{hash}"), content);
        format!("sha256:{hash}")
    }

    /// `layers` are (kind, content) pairs.
    fn build_manifest(&self, layers: &[(&str, &[u8])]) -> Value {
        let build_layer = |(kind, content): &(&str, &[u8])| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": self.add_ollama_blob(content)});
        json!({"schemaVersion": 2, "layers": Vec::from_iter(layers.iter().map(build_layer))})
    }

    fn add_ollama_manifest(&self, path: &str, manifest: Value) {
        self.write_home_file(&format!(".ollama/models/{path}"), manifest.to_string());
    }

    fn add_ollama_model(&self, path: &str, weights: impl AsRef<[u8]>) {
        self.add_ollama_manifest(
            path,
            self.build_manifest(&[("projector", b"encoder"), ("model", weights.as_ref())]),
        );
    }

    /// The content of each file is its path.
    fn add_lm_studio_files(&self, repo: &str, paths: &[&str]) {
        for path in paths {
            self.write_home_file(&format!(".lmstudio/models/{repo}/{path}"), path);
        }
    }

    /// Asserts that each spec resolves, without a request, to a file with the expected content.
    #[track_caller]
    fn assert_installed(&self, cases: &[(&str, &str)]) {
        for (spec, expected) in cases {
            assert_eq!(fs::read_to_string(self.resolve_model(spec).unwrap()).unwrap(), *expected, "{spec}");
            assert!(self.is_cached(spec), "{spec}");
        }
        assert!(self.mock.take_requests().is_empty());
    }
}

#[test]
fn ollama_model_is_found_by_each_of_its_names() {
    let fixture = ResolverFixture::with_files(&[]);
    fixture.add_ollama_model(&format!("{LIBRARY}/small3.1/30b"), "tagged");
    fixture.add_ollama_model(&format!("{LIBRARY}/small3.1/latest"), "default");
    fixture.add_ollama_model("manifests/registry.ollama.ai/someone/tuned/latest", "user");
    fixture.add_ollama_model("manifests/hf.co/acme/tiny/Q6_K", "hub");
    fixture.add_ollama_model("manifests-v2/registry.test%3A5000/team/own/v1", "private");
    fixture.assert_installed(&[
        ("small3.1:30b", "tagged"),
        ("Small3.1:30B", "tagged"),
        ("library/small3.1:30b", "tagged"),
        ("ollama.com/library/small3.1:30b", "tagged"),
        ("ollama://small3.1:30b", "tagged"),
        ("small3.1", "default"),
        ("small3.1:latest", "default"),
        ("someone/tuned", "user"),
        ("hf.co/acme/tiny:q6_k", "hub"),
        ("acme/tiny:Q6_K", "hub"),
        ("registry.test:5000/team/own:v1", "private"),
    ]);
    for spec in ["small3.1:8b", "tuned", "lmstudio://small3.1", "ollama://acme/missing"] {
        assert_input_error!(
            fixture.resolve_model(spec),
            ResolveError::UnknownModel { installed, .. } if installed.contains(&"small3.1:30b".into())
        );
    }
    assert_input_error!(
        fixture.resolve_model("hf.co/someone/tuned"),
        ResolveError::Hub(HubError::RepoNotFound { .. })
    );
}

#[test]
fn manifest_list_selects_the_gguf_child_that_was_pulled() {
    let fixture = ResolverFixture::with_files(&[]);
    let build_child = |runner: &str, kind: &str| {
        let manifest = fixture.build_manifest(&[(kind, runner.as_bytes())]);
        json!({"runner": runner, "digest": fixture.add_ollama_blob(manifest.to_string())})
    };
    let missing_child = json!({"runner": "ggml", "digest": format!("sha256:{}", "0".repeat(64))});
    let children = [build_child("mlx", "tensor"), missing_child, build_child("llamacpp", "model")];
    fixture.add_ollama_manifest("manifests-v2/ollama.com/library/new/1b", json!({"manifests": children}));
    fixture.add_ollama_model(&format!("{LIBRARY}/new/1b"), "stale");
    let children = [build_child("llamacpp", "model"), build_child("ggml", "model")];
    fixture
        .add_ollama_manifest("manifests-v2/ollama.com/library/migrated/1b", json!({"manifests": children}));
    fixture.assert_installed(&[("new:1b", "llamacpp"), ("migrated:1b", "ggml")]);
}

#[test]
fn unusable_ollama_model_is_rejected_with_its_cause() {
    let fixture = ResolverFixture::with_files(&[]);
    let with_digest = |digest: &str| json!({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]});
    for (manifest, expected) in [
        (fixture.build_manifest(&[("model", b"a"), ("adapter", b"b")]), "LoRA"),
        (fixture.build_manifest(&[("model", b"a"), ("model", b"b")]), "several blobs"),
        (fixture.build_manifest(&[("tensor", b"a")]), "MLX"),
        (json!({"layers": null}), "cloud"),
        (json!({"layers": 3}), "manifest is invalid"),
        (with_digest("sha256:../../manifests"), "invalid digest"),
        (with_digest(&format!("sha256:{}", "0".repeat(64))), "blob sha256-000"),
    ] {
        fixture.add_ollama_manifest(&format!("{LIBRARY}/broken/latest"), manifest);
        assert_input_error!(
            fixture.resolve_model("broken"),
            ResolveError::UnusableModel { reason, .. } if reason.contains(expected)
        );
    }
}

#[test]
fn lm_studio_model_is_found_by_repository_or_file_name() {
    let fixture = ResolverFixture::with_files(&[]);
    let parts = ["Q8_0/Big-Q8_0-00001-of-00002.gguf", "Q8_0/Big-Q8_0-00002-of-00002.gguf"];
    fixture.add_lm_studio_files(
        "acme/Big-GGUF",
        &[parts[0], parts[1], "mmproj-Big-F16.gguf", "._Big-Q4_0.gguf"],
    );
    fixture.add_lm_studio_files("acme/Two-GGUF", &["Two-Q4_K_M.gguf", "Two-Q6_K.gguf"]);
    fixture.assert_installed(&[
        ("big", parts[0]),
        ("Big-GGUF", parts[0]),
        ("Big-Q8_0", parts[0]),
        ("lmstudio://acme/Big-GGUF", parts[0]),
        ("two:q6_k", "Two-Q6_K.gguf"),
        ("two@q6_k", "Two-Q6_K.gguf"),
        ("acme/Two-GGUF", "Two-Q4_K_M.gguf"),
    ]);
    fixture.add_ollama_model(&format!("{LIBRARY}/two/latest"), "other");
    let expected =
        ["lmstudio://acme/Two-GGUF:Q4_K_M", "lmstudio://acme/Two-GGUF:Q6_K", "ollama://two:latest"];
    assert_input_error!(
        fixture.resolve_model("two"),
        ResolveError::AmbiguousName { candidates, .. } if candidates == &expected
    );
    fixture.assert_installed(&[(expected[1], "Two-Q6_K.gguf"), (expected[2], "other")]);
}

#[test]
fn lm_studio_directories_follow_its_pointer_and_settings() {
    let fixture = ResolverFixture::with_files(&[]);
    let home = fixture.home_directory.path();
    fixture.write_home_file(".lmstudio-home-pointer", format!("{}\n", home.join("moved").display()));
    fixture.write_home_file(
        "moved/settings.json",
        json!({"downloadsFolder": home.join("big disk")}).to_string(),
    );
    fixture.write_home_file("big disk/acme/custom/m.gguf", "custom");
    fixture.write_home_file(".cache/lm-studio/settings.json", "{");
    fixture.write_home_file(".cache/lm-studio/models/acme/old/m.gguf", "old");
    fixture.assert_installed(&[("custom", "custom"), ("old", "old")]);
    assert_input_error!(
        fixture.resolve_model("missing"),
        ResolveError::UnknownModel { problems, .. } if problems.len() == 1 && problems[0].contains("settings.json")
    );
}

#[test]
fn repository_uses_only_a_copy_of_the_file_that_it_selects() {
    let fixture = ResolverFixture::with_files(&["m-Q8_0.gguf", "m-Q6_K.gguf"]);
    fixture.add_lm_studio_files("acme/tiny", &["m-Q6_K.gguf"]);
    assert!(fixture.resolve_model("acme/tiny").unwrap().starts_with(fixture.mock.cache.path()));
    fixture.add_lm_studio_files("acme/tiny", &["m-Q8_0.gguf"]);
    assert!(fixture.resolve_model("acme/tiny").unwrap().starts_with(fixture.mock.cache.path()));
    fs::remove_dir_all(fixture.mock.cache.path()).unwrap();
    assert!(fixture.resolve_model("acme/tiny").unwrap().ends_with("acme/tiny/m-Q8_0.gguf"));
}

#[test]
fn preset_and_path_shadow_installed_models() {
    let fixture = ResolverFixture::with_files(&[]);
    for name in ["phi4-mini", "src"] {
        fixture.add_ollama_model(&format!("{LIBRARY}/{name}/latest"), name);
    }
    fixture.add_lm_studio_files("acme/Qwen3-4B-GGUF", &["other-Q4_K_M.gguf"]);
    fixture.add_lm_studio_files("Qwen/Qwen3-4B-GGUF", &["copy-Q4_K_M.gguf"]);
    fixture.assert_installed(&[
        ("qwen3-4b", "copy-Q4_K_M.gguf"),
        ("ollama://phi4-mini", "phi4-mini"),
        ("ollama://src", "src"),
    ]);
    assert_input_error!(fixture.resolve_model("phi4-mini"), ResolveError::Hub(HubError::RepoNotFound { .. }));
    assert_input_error!(fixture.resolve_model("src"), ResolveError::NoModel { .. });
}

#[test]
fn listing_gives_a_working_spec_and_marks_unsupported_models() {
    let (fixture, directory) = (ResolverFixture::with_files(&[]), get_fixture_directory("llama3"));
    let architecture = candle_core::quantized::gguf_file::Value::String("bert".into());
    let embedder = GgufBuilder::default().with_metadata("general.architecture", architecture);
    fixture.add_ollama_model(&format!("{LIBRARY}/embed/latest"), embedder.to_bytes());
    fixture.add_ollama_model(
        &format!("{LIBRARY}/phi4-mini/3.8b"),
        fs::read(directory.join("model.gguf")).unwrap(),
    );
    fixture.add_ollama_model(&format!("{LIBRARY}/llamacpp/{}", "a".repeat(64)), "hidden");
    let models = fixture.create_resolver(&fixture.mock.create_offline_hub()).list_installed_models();
    assert_eq!(
        Vec::from_iter(models.iter().map(|model| &model.spec)),
        ["embed:latest", "ollama://phi4-mini:3.8b"]
    );
    assert!(models[0].weight_bytes.as_ref().is_err_and(|reason| reason.contains("bert")), "{models:?}");
    assert_eq!(
        models[1].weight_bytes,
        Ok(crate::gguf::test_support::open_fixture(&directory).total_tensor_bytes())
    );
}
