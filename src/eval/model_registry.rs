//! The distinct models of a team: local files and remote servers, indexed by [`ModelId`].

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::backend::{Device, DeviceMemory, Host};
use crate::config::Settings;
use crate::engine::ModelId;
use crate::error::Error;
use crate::hub::Hub;
use crate::model::{ModelFile, resolver};
use crate::remote::{RemoteError, RemoteModelSpec};
use crate::store::Fingerprint;
use crate::tokenizer::{Tokenizer, TokenizerError};
use crate::util::{Progress, quote_external};

/// Local models have the ids `0..files.len()`, and remote models follow. No weights are loaded yet.
#[derive(Default)]
pub struct ModelRegistry {
    pub files: Vec<ModelFile>,
    /// Per element of `files`, the device that the team file assigns to it, if any.
    pub devices: Vec<Option<Device>>,
    pub remote_specs: Vec<RemoteModelSpec>,
    /// Per model id, the name that a run directory records.
    names: Vec<String>,
    /// By spec or server name. Specs that resolve to the same file share an id.
    ids: HashMap<String, ModelId>,
    fingerprints: OnceLock<Vec<Fingerprint>>,
}

impl ModelRegistry {
    /// Resolves `specs`, downloading and converting models as needed. A spec that names one of the team's
    /// servers is a remote model. Within each group, ids follow the order of first appearance. `device` is
    /// that of the agents without their own.
    pub(super) fn resolve_models(
        specs: &[&str],
        settings: &Settings,
        device: Device,
        hub: &Hub,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let servers = &settings.team.servers;
        let (server_names, local_specs): (Vec<&str>, Vec<&str>) =
            specs.iter().partition(|&&spec| servers.contains_key(spec));
        let mut registry = Self::default();
        let mut ids_by_path = HashMap::<PathBuf, ModelId>::new();
        // The memory of a GPU is checked only after the download, because a model may span several.
        let get_available_memory = || {
            let member_devices = settings.team.members.iter().filter_map(|member| member.device);
            let is_on_cpu =
                member_devices.chain([device]).all(|device| matches!(device.resolve(), Ok(Device::Cpu)));
            Some(Host.get_memory_info().ok().filter(|_| is_on_cpu)?.available_bytes as u64)
        };
        let paths = resolver::resolve_models(&local_specs, hub, get_available_memory, progress)?;
        for (spec, path) in local_specs.into_iter().zip(paths) {
            let canonical_path = path.canonicalize().unwrap_or_else(|_| path.clone());
            let next_id = registry.names.len();
            let id = *ids_by_path.entry(canonical_path).or_insert(next_id);
            if id == next_id {
                let file = ModelFile::open(&path)?;
                if file.tokenizer.ignores_user_message() {
                    let reason = "it does not render the user's message".into();
                    return Err(TokenizerError::Template { path, reason }.into());
                }
                registry.files.push(file);
                registry.devices.push(None);
                registry.names.push(get_recorded_name(spec));
            }
            registry.ids.insert(spec.into(), id);
        }
        for name in server_names {
            let next_id = registry.names.len();
            if *registry.ids.entry(name.into()).or_insert(next_id) == next_id {
                let server = &servers[name];
                registry.remote_specs.push(RemoteModelSpec::new(next_id, name, server, hub, progress)?);
                registry.names.push(get_recorded_name(&server.model));
            }
        }
        Ok(registry)
    }

    /// Assigns `model` to `device`. Fails if `model` is remote or already assigned to another device.
    pub(super) fn assign_device(&mut self, model: ModelId, device: Device) -> Result<(), Error> {
        let name = quote_external(&self.names[model]);
        let Some(slot) = self.devices.get_mut(model) else {
            return Err(Error::Settings(format!("{name} runs on a server; drop its `agent.device`")));
        };
        let assigned = *slot.get_or_insert(device);
        Error::ensure(assigned == device, || {
            format!(
                "the team assigns {name} to both {assigned} and {device}; a model is loaded once, so give it one \
                 device"
            )
        })
    }

    /// The id of `spec`, which must be one of those passed to [`Self::resolve_models`].
    pub(super) fn get_id(&self, spec: &str) -> ModelId {
        self.ids[spec]
    }

    pub fn get_name(&self, model: ModelId) -> &str {
        &self.names[model]
    }

    pub fn get_tokenizer(&self, model: ModelId) -> &Tokenizer {
        self.find_remote_spec(model).map_or_else(|| &self.files[model].tokenizer, |spec| &spec.tokenizer)
    }

    /// In tokens. For a remote model this is only an upper bound; the server checks it when a run starts.
    pub fn get_context_length(&self, model: ModelId) -> usize {
        self.files.get(model).map_or(RemoteModelSpec::MAX_CONTEXT_TOKENS, |file| file.config.context_length)
    }

    /// Returns an error that names `required_by` if any of `models` is remote, since servers give no logits.
    pub fn require_logits(
        &self,
        models: impl IntoIterator<Item = ModelId>,
        required_by: &str,
    ) -> Result<(), Error> {
        let Some(spec) = models.into_iter().find_map(|model| self.find_remote_spec(model)) else {
            return Ok(());
        };
        Err(RemoteError::NoLogits { server: spec.name.clone(), required_by: required_by.into() }.into())
    }

    /// The name and content hash of each model, by id. The first call reads every local file in full.
    pub(super) fn compute_fingerprints(&self) -> Result<Vec<Fingerprint>, Error> {
        if let Some(fingerprints) = self.fingerprints.get() {
            return Ok(fingerprints.clone());
        }
        let local_hashes = self.files.iter().map(|file| file.gguf.compute_content_hash());
        let hashes = local_hashes.chain(self.remote_specs.iter().map(|spec| Ok(spec.hash.clone())));
        let fingerprints = hashes
            .zip(&self.names)
            .map(|(hash, name)| Ok(Fingerprint { name: name.clone(), hash: hash? }))
            .collect::<Result<_, Error>>()?;
        Ok(self.fingerprints.get_or_init(|| fingerprints).clone())
    }

    fn find_remote_spec(&self, model: ModelId) -> Option<&RemoteModelSpec> {
        self.remote_specs.iter().find(|spec| spec.model_id == model)
    }
}

/// Reduces a local path to its last component, because run directories get published.
fn get_recorded_name(spec: &str) -> String {
    let path = Path::new(spec);
    let is_local = path.is_absolute() || spec.starts_with(['.', '~']) || resolver::is_local_path(spec);
    path.file_name().filter(|_| is_local).map_or(spec.into(), |name| name.to_string_lossy().into_owned())
}
