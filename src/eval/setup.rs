//! Validated settings with their models resolved and their prompt builder ready.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use super::chat::Conversation;
use super::engine_loader::DeviceIdentity;
use super::model_registry::ModelRegistry;
use crate::config::{Machine, Member, Settings};
use crate::engine::ModelId;
use crate::error::Error;
use crate::hub::Hub;
use crate::model::embedder::Embedder;
use crate::prompt::{PromptBuilder, PromptStyle};
use crate::remote::RemoteError;
use crate::scoring::{Question, generate_planted_answer};
use crate::store::{AgentRecord, RunIdentity};
use crate::tokenizer::Token;
use crate::util::{Progress, derive_question_seed, quote_external};

/// Everything apart from the grid and the question that determines the generated tokens.
pub struct EvalSetup {
    pub(crate) settings: Settings,
    pub(crate) models: Arc<ModelRegistry>,
    /// By agent index.
    pub(crate) agents: Vec<AgentRecord>,
    pub(crate) corrupt_model: Option<ModelId>,
    pub(crate) verifier: Option<ModelId>,
    /// One warning for each model that cannot honour a requested `thinking`.
    pub(super) thinking_warnings: Vec<String>,
    pub(super) prompt_builder: PromptBuilder,
    /// Set for a chat, whose messages surround the question.
    pub(super) conversation: Option<Conversation>,
    /// Loaded on first use.
    pub(super) embedder: Arc<OnceLock<Embedder>>,
    pub(super) few_shot_prefixes: Mutex<FewShotPrefixCache>,
    /// For downloads after construction, such as that of the embedding model.
    pub(crate) hub: Hub,
    /// Reports those downloads.
    pub(crate) progress: Arc<dyn Progress>,
}

/// The tokens that all prompts for one model and prompt name start with.
type FewShotPrefixCache = HashMap<(ModelId, &'static str), Arc<[Token]>>;

impl EvalSetup {
    /// Validates `settings`, then resolves their models, downloading and converting them as needed.
    pub fn new(
        settings: Settings,
        machine: Machine,
        progress: impl Progress + 'static,
    ) -> Result<Self, Error> {
        settings.validate()?;
        let prompt_builder = PromptBuilder::new(settings.prompt.clone(), settings.shots)?;
        let hub = machine.create_hub();

        let specs = settings.list_model_specs();
        if machine.offline
            && let Some(&server) = specs.iter().find(|&&spec| settings.team.servers.contains_key(spec))
        {
            return Err(RemoteError::Offline { server: server.into() }.into());
        }
        let mut models = ModelRegistry::resolve_models(&specs, &settings, machine.device, &hub, &progress)?;

        for (member, spec) in settings.team.members.iter().zip(specs) {
            if let Some(device) = member.device {
                models.assign_device(models.get_id(spec), device)?;
            }
        }
        Ok(Self::from_models(settings, prompt_builder, Arc::new(models), hub, Arc::new(progress)))
    }

    /// The setup of other `settings` with [the same models](Settings::has_same_models), which are not opened again.
    pub(crate) fn share_models(&self, settings: Settings) -> Result<Self, Error> {
        assert!(self.settings.has_same_models(&settings));
        settings.validate()?;
        let prompt_builder = PromptBuilder::new(settings.prompt.clone(), settings.shots)?;
        Ok(self.derive_setup(settings, prompt_builder))
    }

    /// The setup of one chat, whose validated `settings` have the same models.
    pub(super) fn derive_for_chat(&self, settings: Settings, conversation: Conversation) -> Self {
        static PLAIN_BUILDER: LazyLock<PromptBuilder> = LazyLock::new(|| {
            PromptBuilder::new(PromptStyle::Template("{{ question }}".into()), None)
                .expect("the template is valid")
        });
        Self { conversation: Some(conversation), ..self.derive_setup(settings, PLAIN_BUILDER.clone()) }
    }

    /// Shares the models and the embedder of `self`.
    fn derive_setup(&self, settings: Settings, prompt_builder: PromptBuilder) -> Self {
        let (models, progress) = (Arc::clone(&self.models), Arc::clone(&self.progress));
        Self {
            embedder: Arc::clone(&self.embedder),
            ..Self::from_models(settings, prompt_builder, models, self.hub.clone(), progress)
        }
    }

    fn from_models(
        mut settings: Settings,
        prompt_builder: PromptBuilder,
        models: Arc<ModelRegistry>,
        hub: Hub,
        progress: Arc<dyn Progress>,
    ) -> Self {
        let create_agent = |(member, spec): (&Member, &str)| AgentRecord {
            model: models.get_id(spec),
            context: member.context.clone(),
            corrupt: member.corrupt,
        };
        let agents =
            Vec::from_iter(settings.team.members.iter().zip(settings.list_agent_models()).map(create_agent));
        let [corrupt_model, verifier] = [&settings.corrupt_model, &settings.verifier]
            .map(|spec| spec.as_ref().map(|spec| models.get_id(spec)));
        let speakers = BTreeSet::from_iter(agents.iter().map(|agent| agent.model).chain(corrupt_model));
        let thinking_warnings = resolve_thinking(&mut settings.thinking, &models, &speakers);
        Self {
            settings,
            models,
            agents,
            corrupt_model,
            verifier,
            thinking_warnings,
            prompt_builder,
            conversation: None,
            embedder: Arc::default(),
            few_shot_prefixes: Mutex::default(),
            hub,
            progress,
        }
    }

    /// The settings that a run directory records, and that a resume must match.
    /// This reads every local model file in full, to hash it.
    pub(super) fn compute_identity(&self, devices: DeviceIdentity) -> Result<RunIdentity, Error> {
        let &Settings { order, thinking, sampling, max_tokens, seed, .. } = &self.settings;
        Ok(RunIdentity {
            models: self.models.compute_fingerprints()?,
            team: self.agents.clone(),
            corrupt_model: self.corrupt_model,
            verifier: self.verifier,
            order: order.name().into(),
            prompt: self.prompt_builder.template_source().map(str::to_owned),
            shots: self.prompt_builder.shot_count(),
            thinking,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            max_tokens,
            seed,
            device: devices.kinds,
            gpu_fingerprint: devices.gpu_fingerprint,
        })
    }

    /// If `question` has a gold answer but no planted answer, derives one from the seed and the question's id.
    pub(super) fn assign_planted_answer(&self, question: &mut Question) {
        if question.planted.is_none() {
            question.planted =
                generate_planted_answer(question, derive_question_seed(self.settings.seed, &question.id));
        }
    }
}

/// Unsets `thinking` if none of `speakers` supports it, so that it is not recorded as on. Returns a warning for
/// each of them that ignores it.
fn resolve_thinking(
    thinking: &mut bool,
    models: &ModelRegistry,
    speakers: &BTreeSet<ModelId>,
) -> Vec<String> {
    let unsupported =
        speakers.iter().filter(|&&model| *thinking && !models.get_tokenizer(model).supports_thinking());
    let warnings = Vec::from_iter(unsupported.map(|&model| {
        let name = quote_external(models.get_name(model));
        format!("`thinking` has no effect on {name}, whose chat template has no thinking mode")
    }));
    *thinking &= warnings.len() < speakers.len();
    warnings
}
