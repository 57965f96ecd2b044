//! Converts a request body to the library's chat requests, within the server's limits.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use super::error::ApiError;
use super::routes::ServerState;
use crate::api::Lab;
use crate::config::{ChatInput, ChatRequest, Grid, Protocol};
use crate::error::Error;
use crate::eval::{ChatStream, Observer};
use crate::openai::{CompletionPrompt, GenerationParams, MessageRole, RequestError, RequestFields};
use crate::tokenizer::{Message, Role};
use crate::util::truncate_line;

/// Per request: prompts × `n`.
const MAX_CHOICE_COUNT: usize = 128;
/// Per request: prompts × `n` × M × attempts. It bounds the work that one request puts before later ones.
const MAX_TRAJECTORY_COUNT: usize = 1024;
const MAX_CHUNK_TOKENS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Text,
}

/// The running chats of one request: one per prompt.
pub struct SubmittedRequest {
    pub params: GenerationParams,
    /// Per chat.
    pub choice_count: usize,
    pub streams: Vec<ChatStream>,
}

/// Parses, validates and tokenizes `body`, and starts its generation.
pub fn submit_request(
    state: &ServerState,
    endpoint: Endpoint,
    body: &[u8],
) -> Result<SubmittedRequest, ApiError> {
    let fields = RequestFields::parse(body)?;
    let params = fields.read_generation_params()?;
    let grid = read_grid(&fields, &state.options.grid, state.find_protocol(&params.model)?)?;
    let inputs = read_inputs(&fields, endpoint)?;
    let choice_count = params.n.unwrap_or(1);
    check_range("n", choice_count, MAX_CHOICE_COUNT)?;
    if inputs.len() * choice_count > MAX_CHOICE_COUNT {
        let problem = format!("times `n` must give at most {MAX_CHOICE_COUNT} choices; split the batch");
        return Err(RequestError::new("prompt", problem).into());
    }
    // Greedy decoding stays reproducible, although the seed also selects the turn order.
    let is_sampled = params.temperature.unwrap_or(state.lab.get_settings().sampling.temperature) > 0.0;
    // 53 bits, which JavaScript represents exactly.
    let random_seed =
        (state.options.randomizes_seed && is_sampled).then(|| RandomState::new().hash_one(0) >> 11);
    let mut request = ChatRequest {
        grid,
        contexts: fields.read_field("contexts")?.unwrap_or_default(),
        kind: fields.read_field("kind")?,
        planted: fields.read_field("planted")?,
        temperature: params.temperature,
        top_p: params.top_p,
        max_tokens: params.max_tokens,
        seed: params.seed.or(random_seed),
        thinking: params.thinking,
        stop: params.stop.clone(),
        choice_count,
        ..ChatRequest::new(Vec::new())
    };
    // No prompt starts unless all are valid.
    let (mut chats, mut trajectory_count) = (Vec::new(), 0);
    for input in inputs {
        request.input = input;
        let chat = state.lab.prepare_chat(&request)?;
        trajectory_count += chat.max_record_count;
        if trajectory_count > MAX_TRAJECTORY_COUNT {
            let problem =
                format!("times `n`, the prompts and the attempts must be at most {MAX_TRAJECTORY_COUNT}");
            return Err(RequestError::new("trajectories", problem).into());
        }
        chats.push(chat);
    }
    let streams = chats.into_iter().map(|chat| state.lab.submit_chat(chat)).collect::<Result<_, _>>()?;
    Ok(SubmittedRequest { params, choice_count, streams })
}

/// Loads the models, and returns the protocols of `defaults`, or else the built-in ones that the team can run.
/// Fails if the first of those, or any that `defaults` names, cannot run.
pub fn list_served_protocols(
    lab: &Lab,
    defaults: &Grid,
    observer: &dyn Observer,
) -> Result<Vec<Protocol>, Error> {
    let check_protocol = |protocol: &Protocol| {
        let check_input = |input: ChatInput| {
            let grid = defaults.clone().with_protocols([protocol.clone()]);
            lab.prepare_chat(&ChatRequest::new(input).with_grid(grid).with_max_tokens(1).with_planted("1"))
                .map(drop)
        };
        // A base model has no chat template, but can complete a prompt.
        check_input(vec![Message::new(Role::User, "1")].into())
            .or_else(|error| check_input(ChatInput::Text("1".into())).map_err(|_| error))
    };
    let mut protocols = defaults.protocols.clone();
    if protocols.is_empty() {
        check_protocol(&Protocol::Rrmaj)?;
        let built_in = Protocol::list_names().into_iter().filter_map(|name| name.parse().ok());
        protocols.extend(built_in.filter(|protocol| check_protocol(protocol).is_ok()));
    }
    for (index, protocol) in defaults.protocols.iter().enumerate() {
        let name = protocol.get_name();
        Error::ensure(protocols[..index].iter().all(|other| other.get_name() != name), || {
            format!("`protocols` names {name} twice, but a request selects a protocol by its name; drop one")
        })?;
        check_protocol(protocol)?;
    }
    lab.load_models(observer)?;
    Ok(protocols)
}

fn read_inputs(fields: &RequestFields, endpoint: Endpoint) -> Result<Vec<ChatInput>, RequestError> {
    let convert_message = |(role, content)| match role {
        MessageRole::System => Message { role: Role::System, content },
        MessageRole::User => Message { role: Role::User, content },
        MessageRole::Assistant => Message { role: Role::Assistant, content },
    };
    let convert_prompt = |prompt| match prompt {
        CompletionPrompt::Text(text) => ChatInput::Text(text),
        CompletionPrompt::Tokens(tokens) => ChatInput::Tokens(tokens),
    };
    Ok(match endpoint {
        Endpoint::Chat => {
            vec![Vec::from_iter(fields.read_messages()?.into_iter().map(convert_message)).into()]
        }
        Endpoint::Text => fields.read_prompts()?.into_iter().map(convert_prompt).collect(),
    })
}

/// `defaults` with `protocol`, and with the axes that the request sets.
fn read_grid(fields: &RequestFields, defaults: &Grid, protocol: &Protocol) -> Result<Grid, RequestError> {
    let mut grid = defaults.clone().with_protocols([protocol.clone()]);
    if let Some(chunk) = fields.read_any_field(&["chunk", "k", "K"])? {
        check_range("chunk", chunk, MAX_CHUNK_TOKENS)?;
        grid.chunks = vec![chunk];
    }
    if let Some(count) = fields.read_any_field(&["trajectories", "m", "M"])? {
        check_range("trajectories", count, MAX_TRAJECTORY_COUNT)?;
        grid.trajectories = Some(count);
    }
    read_axis(fields, "pool", &mut grid.pools)?;
    read_axis(fields, "vote", &mut grid.votes)?;
    read_axis(fields, "early_stop", &mut grid.early_stops)?;
    Ok(grid)
}

/// Replaces `axis` with the value of the field `name`, which has the syntax of the flag.
fn read_axis<T: FromStr<Err: Display>>(
    fields: &RequestFields,
    name: &'static str,
    axis: &mut Vec<T>,
) -> Result<(), RequestError> {
    if let Some(text) = fields.read_field::<String>(name)? {
        let convert_error = |error: T::Err| {
            RequestError::new(name, format!("is invalid: {}", truncate_line(&error.to_string())))
        };
        *axis = vec![text.parse().map_err(convert_error)?];
    }
    Ok(())
}

fn check_range(name: &'static str, value: usize, max_value: usize) -> Result<(), RequestError> {
    if (1..=max_value).contains(&value) {
        return Ok(());
    }
    Err(RequestError::new(name, format!("must be from 1 to {max_value}, got {value}")))
}
