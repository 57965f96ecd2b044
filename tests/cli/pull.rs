//! `rrmaj pull` and `rrmaj models`.

use std::path::Path;

use serde_json::json;

use crate::support::{Sandbox, assert_contains_all, assert_success, get_fixture_path};

#[test]
fn pull_caches_converted_checkpoint() {
    let sandbox = Sandbox::new();
    let pull_checkpoint =
        || assert_success(sandbox.build_command("pull").arg(get_fixture_path("families/llama3")));
    let (first, second) = (pull_checkpoint(), pull_checkpoint());
    assert!(Path::new(first.stdout.trim()).starts_with(sandbox.get_path("cache")), "{}", first.stdout);
    assert_eq!(second.stdout, first.stdout);
    // Only a conversion prints progress.
    assert_ne!(first.stderr, "");
    assert_eq!(second.stderr, "");
}

#[test]
fn pull_rejects_model_with_missing_tensor() {
    let sandbox = Sandbox::new();
    let mut model = std::fs::read(sandbox.get_path("tiny.gguf")).unwrap();
    let offset = model.windows(11).position(|bytes| bytes == b"output_norm").unwrap();
    model[offset] = b'X';
    sandbox.write_file("renamed.gguf", model);
    sandbox.assert_input_error("pull renamed.gguf", &["output_norm"]);
}

#[test]
fn offline_pull_of_uncached_embedder_names_download_command() {
    Sandbox::new().assert_input_error("pull embedder", &["all-MiniLM-L6-v2", "rrmaj pull embedder"]);
}

#[test]
fn models_lists_embedder() {
    assert_contains_all(&Sandbox::new().run_command("models").stdout, &["\nembedder "]);
}

/// Installs `tiny.gguf` as Ollama's `tiny:1b`, and a file that is no model as `broken:latest`.
fn install_ollama_models(sandbox: &Sandbox) {
    let weights = std::fs::read(sandbox.get_path("tiny.gguf")).unwrap();
    for (name, hash, content) in
        [("tiny/1b", "a".repeat(64), &weights[..]), ("broken/latest", "b".repeat(64), b"text")]
    {
        let layer =
            json!({"mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{hash}")});
        let manifest = json!({"layers": [layer]}).to_string();
        sandbox.write_file(&format!("ollama/manifests/registry.ollama.ai/library/{name}"), manifest);
        sandbox.write_file(&format!("ollama/blobs/sha256-{hash}"), content);
    }
}

#[test]
fn models_lists_ollama_models() {
    let sandbox = Sandbox::new();
    install_ollama_models(&sandbox);
    let output = assert_success(sandbox.build_command("models").env("OLLAMA_MODELS", "ollama")).stdout;
    let find_row = |name| output.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(find_row("tiny:1b ").ends_with("Ollama"), "{output}");
    assert_contains_all(find_row("broken:latest "), &["unsupported: it is not a GGUF file"]);
}

#[test]
fn run_of_a_file_resumes_with_its_copy_in_ollama() {
    let sandbox = Sandbox::new();
    install_ollama_models(&sandbox);
    sandbox.write_file(
        "data.jsonl",
        "{\"question\": \"1+1?\", \"answer\": 2}\n{\"question\": \"1+2?\", \"answer\": 3}\n",
    );
    let [first, second] = ["-m tiny.gguf --limit 1", "-m tiny:1b"].map(|flags| {
        let arguments = format!("sweep {flags} --data data.jsonl --shots 0 --max-tokens 4 -M 1 -o run");
        assert_success(sandbox.build_command(&arguments).env("OLLAMA_MODELS", "ollama"));
        sandbox.read_records("run")
    });
    assert_eq!(second.len(), 2 * first.len());
    assert!(first.iter().all(|(key, record)| second[key] == *record));
}

#[test]
fn directory_shadows_preset_only_if_it_contains_a_model() {
    let sandbox = Sandbox::new();
    sandbox.write_file("qwen2.5-32b/run.json", "{}");
    sandbox.assert_input_error("pull qwen2.5-32b", &["Qwen2.5-32B-Instruct-GGUF"]);
    sandbox.write_file("qwen2.5-32b/own.gguf", std::fs::read(sandbox.get_path("tiny.gguf")).unwrap());
    assert_contains_all(&sandbox.run_command("pull qwen2.5-32b").stdout, &["own.gguf"]);
}
