//! Builds the library's option types from keyword arguments. An omitted keyword keeps the library's default.

use pyo3::prelude::*;
use pyo3::types::PyString;
use rrmaj::chat::{ChatRequest, Message};
use rrmaj::options::{Attack, DataOptions, EarlyStop, Kind, PromptStyle, Shard};
use rrmaj::{Error, Grid, Machine, Protocol, Question, Settings, Team};
use serde::de::DeserializeOwned;

use crate::errors::convert_error;
use crate::job::JobContext;
use crate::keywords::{Argument, Keywords};
use crate::protocol::PythonProtocol;

impl Keywords<'_, '_> {
    pub fn build_settings(&self) -> PyResult<Settings> {
        let mut settings = Settings::new(self.build_team()?);
        settings.models = self.read_list("models", Argument::to_path_text)?;
        settings.corrupt_model = self.read_value("corrupt_model", Argument::to_path_text)?;
        settings.verifier = self.read_value("verifier", Argument::to_path_text)?;
        settings.shots = self.read_value("shots", Argument::to_usize)?;
        if let Some(path) = self.read_value("prompt", Argument::to_path)? {
            settings.prompt = self.convert_result(PromptStyle::read(&path))?;
        }
        set_if_given(&mut settings.order, self.read_value("order", Argument::parse)?);
        set_if_given(&mut settings.thinking, self.read_value("thinking", Argument::to_bool)?);
        set_if_given(&mut settings.sampling.temperature, self.read_value("temperature", Argument::to_f32)?);
        set_if_given(&mut settings.sampling.top_p, self.read_value("top_p", Argument::to_f32)?);
        set_if_given(&mut settings.max_tokens, self.read_value("max_tokens", Argument::to_usize)?);
        set_if_given(&mut settings.seed, self.read_value("seed", Argument::to_u64)?);
        Ok(settings)
    }

    pub fn build_machine(&self) -> PyResult<Machine> {
        let mut machine = Machine::default()
            .with_threads(self.read_value("threads", Argument::to_usize)?)
            .with_cache_mb(self.read_value("cache_mb", Argument::to_usize)?);
        set_if_given(&mut machine.device, self.read_value("device", Argument::parse)?);
        set_if_given(&mut machine.offline, self.read_value("offline", Argument::to_bool)?);
        self.convert_result(machine.validate())?;
        Ok(machine)
    }

    /// The package has replaced each Python protocol with the fields of a [`PythonProtocol`].
    pub fn build_grid(&self, context: &JobContext) -> PyResult<Grid> {
        let read_attack = |argument: &Argument| self.convert_result(Attack::read(&argument.to_path_text()?));
        let read_protocol = |argument: &Argument| {
            if argument.value.is_instance_of::<PyString>() {
                return argument.parse();
            }
            Ok(Protocol::from_token_protocol(PythonProtocol::new(argument.value.extract()?, context.clone())))
        };
        Ok(Grid::default()
            .with_corrupt(self.read_list("corrupt", Argument::to_usize)?)
            .with_attacks(self.read_list("attacks", read_attack)?)
            .with_protocols(self.read_list("protocols", read_protocol)?)
            .with_chunks(self.read_list("chunks", Argument::to_usize)?)
            .with_pools(self.read_list("pools", Argument::parse)?)
            .with_early_stops(self.read_list("early_stops", read_early_stop)?)
            .with_votes(self.read_list("votes", Argument::parse)?)
            .with_trajectories(self.read_value("trajectories", Argument::to_usize)?))
    }

    pub fn build_data_options(&self) -> PyResult<DataOptions> {
        let mut options = DataOptions::default()
            .with_kind(self.read_kind()?)
            .with_filters(self.read_list("filters", Argument::parse)?)
            .with_limit(self.read_value("limit", Argument::to_usize)?)
            .with_sample(self.read_value("sample", Argument::to_usize)?)
            .with_question_column(self.read_list("question_column", Argument::to_text)?)
            .with_options_column(self.read_list("options_column", Argument::to_text)?)
            .with_context_column(self.read_list("context_column", Argument::to_text)?)
            .with_poisoned_context_column(self.read_list("poisoned_context_column", Argument::to_text)?)
            .with_decimal_mark(self.read_value("decimal_mark", Argument::parse)?)
            .with_choice_numbers(self.read_value("choice_numbers", Argument::parse)?);
        set_if_given(&mut options.offset, self.read_value("offset", Argument::to_usize)?);
        options.gold_column = self.read_value("gold_column", Argument::to_text)?;
        options.id_column = self.read_value("id_column", Argument::to_text)?;
        options.solution_column = self.read_value("solution_column", Argument::to_text)?;
        options.planted_column = self.read_value("planted_column", Argument::to_text)?;
        Ok(options)
    }

    pub fn build_question(&self) -> PyResult<Question> {
        let text = self.read_value("question", Argument::to_text)?.unwrap_or_default();
        let question = Question::new(&text, self.read_planted_answer()?.as_deref(), self.read_kind()?);
        Ok(self
            .convert_result(question)?
            .with_contexts(self.read_list("contexts", Argument::to_text)?)
            .with_poisoned_contexts(self.read_list("poisoned_contexts", Argument::to_text)?))
    }

    /// `messages_json` is an array of objects with a `role` and a `content`.
    pub fn build_chat_request(&self, messages_json: &str, context: &JobContext) -> PyResult<ChatRequest> {
        let messages: Vec<Message> = self.convert_result(decode_json("messages", messages_json))?;
        let mut request = ChatRequest::new(messages);
        request.grid = self.build_grid(context)?;
        request.contexts = self.read_list("contexts", Argument::to_text)?;
        request.kind = self.read_kind()?;
        request.planted = self.read_planted_answer()?;
        request.temperature = self.read_value("temperature", Argument::to_f32)?;
        request.top_p = self.read_value("top_p", Argument::to_f32)?;
        request.max_tokens = self.read_value("max_tokens", Argument::to_usize)?;
        request.seed = self.read_value("seed", Argument::to_u64)?;
        request.thinking = self.read_value("thinking", Argument::to_bool)?;
        request.stop = self.read_list("stop", Argument::to_text)?;
        set_if_given(&mut request.choice_count, self.read_value("choice_count", Argument::to_usize)?);
        Ok(request)
    }

    /// Accepts a number too.
    fn read_planted_answer(&self) -> PyResult<Option<String>> {
        self.read_value("planted", |argument| match argument.value.extract::<f64>() {
            Ok(_) => argument.value.str()?.extract(),
            Err(_) => argument.to_text(),
        })
    }

    fn read_kind(&self) -> PyResult<Option<Kind>> {
        self.read_value("kind", Argument::parse)
    }

    /// Accepts `"I/N"` or `(I, N)`.
    pub fn read_shard(&self) -> PyResult<Option<Shard>> {
        self.read_value("shard", |argument| match argument.value.extract::<(i64, i64)>() {
            Ok((index, count)) => argument.parse_text(&format!("{index}/{count}")),
            Err(_) => argument.parse(),
        })
    }

    pub fn convert_result<T>(&self, result: Result<T, Error>) -> PyResult<T> {
        result.map_err(|error| convert_error(self.0.py(), &error))
    }

    fn build_team(&self) -> PyResult<Team> {
        let team = match (self.get_argument("team")?, self.read_value("agent_count", Argument::to_usize)?) {
            (None, agent_count) => Team::plain(agent_count.unwrap_or(Team::DEFAULT_AGENT_COUNT)),
            (Some(_), Some(_)) => {
                Err(Error::Settings("`team` and `agent_count` both set the team size; give only one".into()))
            }
            (Some(argument), None) => match argument.to_path() {
                Ok(path) => Team::read(&path),
                Err(_) => {
                    let encoded =
                        self.0.py().import("rrmaj._rows")?.call_method1("encode_team", (argument.value,))?;
                    decode_json("team", &encoded.extract::<String>()?)
                }
            },
        };
        self.convert_result(team)
    }
}

/// Decodes an argument that the package has encoded. The detour through `Value` omits the position from an error.
fn decode_json<T: DeserializeOwned>(keyword: &str, json: &str) -> Result<T, Error> {
    let result = serde_json::from_str(json).and_then(serde_json::from_value);
    result.map_err(|cause| Error::Settings(format!("invalid `{keyword}`: {:?}", cause.to_string())))
}

/// Accepts a bool, a confidence, or the text of the flag.
fn read_early_stop(argument: &Argument) -> PyResult<EarlyStop> {
    match (argument.value.extract::<bool>(), argument.value.extract::<f64>()) {
        (Ok(is_enabled), _) => Ok(if is_enabled { EarlyStop::Exact } else { EarlyStop::Off }),
        (_, Ok(confidence)) => argument.parse_text(&confidence.to_string()),
        _ => argument.parse(),
    }
}

fn set_if_given<T>(field: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *field = value;
    }
}
