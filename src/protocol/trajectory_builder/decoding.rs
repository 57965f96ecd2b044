//! Requests tokens from the model client and appends them to the trajectory.

use futures::{FutureExt, StreamExt, TryStreamExt};

use super::TrajectoryBuilder;
use crate::engine::{EngineError, GenerateOutput, GenerateRequest, Pooling, Sequence, Vocabulary};
use crate::protocol::reasoning::find_forced_tokens;
use crate::protocol::{Finish, TokenEvent, Turn};
use crate::tokenizer::{Token, compute_common_prefix_len};
use crate::util::reasoning::{CLOSE_TAG, is_inside_reasoning};

impl TrajectoryBuilder<'_> {
    /// Appends a turn of up to `max_tokens` tokens, pooled over `distinct_indices` if there are several.
    pub(super) async fn generate_span(
        &mut self,
        speaker: Option<usize>,
        distinct_indices: &[usize],
        pooling: Pooling,
        max_tokens: usize,
    ) -> Result<(), EngineError> {
        self.open_span(speaker, distinct_indices[0]);
        let (client, vocabulary) = (self.context.client, self.get_vocabulary(distinct_indices[0]));
        let target_count = self.sampled_token_count + max_tokens.min(self.count_remaining_tokens());
        while self.finish.is_none() && self.sampled_token_count < target_count {
            // The request borrows its completion while the outputs extend `response_tokens`.
            let completion = self.response_tokens.clone();
            let agents = distinct_indices.iter().map(|&index| self.distinct_agents[index]);
            let sequences: Vec<_> = agents.map(|agent| agent.to_sequence(&completion)).collect();
            let request = self.build_request(&sequences, pooling, target_count - self.sampled_token_count);
            let mut outputs = match self.context.on_token {
                Some(_) => client.generate_stream(request),
                None => client.generate(request).into_stream().boxed_local(),
            };
            while let Some(output) = outputs.try_next().await? {
                self.record_computed_tokens(distinct_indices, &output);
                self.append_output(vocabulary, output);
            }
        }
        Ok(())
    }

    /// Generates the whole trajectory as one turn without a speaker. `select_tokens` maps the response so far to its
    /// non-empty continuation or its end. All agents must share one encoding.
    pub(in crate::protocol) async fn generate_with_selector(
        &mut self,
        select_tokens: impl AsyncFn(&[Token]) -> Result<GenerateOutput, EngineError>,
    ) -> Result<(), EngineError> {
        self.open_span(None, 0);
        while !self.is_finished() {
            let output = select_tokens(&self.response_tokens).await?;
            self.append_output(self.get_vocabulary(0), output);
            if self.contains_stop_string(0) {
                self.finish = Some(Finish::Stop);
            }
        }
        Ok(())
    }

    /// Whether `response_tokens`, in the vocabulary of the agent at `distinct_index`, contain a stop string.
    pub(super) fn contains_stop_string(&self, distinct_index: usize) -> bool {
        let sequence = self.distinct_agents[distinct_index].to_sequence(&self.response_tokens);
        self.context.client.contains_stop_string(sequence)
    }

    /// Opens a turn. The first one starts with the response prefix of the agent at `distinct_index`.
    fn open_span(&mut self, speaker: Option<usize>, distinct_index: usize) {
        self.open_turn(speaker);
        if let Some(prefix) = &self.response_prefixes[distinct_index]
            && self.decoder.char_count() == 0
            && self.sampled_token_count == 0
        {
            let text = self.decoder.push(prefix.as_bytes());
            self.context
                .on_token
                .inspect(|on_token| on_token(TokenEvent { agent: speaker, text, dissent: 0 }));
        }
    }

    /// Samples one agent's next token without appending it.
    pub(super) async fn peek_token(&mut self, distinct_index: usize) -> Result<GenerateOutput, EngineError> {
        let sequences = [self.distinct_agents[distinct_index].to_sequence(&self.response_tokens)];
        let output =
            self.context.client.generate(self.build_request(&sequences, Pooling::default(), 1)).await?;
        self.record_computed_tokens(&[distinct_index], &output);
        Ok(output)
    }

    /// Ends the trajectory with the scripted response of a faulty agent.
    pub(super) fn append_fault_response(
        &mut self,
        speaker: usize,
        distinct_index: usize,
        response: &str,
    ) -> Result<(), EngineError> {
        let separator = if self.decoder.char_count() > 0 { "\n" } else { "" };
        let vocabulary = self.get_vocabulary(distinct_index);
        let close = if is_inside_reasoning(self.text()) { CLOSE_TAG } else { "" };
        let (tokens, dropped_count) =
            vocabulary.encode_supported(&mut format!("{close}{separator}{response}"))?;
        self.dropped_character_count.update(|count| count + dropped_count);
        self.open_turn(Some(speaker));
        self.append_output(vocabulary, GenerateOutput { tokens, is_stopped: true, dissent: Vec::new() });
        Ok(())
    }

    pub(super) fn open_turn(&mut self, speaker: Option<usize>) {
        let start = self.decoder.char_count();
        self.turns.push(Turn { agent: speaker, start, end: start, tokens: 0 });
    }

    /// Extends the last turn by `token_count` tokens, up to the end of the decoded text.
    pub(super) fn extend_turn(&mut self, token_count: usize) {
        let turn = self.turns.last_mut().expect("open_turn precedes every append");
        turn.end = self.decoder.char_count();
        turn.tokens += token_count;
        self.sampled_token_count += token_count;
    }

    pub(super) fn append_output(&mut self, vocabulary: &dyn Vocabulary, output: GenerateOutput) {
        let speaker = self.turns.last().and_then(|turn| turn.agent);
        let mut distance_rows = output.dissent.chunks(self.distinct_agents.len());
        for &token in &output.tokens {
            let (text, distances) = (self.decoder.push_token(vocabulary, token), distance_rows.next());
            if let Some(on_token) = self.context.on_token {
                let dissent = distances.into_iter().flatten().copied().max().unwrap_or(0);
                on_token(TokenEvent { agent: speaker, text, dissent });
            }
            if distances.is_some() {
                self.pooled_token_ends.push(self.decoder.char_count());
            }
        }
        self.extend_turn(output.tokens.len());
        self.finish = output.is_stopped.then_some(Finish::Stop);
        self.response_tokens.extend(output.tokens);
        self.distances.extend(output.dissent);
        if output.is_stopped
            && let forced_tokens @ [_, ..] =
                find_forced_tokens(vocabulary, &self.response_tokens, self.text())
        {
            let tokens = forced_tokens.iter().copied().take(self.count_remaining_tokens()).collect();
            self.append_output(vocabulary, GenerateOutput { tokens, ..GenerateOutput::default() });
        }
    }

    fn build_request<'s>(
        &self,
        sequences: &'s [Sequence<'s>],
        pooling: Pooling,
        max_tokens: usize,
    ) -> GenerateRequest<'s> {
        let (sampling, rng_key) = (self.context.sampling, self.context.rng_key);
        GenerateRequest {
            sequences,
            pooling,
            sampling,
            max_tokens,
            rng_key,
            rng_offset: self.sampled_token_count,
        }
    }

    /// Adds the forward-pass cost of `output`, which is not yet appended, to `computed_token_count`.
    fn record_computed_tokens(&mut self, distinct_indices: &[usize], output: &GenerateOutput) {
        let mut input_tokens = [&self.response_tokens[..], &output.tokens].concat();
        // The last sampled token was not a model input, unless a stop token was sampled after it.
        if !output.is_stopped {
            input_tokens.pop();
        }
        for &index in distinct_indices {
            let cached_count = compute_common_prefix_len(&self.computed_tokens[index], &input_tokens);
            self.computed_token_count += input_tokens.len() - cached_count;
            self.computed_tokens[index].clone_from(&input_tokens);
        }
    }
}
