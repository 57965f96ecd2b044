//! Encodes completion prompts, which have no chat template.

use super::added_tokens::TextSegment;
use super::{Token, Tokenizer, TokenizerError};

impl Tokenizer {
    /// Encodes `text` as a whole prompt. The text of a control token is that token, so that a caller can apply a
    /// chat template itself.
    pub fn encode_raw_prompt(&self, text: &str) -> Result<Vec<Token>, TokenizerError> {
        self.encode_rendered(text, str::to_owned)
    }

    /// Inserts `preamble` as plain text at the start of `prompt`, after its BOS token.
    pub fn insert_preamble(
        &self,
        preamble: &str,
        mut prompt: Vec<Token>,
    ) -> Result<Vec<Token>, TokenizerError> {
        if !preamble.is_empty() {
            let mut tokens = Vec::new();
            self.encoder.encode_prompt_segment(preamble, true, &mut tokens)?;
            let index = usize::from(self.required_bos.is_some_and(|bos| prompt.first() == Some(&bos)));
            prompt.splice(index..index, tokens);
        }
        Ok(prompt)
    }

    /// Encodes the markers of `rendered` as their tokens, and the text between them after `unescape_text`.
    pub(super) fn encode_rendered(
        &self,
        rendered: &str,
        unescape_text: impl Fn(&str) -> String,
    ) -> Result<Vec<Token>, TokenizerError> {
        let mut ids = Vec::new();
        for segment in self.markers.split_text(rendered) {
            match segment {
                TextSegment::Token(id) => ids.push(id),
                TextSegment::Text(text) => {
                    self.encoder.encode_prompt_segment(&unescape_text(text), ids.is_empty(), &mut ids)?
                }
            }
        }
        if let Some(bos) = self.required_bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }
}
