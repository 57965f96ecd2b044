//! Reads Ollama's store: a manifest at `HOST/NAMESPACE/MODEL/TAG` names the blobs of each model by their digests.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Application, InstalledModel, format_hub_name, list_files};
use crate::util::fs::{MAX_CONFIG_BYTES, read_file};

/// In order of precedence.
const MANIFEST_DIRECTORIES: [&str; 2] = ["manifests-v2", "manifests"];
const PUBLIC_HOSTS: [&str; 2] = ["registry.ollama.ai", "ollama.com"];
const HUB_HOSTS: [&str; 2] = ["hf.co", "huggingface.co"];
pub(super) const SERVICE_DIRECTORY: &str = "/usr/share/ollama/.ollama/models";
/// The runners whose weights are GGUF files. When Ollama migrates a model, it keeps the `ggml` file beside the new one,
/// so preferring it keeps a run resumable.
const GGUF_RUNNERS: [&str; 2] = ["ggml", "llamacpp"];
const SHA256_DIGITS: usize = 64;

/// A model's manifest, a list of manifests, or an entry of such a list, which may be only a `digest`.
#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
    #[serde(default)]
    manifests: Vec<Manifest>,
    runner: Option<String>,
    digest: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

pub(super) fn list_models(store: &Path) -> Vec<InstalledModel> {
    let mut models = Vec::new();
    for directory in MANIFEST_DIRECTORIES.map(|name| store.join(name)) {
        for path in list_files(&directory, 4) {
            let [host, namespace, model, tag] = Vec::from_iter(path.split('/'))[..] else { continue };
            // After a migration, such a tag only protects blobs from the garbage collector of an older Ollama.
            if GGUF_RUNNERS.contains(&model) && tag.len() == SHA256_DIGITS {
                continue;
            }
            models.push(InstalledModel {
                application: Application::Ollama,
                names: list_names(&host.replace("%3A", ":"), namespace, model),
                tag: tag.into(),
                path: read_manifest(&directory.join(&path))
                    .and_then(|manifest| find_weights(store, manifest)),
            });
        }
    }
    models
}

/// The first name is the one that `ollama list` prints.
fn list_names(host: &str, namespace: &str, model: &str) -> Vec<String> {
    let path = format!("{namespace}/{model}");
    if PUBLIC_HOSTS.contains(&host) {
        let full_names = PUBLIC_HOSTS.map(|host| format!("{host}/{path}"));
        (namespace == "library").then(|| model.into()).into_iter().chain([path]).chain(full_names).collect()
    } else if HUB_HOSTS.contains(&host) {
        vec![format!("{host}/{path}"), format_hub_name(&path)]
    } else {
        vec![format!("{host}/{path}")]
    }
}

fn read_manifest(path: &Path) -> Result<Manifest, String> {
    let bytes =
        read_file(path, MAX_CONFIG_BYTES).map_err(|error| format!("its manifest cannot be read: {error}"))?;
    serde_json::from_slice(&bytes).map_err(|error| format!("its manifest is invalid: {error}"))
}

/// On failure, returns the reason for `ResolveError::UnusableModel`.
fn find_weights(store: &Path, manifest: Manifest) -> Result<PathBuf, String> {
    let get_rank =
        |child: &Manifest| GGUF_RUNNERS.iter().position(|&runner| child.runner.as_deref() == Some(runner));
    let mut children =
        Vec::from_iter(manifest.manifests.into_iter().filter(|child| get_rank(child).is_some()));
    children.sort_by_key(get_rank);
    // Ollama pulls only the child for its own runner.
    let read_layers = |child: Manifest| {
        child.layers.or_else(|| read_manifest(&find_blob(store, &child.digest?).ok()?).ok()?.layers)
    };
    let layers = manifest.layers.or_else(|| children.into_iter().find_map(read_layers)).unwrap_or_default();
    let list_layers = |kind: &str| {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        Vec::from_iter(layers.iter().filter(|layer| layer.media_type == media_type))
    };
    match list_layers("model")[..] {
        [] => Err("it has no GGUF file, so it is an MLX or cloud model".into()),
        [_] if !list_layers("adapter").is_empty() => Err("it has a LoRA adapter".into()),
        [layer] => find_blob(store, &layer.digest),
        _ => Err("its weights are split into several blobs".into()),
    }
}

fn find_blob(store: &Path, digest: &str) -> Result<PathBuf, String> {
    let hash = digest.strip_prefix("sha256").and_then(|rest| rest.strip_prefix([':', '-']));
    let hash =
        hash.filter(|hash| hash.len() == SHA256_DIGITS && hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let name = format!("sha256-{}", hash.ok_or("its manifest has an invalid digest")?);
    let path = store.join("blobs").join(&name);
    path.metadata().map(|_| path).map_err(|error| format!("its blob {name} cannot be read: {error}"))
}
