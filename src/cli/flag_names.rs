//! Translates the parameter names in library errors and warnings into command-line flags.

use crate::util::replace_parameters;

/// Replaces each parameter that `message` names with its flag: `` `max_tokens` `` becomes `--max-tokens`.
pub fn substitute_flags(message: &str) -> String {
    replace_parameters(message, |parameter| format!("--{}", get_long_flag(parameter)))
}

/// The long flag that sets `parameter`, without its leading dashes.
fn get_long_flag(parameter: &str) -> String {
    let name = match parameter {
        "agent_count" => "agents",
        "answer_count" => "answers",
        "attacks" => "attack",
        "chunks" => "chunk",
        "contexts" => "context",
        "early_stops" => "early_stop",
        "filters" => "where",
        "game_count" => "games",
        "max_rounds" => "rounds",
        "models" => "model",
        "planted" => "plant",
        "pools" => "pool",
        "protocols" => "protocol",
        "votes" => "vote",
        other => other,
    };
    name.replace('_', "-")
}

#[cfg(test)]
mod tests {
    use clap::{Arg, Command, CommandFactory};

    use super::*;
    use crate::cli::Cli;
    use crate::util::error::PARAMETERS;

    #[test]
    fn every_parameter_has_a_flag() {
        let program = Cli::command();
        let arguments = program.get_subcommands().flat_map(Command::get_arguments);
        let flags = Vec::from_iter(arguments.filter_map(Arg::get_long));
        for parameter in PARAMETERS {
            assert!(flags.contains(&get_long_flag(parameter).as_str()), "{parameter} has no flag");
        }
    }

    #[test]
    fn substitute_flags_replaces_only_parameters() {
        assert_eq!(
            substitute_flags("lower `max_tokens` or `chunks`, or run `rrmaj pull`"),
            "lower --max-tokens or --chunk, or run `rrmaj pull`"
        );
    }
}
