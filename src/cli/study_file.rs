//! A study file: tables of `rrmaj sweep` flags, whose combinations are the study's runs.

use std::collections::BTreeSet;
use std::path::Path;

use clap::{Args, Command, FromArgMatches};
use serde::Deserialize;
use toml::{Table, Value};

use super::machine_args::MachineArgs;
use super::sweep::RunArgs;
use crate::config::Settings;
use crate::error::Error;
use crate::util::{format_path, quote_external};

const MAX_RUN_COUNT: usize = 10_000;
const MAX_NAME_LENGTH: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StudyFile {
    #[serde(default)]
    seeds: Vec<u64>,
    /// The flags of every run.
    #[serde(default)]
    sweep: Table,
    dataset: Vec<NamedFlags>,
    team: Vec<NamedFlags>,
}

#[derive(Deserialize)]
struct NamedFlags {
    name: String,
    #[serde(flatten)]
    flags: Table,
}

/// The runs of one dataset and team.
pub struct Combination {
    pub dataset: String,
    pub team: String,
    /// Distinct, and not empty.
    pub seeds: Vec<u64>,
    pub args: RunArgs,
}

/// Returns the combinations by team, then by dataset, each in the file's order.
pub fn read_study_file(path: &Path) -> Result<Vec<Combination>, Error> {
    let hint =
        "Give at least one [[dataset]] and one [[team]] table, each with a name and flags of rrmaj sweep";
    let file: StudyFile = Error::read_toml_file(path, "study", hint)?;
    file.list_combinations()
        .map_err(|reason| Error::Settings(format!("{} is not a valid study: {reason}", format_path(path))))
}

impl StudyFile {
    fn list_combinations(&self) -> Result<Vec<Combination>, String> {
        let seeds = if self.seeds.is_empty() { vec![Settings::DEFAULT_SEED] } else { self.seeds.clone() };
        let run_count = self.dataset.len().saturating_mul(self.team.len()).saturating_mul(seeds.len());
        if !(1..=MAX_RUN_COUNT).contains(&run_count) {
            return Err(format!("datasets × teams × seeds must be in 1..={MAX_RUN_COUNT}, got {run_count}"));
        }
        if BTreeSet::from_iter(&seeds).len() < seeds.len() {
            return Err("it lists a seed twice".into());
        }
        validate_names("dataset", &self.dataset)?;
        validate_names("team", &self.team)?;

        let mut combinations = Vec::new();
        for (team, dataset) in
            self.team.iter().flat_map(|team| self.dataset.iter().map(move |dataset| (team, dataset)))
        {
            let args = self.parse_flags(dataset, team).map_err(|reason| {
                format!("for dataset {:?} and team {:?}, {reason}", dataset.name, team.name)
            })?;
            combinations.push(Combination {
                dataset: dataset.name.clone(),
                team: team.name.clone(),
                seeds: seeds.clone(),
                args,
            });
        }
        Ok(combinations)
    }

    /// The flags of `dataset` and of `team` replace those of `sweep`.
    fn parse_flags(&self, dataset: &NamedFlags, team: &NamedFlags) -> Result<RunArgs, String> {
        let [mut flags, dataset_flags, team_flags] =
            [&self.sweep, &dataset.flags, &team.flags].map(|flags| {
                Table::from_iter(flags.iter().map(|(key, value)| (normalize_key(key), value.clone())))
            });
        if let Some(key) = dataset_flags.keys().find(|&key| team_flags.contains_key(key)) {
            return Err(format!("both tables set {key:?}; remove it from one"));
        }
        flags.extend(dataset_flags.into_iter().chain(team_flags));

        let command =
            RunArgs::augment_args(Command::new("sweep").no_binary_name(true).disable_help_flag(true));
        let mut arguments = Vec::new();
        for (key, value) in &flags {
            validate_key(key, &command)?;
            for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                arguments.extend(format_argument(key, value)?);
            }
        }
        let parse_arguments = || RunArgs::from_arg_matches(&command.try_get_matches_from(arguments)?);
        parse_arguments().map_err(|error| {
            // clap appends the usage and a reference to `--help` after a blank line.
            let message = error.to_string();
            let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            quote_external(Vec::from_iter(cause.lines().map(str::trim)).join(" "))
        })
    }
}

/// Accepts a short flag, and underscores for hyphens.
fn normalize_key(key: &str) -> String {
    let long_name = match key {
        "k" | "K" => "chunk",
        "M" => "trajectories",
        other => other,
    };
    long_name.replace('_', "-")
}

fn validate_key(key: &str, command: &Command) -> Result<(), String> {
    let has_flag =
        |command: &Command| command.get_arguments().any(|argument| argument.get_long() == Some(key));
    if key == "seed" {
        Err("a table sets \"seed\"; list the seeds at the top of the file, as in seeds = [0, 1]".into())
    } else if ["output", "shard", "dry-run"].contains(&key)
        || has_flag(&MachineArgs::augment_args(Command::new("")))
    {
        Err(format!("{key:?} is not a property of the study; give that flag on the command line"))
    } else if has_flag(command) {
        Ok(())
    } else {
        Err(format!("{} is not a flag of rrmaj sweep; see rrmaj sweep --help", quote_external(key)))
    }
}

/// `None` for a switch that is off.
fn format_argument(key: &str, value: &Value) -> Result<Option<String>, String> {
    Ok(match value {
        Value::Boolean(is_set) => is_set.then(|| format!("--{key}")),
        Value::String(text) => Some(format!("--{key}={text}")),
        Value::Integer(number) => Some(format!("--{key}={number}")),
        Value::Float(number) => Some(format!("--{key}={number}")),
        _ => return Err(format!("{key:?} must be a string, a number, a boolean or a list of those")),
    })
}

/// A name becomes a directory, also on a case-insensitive file system.
fn validate_names(table_name: &str, tables: &[NamedFlags]) -> Result<(), String> {
    let mut used_names = BTreeSet::new();
    for NamedFlags { name, .. } in tables {
        let is_allowed = |character: char| character.is_alphanumeric() || "._-+".contains(character);
        if name.len() > MAX_NAME_LENGTH
            || !name.starts_with(char::is_alphanumeric)
            || !name.chars().all(is_allowed)
        {
            return Err(format!(
                "the {table_name} name {} must start with a letter or digit, contain only those and . _ - +, and have at \
                 most {MAX_NAME_LENGTH} bytes",
                quote_external(name)
            ));
        }
        if !used_names.insert(name.to_lowercase()) {
            return Err(format!("two [[{table_name}]] tables have the name {name:?}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_study(sweep: &str, dataset: &str, team: &str) -> Result<Vec<Combination>, String> {
        let text =
            format!("[sweep]\n{sweep}\n[[dataset]]\nname = 'd'\n{dataset}\n[[team]]\nname = 't'\n{team}");
        toml::from_str::<StudyFile>(&text).unwrap().list_combinations()
    }

    #[test]
    fn dataset_and_team_flags_replace_shared_flags() {
        let combinations = parse_study(
            "max_tokens = 10\nK = [3, 4]\nthinking = true",
            "max-tokens = 20",
            "thinking = false",
        );
        let args = &combinations.unwrap()[0].args.eval;
        let (settings, grid) = (args.build_settings().unwrap(), args.grid.build_grid().unwrap());
        assert_eq!((settings.max_tokens, settings.thinking, grid.chunks), (20, false, vec![3, 4]));
    }

    #[test]
    fn invalid_tables_are_rejected_with_their_cause() {
        let cases = [
            (["chunks = 3", "", ""], "chunks is not a flag"),
            (["threads = 2", "", ""], "on the command line"),
            (["seed = 2", "", ""], "seeds = [0, 1]"),
            (["chunk = 'many'", "", ""], "invalid value 'many'"),
            (["chunk = { a = 1 }", "", ""], "must be a string"),
            (["", "shots = 1", "shots = 2"], "both tables set \"shots\""),
            (["", "[[dataset]]\nname = 'D'", ""], "two [[dataset]] tables"),
            (["", "", "[[team]]\nname = '../t'"], "must start with a letter"),
        ];
        for ([sweep, dataset, team], expected) in cases {
            let reason = parse_study(sweep, dataset, team).err().unwrap();
            assert!(reason.contains(expected), "{reason}");
        }
    }

    fn read_shipped_studies(directory: &str) -> Vec<Combination> {
        let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join(directory).read_dir().unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        let study_paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "toml"));
        study_paths.flat_map(|path| read_study_file(&path).unwrap()).collect()
    }

    #[test]
    fn shipped_studies_have_valid_grids_and_teams() {
        let combinations = read_shipped_studies("studies");
        assert!(!combinations.is_empty());
        for Combination { args, .. } in combinations {
            let settings = args.eval.build_settings().unwrap();
            let questions = crate::config::Questions::built_in(&Default::default()).unwrap();
            args.eval.grid.build_grid().unwrap().resolve_for_sweep(&settings.team, &questions).unwrap();
        }
    }

    /// Their grids are not built, because an attack file is relative to the study's directory.
    #[test]
    fn result_studies_have_valid_flags() {
        assert!(!read_shipped_studies("studies/results").is_empty());
    }
}
