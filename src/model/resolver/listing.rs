//! Describes the presets and the models of other applications, for `rrmaj models`.

use std::path::Path;

use rayon::prelude::*;

use super::installed::{Application, InstalledModel};
use super::{ModelResolver, validate_header};
use crate::gguf::{CHAT_TEMPLATE_KEY, FileError, Gguf};
use crate::hub::Hub;
use crate::model::presets::{Preset, list_presets};

#[derive(Debug, PartialEq)]
pub struct ListedModel {
    /// Selects this model.
    pub spec: String,
    pub application: Application,
    /// The size of the weights in bytes, or the reason why the model cannot run.
    pub weight_bytes: Result<u64, String>,
}

pub struct ModelListing {
    /// Each preset, and whether it needs no download.
    pub presets: Vec<(Preset, bool)>,
    /// The models of Ollama and LM Studio.
    pub installed: Vec<ListedModel>,
}

/// Reads the header of each installed model, but builds no vocabulary.
pub fn list_models(hub: &Hub) -> ModelListing {
    let resolver = ModelResolver::from_env(hub);
    let presets = list_presets().into_iter().map(|preset| {
        let is_cached = resolver.is_cached(&preset.name);
        (preset, is_cached)
    });
    ModelListing { presets: presets.collect(), installed: resolver.list_installed_models() }
}

impl ModelResolver<'_> {
    pub(super) fn list_installed_models(&self) -> Vec<ListedModel> {
        let describe_model = |model: &InstalledModel| {
            let spec = model.format_spec();
            let is_selected =
                matches!(self.find_installed_model(&spec), Ok(Some(found)) if std::ptr::eq(found, model));
            ListedModel {
                spec: if is_selected { spec } else { model.format_qualified_spec() },
                application: model.application,
                weight_bytes: model.path.clone().and_then(|path| {
                    inspect_file(&path).map_err(|error| match error {
                        FileError::Unsupported { reason, .. } | FileError::Corrupted { reason, .. } => reason,
                        error => error.to_string(),
                    })
                }),
            }
        };
        self.get_installed_models().models.par_iter().map(describe_model).collect()
    }
}

fn inspect_file(path: &Path) -> Result<u64, FileError> {
    let gguf = Gguf::open(path)?;
    validate_header(&gguf)?;
    gguf.get_string(CHAT_TEMPLATE_KEY)?
        .ok_or_else(|| FileError::unsupported(path, "it has no chat template"))?;
    Ok(gguf.total_tensor_bytes())
}
