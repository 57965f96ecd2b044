//! Rejects requests that the models or the KV cache could never serve, before they reach the scheduler.

use super::model_runner::ModelInfo;
use super::{EngineError, GenerateRequest, KvCacheConfig, Sequence};
use crate::tokenizer::Token;

pub struct RequestValidator<'a> {
    pub models: &'a [ModelInfo],
    pub kv_cache: KvCacheConfig,
}

impl RequestValidator<'_> {
    pub fn validate_generate(&self, request: GenerateRequest) -> Result<(), EngineError> {
        let first = request.sequences.first().ok_or(EngineError::EmptyArgument("sequences"))?;
        let get_fingerprint = |sequence: &Sequence| self.models[sequence.model].tokenizer.fingerprint();
        let mut lengths = Vec::with_capacity(request.sequences.len());
        for sequence in request.sequences {
            lengths.push(self.validate_sequence(*sequence, &[], request.max_tokens)?);
            if get_fingerprint(sequence) != get_fingerprint(first) {
                return Err(EngineError::MixedVocabularies);
            }
        }
        self.kv_cache.check_capacity(&lengths)
    }

    /// Validates `sequence` followed by `tokens`.
    pub fn validate_extension(&self, sequence: Sequence, tokens: &[Token]) -> Result<(), EngineError> {
        self.kv_cache.check_capacity(&[self.validate_sequence(sequence, tokens, 0)?])
    }

    /// Returns the length of `sequence` followed by `suffix` and by `max_tokens` generated tokens.
    fn validate_sequence(
        &self,
        sequence: Sequence,
        suffix: &[Token],
        max_tokens: usize,
    ) -> Result<usize, EngineError> {
        let Sequence { model, prompt, completion } = sequence;
        let info = self
            .models
            .get(model)
            .ok_or(EngineError::UnknownModel { model, model_count: self.models.len() })?;
        if prompt.is_empty() {
            return Err(EngineError::EmptyArgument("prompt"));
        }
        let vocab_size = info.usable_token_count;
        for tokens in [prompt, completion, suffix] {
            // A fold has no early exit, so it is vectorized.
            let max_token = tokens.iter().copied().fold(0, Token::max);
            if max_token as usize >= vocab_size {
                return Err(EngineError::TokenOutOfRange { token: max_token, model, vocab_size });
            }
        }
        let length = max_tokens.saturating_add(prompt.len() + completion.len() + suffix.len());
        if length > info.config.context_length {
            return Err(EngineError::ContextTooLong { tokens: length, limit: info.config.context_length });
        }
        Ok(length)
    }
}
