//! The request bodies that a server receives at `/v1/chat/completions` and `/v1/completions`.
//!
//! Fields are read one at a time, so that an error names its field. `null` is the same as an absent field.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use super::CompletionPrompt;
use crate::util::{quote_value, truncate_line};

/// The fields of OpenAI, vLLM and llama-server that would change the result but are not implemented, each with a
/// JSON array of its values that change nothing.
const UNSUPPORTED_FIELDS: &[(&str, &str)] = &[
    ("tools", "[[]]"),
    ("functions", "[[]]"),
    ("tool_choice", r#"["none", "auto"]"#),
    ("function_call", r#"["none", "auto"]"#),
    ("web_search_options", "[]"),
    ("response_format", r#"[{"type": "text"}]"#),
    ("modalities", r#"[["text"]]"#),
    ("audio", "[]"),
    ("verbosity", r#"["medium"]"#),
    ("logprobs", "[false]"),
    ("top_logprobs", "[0]"),
    ("prompt_logprobs", "[]"),
    ("echo", "[false]"),
    ("suffix", r#"[""]"#),
    ("best_of", "[1]"),
    ("use_beam_search", "[false]"),
    ("logit_bias", "[{}, []]"),
    ("frequency_penalty", "[0]"),
    ("presence_penalty", "[0]"),
    ("repetition_penalty", "[1]"),
    ("repeat_penalty", "[1]"),
    ("top_k", "[0, -1]"),
    ("min_p", "[0]"),
    ("typical_p", "[1]"),
    ("mirostat", "[0]"),
    ("min_tokens", "[0]"),
    ("ignore_eos", "[false]"),
    ("stop_token_ids", "[[]]"),
    ("include_stop_str_in_output", "[false]"),
    ("truncate_prompt_tokens", "[]"),
    ("allowed_token_ids", "[]"),
    ("bad_words", "[[]]"),
    ("grammar", r#"[""]"#),
    ("json_schema", "[]"),
    ("structured_outputs", "[]"),
    ("guided_json", "[]"),
    ("guided_regex", "[]"),
    ("guided_choice", "[]"),
    ("guided_grammar", "[]"),
    ("chat_template", "[]"),
    ("documents", "[[]]"),
    ("add_generation_prompt", "[true]"),
    ("continue_final_message", "[false]"),
];

/// Why a request body is invalid.
#[derive(Debug, PartialEq, Eq)]
pub struct RequestError {
    pub field: Option<&'static str>,
    pub message: String,
}

impl RequestError {
    pub fn new(field: &'static str, problem: impl AsRef<str>) -> Self {
        Self { field: Some(field), message: format!("`{field}` {}", problem.as_ref()) }
    }
}

/// The top-level fields of a body, not yet parsed. Those that nothing reads are ignored.
pub struct RequestFields<'a>(BTreeMap<String, Option<&'a RawValue>>);

/// The fields that both endpoints share.
#[derive(Debug, PartialEq)]
pub struct GenerationParams {
    pub model: String,
    pub stream: bool,
    pub include_usage: bool,
    pub n: Option<usize>,
    pub stop: Vec<String>,
    pub seed: Option<u64>,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub max_tokens: Option<usize>,
    pub thinking: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MessageRole {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a role and content")]
struct RawMessage<'a> {
    role: MessageRole,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    tool_calls: Option<Vec<IgnoredAny>>,
    function_call: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a type and text")]
struct ContentPart {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct TemplateArguments {
    #[serde(alias = "thinking")]
    enable_thinking: Option<bool>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ReasoningEffort {
    #[serde(alias = "minimal")]
    None,
    #[serde(alias = "low", alias = "medium", alias = "xhigh")]
    High,
}

impl<'a> RequestFields<'a> {
    /// Fails unless `body` is a JSON object in which no unsupported field has an effect.
    pub fn parse(body: &'a [u8]) -> Result<Self, RequestError> {
        let fields = serde_json::from_slice(body).map(Self).map_err(|error| RequestError {
            field: None,
            message: format!("the body must be a JSON object: {}", truncate_line(&error.to_string())),
        })?;
        for &(name, neutral_values) in UNSUPPORTED_FIELDS {
            if fields.get_raw(name).is_some_and(|value| !is_listed(value, neutral_values)) {
                return Err(RequestError::new(
                    name,
                    "is not supported, and would change the result; remove it",
                ));
            }
        }
        Ok(fields)
    }

    /// Parses the field `name`, if it is present.
    pub fn read_field<T: Deserialize<'a>>(&self, name: &'static str) -> Result<Option<T>, RequestError> {
        self.get_raw(name).map(|value| parse_value(name, value)).transpose()
    }

    /// Parses the first of the synonyms `names` that is present.
    pub fn read_any_field<T: Deserialize<'a>>(
        &self,
        names: &[&'static str],
    ) -> Result<Option<T>, RequestError> {
        names.iter().find_map(|name| self.read_field(name).transpose()).transpose()
    }

    pub fn read_generation_params(&self) -> Result<GenerationParams, RequestError> {
        let stream_options = self.read_field::<StreamOptions>("stream_options")?;
        let template_arguments = self.read_field::<TemplateArguments>("chat_template_kwargs")?;
        let effort = self.read_field::<ReasoningEffort>("reasoning_effort")?;
        Ok(GenerationParams {
            model: parse_value("model", self.require_raw("model")?)?,
            stream: self.read_field("stream")?.unwrap_or(false),
            include_usage: stream_options.and_then(|options| options.include_usage).unwrap_or(false),
            n: self.read_field("n")?,
            stop: self.get_raw("stop").map_or(Ok(Vec::new()), |value| parse_one_or_many("stop", value))?,
            seed: self.read_seed()?,
            temperature: self.read_field("temperature")?,
            top_p: self.read_field("top_p")?,
            max_tokens: self.read_any_field(&["max_completion_tokens", "max_tokens"])?,
            thinking: (template_arguments.and_then(|arguments| arguments.enable_thinking))
                .or(effort.map(|effort| effort != ReasoningEffort::None)),
        })
    }

    /// The role and the text of each message.
    pub fn read_messages(&self) -> Result<Vec<(MessageRole, String)>, RequestError> {
        let messages: Vec<RawMessage> = parse_value("messages", self.require_raw("messages")?)?;
        if messages.is_empty() {
            return Err(RequestError::new("messages", "must have at least one message"));
        }
        messages.into_iter().map(|message| Ok((message.role, message.read_text()?))).collect()
    }

    /// At least one prompt.
    pub fn read_prompts(&self) -> Result<Vec<CompletionPrompt>, RequestError> {
        let value = self.require_raw("prompt")?;
        let prompts = parse_one_or_many("prompt", value)
            .map(|texts| Vec::from_iter(texts.into_iter().map(CompletionPrompt::Text)))
            .or_else(|_| {
                let sequences = parse_one_or_many("prompt", value);
                sequences.map(|sequences| sequences.into_iter().map(CompletionPrompt::Tokens).collect())
            });
        prompts.ok().filter(|prompts| !prompts.is_empty()).ok_or_else(|| {
            RequestError::new(
                "prompt",
                "must be a string, an array of token ids, or a non-empty array of either",
            )
        })
    }

    /// A negative seed is reinterpreted as unsigned.
    fn read_seed(&self) -> Result<Option<u64>, RequestError> {
        let convert_seed = |seed: Number| {
            (seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))
                .ok_or_else(|| RequestError::new("seed", format!("must be a 64-bit integer, got {seed}")))
        };
        self.read_field("seed")?.map(convert_seed).transpose()
    }

    fn get_raw(&self, name: &str) -> Option<&'a RawValue> {
        *self.0.get(name)?
    }

    fn require_raw(&self, name: &'static str) -> Result<&'a RawValue, RequestError> {
        self.get_raw(name).ok_or_else(|| RequestError::new(name, "is required"))
    }
}

impl RawMessage<'_> {
    /// The parts of an array are joined with newlines.
    fn read_text(&self) -> Result<String, RequestError> {
        let create_error = |problem: &str| RequestError::new("messages", problem);
        if self.function_call.is_some() || self.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty()) {
            return Err(create_error("has a tool call, which is not supported; remove it"));
        }
        let read_part = |ContentPart { kind, text }| {
            text.filter(|_| kind == "text").ok_or_else(|| {
                create_error(&format!(
                    "has a content part of type {} without text; send only text",
                    quote_value(&kind)
                ))
            })
        };
        match self.content {
            None if self.role == MessageRole::Assistant => Ok(String::new()),
            None => Err(create_error("has a message without content")),
            Some(value) if value.get().starts_with('[') => {
                let parts: Vec<ContentPart> = parse_value("messages", value)?;
                Ok(parts.into_iter().map(read_part).collect::<Result<Vec<_>, _>>()?.join("\n"))
            }
            Some(value) => parse_value("messages", value),
        }
    }
}

fn parse_value<'a, T: Deserialize<'a>>(name: &'static str, value: &'a RawValue) -> Result<T, RequestError> {
    serde_json::from_str(value.get()).map_err(|error| {
        // The position is relative to `value`, so it would mislead.
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
        RequestError::new(name, format!("is invalid: {}", truncate_line(cause)))
    })
}

fn parse_one_or_many<T: DeserializeOwned>(
    name: &'static str,
    value: &RawValue,
) -> Result<Vec<T>, RequestError> {
    parse_value(name, value).or_else(|error| parse_value(name, value).map(|one| vec![one]).map_err(|_| error))
}

/// Whether `value` is an element of the JSON array `list`. Numbers are compared by value.
fn is_listed(value: &RawValue, list: &str) -> bool {
    /// No listed value is longer, even with indentation. A longer one is not parsed.
    const MAX_VALUE_BYTES: usize = 256;
    let list: Vec<Value> = serde_json::from_str(list).expect("the list is a JSON array");
    value.get().len() <= MAX_VALUE_BYTES
        && serde_json::from_str::<Value>(value.get()).is_ok_and(|value| {
            list.iter().any(|item| *item == value || (item.is_number() && item.as_f64() == value.as_f64()))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsupported_field_is_accepted_only_at_a_neutral_value() {
        for &(name, neutral_values) in UNSUPPORTED_FIELDS {
            let parse_with = |value: &Value| {
                let body = format!("{{\"{name}\": {value}}}");
                RequestFields::parse(body.as_bytes()).map(drop).map_err(|error| error.field)
            };
            let neutral_values: Vec<Value> = serde_json::from_str(neutral_values).unwrap();
            neutral_values
                .iter()
                .chain([&Value::Null])
                .for_each(|value| assert_eq!(parse_with(value), Ok(())));
            assert_eq!(parse_with(&Value::from(0.5)), Err(Some(name)));
        }
    }

    #[test]
    fn thinking_follows_template_arguments_and_then_reasoning_effort() {
        for (fields, expected) in [
            (r#""user": "a""#, None),
            (r#""reasoning_effort": "none""#, Some(false)),
            (r#""reasoning_effort": "low""#, Some(true)),
            (r#""reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": false}"#, Some(false)),
        ] {
            let body = format!(r#"{{"model": "maj", {fields}}}"#);
            let params = RequestFields::parse(body.as_bytes()).unwrap().read_generation_params().unwrap();
            assert_eq!(params.thinking, expected, "{fields}");
        }
    }
}
