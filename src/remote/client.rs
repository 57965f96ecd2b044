//! The [`ModelClient`] of a remote model.

use std::sync::Arc;

use futures::{future, stream};

use super::RemoteError;
use super::model::RemoteModel;
use super::sample_cache::{Sample, SampleCache, SampleCursor};
use crate::engine::{
    ClientFuture, ClientStream, EngineError, GenerateOutput, GenerateRequest, ModelClient, ModelId, Sequence,
    Vocabulary,
};
use crate::tokenizer::Token;

/// Serves one request group's requests to one remote model, so it ignores their model ids.
pub(super) struct RemoteClient {
    model: Arc<RemoteModel>,
    samples: SampleCache,
}

impl RemoteClient {
    pub fn new(model: Arc<RemoteModel>) -> Self {
        Self { model, samples: SampleCache::default() }
    }

    fn start_generation<'a>(
        &'a self,
        request: GenerateRequest<'a>,
    ) -> Result<RemoteGeneration<'a>, EngineError> {
        // Pooling several sequences requires logits.
        let &[sequence] = request.sequences else { return Err(self.create_no_logits_error()) };
        let cursor = SampleCursor::new(&request, sequence);
        Ok(RemoteGeneration { client: self, request, sequence, cursor, output: GenerateOutput::default() })
    }

    fn create_no_logits_error(&self) -> EngineError {
        let server = self.model.client().server_name().into();
        RemoteError::NoLogits { server, required_by: "this protocol".into() }.into()
    }
}

impl ModelClient for RemoteClient {
    fn get_vocabulary(&self, _model: ModelId) -> &dyn Vocabulary {
        self.model.tokenizer()
    }

    fn requires_character_boundary(&self, _model: ModelId) -> bool {
        true
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        Box::pin(async move {
            let mut generation = self.start_generation(request)?;
            while let remaining_count @ 1.. = generation.count_remaining_tokens() {
                generation.append_sample(remaining_count).await?;
            }
            Ok(generation.output)
        })
    }

    /// Yields one token at a time, and fetches only the read-ahead beyond it, so that output appears promptly.
    fn generate_stream<'a>(&'a self, request: GenerateRequest<'a>) -> ClientStream<'a, GenerateOutput> {
        Box::pin(stream::try_unfold(self.start_generation(request), |generation| async move {
            let mut generation = generation?;
            if generation.count_remaining_tokens() == 0 {
                return Ok(None);
            }
            let increment = match generation.append_sample(1).await? {
                Sample::Token(token) => GenerateOutput { tokens: vec![token], ..GenerateOutput::default() },
                Sample::Stop => GenerateOutput { is_stopped: true, ..GenerateOutput::default() },
            };
            Ok(Some((increment, Ok(generation))))
        }))
    }

    fn compute_logprobs<'a>(
        &'a self,
        _: Sequence<'a>,
        _: &'a [Token],
        _: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        Box::pin(future::err(self.create_no_logits_error()))
    }

    fn compute_mean_hidden_state<'a>(
        &'a self,
        _: Sequence<'a>,
        _: &'a [Token],
    ) -> ClientFuture<'a, Vec<f32>> {
        Box::pin(future::err(self.create_no_logits_error()))
    }
}

/// The state of one [`GenerateRequest`].
struct RemoteGeneration<'a> {
    client: &'a RemoteClient,
    request: GenerateRequest<'a>,
    /// The request's only sequence.
    sequence: Sequence<'a>,
    /// The step after the last token of `output`.
    cursor: SampleCursor,
    output: GenerateOutput,
}

impl RemoteGeneration<'_> {
    fn count_remaining_tokens(&self) -> usize {
        if self.output.is_stopped { 0 } else { self.request.max_tokens - self.output.tokens.len() }
    }

    /// Appends the next sample to `output` and returns it. On a cache miss, fetches `fetch_count` tokens.
    async fn append_sample(&mut self, fetch_count: usize) -> Result<Sample, EngineError> {
        let sample = loop {
            match self.client.samples.get(self.cursor) {
                Some(sample) => break sample,
                None => self.fill_cache(fetch_count).await?,
            }
        };
        match sample {
            Sample::Token(token) => {
                self.output.tokens.push(token);
                self.cursor.advance_past_token(token);
            }
            Sample::Stop => self.output.is_stopped = true,
        }
        Ok(sample)
    }

    /// Fetches the samples from `cursor` on, unless a concurrent request caches the first of them in the meantime.
    async fn fill_cache(&self, fetch_count: usize) -> Result<(), EngineError> {
        let RemoteClient { model, samples } = self.client;
        let _fetch_lock = samples.lock_for_fetch(self.cursor).await;
        if samples.get(self.cursor).is_none() {
            let completion = &[self.sequence.completion, &self.output.tokens].concat();
            let sequence = Sequence { completion, ..self.sequence };
            let rng_key = self.cursor.derive_step_rng_key();
            let output = model.fetch_tokens(sequence, fetch_count, self.request.sampling, rng_key).await?;
            samples.insert(self.cursor, &output);
        }
        Ok(())
    }
}
