//! The settings that determine the generated tokens, with their defaults, range checks and warnings.

use super::{Team, validate_team_size};
use crate::backend::{Device, Sampling};
use crate::error::Error;
use crate::model::presets::DEFAULT_MODEL;
use crate::prompt::PromptStyle;
use crate::protocol::Order;
use crate::util::format_count;

/// The team, its prompts and its sampling parameters. They are fixed for the lifetime of a run directory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The agents.
    pub team: Team,
    /// Assigned cyclically to the agents that name no model. If empty, those use the default model.
    pub models: Vec<String>,
    /// Replaces the model of every corrupt agent.
    pub corrupt_model: Option<String>,
    /// A model outside the team that checks each verdict, and escalates the ones that it rejects.
    pub verifier: Option<String>,
    /// The turn order after a trajectory's first agent.
    pub order: Order,
    /// The prompt text around each question.
    pub prompt: PromptStyle,
    /// The number of few-shot examples. The default depends on `prompt`.
    pub shots: Option<usize>,
    /// Enables thinking mode in the models whose chat template has one.
    pub thinking: bool,
    /// Temperature and top-p.
    pub sampling: Sampling,
    /// The maximum length of a trajectory, in tokens.
    pub max_tokens: usize,
    /// The root seed, from which every random choice derives.
    pub seed: u64,
}

/// Temperature 0.7, without nucleus sampling.
impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.7, top_p: 1.0 }
    }
}

impl Settings {
    pub(crate) const DEFAULT_MAX_TOKENS: usize = 1024;
    pub(crate) const DEFAULT_SEED: u64 = 0;

    /// The default settings for `team`, which the command line uses too.
    pub fn new(team: Team) -> Self {
        Self {
            team,
            models: Vec::new(),
            corrupt_model: None,
            verifier: None,
            order: Order::default(),
            prompt: PromptStyle::Brief,
            shots: None,
            thinking: false,
            sampling: Sampling::default(),
            max_tokens: Self::DEFAULT_MAX_TOKENS,
            seed: Self::DEFAULT_SEED,
        }
    }

    /// Warnings about likely omissions: agents that fall back to the default model while others name
    /// one, and servers that no agent uses.
    pub fn collect_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let unassigned_count = self.count_agents_without_model();
        if self.models.is_empty() && (1..self.team.members.len()).contains(&unassigned_count) {
            warnings.push(format!(
                "using {DEFAULT_MODEL} for {} without `agent.model`; set `models` to use another model",
                format_count(unassigned_count, "agent")
            ));
        }
        let agent_models = self.team.members.iter().filter_map(|member| member.model.as_ref());
        let used_models =
            Vec::from_iter(agent_models.chain(&self.models).chain(&self.corrupt_model).chain(&self.verifier));
        for name in self.team.servers.keys().filter(|name| !used_models.contains(name)) {
            warnings.push(format!("no agent uses the server {name:?}; give an agent `model = {name:?}`"));
        }
        warnings
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let Sampling { temperature, top_p } = self.sampling;
        validate_team_size(self.team.members.len())?;
        for device in self.team.members.iter().filter_map(|member| member.device) {
            device.resolve()?;
        }
        for (name, server) in &self.team.servers {
            server.validate().map_err(|kind| kind.for_server(name))?;
        }
        Error::ensure(temperature.is_finite() && temperature >= 0.0, || {
            format!("`temperature` must be finite and at least 0, got {temperature}")
        })?;
        Error::ensure(top_p > 0.0 && top_p <= 1.0, || {
            format!("`top_p` must be above 0 and at most 1, got {top_p}")
        })?;
        Error::ensure(self.max_tokens > 0, || "`max_tokens` must be at least 1, got 0".into())?;
        let unassigned_count = self.count_agents_without_model();
        Error::ensure(self.models.len() <= unassigned_count, || {
            format!(
                "`models` names {}, but the team has {} without a model; drop a model or add agents",
                format_count(self.models.len(), "model"),
                format_count(unassigned_count, "agent")
            )
        })
    }

    /// The model spec or server name of each agent, by agent index, before `corrupt_model` is applied.
    pub(crate) fn list_agent_models(&self) -> Vec<&str> {
        let mut fallbacks = self.models.iter().map(String::as_str).cycle();
        let specs =
            self.team.members.iter().map(|member| member.model.as_deref().or_else(|| fallbacks.next()));
        specs.map(|spec| spec.unwrap_or(DEFAULT_MODEL)).collect()
    }

    /// Whether both have the same models, with the same ids and on the same devices.
    pub(crate) fn has_same_models(&self, other: &Self) -> bool {
        fn list_models(settings: &Settings) -> Vec<(&str, Option<Device>)> {
            let devices =
                settings.team.members.iter().map(|member| member.device).chain(std::iter::repeat(None));
            let mut models = Vec::new();
            for model in settings.list_model_specs().into_iter().zip(devices) {
                if !models.contains(&model) {
                    models.push(model);
                }
            }
            models
        }
        list_models(self) == list_models(other) && self.team.servers == other.team.servers
    }

    /// The model of each agent, then the corrupt agents' model and the verifier if they are set.
    pub(crate) fn list_model_specs(&self) -> Vec<&str> {
        let extra_specs = [&self.corrupt_model, &self.verifier].into_iter().flatten().map(String::as_str);
        self.list_agent_models().into_iter().chain(extra_specs).collect()
    }

    fn count_agents_without_model(&self) -> usize {
        self.team.members.iter().filter(|member| member.model.is_none()).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_settings(team_file: &str) -> Settings {
        Settings::new(toml::from_str(team_file).unwrap())
    }

    #[test]
    fn default_model_warns_only_in_a_partly_assigned_team() {
        let partly_assigned = parse_settings("[[agent]]\nmodel = 'a/b'\n[[agent]]");
        assert_eq!(partly_assigned.collect_warnings().len(), 1);
        assert_eq!(parse_settings("[[agent]]\n[[agent]]").collect_warnings().len(), 0);
        assert_eq!(Settings { models: vec!["c/d".into()], ..partly_assigned }.collect_warnings().len(), 0);
    }

    #[test]
    fn models_are_assigned_cyclically_to_agents_without_one() {
        let team_file = "[[agent]]\n[[agent]]\nmodel = 'own'\n[[agent]]\n[[agent]]";
        let settings = Settings { models: vec!["a".into(), "b".into()], ..parse_settings(team_file) };
        assert_eq!(settings.list_agent_models(), ["a", "own", "b", "a"]);
    }

    #[test]
    fn server_warns_unless_a_model_names_it() {
        let settings = parse_settings("[[agent]]\n[server.big]\nurl = 'http://localhost/v1'\nmodel = 'a/b'");
        assert_eq!(settings.collect_warnings().len(), 1);
        assert_eq!(Settings { verifier: Some("big".into()), ..settings }.collect_warnings().len(), 0);
    }

    #[test]
    fn invalid_setting_error_names_its_parameter() {
        let defaults = || Settings::new(Team::plain(1).unwrap());
        for (settings, expected) in [
            (
                Settings { sampling: Sampling { temperature: f32::NAN, top_p: 1.0 }, ..defaults() },
                "temperature",
            ),
            (Settings { sampling: Sampling { temperature: 1.0, top_p: 0.0 }, ..defaults() }, "top_p"),
            (Settings { max_tokens: 0, ..defaults() }, "max_tokens"),
            (Settings { models: vec!["a/b".into(); 2], ..defaults() }, "models"),
        ] {
            assert_eq!(settings.validate().unwrap_err().parameters(), [expected]);
        }
    }
}
