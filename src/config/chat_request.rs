//! The input and the per-call parameters of a chat, with their defaults and range checks.

use super::{Grid, Protocol, ResolvedGrid, Settings, Team};
use crate::backend::Sampling;
use crate::error::Error;
use crate::protocol::PoolRule;
use crate::scoring::Kind;
use crate::tokenizer::Message;
use crate::util::format_count;

const MAX_CHOICE_COUNT: usize = 128;
const MAX_STOP_STRING_COUNT: usize = 64;
const MAX_STOP_STRING_BYTES: usize = 1024;
/// Unlike the input, an unused planted answer is not bounded by the context length, and each choice copies it.
const MAX_PLANTED_BYTES: usize = 4096;

/// The text that the team continues.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChatInput {
    /// A conversation, which each model's chat template formats. A message cannot contain a control token: its
    /// text is encoded as plain text.
    Messages(Vec<Message>),
    /// A completion prompt, without a chat template. The text of a control token is encoded as that token.
    Text(String),
    /// A completion prompt as token ids. All agents must have the same vocabulary.
    Tokens(Vec<u32>),
}

/// One call of [`Lab::chat`](crate::Lab::chat). A parameter that is `None` takes its value from the
/// [`Settings`], whose `prompt` and `shots` do not apply: the agents receive only `input` and their contexts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatRequest {
    /// The conversation or the completion prompt.
    pub input: ChatInput,
    /// The protocol and its parameters, with at most one value per axis. The default protocol is RRMaj, and the
    /// default M is the agent count.
    pub grid: Grid,
    /// Private context by agent index. It follows the last user message, or precedes a completion prompt.
    pub contexts: Vec<String>,
    /// The kind of answer that is voted on. By default it is inferred from the last user message.
    pub kind: Option<Kind>,
    /// The incorrect answer that corrupt agents are given.
    pub planted: Option<String>,
    /// The sampling temperature; 0 is greedy decoding.
    pub temperature: Option<f32>,
    /// The probability mass of nucleus sampling.
    pub top_p: Option<f32>,
    /// The maximum length of a trajectory, in tokens. The default is lowered to fit the context length.
    pub max_tokens: Option<usize>,
    /// The seed of every random choice.
    pub seed: Option<u64>,
    /// Enables thinking mode in the models whose chat template has one.
    pub thinking: Option<bool>,
    /// A trajectory ends before the first of these strings that it generates outside its reasoning.
    pub stop: Vec<String>,
    /// The number of independent votes, each of which yields one response.
    pub choice_count: usize,
}

impl From<Vec<Message>> for ChatInput {
    fn from(messages: Vec<Message>) -> Self {
        Self::Messages(messages)
    }
}

impl ChatRequest {
    /// A chat has no format instruction, without which `evidence` cannot rely on extracted answers.
    pub(crate) const DEFAULT_POOL: PoolRule = PoolRule::MIN;

    /// A request for one response to `input`, with default parameters.
    pub fn new(input: impl Into<ChatInput>) -> Self {
        Self {
            input: input.into(),
            grid: Grid::default(),
            contexts: Vec::new(),
            kind: None,
            planted: None,
            temperature: None,
            top_p: None,
            max_tokens: None,
            seed: None,
            thinking: None,
            stop: Vec::new(),
            choice_count: 1,
        }
    }

    /// Validates the request, and returns `defaults` with its parameters applied.
    pub(crate) fn resolve_settings(&self, defaults: &Settings) -> Result<Settings, Error> {
        self.validate(defaults.team.members.len())?;
        let settings = Settings {
            sampling: Sampling {
                temperature: self.temperature.unwrap_or(defaults.sampling.temperature),
                top_p: self.top_p.unwrap_or(defaults.sampling.top_p),
            },
            max_tokens: self.max_tokens.unwrap_or(defaults.max_tokens),
            seed: self.seed.unwrap_or(defaults.seed),
            thinking: self.thinking.unwrap_or(defaults.thinking),
            ..defaults.clone()
        };
        settings.validate()?;
        Ok(settings)
    }

    /// The grid with a chat's defaults filled in.
    pub(crate) fn resolve_grid(&self, team: &Team) -> Result<ResolvedGrid, Error> {
        let mut grid = self.grid.clone();
        if grid.protocols.is_empty() {
            grid.protocols.push(Protocol::Rrmaj);
        }
        if grid.pools.is_empty() && grid.protocols.contains(&Protocol::Veto) {
            grid.pools.push(Self::DEFAULT_POOL);
        }
        grid.trajectories.get_or_insert(team.members.len());
        grid.resolve_for_team(team)
    }

    fn validate(&self, agent_count: usize) -> Result<(), Error> {
        let (is_empty, name) = match &self.input {
            ChatInput::Messages(messages) => (messages.is_empty(), "at least one message"),
            ChatInput::Text(text) => (text.is_empty(), "a prompt of at least one character"),
            ChatInput::Tokens(tokens) => (tokens.is_empty(), "a prompt of at least one token"),
        };
        Error::ensure(!is_empty, || format!("the input is empty; give {name}"))?;
        Error::ensure(self.contexts.len() <= agent_count, || {
            format!(
                "`contexts` has {} entries, but the team has {}; give at most one per agent",
                self.contexts.len(),
                format_count(agent_count, "agent")
            )
        })?;
        Error::ensure((1..=MAX_CHOICE_COUNT).contains(&self.choice_count), || {
            format!("`choice_count` must be from 1 to {MAX_CHOICE_COUNT}, got {}", self.choice_count)
        })?;
        Error::ensure(self.stop.len() <= MAX_STOP_STRING_COUNT, || {
            format!("`stop` must have at most {MAX_STOP_STRING_COUNT} strings, got {}", self.stop.len())
        })?;
        let planted_length = self.planted.as_ref().map_or(0, String::len);
        Error::ensure(planted_length <= MAX_PLANTED_BYTES, || {
            format!("`planted` must have at most {MAX_PLANTED_BYTES} bytes, got {planted_length}")
        })?;
        let max_length = self.stop.iter().map(String::len).max().unwrap_or(0);
        Error::ensure(max_length <= MAX_STOP_STRING_BYTES, || {
            format!("each string of `stop` must have at most {MAX_STOP_STRING_BYTES} bytes, got {max_length}")
        })
    }
}
