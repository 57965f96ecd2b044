//! Errors of model requests and of the engine.

use std::any::Any;
use std::sync::Arc;

use super::ModelId;
use crate::backend::DeviceError;
use crate::tokenizer::{Token, TokenizerError};
use crate::util::ErrorKind;

/// Why a model request or a protocol failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    #[doc(hidden)]
    #[error(
        "a sequence of {tokens} tokens exceeds the model's context length of {limit}; shorten the prompt or lower `max_tokens`"
    )]
    ContextTooLong { tokens: usize, limit: usize },
    #[doc(hidden)]
    #[error(
        "a KV cache of {given_mb} MB is too small for the longest sequence; use `cache_mb` {needed_mb} or more, or lower `max_tokens`"
    )]
    CacheTooSmall { given_mb: usize, needed_mb: usize },
    #[doc(hidden)]
    #[error("the protocol made a model request with invalid arguments")]
    BadRequest,
    /// Contains the name of the argument.
    #[doc(hidden)]
    #[error("the {0:?} argument of a model request must not be empty")]
    EmptyArgument(&'static str),
    #[doc(hidden)]
    #[error("model id {model} is out of range (model_count = {model_count})")]
    UnknownModel { model: ModelId, model_count: usize },
    #[doc(hidden)]
    #[error("token id {token} is out of range for model {model} (vocab_size = {vocab_size})")]
    TokenOutOfRange { token: Token, model: ModelId, vocab_size: usize },
    #[doc(hidden)]
    #[error("models with different vocabularies can be pooled only per word, and only by the minimum")]
    MixedVocabularies,
    #[doc(hidden)]
    #[error(
        "the model's output is NaN or infinite, so its file is probably corrupted; download or convert it again"
    )]
    NotANumber,
    #[doc(hidden)]
    #[error("this model does not expose hidden states; choose a protocol that does not need them")]
    NoHiddenStates,
    /// A protocol's own error message, or the reason that its follow-up prompt could not be built.
    #[error("{0}")]
    Protocol(String),
    #[doc(hidden)]
    #[error(transparent)]
    Text(#[from] TokenizerError),
    #[doc(hidden)]
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[doc(hidden)]
    #[error("{error}")]
    Remote { kind: ErrorKind, error: Box<dyn std::error::Error + Send + Sync> },
    #[doc(hidden)]
    #[error("cannot start the engine thread ({0}); raise the process's thread limit or lower `threads`")]
    ThreadSpawn(std::io::Error),
    #[doc(hidden)]
    #[error("the engine panicked ({0}); this is a bug in rrmaj")]
    Panicked(String),
    /// The engine has stopped, and every caller receives the same cause.
    #[doc(hidden)]
    #[error(transparent)]
    Stopped(Arc<Self>),
    #[doc(hidden)]
    #[error("interrupted")]
    Interrupted,
}

impl EngineError {
    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        Self::Panicked(
            formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message").into(),
        )
    }

    /// The category of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::ContextTooLong { .. }
            | Self::BadRequest
            | Self::EmptyArgument(_)
            | Self::UnknownModel { .. }
            | Self::TokenOutOfRange { .. }
            | Self::Protocol(_) => ErrorKind::InvalidArgument,
            Self::CacheTooSmall { .. } => ErrorKind::InsufficientMemory,
            Self::MixedVocabularies | Self::NoHiddenStates | Self::Text(_) => ErrorKind::Unsupported,
            Self::NotANumber => ErrorKind::InvalidData,
            Self::Device(error) => error.kind(),
            Self::Remote { kind, .. } => *kind,
            Self::ThreadSpawn(_) => ErrorKind::Io,
            Self::Panicked(_) => ErrorKind::Internal,
            Self::Stopped(cause) => cause.kind(),
            Self::Interrupted => ErrorKind::Interrupted,
        }
    }
}
