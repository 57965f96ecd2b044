//! A model's tokenizer and chat template: messages to token ids, and token ids to bytes.

mod added_tokens;
mod chat_template;
mod checkpoint;
mod encoder;
mod error;
mod escape;
mod gguf_metadata;
mod message;
mod pre_tokenizer;
mod raw_prompt;
mod reasoning_format;
mod response_format;
mod role_markers;
mod template_probe;
#[cfg(test)]
pub(crate) mod tests;
mod tokenizer_json;
mod vocabulary;

use std::path::Path;

pub use checkpoint::read_checkpoint_metadata;
pub use error::TokenizerError;
pub use gguf_metadata::validate_scheme;
pub use message::{Message, Role};
pub use reasoning_format::{ReasoningFormat, ReasoningMarker};
pub use role_markers::escape_role_markers;

use crate::gguf::{FileError, Gguf};
use added_tokens::TextSegment;
use chat_template::ChatTemplate;
use encoder::Encoder;
use escape::Markers;
use response_format::ResponseFormat;
use vocabulary::Vocabulary;

/// Encodes chats and completion text to one model's token ids, and decodes ids to bytes.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    encoder: Encoder,
    markers: Markers,
    /// The error for a missing or invalid template is deferred until a prompt is encoded.
    template: Result<ChatTemplate, TokenizerError>,
    /// The BOS token, if `add_bos_token` requires one even when the template emits none.
    required_bos: Option<u32>,
    response_format: ResponseFormat,
}

impl Tokenizer {
    /// Loads the embedded `tokenizer.json` if the file has one, and otherwise its `tokenizer.ggml.*` keys.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self, FileError> {
        Self::with_template(gguf, None)
    }

    /// Like [`Self::from_gguf`]. `template` overrides the chat template, as (path for error messages,
    /// template source).
    pub fn with_template(gguf: &Gguf, template: Option<(&Path, &str)>) -> Result<Self, FileError> {
        let (template_path, template) = match template {
            Some((path, source)) => (path, Some(source)),
            None => (gguf.path(), gguf.get_string(gguf_metadata::CHAT_TEMPLATE_KEY)?),
        };
        let definition = gguf_metadata::read_definition(gguf)?;
        let special_tokens = gguf_metadata::read_special_tokens(gguf)?;
        let vocabulary = Vocabulary::new(definition.tokens, &definition.scheme, &special_tokens)
            .map_err(|reason| FileError::corrupted(gguf.path(), reason))?;
        let encoder = Encoder::new(&vocabulary, definition.merges, definition.scheme).map_err(|error| {
            FileError::corrupted(gguf.path(), format!("its BPE merges are invalid: {error}"))
        })?;
        let named_tokens = gguf_metadata::read_named_tokens(gguf, &vocabulary)?;
        let mut tokenizer = Self {
            markers: Markers::new(&vocabulary),
            template: ChatTemplate::new(template_path, template, named_tokens),
            required_bos: special_tokens.bos.filter(|_| special_tokens.add_bos),
            vocabulary,
            encoder,
            response_format: ResponseFormat::default(),
        };
        tokenizer.derive_response_format();
        Ok(tokenizer)
    }

    /// Renders `messages` with the chat template, including the generation prompt, and tokenizes the result.
    ///
    /// Message content is always encoded as plain text, even if it contains a control token's text. It is
    /// tokenized together with the adjacent template text.
    pub fn encode_prompt(&self, messages: &[Message], thinking: bool) -> Result<Vec<u32>, TokenizerError> {
        self.encode_chat(messages, thinking, "")
    }

    /// Like [`Self::encode_prompt`] without thinking, for a response whose first token must be its answer. If the
    /// template cannot disable reasoning, the prompt ends with an empty reasoning block.
    pub fn encode_direct_prompt(&self, messages: &[Message]) -> Result<Vec<u32>, TokenizerError> {
        self.encode_chat(messages, false, &self.response_format.direct_suffix)
    }

    /// Whether the chat template renders two different last user messages as the same prompt, alone or after
    /// earlier turns.
    pub fn ignores_user_message(&self) -> bool {
        [&[][..], &[Role::System, Role::User, Role::Assistant]].into_iter().any(|earlier_roles| {
            let [first, second] = ["a question", "other text"].map(|text| {
                let earlier_turns = earlier_roles.iter().map(|&role| Message::new(role, "text"));
                self.encode_prompt(
                    &Vec::from_iter(earlier_turns.chain([Message::new(Role::User, text)])),
                    false,
                )
            });
            first.is_ok() && first == second
        })
    }

    fn encode_chat(
        &self,
        messages: &[Message],
        thinking: bool,
        suffix: &str,
    ) -> Result<Vec<u32>, TokenizerError> {
        let template = self.template.as_ref().map_err(TokenizerError::clone)?;
        let (messages, escape_map) = self.markers.escape_messages(messages)?;
        let rendered = template.render_chat(messages, thinking)?
            + &self.response_format.prompt_suffixes[usize::from(thinking)]
            + suffix;
        self.encode_rendered(&rendered, |text| escape_map.unescape_text(text))
    }

    /// Encodes `text` as a continuation, without normalization or a space prefix: the ids decode to exactly
    /// `text`.
    ///
    /// Returns [`TokenizerError::UnencodableCharacter`] if the vocabulary cannot represent a character.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>, TokenizerError> {
        let ids = self.encoder.encode_verbatim(text)?;
        let mut decoded_bytes = ids.iter().flat_map(|&id| self.get_token_bytes(id));
        let is_mismatch = |character: &char| {
            character.encode_utf8(&mut [0; 4]).bytes().any(|byte| decoded_bytes.next() != Some(&byte))
        };
        match text.chars().find(is_mismatch) {
            Some(character) => Err(TokenizerError::UnencodableCharacter { character }),
            None => Ok(ids),
        }
    }

    /// Encodes a model's own output, in which the text of an added token was that token. Characters that the
    /// vocabulary cannot represent are dropped.
    pub fn encode_markup(&self, text: &str) -> Result<Vec<u32>, TokenizerError> {
        let mut ids = Vec::new();
        for segment in self.markers.split_text(text) {
            match segment {
                TextSegment::Token(id) => ids.push(id),
                TextSegment::Text(text) => ids.extend(self.encoder.encode_verbatim(text)?),
            }
        }
        Ok(ids)
    }

    /// `None` if neither the template nor the vocabulary has reasoning markers.
    pub fn reasoning_format(&self) -> Option<&ReasoningFormat> {
        self.response_format.reasoning.as_ref()
    }

    /// Whether a prompt that is encoded with `thinking` makes the model reason.
    pub fn supports_thinking(&self) -> bool {
        self.response_format.supports_thinking
    }

    /// The template's role markers that are ordinary text in this vocabulary, for [`escape_role_markers`].
    pub fn text_role_markers(&self) -> &[String] {
        &self.response_format.text_role_markers
    }

    /// Whether the first word of a completion has a leading space, as in Llama 2 and Mistral.
    pub fn has_space_prefix(&self) -> bool {
        self.encoder.has_space_prefix()
    }

    /// The number of token ids, excluding the embedding table's trailing padding.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.len()
    }

    /// Returns the bytes that `token` decodes to, which may start or end inside a UTF-8 character. They are
    /// empty for a [control token](Self::is_control_token).
    pub fn get_token_bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.get_token_bytes(token)
    }

    /// Whether `token` is an end-of-turn or end-of-text token. Every stop token is a control token.
    pub fn is_stop_token(&self, token: u32) -> bool {
        self.vocabulary.is_stop_token(token)
    }

    /// Whether plain text can encode to `token`.
    pub fn is_text_token(&self, token: u32) -> bool {
        self.vocabulary.is_text_token(token)
    }

    /// Whether `token` ends a response: a stop token, a role marker, padding, or an out-of-range id. These
    /// decode to nothing. Other special tokens, such as `[THINK]`, decode to their text.
    pub fn is_control_token(&self, token: u32) -> bool {
        self.get_token_bytes(token).is_empty()
    }

    /// A hash of the vocabulary. Two models have equal fingerprints if their ids map to the same bytes and
    /// control tokens.
    pub fn fingerprint(&self) -> u64 {
        self.vocabulary.fingerprint()
    }

    /// Decodes `tokens`, including the text of control tokens.
    pub fn decode_prompt(&self, tokens: &[u32]) -> String {
        let bytes = tokens.iter().flat_map(|&id| self.vocabulary.get_display_bytes(id));
        String::from_utf8_lossy(&bytes.copied().collect::<Vec<u8>>()).into_owned()
    }
}

/// An index in a model's vocabulary.
pub type Token = u32;

/// Returns the length of the longest common prefix of `left` and `right`.
pub fn compute_common_prefix_len(left: &[Token], right: &[Token]) -> usize {
    // Fixed-size blocks are compared with vector instructions.
    const BLOCK_LEN: usize = 16;
    let blocks = left.as_chunks::<BLOCK_LEN>().0.iter().zip(right.as_chunks::<BLOCK_LEN>().0);
    let start = BLOCK_LEN * blocks.take_while(|(left, right)| left == right).count();
    start + left[start..].iter().zip(&right[start..]).take_while(|(left, right)| left == right).count()
}
