//! The JSON bodies of `POST /v1/completions`, with the extensions of vLLM, SGLang and llama-server.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum CompletionPrompt {
    Tokens(Vec<u32>),
    /// The server tokenizes the text and interprets any control tokens in it, so it must not contain user input.
    Text(String),
}

#[derive(Debug, Serialize)]
pub struct CompletionRequest {
    pub model: String,
    pub prompt: CompletionPrompt,
    pub max_tokens: usize,
    pub temperature: f64,
    pub top_p: f64,
    pub seed: u64,
    /// Extension: token ids that end the completion.
    pub stop_token_ids: Vec<u32>,
    /// vLLM and SGLang extension: fills [`CompletionChoice::token_ids`].
    pub return_token_ids: bool,
    /// vLLM and SGLang extensions: whether [`CompletionChoice::text`] omits special tokens, such as reasoning
    /// markers, and whether it pads them with spaces.
    pub skip_special_tokens: bool,
    pub spaces_between_special_tokens: bool,
    /// llama-server extension: together with `verbose`, fills [`VerboseOutput::tokens`].
    pub return_tokens: bool,
    pub verbose: bool,
    #[serde(flatten)]
    pub logit_processors: LogitProcessors,
}

/// The sampling parameters other than temperature and top-p. For an omitted one, a server uses its own default
/// or the checkpoint's.
#[derive(Debug, Serialize)]
pub struct LogitProcessors {
    pub top_k: i64,
    pub min_p: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub repetition_penalty: f64,
    /// llama-server's name for `repetition_penalty`.
    pub repeat_penalty: f64,
    /// llama-server's sampler chain, in order. Its default applies top-p before temperature, and a GGUF file's
    /// metadata can enable others, such as XTC.
    pub samplers: [&'static str; 2],
    /// llama-server extension. A nonzero value replaces `samplers`.
    pub mirostat: u8,
    /// llama-server extension, which varies the temperature with the entropy.
    pub dynatemp_range: f64,
    pub ignore_eos: bool,
    /// An empty map clears llama-server's own biases, which also implement its `--ignore-eos`.
    pub logit_bias: BTreeMap<u32, f64>,
}

impl LogitProcessors {
    /// The values that leave only temperature and then top-p, as in the local sampler.
    pub const DISABLED: Self = Self {
        top_k: -1,
        min_p: 0.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        repetition_penalty: 1.0,
        repeat_penalty: 1.0,
        samplers: ["temperature", "top_p"],
        mirostat: 0,
        dynatemp_range: 0.0,
        ignore_eos: false,
        logit_bias: BTreeMap::new(),
    };
}

/// The response to a request for one completion.
#[derive(Debug, Deserialize)]
pub struct CompletionResponse {
    pub choices: [CompletionChoice; 1],
    pub usage: CompletionUsage,
    #[serde(default, rename = "__verbose")]
    pub verbose: VerboseOutput,
}

#[derive(Debug, Deserialize)]
pub struct CompletionChoice {
    pub text: String,
    pub finish_reason: Option<FinishReason>,
    /// vLLM and SGLang extension: the sampled token ids.
    pub token_ids: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// The model sampled a stop token.
    Stop,
    /// The completion reached `max_tokens`.
    Length,
    /// Any other reason, such as `abort` during a server shutdown.
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct CompletionUsage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

/// llama-server's extension of a response.
#[derive(Debug, Default, Deserialize)]
pub struct VerboseOutput {
    /// The sampled token ids.
    pub tokens: Option<Vec<u32>>,
}

/// Extracts the message from an error response `body`. Falls back to the whole body for an unknown format.
pub fn parse_error_message(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let message =
        [&json["error"]["message"], &json["message"], &json["error"]].into_iter().find_map(Value::as_str);
    message.map_or_else(|| String::from_utf8_lossy(body).trim().to_owned(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_message_is_parsed_from_each_known_format() {
        for body in
            [r#"{"error":{"message":"busy"}}"#, r#"{"message":"busy"}"#, r#"{"error":"busy"}"#, "busy\n"]
        {
            assert_eq!(parse_error_message(body.as_bytes()), "busy", "{body}");
        }
    }
}
