//! `rrmaj completions`.

use std::io::{self, Write};

use clap::builder::PossibleValuesParser;
use clap::{Arg, Command, ValueHint};
use clap_complete::Shell;

use crate::config::Protocol;
use crate::error::Error;
use crate::prompt::Attack;

pub fn write_completion_script(shell: Shell, program: Command) -> Result<(), Error> {
    // The script is buffered, because `clap_complete::generate` panics on a closed pipe.
    let mut script = Vec::new();
    let mut program = program.mut_subcommands(|command| command.mut_args(add_value_hints));
    clap_complete::generate(shell, &mut program, "rrmaj", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Sets what a shell offers as the value of `arg`. Without a hint, bash offers file names for every value,
/// and splits them at spaces.
fn add_value_hints(arg: Arg) -> Arg {
    let value_name = arg.get_value_names().and_then(|names| names.first()).map(|name| name.to_string());
    match (arg.get_long(), value_name.as_deref()) {
        (Some("protocol"), _) => arg.value_parser(PossibleValuesParser::new(Protocol::list_names())),
        (Some("attack"), _) => arg.value_parser(PossibleValuesParser::new(Attack::list_builtin_names())),
        (_, Some("FILE" | "MODEL" | "DIR")) => arg.value_hint(ValueHint::FilePath),
        _ if arg.get_action().takes_values() => arg.value_hint(ValueHint::Other),
        _ => arg,
    }
}
