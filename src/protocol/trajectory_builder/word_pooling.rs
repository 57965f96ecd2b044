//! Minimum pooling for teams with several vocabularies, by rejection sampling of whole words.

use futures::future::try_join_all;

use super::TrajectoryBuilder;
use crate::engine::{EngineError, Pooling};
use crate::protocol::{Finish, GenerationContext, TokenEvent};
use crate::tokenizer::{Token, compute_common_prefix_len};
use crate::util::Seed;

/// The number of proposals per word before the best rejected one is used. Larger teams get one per agent.
const MIN_PROPOSAL_ATTEMPTS: usize = 6;
const PROPOSAL_RNG_LABEL: &str = "proposal";
const ACCEPTANCE_RNG_LABEL: &str = "acceptance";

/// The trajectory extended by one word or by a stop token.
struct WordProposal<'a> {
    extended: TrajectoryBuilder<'a>,
    proposer_logprob: f32,
    /// The minimum over all distinct agents.
    min_logprob: f32,
}

impl<'a> TrajectoryBuilder<'a> {
    /// Appends whole words, as one turn, until at least `max_tokens` tokens were added.
    pub(super) async fn generate_pooled_words(&mut self, max_tokens: usize) -> Result<(), EngineError> {
        if let Some(previous_index) = self.active_agent.take() {
            self.complete_word(previous_index).await?;
            if self.is_finished() {
                return Ok(());
            }
            self.response_tokens.clear();
        }
        let (start_count, previous_turn_count) = (self.sampled_token_count, self.turns.len());
        while !self.is_finished() && self.sampled_token_count - start_count < max_tokens {
            let Some(proposal) = self.sample_word().await? else {
                self.finish = Some(Finish::Length);
                break;
            };
            if self.turns.len() == previous_turn_count {
                self.open_turn(None);
            }
            self.accept_proposal(proposal);
        }
        Ok(())
    }

    /// A word with probability p under its proposer and minimum probability q under the team is accepted
    /// with probability (q / p)^(1 / temperature), so accepted words follow the minimum for any proposer.
    /// `None` if no proposal fits within the trajectory's `max_tokens`.
    async fn sample_word(&mut self) -> Result<Option<WordProposal<'a>>, EngineError> {
        let (word_index, distinct_count) = (self.pooled_word_count, self.distinct_agents.len());
        let mut best_rejected: Option<WordProposal> = None;
        for attempt in 0..MIN_PROPOSAL_ATTEMPTS.max(distinct_count) {
            let proposer = (word_index + attempt) % distinct_count;
            let rng_key = self.context.rng_key.with(PROPOSAL_RNG_LABEL).at(attempt);
            let Some(proposal) = self.propose_word(proposer, rng_key).await? else { continue };
            let uniform = rng_key.with(ACCEPTANCE_RNG_LABEL).at(word_index).fraction();
            let threshold = self.context.sampling.temperature * libm::logf(uniform);
            if proposal.min_logprob - proposal.proposer_logprob >= threshold {
                return Ok(Some(proposal));
            }
            if best_rejected.as_ref().is_none_or(|best| proposal.min_logprob > best.min_logprob) {
                best_rejected = Some(proposal);
            }
        }
        Ok(best_rejected)
    }

    /// Samples a word from the agent at distinct index `proposer` and scores it with every distinct agent.
    /// `None` if the text would exceed `max_tokens` in any vocabulary.
    async fn propose_word(
        &mut self,
        proposer: usize,
        rng_key: Seed,
    ) -> Result<Option<WordProposal<'a>>, EngineError> {
        let old_encodings = self.encode_for_all_agents()?;
        let context = GenerationContext { rng_key, on_token: None, ..self.context };
        let mut extended = Self {
            response_tokens: old_encodings[proposer].clone(),
            decoder: self.decoder.clone(),
            sampled_token_count: self.sampled_token_count,
            ..Self::new(context, self.capabilities, self.axis_values)
        };
        if extended.is_finished() {
            return Ok(None);
        }
        extended.generate_span(None, &[proposer], Pooling::default(), 1).await?;
        extended.complete_word(proposer).await?;
        // The word's tokens, plus the lookahead token that detected its end.
        self.computed_token_count += extended.sampled_token_count - self.sampled_token_count + 1;

        let new_encodings = extended.encode_for_all_agents()?;
        if new_encodings.iter().any(|tokens| tokens.len() > self.context.max_tokens) {
            return Ok(None);
        }
        // A stop string also finishes the trajectory, but no stop token follows it.
        let include_stop = extended.finish == Some(Finish::Stop) && !extended.contains_stop_string(proposer);
        let requests = (0..self.distinct_agents.len()).map(|index| {
            self.compute_word_logprob(index, &old_encodings[index], &new_encodings[index], include_stop)
        });
        let (logprobs, token_counts): (Vec<_>, Vec<_>) = try_join_all(requests).await?.into_iter().unzip();
        self.computed_token_count += token_counts.iter().sum::<usize>();
        let min_logprob = logprobs.iter().copied().fold(f32::INFINITY, f32::min);
        Ok(Some(WordProposal { extended, proposer_logprob: logprobs[proposer], min_logprob }))
    }

    fn accept_proposal(&mut self, WordProposal { extended, .. }: WordProposal<'a>) {
        if let Some(on_token) = self.context.on_token {
            on_token(TokenEvent { agent: None, text: &extended.text()[self.text().len()..], dissent: 0 });
        }
        (self.decoder, self.finish) = (extended.decoder, extended.finish);
        self.extend_turn(extended.sampled_token_count - self.sampled_token_count);
        self.pooled_word_count += 1;
    }

    /// The tokenization of the text for each distinct agent.
    fn encode_for_all_agents(&self) -> Result<Vec<Vec<Token>>, EngineError> {
        (0..self.distinct_agents.len()).map(|index| Ok(self.encode_text(index)?)).collect()
    }

    /// Returns log p(`new_tokens`) - log p(`old_tokens`) and the number of scored tokens. A new word can
    /// change the tokenization of the preceding text, so both are scored from their common prefix on.
    async fn compute_word_logprob(
        &self,
        distinct_index: usize,
        old_tokens: &[Token],
        new_tokens: &[Token],
        include_stop: bool,
    ) -> Result<(f32, usize), EngineError> {
        let (client, prefix_len) = (self.context.client, compute_common_prefix_len(old_tokens, new_tokens));
        let prefix = self.distinct_agents[distinct_index].to_sequence(&old_tokens[..prefix_len]);
        let old_logprobs = client.compute_logprobs(prefix, &old_tokens[prefix_len..], false).await?;
        let new_logprobs = client.compute_logprobs(prefix, &new_tokens[prefix_len..], include_stop).await?;
        let logprob = new_logprobs.iter().sum::<f32>() - old_logprobs.iter().sum::<f32>();
        Ok((logprob, old_logprobs.len() + new_logprobs.len()))
    }
}
