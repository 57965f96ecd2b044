//! `rrmaj chat`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::ops::ControlFlow;

use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::chat_args::ChatArgs;
use super::eval_args::parse_protocol;
use super::flag_names::substitute_flags;
use super::input::STDIN_ARGUMENT;
use super::interrupt;
use super::terminal::{WarningPrinter, print_diagnostic, print_warnings};
use super::trajectory::{TokenPrinter, format_verdict};
use crate::api::Lab;
use crate::config::{ChatRequest, Protocol, Settings};
use crate::engine::EngineError;
use crate::error::Error;
use crate::eval::{Delta, Observer, Selection, Status};
use crate::protocol::{Finish, ROUND_ROBIN_PROTOCOL, TokenEvent};
use crate::tokenizer::{Message, Role};
use crate::util::fs::MAX_CONFIG_BYTES;
use crate::util::sanitize_text;

const CLEAR_COMMAND: &str = "/clear";

#[derive(Args)]
pub struct ChatCommandArgs {
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The protocol; a multi-round protocol takes settings, as in debate:rounds=2
    #[arg(long, default_value = ROUND_ROBIN_PROTOCOL, value_parser = parse_protocol)]
    protocol: Protocol,
    /// M, the trajectories per response; with more than 1, the winner is printed after the vote
    #[arg(short = 'M', long, value_name = "M", default_value_t = 1)]
    trajectories: usize,
    /// Text that only one agent reads, after each message; repeat it for each agent
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    context: Vec<String>,
    /// A string that ends a response; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The incorrect answer that the team's corrupt agents are given
    #[arg(long, value_name = "WRONG", allow_hyphen_values = true)]
    plant: Option<String>,
    /// The seed of every random choice
    #[arg(long, value_name = "N", default_value_t = Settings::DEFAULT_SEED)]
    seed: u64,
    #[command(flatten)]
    chat: ChatArgs,
}

struct Session {
    lab: Lab,
    /// Each turn replaces its input.
    request: ChatRequest,
    messages: Vec<Message>,
    /// Each warning is printed once.
    printed_warnings: BTreeSet<String>,
}

impl ChatCommandArgs {
    pub fn run(self) -> Result<(), Error> {
        let grid =
            self.chat.build_grid().with_protocols([self.protocol]).with_trajectories(self.trajectories);
        let mut session = Session {
            lab: self.chat.create_lab(Some(self.seed))?,
            request: ChatRequest {
                grid,
                contexts: self.context,
                stop: self.stop,
                planted: self.plant,
                ..ChatRequest::new(Vec::new())
            },
            messages: Vec::from_iter(self.system.map(|text| Message::new(Role::System, text))),
            printed_warnings: BTreeSet::new(),
        };
        // Invalid flags are reported before the first message is read.
        session.lab.prepare_chat(&session.build_request("?"))?;
        session.lab.load_models(&WarningPrinter)?;

        let mut editor =
            io::stdin().is_terminal().then(DefaultEditor::new).transpose().map_err(io::Error::other)?;
        if editor.is_some() {
            print_diagnostic(
                "chat",
                &format!("Ctrl-C stops a response, {CLEAR_COMMAND} starts over, and Ctrl-D exits"),
            );
        }
        while let Some(line) = editor.as_mut().map_or_else(read_piped_line, read_edited_line)? {
            match session.handle_line(&line) {
                Err(error) if error.is_bad_input() && editor.is_some() => {
                    print_diagnostic("error", &substitute_flags(&error.to_string()));
                }
                result => result?,
            }
        }
        Ok(())
    }
}

impl Session {
    fn build_request(&self, text: &str) -> ChatRequest {
        let messages = [&self.messages[..], &[Message::new(Role::User, text)]].concat();
        ChatRequest { input: messages.into(), ..self.request.clone() }
    }

    /// After an error, the conversation is unchanged.
    fn handle_line(&mut self, line: &str) -> Result<(), Error> {
        match line.trim() {
            "" => {}
            CLEAR_COMMAND => self.messages.retain(|message| message.role == Role::System),
            _ => {
                if let Some(content) = self.print_response(line)? {
                    self.messages
                        .extend([Message::new(Role::User, line), Message::new(Role::Assistant, content)]);
                }
            }
        }
        Ok(())
    }

    /// Returns the content that was printed, or `None` if the response was interrupted before it had any.
    fn print_response(&mut self, text: &str) -> Result<Option<String>, Error> {
        let printer = ResponsePrinter::default();
        interrupt::start_polling();
        let result = self.lab.chat_observed(&self.build_request(text), &printer);
        interrupt::reset();
        printer.write_error.take().map_or(Ok(()), Err)?;
        if result.is_ok() || printer.previous_is_reasoning.get().is_some() {
            writeln!(io::stdout())?;
        }
        let mut response = match result {
            Ok(response) => response,
            Err(error) if error.is_interrupted() => {
                print_diagnostic("interrupted", "the conversation keeps the text so far");
                return Ok(Some(printer.content.take()).filter(|content| !content.is_empty()));
            }
            Err(Error::Engine(EngineError::ContextTooLong { limit, .. })) => {
                return Err(Error::Settings(format!(
                    "the context is full: the conversation exceeds the model's {limit} tokens; enter {CLEAR_COMMAND} \
                     to start over, or send a shorter message"
                )));
            }
            Err(error) => return Err(error),
        };
        let choice = response.choices.swap_remove(0);
        if choice.selection == Selection::Similarity {
            print_diagnostic("vote", "no answers agree, so this is the response most similar to the others");
        } else if choice.verdict.vote.count_ballots() > 1 || choice.selection == Selection::Abstention {
            print_diagnostic("vote", &console::strip_ansi_codes(&format_verdict(&choice.verdict)));
        }
        if choice.finish == Finish::Length {
            print_warnings(&["the response was truncated at `max_tokens` or at the context length"]);
        }
        response.notes.retain(|warning| self.printed_warnings.insert(warning.clone()));
        print_warnings(&response.notes);
        Ok(Some(choice.content))
    }
}

/// Prints the content of one response to standard output, and its reasoning to standard error.
#[derive(Default)]
struct ResponsePrinter {
    token_printer: RefCell<TokenPrinter>,
    content: RefCell<String>,
    /// `None` before the first delta.
    previous_is_reasoning: Cell<Option<bool>>,
    write_error: RefCell<Option<io::Error>>,
}

impl ResponsePrinter {
    fn write_delta(&self, Delta { agent, text, is_reasoning, dissent, .. }: &Delta) -> io::Result<()> {
        let was_reasoning = self.previous_is_reasoning.replace(Some(*is_reasoning)) == Some(true);
        if *is_reasoning {
            return write!(io::stderr(), "{}", console::style(sanitize_text(text)).for_stderr().dim());
        }
        if was_reasoning {
            writeln!(io::stderr())?;
        }
        self.content.borrow_mut().push_str(text);
        self.token_printer
            .borrow_mut()
            .write_token(&[], TokenEvent { agent: *agent, text, dissent: *dissent })?;
        io::stdout().flush()
    }
}

impl Observer for ResponsePrinter {
    fn delta(&self, delta: &Delta) {
        if let Err(error) = self.write_delta(delta) {
            self.write_error.replace(Some(error));
        }
    }

    fn status(&self, _: Status) -> ControlFlow<()> {
        let should_stop = interrupt::is_requested() || self.write_error.borrow().is_some();
        if should_stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// Returns `None` for Ctrl-D. Ctrl-C discards the line.
fn read_edited_line(editor: &mut DefaultEditor) -> Result<Option<String>, Error> {
    let result = editor.readline("> ").and_then(|line| editor.add_history_entry(&line).map(|_| line));
    match result {
        Ok(line) => Ok(Some(line)),
        Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
        Err(ReadlineError::Eof) => Ok(None),
        Err(error) => Err(Error::Read { path: STDIN_ARGUMENT.into(), cause: io::Error::other(error) }),
    }
}

/// Returns `None` at the end of the input.
fn read_piped_line() -> Result<Option<String>, Error> {
    let mut bytes = Vec::new();
    let result = io::stdin().lock().take(MAX_CONFIG_BYTES + 1).read_until(b'\n', &mut bytes);
    Error::ensure(bytes.len() as u64 <= MAX_CONFIG_BYTES, || {
        format!("a line of the input exceeds the limit of {MAX_CONFIG_BYTES} bytes; shorten it")
    })?;
    let line = Error::decode_input(STDIN_ARGUMENT.as_ref(), result.map(|_| bytes))?;
    Ok((!line.is_empty()).then(|| line.trim_end_matches('\n').to_owned()))
}
