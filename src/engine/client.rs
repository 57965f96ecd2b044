//! The interface between protocols and models, whether local or remote.

use futures::future::{self, LocalBoxFuture};
use futures::stream::{self, LocalBoxStream};

use super::{EngineError, Pooling, Sampling};
use crate::tokenizer::{ReasoningFormat, Token, Tokenizer, TokenizerError};
use crate::util::Seed;

/// An index into a run's models: the local ones first, then the remote ones.
pub type ModelId = usize;

/// The result of a [`ModelClient`] request. Dropping it cancels the request.
pub type ClientFuture<'a, T> = LocalBoxFuture<'a, Result<T, EngineError>>;

/// The incremental result of a [`ModelClient`] request. Dropping it cancels the request.
pub type ClientStream<'a, T> = LocalBoxStream<'a, Result<T, EngineError>>;

/// The input tokens of one model: a prompt, followed by the completion so far.
#[derive(Clone, Copy, Debug)]
pub struct Sequence<'a> {
    pub model: ModelId,
    pub prompt: &'a [Token],
    pub completion: &'a [Token],
}

/// A request to extend a completion by up to `max_tokens` tokens.
#[derive(Clone, Copy, Debug)]
pub struct GenerateRequest<'a> {
    /// One sequence, or several with the same vocabulary whose next-token distributions are pooled.
    pub sequences: &'a [Sequence<'a>],
    pub pooling: Pooling,
    pub sampling: Sampling,
    pub max_tokens: usize,
    /// New token `n` is a pure function of the sequences and `rng_key.at(rng_offset + n)`.
    pub rng_key: Seed,
    pub rng_offset: usize,
}

/// The tokens generated for a [`GenerateRequest`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GenerateOutput {
    /// Text tokens only: a stop token ends the completion and is omitted.
    pub tokens: Vec<Token>,
    /// Whether a stop token was sampled.
    pub is_stopped: bool,
    /// `[token][sequence]`: total variation distance from the pooled distribution, in percent. Empty for a
    /// request with one sequence.
    pub dissent: Vec<u8>,
}

/// The part of a tokenizer that protocols use.
pub trait Vocabulary {
    /// Equal for models that can exchange token ids.
    fn get_fingerprint(&self) -> u64;

    fn get_token_bytes(&self, token: Token) -> &[u8];

    /// Whether the first word of a completion is encoded with a leading space.
    fn has_leading_space(&self) -> bool;

    /// Encodes plain text as it would appear in a completion.
    fn encode_completion(&self, text: &str) -> Result<Vec<Token>, TokenizerError>;

    /// `None` if the model has no reasoning markers.
    fn get_reasoning_format(&self) -> Option<&ReasoningFormat> {
        None
    }

    /// The role markers that the vocabulary encodes as ordinary text.
    fn get_text_role_markers(&self) -> &[String] {
        &[]
    }

    /// Removes from `text` the characters for which the vocabulary has no byte token, and encodes the rest like
    /// [`Self::encode_completion`]. Returns the tokens and the number of removed characters.
    fn encode_supported(&self, text: &mut String) -> Result<(Vec<Token>, usize), TokenizerError> {
        let mut removed_count = 0;
        loop {
            match self.encode_completion(text) {
                Err(TokenizerError::UnencodableCharacter { character }) => {
                    removed_count += text.matches(character).count();
                    text.retain(|other| other != character);
                }
                result => return Ok((result?, removed_count)),
            }
        }
    }

    /// The tokens of [`Self::encode_supported`], for text whose omissions need no record.
    fn encode_lossy(&self, text: &str) -> Result<Vec<Token>, TokenizerError> {
        Ok(self.encode_supported(&mut text.to_owned())?.0)
    }
}

impl Vocabulary for Tokenizer {
    fn get_fingerprint(&self) -> u64 {
        self.fingerprint()
    }

    fn get_token_bytes(&self, token: Token) -> &[u8] {
        self.get_token_bytes(token)
    }

    fn has_leading_space(&self) -> bool {
        self.has_space_prefix()
    }

    fn encode_completion(&self, text: &str) -> Result<Vec<Token>, TokenizerError> {
        self.encode_text(text)
    }

    fn get_reasoning_format(&self) -> Option<&ReasoningFormat> {
        self.reasoning_format()
    }

    fn get_text_role_markers(&self) -> &[String] {
        self.text_role_markers()
    }
}

/// Access to a run's models. Requests that are pending at the same time are batched together.
pub trait ModelClient {
    fn get_vocabulary(&self, model: ModelId) -> &dyn Vocabulary;

    /// Whether `model` can continue a completion only at a UTF-8 character boundary, which is true of a
    /// server that responds with text.
    fn requires_character_boundary(&self, _model: ModelId) -> bool {
        false
    }

    /// Whether the completion of `sequence` contains a stop string at which this client ends generation.
    fn contains_stop_string(&self, _sequence: Sequence) -> bool {
        false
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput>;

    /// Yields the output of [`Self::generate`] in increments of any number of tokens. Only the last
    /// increment can have `is_stopped` set.
    fn generate_stream<'a>(&'a self, request: GenerateRequest<'a>) -> ClientStream<'a, GenerateOutput> {
        Box::pin(stream::once(self.generate(request)))
    }

    /// The log-probability of each of `tokens`, given `sequence` and the preceding tokens. With
    /// `include_stop`, one more value follows: the log-probability of any stop token after the last one.
    fn compute_logprobs<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
        include_stop: bool,
    ) -> ClientFuture<'a, Vec<f32>>;

    /// The residual stream after the model's middle layer, averaged over `tokens`, which follow `sequence`
    /// and must not be empty. Only local models support this.
    fn compute_mean_hidden_state<'a>(
        &'a self,
        _sequence: Sequence<'a>,
        _tokens: &'a [Token],
    ) -> ClientFuture<'a, Vec<f32>> {
        Box::pin(future::err(EngineError::NoHiddenStates))
    }
}
