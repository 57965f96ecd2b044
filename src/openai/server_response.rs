//! The response bodies that a server sends.

use serde::Serialize;

use super::FinishReason;

/// A chat or text completion, or one chunk of its stream. `E` is the type of the server's extension.
#[derive(Serialize)]
pub struct ResponseBody<'a, E> {
    pub id: &'a str,
    pub object: &'static str,
    /// In seconds since the Unix epoch.
    pub created: u64,
    pub model: &'a str,
    pub choices: Vec<ResponseChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<ResponseUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rrmaj: Option<E>,
}

#[derive(Serialize)]
pub struct ResponseChoice<'a> {
    pub index: usize,
    #[serde(flatten)]
    pub output: ChoiceOutput<'a>,
    /// Always `null`, but clients require the key.
    pub logprobs: (),
    pub finish_reason: Option<FinishReason>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChoiceOutput<'a> {
    Message(ResponseMessage<'a>),
    Delta(ResponseMessage<'a>),
    Text(&'a str),
}

#[derive(Default, Serialize)]
pub struct ResponseMessage<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<&'a str>,
    /// An extension of DeepSeek, vLLM and llama-server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<&'a str>,
}

#[derive(Clone, Copy, Serialize)]
pub struct ResponseUsage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
}

#[derive(Serialize)]
pub struct ModelList<'a> {
    pub object: &'static str,
    pub data: Vec<ModelCard<'a>>,
}

#[derive(Serialize)]
pub struct ModelCard<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub owned_by: &'static str,
}

#[derive(Serialize)]
pub struct ErrorBody<'a> {
    pub error: ErrorDetail<'a>,
}

#[derive(Serialize)]
pub struct ErrorDetail<'a> {
    pub message: &'a str,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub param: Option<&'static str>,
    pub code: Option<&'static str>,
}
