//! Passes the text between agents whose models differ in vocabulary or markers, or accept only whole characters.

use super::TrajectoryBuilder;
use crate::engine::EngineError;
use crate::protocol::reasoning::{ResponsePiece, is_inside_marker, split_response};
use crate::tokenizer::{Token, TokenizerError, escape_role_markers};
use crate::util::reasoning::{CLOSE_TAG, OPEN_TAG};

/// The number of extra tokens after which a speaker stops at any safe boundary instead of a word boundary.
const MAX_WORD_LOOKAHEAD_TOKENS: usize = 6;

impl TrajectoryBuilder<'_> {
    /// Makes `response_tokens` a valid completion for the agent at `next_index`. If the vocabulary changes,
    /// the previous speaker first completes its word, so that retokenization ends at a word boundary.
    pub(super) async fn switch_speaker(&mut self, next_index: usize) -> Result<(), EngineError> {
        match self.active_agent.replace(next_index) {
            None if self.turns.is_empty() => {}
            None => self.response_tokens = self.encode_text(next_index)?,
            Some(previous_index)
                if !self.shares_encoding(previous_index, next_index)
                    || self.has_role_marker(previous_index, next_index) =>
            {
                self.reencode_response(previous_index, next_index).await?;
            }
            Some(previous_index) => {
                if self.context.client.requires_character_boundary(self.distinct_agents[next_index].model) {
                    self.complete_character(previous_index).await?;
                }
            }
        }
        Ok(())
    }

    /// Whether the tokens of one agent contain a role marker of another agent with the same vocabulary.
    pub(super) fn has_role_marker(&self, previous_index: usize, next_index: usize) -> bool {
        let (previous, next) = (self.get_vocabulary(previous_index), self.get_vocabulary(next_index));
        let is_role_marker = |&token: &Token| {
            next.get_token_bytes(token).is_empty() && !previous.get_token_bytes(token).is_empty()
        };
        previous_index != next_index
            && (self.response_tokens.iter().any(is_role_marker)
                || next.get_text_role_markers().iter().any(|marker| self.text().contains(marker)))
    }

    pub(super) async fn reencode_response(
        &mut self,
        previous_index: usize,
        next_index: usize,
    ) -> Result<(), EngineError> {
        self.complete_word(previous_index).await?;
        if !self.is_finished() {
            self.response_tokens = self.encode_text(next_index)?;
        }
        Ok(())
    }

    /// Appends the agent's tokens until its next token would start a new word.
    pub(super) async fn complete_word(&mut self, distinct_index: usize) -> Result<(), EngineError> {
        let (vocabulary, start_count) = (self.get_vocabulary(distinct_index), self.sampled_token_count);
        while !self.is_finished() {
            let output = self.peek_token(distinct_index).await?;
            let allow_mid_word = self.sampled_token_count - start_count >= MAX_WORD_LOOKAHEAD_TOKENS;
            let next_bytes = output.tokens.first().map(|&token| vocabulary.get_token_bytes(token));
            if next_bytes.is_some_and(|bytes| {
                self.decoder.is_safe_boundary(bytes, allow_mid_word)
                    && !is_inside_marker(vocabulary, self.text(), bytes)
            }) {
                break;
            }
            self.append_output(vocabulary, output);
        }
        Ok(())
    }

    async fn complete_character(&mut self, distinct_index: usize) -> Result<(), EngineError> {
        while self.decoder.has_incomplete_character() && !self.is_finished() {
            let output = self.peek_token(distinct_index).await?;
            self.append_output(self.get_vocabulary(distinct_index), output);
        }
        Ok(())
    }

    /// Tokenizes the text for one agent, with its own reasoning markers and without role markers. If the team's
    /// vocabularies disagree on whether a response starts with a space, that space is added or removed to match
    /// the agent's.
    pub(super) fn encode_text(&self, distinct_index: usize) -> Result<Vec<Token>, TokenizerError> {
        let vocabulary = self.get_vocabulary(distinct_index);
        let (has_leading_space, format) = (vocabulary.has_leading_space(), vocabulary.get_reasoning_format());
        let team = Vec::from_iter((0..self.distinct_agents.len()).map(|index| self.get_vocabulary(index)));
        let text = if team.iter().all(|other| other.has_leading_space() == has_leading_space) {
            self.text().to_owned()
        } else {
            self.decoder.with_leading_space(has_leading_space)
        };
        let team_formats = Vec::from_iter(team.iter().filter_map(|other| other.get_reasoning_format()));
        let open_format = format.filter(|_| self.response_prefixes[distinct_index].is_some());

        let (mut tokens, mut dropped_count) = (Vec::new(), 0);
        for piece in split_response(&text, &team_formats, open_format.map(|format| format.prefill.as_str())) {
            match (piece, format) {
                (ResponsePiece::Open, Some(format)) => tokens.extend(&format.open.tokens),
                (ResponsePiece::Close, Some(format)) => tokens.extend(&format.close.tokens),
                (ResponsePiece::Open, None) => tokens.extend(vocabulary.encode_lossy(OPEN_TAG)?),
                (ResponsePiece::Close, None) => tokens.extend(vocabulary.encode_lossy(CLOSE_TAG)?),
                (ResponsePiece::Text(text), _) => {
                    let mut text = text.to_owned();
                    // Gemma 4's opening marker ends with the name of a channel, which must not join the first word.
                    if format.is_some_and(|format| {
                        tokens.ends_with(&format.open.tokens)
                            && format.open.text.ends_with(char::is_alphanumeric)
                    }) && text.starts_with(|character: char| !character.is_whitespace())
                    {
                        text.insert(0, '\n');
                    }
                    // Characters are dropped first, because that can join the parts of a role marker.
                    let (text_tokens, count) = vocabulary.encode_supported(&mut text)?;
                    let escaped = escape_role_markers(
                        &text,
                        team.iter().flat_map(|other| other.get_text_role_markers()),
                    );
                    tokens.extend(if escaped == text {
                        text_tokens
                    } else {
                        vocabulary.encode_lossy(&escaped)?
                    });
                    dropped_count += count;
                }
            }
        }
        self.dropped_character_count.update(|count| count.max(dropped_count));
        Ok(tokens)
    }
}
