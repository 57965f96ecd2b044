//! The agents' prompts for a chat's input.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::config::ChatInput;
use crate::engine::{EngineError, ModelId};
use crate::error::Error;
use crate::eval::EvalSetup;
use crate::eval::agent_specs::AgentPromptSpec;
use crate::eval::team_prompts::MAX_BYTES_PER_TOKEN;
use crate::protocol::OutputFormat;
use crate::scoring::Question;
use crate::tokenizer::{Message, ReasoningFormat, Role, Token};

/// What replaces the system message and the few-shot examples in the [`EvalSetup`] of one chat.
pub struct Conversation {
    pub(super) input: ChatInput,
    /// Set once the prompts are known.
    pub output_format: OutputFormat,
    /// By agent and question text. It moves tokenization to the thread that prepares the chat.
    prompt_cache: Mutex<HashMap<(AgentPromptSpec, String), Vec<Token>>>,
}

impl Conversation {
    /// A template cannot remove the reasoning of an earlier response itself, because message content is escaped.
    /// `formats` are those of the team's models; the markers of other models stay text.
    pub(super) fn new(mut input: ChatInput, formats: &[&ReasoningFormat]) -> Self {
        if let ChatInput::Messages(messages) = &mut input {
            for Message { role, content } in messages {
                if *role == Role::Assistant {
                    *content =
                        formats.iter().copied().fold(content.as_str(), strip_format_reasoning).to_owned();
                }
            }
        }
        Self { input, output_format: OutputFormat::default(), prompt_cache: Mutex::default() }
    }

    /// The text that has the role of the question: the last user message, or the prompt.
    pub(super) fn get_question_text(&self) -> &str {
        match &self.input {
            ChatInput::Messages(messages) => &messages[find_question_index(messages)].content,
            ChatInput::Text(text) => text,
            ChatInput::Tokens(_) => "",
        }
    }

    /// The messages, with the content of `question_message` in place of the question.
    pub fn replace_question(&self, question_message: Message) -> Vec<Message> {
        let ChatInput::Messages(messages) = &self.input else { return vec![question_message] };
        let mut messages = messages.clone();
        let index = find_question_index(&messages);
        messages[index].content = question_message.content;
        messages
    }

    /// Fails if the prompt and `max_tokens` together exceed the model's context length.
    pub fn encode_prompt(
        &self,
        setup: &EvalSetup,
        question: &Question,
        spec: AgentPromptSpec,
    ) -> Result<Vec<Token>, Error> {
        let mut cache = self.prompt_cache.lock().unwrap_or_else(PoisonError::into_inner);
        let (model, key) = (spec.model, (spec, question.text.clone()));
        if !cache.contains_key(&key) {
            let prompt = self.encode_input(setup, question, &key.0)?;
            cache.insert(key.clone(), prompt);
        }
        check_prompt_length(setup, model, cache[&key].len())?;
        Ok(cache[&key].clone())
    }

    fn encode_input(
        &self,
        setup: &EvalSetup,
        question: &Question,
        AgentPromptSpec { model, context, injection }: &AgentPromptSpec,
    ) -> Result<Vec<Token>, Error> {
        let tokenizer = setup.models.get_tokenizer(*model);
        // Tokenizing megabytes takes seconds, so an oversized prompt is first rejected by its byte length.
        // Any other prompt is tokenized, so that an error about `max_tokens` reports the exact length.
        let check_byte_count = |count: usize| {
            let min_token_count = count / MAX_BYTES_PER_TOKEN;
            if min_token_count <= setup.models.get_context_length(*model) {
                return Ok(());
            }
            check_prompt_length(setup, *model, min_token_count)
        };
        let format_preamble = || {
            String::from_iter(
                [context, injection].into_iter().flatten().flat_map(|text| [text.as_str(), "\n\n"]),
            )
        };
        match &self.input {
            ChatInput::Messages(_) => {
                let messages = setup.build_messages(question, context.as_deref(), injection.as_deref())?;
                // The markup of a message, even an empty one, counts as one token.
                check_byte_count(
                    messages.iter().map(|message| message.content.len() + MAX_BYTES_PER_TOKEN).sum(),
                )?;
                Ok(tokenizer.encode_prompt(&messages, setup.settings.thinking)?)
            }
            ChatInput::Text(text) => {
                let preamble = format_preamble();
                check_byte_count(preamble.len() + text.len())?;
                Ok(tokenizer.insert_preamble(&preamble, tokenizer.encode_raw_prompt(text)?)?)
            }
            ChatInput::Tokens(tokens) => {
                let (preamble, vocab_size) = (format_preamble(), tokenizer.vocab_size());
                check_byte_count(preamble.len())?;
                if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
                    return Err(EngineError::TokenOutOfRange { token, model: *model, vocab_size }.into());
                }
                Ok(tokenizer.insert_preamble(&preamble, tokens.clone())?)
            }
        }
    }
}

/// The text after the last closing marker of `format`, or, if that is empty, the text before the first block.
fn strip_format_reasoning<'a>(text: &'a str, format: &ReasoningFormat) -> &'a str {
    let Some((before, after)) = text.rsplit_once(format.close.text.as_str()) else { return text };
    match after.strip_prefix(format.close.annotation).unwrap_or(after).trim_start() {
        "" => before.split_once(format.open.text.as_str()).map_or("", |(content, _)| content),
        content => content,
    }
}

/// The index of the last user message, or else of the last message. `messages` is not empty.
fn find_question_index(messages: &[Message]) -> usize {
    messages.iter().rposition(|message| message.role == Role::User).unwrap_or(messages.len() - 1)
}

fn check_prompt_length(setup: &EvalSetup, model: ModelId, token_count: usize) -> Result<(), EngineError> {
    let tokens = token_count.saturating_add(setup.settings.max_tokens);
    let limit = setup.models.get_context_length(model);
    if tokens > limit { Err(EngineError::ContextTooLong { tokens, limit }) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokenizer::ReasoningMarker;

    #[test]
    fn history_is_stripped_only_at_markers_of_the_team() {
        let [open, close] = ["[THINK]", "[/THINK]"].map(|text| ReasoningMarker {
            tokens: vec![0],
            text: text.into(),
            annotation: "",
        });
        let format = ReasoningFormat { open, close, prefill: String::new() };
        for (content, expected) in [
            ("[THINK]4?[/THINK]\n\nIt is 9.", "It is 9."),
            ("It is 9.[THINK]4?[/THINK]", "It is 9."),
            ("End with </reasoning> or </think>.", "End with </reasoning> or </think>."),
            ("[THINK]4?[/THINK]Use <thought>a</thought> here.", "Use <thought>a</thought> here."),
        ] {
            let input = ChatInput::Messages(vec![Message::new(Role::Assistant, content)]);
            assert_eq!(Conversation::new(input, &[&format]).get_question_text(), expected);
        }
    }
}
