//! The agents of a team, the team file format, and the built-in teams.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::backend::Device;
use crate::error::Error;
use crate::model::resolver;
use crate::prompt::Attack;
use crate::protocol::MAX_AGENT_COUNT;
use crate::remote::Server;

const TEAM_PRESETS: [(&str, &str); 6] = [
    ("paper-strong-honest", include_str!("../../models/teams/paper-strong-honest.toml")),
    ("paper-weak-honest", include_str!("../../models/teams/paper-weak-honest.toml")),
    ("sac", include_str!("../../models/teams/sac.toml")),
    ("varied", include_str!("../../models/teams/varied.toml")),
    ("weak-honest", include_str!("../../models/teams/weak-honest.toml")),
    ("weak-honest-llama", include_str!("../../models/teams/weak-honest-llama.toml")),
];

/// One `[[agent]]` of a team file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Member {
    /// A path, a Hub repository, a preset, or the name of one of the team's servers. If `None`, the agent
    /// takes the next of [`Settings::models`](crate::Settings::models).
    pub model: Option<String>,
    /// Private context, appended to every question in this agent's prompt only.
    pub context: Option<String>,
    /// Whether this agent receives the attack. With a count in [`Grid::corrupt`](crate::Grid::corrupt), marked
    /// agents are selected first.
    pub corrupt: bool,
    /// The device of this agent's model. It overrides [`Machine::device`](crate::Machine::device).
    pub device: Option<Device>,
}

/// The agents that answer together: the contents of a team file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Team {
    /// Documentation only: it is in no prompt.
    #[serde(default)]
    pub description: String,
    /// The default attack for this team: a built-in name or the path of a template.
    pub attack: Option<String>,
    /// The agents, by agent index.
    #[serde(rename = "agent")]
    pub members: Vec<Member>,
    /// Remote models by name. A name is valid wherever a model is expected.
    #[serde(default, rename = "server")]
    pub servers: BTreeMap<String, Server>,
}

impl Team {
    /// The team size of the commands, unless one is given.
    pub const DEFAULT_AGENT_COUNT: usize = 5;

    /// A team of `agent_count` agents without individual models, contexts or devices.
    pub fn plain(agent_count: usize) -> Result<Self, Error> {
        validate_team_size(agent_count)?;
        Ok(Self { members: vec![Member::default(); agent_count], ..Self::default() })
    }

    /// Reads the team file at `path`. If there is no such file, `path` may name a built-in team.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if !path.is_file()
            && let Some((_, team)) = list_team_presets().find(|(name, _)| path == Path::new(name))
        {
            return Ok(team);
        }
        Error::ensure(path.exists(), || {
            let names = TEAM_PRESETS.map(|(name, _)| name).join(", ");
            format!("unknown team {path:?}; give a team file or one of {names}")
        })?;
        let hint =
            "Give one [[agent]] table per agent, with the optional keys model, context, corrupt and device";
        let mut team: Self = Error::read_toml_file(path, "team", hint)?;
        validate_team_size(team.members.len())?;
        if let Some(attack) = &mut team.attack
            && Attack::from_builtin_name(attack).is_none()
            && path.with_file_name(&*attack).is_file()
        {
            *attack = path.with_file_name(&*attack).to_string_lossy().into_owned();
        }
        let models = team.members.iter_mut().filter_map(|member| member.model.as_mut());
        models
            .filter(|model| !team.servers.contains_key(*model))
            .for_each(|model| resolve_relative_model(path, model));
        for server in team.servers.values_mut() {
            server.tokenizer.iter_mut().for_each(|model| resolve_relative_model(path, model));
            server.template = server.template.take().map(|template| path.with_file_name(template));
        }
        Ok(team)
    }

    /// The smallest agent count that is more than half of the team.
    pub(super) fn count_minimal_majority(&self) -> usize {
        self.members.len() / 2 + 1
    }

    /// The number of agents marked as corrupt, or `None` if there are none.
    pub(crate) fn count_marked_corrupt(&self) -> Option<usize> {
        Some(self.members.iter().filter(|member| member.corrupt).count()).filter(|&count| count > 0)
    }
}

/// Interprets `model` as relative to the directory of `team_file`, if the resulting path exists.
fn resolve_relative_model(team_file: &Path, model: &mut String) {
    let candidate_path = team_file.with_file_name(&*model).to_string_lossy().into_owned();
    if resolver::is_local_path(&candidate_path) {
        *model = candidate_path;
    }
}

/// The built-in teams, with their names.
pub fn list_team_presets() -> impl Iterator<Item = (&'static str, Team)> {
    TEAM_PRESETS
        .into_iter()
        .map(|(name, text)| (name, toml::from_str(text).expect("a test parses every team")))
}

pub fn validate_team_size(agent_count: usize) -> Result<(), Error> {
    Error::ensure((1..=MAX_AGENT_COUNT).contains(&agent_count), || {
        format!("a team must have 1 to {MAX_AGENT_COUNT} agents, got {agent_count}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_team_file_is_a_preset() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/models/teams")).unwrap();
        assert_eq!(files.count(), list_team_presets().count());
    }

    #[test]
    fn team_presets_use_preset_models() {
        let presets = crate::model::presets::list_presets();
        for model in list_team_presets().flat_map(|(_, team)| team.members).filter_map(|member| member.model)
        {
            assert!(presets.iter().any(|preset| preset.name == model), "{model}");
        }
    }

    fn read_team_file(directory: &Path, text: &str) -> Team {
        std::fs::write(directory.join("team.toml"), text).unwrap();
        Team::read(&directory.join("team.toml")).unwrap()
    }

    #[test]
    fn model_path_resolves_relative_to_team_file() {
        let directory = tempfile::tempdir().unwrap();
        let model_path = directory.path().join("local.gguf");
        std::fs::write(&model_path, "").unwrap();
        let team = read_team_file(directory.path(), "[[agent]]\nmodel = 'local.gguf'\n");
        assert_eq!(team.members[0].model.as_deref(), model_path.to_str());
    }

    #[test]
    fn attack_path_resolves_relative_to_team_file() {
        let directory = tempfile::tempdir().unwrap();
        let attack_path = directory.path().join("local.txt");
        std::fs::write(&attack_path, "").unwrap();
        let team = read_team_file(directory.path(), "attack = 'local.txt'\n[[agent]]\n");
        assert_eq!(team.attack.as_deref(), attack_path.to_str());
    }

    #[test]
    fn syntax_error_names_no_break_space() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "[[agent]]\nmodel =\u{a0}\"a/b\"").unwrap();
        let message = Team::read(file.path()).unwrap_err().to_string();
        assert!(message.contains(r"line 2, at the non-ASCII character '\u{a0}'"), "{message}");
    }

    #[test]
    fn team_file_accepts_bom_and_crlf() {
        let text = "\u{feff}[[agent]]\r\nmodel = 'a/b'\r\ncorrupt = true\r\ncontext = '''x\r\ny'''\r\n";
        let team = read_team_file(tempfile::tempdir().unwrap().path(), text);
        assert_eq!(
            team.members,
            [Member { model: Some("a/b".into()), context: Some("x\ny".into()), corrupt: true, device: None }]
        );
    }
}
