//! The command line: argument parsing, terminal output and exit codes.

mod agree;
mod ask;
mod chat;
mod chat_args;
mod check;
mod completions;
mod eval_args;
mod flag_names;
mod generation_args;
mod grade;
mod help;
mod input;
mod interrupt;
mod machine_args;
mod models;
mod probe;
mod progress;
mod report;
mod serve;
mod study;
mod study_file;
mod sweep;
mod table;
mod terminal;
mod trajectory;
mod transcript;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::backend::limit_malloc_arenas;
use crate::config::Machine;
use crate::error::Error;

/// Also the exit code of clap's usage errors.
const BAD_INPUT_EXIT_CODE: u8 = 2;

/// Round-robin majority voting: quantized language models generate trajectories in turns, and vote on them
#[derive(Parser)]
#[command(name = "rrmaj", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Ask a team one question, and show which agent generated which tokens
    Ask(Box<ask::AskArgs>),
    /// Chat with a team in the terminal
    Chat(Box<chat::ChatCommandArgs>),
    /// Serve a team through an OpenAI-compatible HTTP API, with each protocol as a model
    Serve(Box<serve::ServeArgs>),
    /// Run a grid of cells over a set of questions; run it again to resume or extend it
    Sweep(Box<sweep::SweepArgs>),
    /// Run a sweep for every dataset, team and seed of a study file, and report across them
    Study(study::StudyArgs),
    /// Rescore run directories and rebuild their reports, or merge or compare them; loads no model
    Report(report::ReportArgs),
    /// Extract and score the answers in a JSONL file of {text, gold, kind}
    Grade(grade::GradeArgs),
    /// Play the scalar agreement game, by group size and number of adversaries
    Agree(Box<agree::AgreeArgs>),
    /// Train the hidden-state probe of cp-wbft on questions with gold answers
    Probe(Box<probe::ProbeArgs>),
    /// Compare a device with the CPU backend on random weights, and benchmark it
    Check(check::Check),
    /// Download and quantize models ahead of offline use
    Pull(models::PullArgs),
    /// List the built-in models and teams
    Models,
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the `rrmaj` program with the process's arguments, and returns its exit code.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    limit_malloc_arenas();
    interrupt::install_handler();
    // For the commands that run parallel code but have no `--threads`.
    let start_default_pool = || machine_args::start_global_pool(Machine::default());
    let result = match command {
        Command::Ask(command) => command.run(),
        Command::Chat(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Sweep(command) => command.run(),
        Command::Study(command) => command.run(),
        Command::Report(command) => start_default_pool().and_then(|()| command.run()),
        Command::Grade(command) => command.run(),
        Command::Agree(command) => command.run(),
        Command::Probe(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Pull(command) => start_default_pool().and_then(|()| command.run()),
        Command::Completions { shell } => completions::write_completion_script(shell, Cli::command()),
        Command::Models => models::list_models(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader closed the pipe on purpose, as `head` does.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) if error.is_interrupted() => {
            terminal::print_diagnostic(
                "interrupted",
                "finished trajectories are kept; run the same command to resume",
            );
            ExitCode::from(interrupt::EXIT_CODE)
        }
        Err(error) => {
            terminal::print_diagnostic("error", &flag_names::substitute_flags(&error.to_string()));
            if error.is_bad_input() { ExitCode::from(BAD_INPUT_EXIT_CODE) } else { ExitCode::FAILURE }
        }
    }
}
