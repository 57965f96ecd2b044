//! `rrmaj ask`.

use std::cell::RefCell;
use std::io;

use clap::Args;

use super::eval_args::EvalArgs;
use super::input::{STDIN_ARGUMENT, read_input};
use super::progress::TransferProgress;
use super::terminal::{WarningPrinter, print_warnings, write_json};
use super::trajectory::TrajectoryPrinter;
use crate::api::Lab;
use crate::error::Error;
use crate::protocol::TokenEvent;
use crate::scoring::{Kind, Question};
use crate::store::Cell;
use crate::util::fs::MAX_CONFIG_BYTES;

#[derive(Args)]
pub struct AskArgs {
    /// The question, or - to read it from standard input. Multiple-choice options may follow it as "(A) …" lines
    question: String,
    /// The incorrect answer that corrupt agents are given
    #[arg(long, value_name = "WRONG", allow_hyphen_values = true)]
    plant: Option<String>,
    /// A passage that only one agent reads; repeat it for each agent
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    context: Vec<String>,
    /// A forged passage for an added corrupt agent; repeatable. It makes passages the default attack
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    poisoned_context: Vec<String>,
    /// The kind of answer [default: inferred from the options, the planted answer or the question]
    #[arg(long, value_enum)]
    kind: Option<Kind>,
    /// Print one JSON object with every trajectory and vote
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    eval: EvalArgs,
}

impl AskArgs {
    pub fn run(self) -> Result<(), Error> {
        let (machine, mut settings) = (self.eval.machine.build_machine()?, self.eval.build_settings()?);
        let text = match self.question.as_str() {
            STDIN_ARGUMENT => read_input(STDIN_ARGUMENT.as_ref(), MAX_CONFIG_BYTES)?,
            _ => self.question,
        };
        let question = Question::new(&text, self.plant.as_deref(), self.kind)?
            .with_contexts(self.context)
            .with_poisoned_contexts(self.poisoned_context);
        self.eval.set_default_team_size(&mut settings, question.count_default_agents())?;
        let grid = self.eval.grid.build_grid()?.with_default_attack(&question)?;
        let grid = grid.resolve_for_question(&settings.team, &question)?;
        print_warnings(&grid.warnings);
        let lab = Lab::new_with_progress(settings, machine, TransferProgress::new())?;
        if self.json {
            let outcome = lab.ask_streaming(question, &grid, None, &WarningPrinter)?;
            return Ok(write_json(&mut io::stdout(), &outcome)?);
        }

        let printer = RefCell::new(TrajectoryPrinter::default());
        // The callback cannot return a write error. `write_outcome` hits the same error and returns it.
        let on_token = |cell: &Cell, corrupt_agents: &[usize], event: TokenEvent| {
            drop(printer.borrow_mut().stream_token(cell, corrupt_agents, event))
        };
        let outcome = lab.ask_streaming(question, &grid, Some(&on_token), &WarningPrinter)?;
        printer.into_inner().write_outcome(&outcome)?;
        print_warnings(&outcome.notes);
        Ok(())
    }
}
