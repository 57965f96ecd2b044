//! Errors from encoding a chat or a text.

use std::path::PathBuf;

use crate::util::{format_path, quote_external};

/// Every variant is bad input: an unusable model file or text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenizerError {
    #[error(
        "{} has no chat template, so it is probably a base model or an old conversion; use a recent GGUF file \
         of its instruction-tuned version (often named Instruct, Chat or it)",
        format_path(path)
    )]
    NoTemplate { path: PathBuf },
    #[error(
        "the chat template of {} failed: {reason}; use a newer conversion of this model, or another model",
        format_path(path)
    )]
    Template { path: PathBuf, reason: String },
    #[error(
        "the model's vocabulary cannot encode the character U+{:04X}; remove it from the text, or use another model",
        u32::from(*character)
    )]
    UnencodableCharacter { character: char },
    #[error("a message contains nearly all of Unicode's private-use characters; remove them")]
    PrivateUseExhausted,
    #[error("the model's tokenizer failed on this text: {}; use another model", quote_external(.0))]
    Encoding(String),
}

impl From<tokenizers::Error> for TokenizerError {
    fn from(error: tokenizers::Error) -> Self {
        Self::Encoding(error.to_string())
    }
}
