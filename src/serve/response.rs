//! Builds response bodies and stream chunks from the library's results.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use serde::Serialize;

use super::error::substitute_fields;
use super::request::Endpoint;
use crate::eval::{ChatResponse, Choice, Delta, Selection, Verdict};
use crate::openai::{
    ChoiceOutput, FinishReason, ResponseBody, ResponseChoice, ResponseMessage, ResponseUsage,
};
use crate::protocol::{Dissent, Finish, Turn};
use crate::scoring::Kind;
use crate::voting::Escalation;

const ASSISTANT_ROLE: &str = "assistant";

pub type Body<'a> = ResponseBody<'a, Extension<'a>>;

/// The `rrmaj` field of a response.
#[derive(Serialize)]
pub struct Extension<'a> {
    seed: Option<u64>,
    warnings: BTreeSet<String>,
    choices: Vec<ChoiceExtension<'a>>,
}

#[derive(Serialize)]
struct ChoiceExtension<'a> {
    index: usize,
    kind: Kind,
    selection: Selection,
    winner: Option<usize>,
    turns: &'a [Turn],
    dissent: Option<&'a Dissent>,
    abstention: Option<Escalation>,
    vote: &'a Verdict,
}

/// The fields that all chunks of one response share. Its `responses` arguments have one entry per prompt.
pub struct ResponseBuilder {
    endpoint: Endpoint,
    is_stream: bool,
    id: String,
    created: u64,
    model: String,
}

pub fn get_unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl ResponseBuilder {
    pub fn new(endpoint: Endpoint, is_stream: bool, model: String) -> Self {
        let prefix = if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{prefix}-{:016x}", RandomState::new().hash_one(0));
        Self { endpoint, is_stream, id, created: get_unix_seconds(), model }
    }

    pub fn build_whole_body<'a>(&'a self, responses: &'a [ChatResponse]) -> Body<'a> {
        let build_choice = |(index, (_, choice)): (usize, (_, &'a Choice))| {
            let reasoning_content = Some(choice.reasoning.as_str()).filter(|text| !text.is_empty());
            let message = ResponseMessage {
                role: Some(ASSISTANT_ROLE),
                content: Some(&choice.content),
                reasoning_content,
            };
            self.build_choice(index, message, Some(choice.finish))
        };
        Body {
            usage: Some(sum_usage(responses)),
            rrmaj: Some(build_extension(responses)),
            ..self.build_body(iter_choices(responses).enumerate().map(build_choice).collect())
        }
    }

    /// The chunks that start a stream: for a chat, the role of each choice.
    pub fn build_first_chunks(&self, choice_count: usize) -> Vec<Body<'_>> {
        let build_chunk = |index| {
            let message =
                ResponseMessage { role: Some(ASSISTANT_ROLE), content: Some(""), reasoning_content: None };
            self.build_body(vec![self.build_choice(index, message, None)])
        };
        (0..choice_count).filter(|_| self.endpoint == Endpoint::Chat).map(build_chunk).collect()
    }

    pub fn build_delta_chunk<'a>(&'a self, delta: &'a Delta) -> Body<'a> {
        let message = ResponseMessage {
            role: None,
            content: (!delta.is_reasoning).then_some(&delta.text),
            reasoning_content: delta.is_reasoning.then_some(&delta.text),
        };
        self.build_body(vec![self.build_choice(delta.choice, message, None)])
    }

    /// The finish reason of each choice, with the extension in the last of those chunks; then the usage.
    pub fn build_last_chunks<'a>(
        &'a self,
        responses: &'a [ChatResponse],
        include_usage: bool,
    ) -> Vec<Body<'a>> {
        let build_chunk = |(index, (_, choice)): (usize, (_, &Choice))| {
            self.build_body(vec![self.build_choice(index, ResponseMessage::default(), Some(choice.finish))])
        };
        let mut chunks = Vec::from_iter(iter_choices(responses).enumerate().map(build_chunk));
        if let Some(chunk) = chunks.last_mut() {
            chunk.rrmaj = Some(build_extension(responses));
        }
        chunks.extend(
            include_usage.then(|| Body { usage: Some(sum_usage(responses)), ..self.build_body(Vec::new()) }),
        );
        chunks
    }

    fn build_body<'a>(&'a self, choices: Vec<ResponseChoice<'a>>) -> Body<'a> {
        let object = match self.endpoint {
            Endpoint::Chat if self.is_stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Text => "text_completion",
        };
        Body {
            id: &self.id,
            object,
            created: self.created,
            model: &self.model,
            choices,
            usage: None,
            rrmaj: None,
        }
    }

    fn build_choice<'a>(
        &self,
        index: usize,
        message: ResponseMessage<'a>,
        finish: Option<Finish>,
    ) -> ResponseChoice<'a> {
        let output = match self.endpoint {
            Endpoint::Chat if self.is_stream => ChoiceOutput::Delta(message),
            Endpoint::Chat => ChoiceOutput::Message(message),
            Endpoint::Text => ChoiceOutput::Text(message.content.unwrap_or_default()),
        };
        let finish_reason = finish.map(|finish| match finish {
            Finish::Stop => FinishReason::Stop,
            Finish::Length => FinishReason::Length,
        });
        ResponseChoice { index, output, logprobs: (), finish_reason }
    }
}

fn iter_choices(responses: &[ChatResponse]) -> impl Iterator<Item = (Kind, &Choice)> {
    responses.iter().flat_map(|response| response.choices.iter().map(|choice| (response.kind, choice)))
}

fn sum_usage(responses: &[ChatResponse]) -> ResponseUsage {
    let prompt_tokens = responses.iter().map(|response| response.usage.prompt_tokens).sum();
    let completion_tokens = responses.iter().map(|response| response.usage.completion_tokens).sum();
    ResponseUsage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
}

fn build_extension(responses: &[ChatResponse]) -> Extension<'_> {
    let choices = iter_choices(responses).enumerate().map(|(index, (kind, choice))| {
        let record = choice.winner.map(|winner| &choice.verdict.trajectories[winner]);
        ChoiceExtension {
            index,
            kind,
            selection: choice.selection,
            winner: choice.winner,
            turns: record.map_or(&[], |record| &record.turns),
            dissent: record.and_then(|record| record.dissent.as_ref()),
            abstention: choice.verdict.vote.escalation,
            vote: &choice.verdict,
        }
    });
    Extension {
        seed: responses.first().map(|response| response.seed),
        warnings: responses
            .iter()
            .flat_map(|response| &response.notes)
            .map(|note| substitute_fields(note))
            .collect(),
        choices: choices.collect(),
    }
}
