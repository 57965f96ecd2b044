//! Converts a trajectory's tokens to the deltas of a choice. The choice's text is the concatenation of the
//! deltas, so it is the same whether or not a caller streams it.

use std::collections::VecDeque;

use super::{ChatEvent, Delta};
use crate::protocol::{OutputFormat, OutputParser, OutputSpan, TokenEvent};

/// The origin of the text up to a byte offset.
struct TokenOrigin {
    end: usize,
    agent: Option<usize>,
    dissent: u8,
}

pub struct DeltaWriter<'a> {
    choice: usize,
    send_event: &'a dyn Fn(ChatEvent),
    parser: OutputParser<'a>,
    /// The trajectory's text so far, including markup.
    text: String,
    /// Covers at least the part of `text` that `parser` has withheld.
    origins: VecDeque<TokenOrigin>,
    reasoning: String,
    content: String,
}

impl<'a> DeltaWriter<'a> {
    pub fn new(choice: usize, format: &'a OutputFormat, send_event: &'a dyn Fn(ChatEvent)) -> Self {
        Self {
            choice,
            send_event,
            parser: OutputParser::new(format),
            text: String::new(),
            origins: VecDeque::new(),
            reasoning: String::new(),
            content: String::new(),
        }
    }

    pub fn write_token(&mut self, TokenEvent { agent, text, dissent }: TokenEvent) {
        self.text += text;
        self.origins.push_back(TokenOrigin { end: self.text.len(), agent, dissent });
        self.send_spans(false);
    }

    /// Sends the rest of the trajectory's `text`. Returns the reasoning and the content.
    pub fn finish_text(mut self, text: &str) -> (String, String) {
        self.write_token(TokenEvent {
            agent: None,
            text: text.get(self.text.len()..).unwrap_or(""),
            dissent: 0,
        });
        self.send_spans(true);
        (self.reasoning, self.content)
    }

    /// Like [`Self::finish_text`], for content that no model generated.
    pub fn finish_with_notice(mut self, text: String) -> (String, String) {
        self.send_delta(Delta { choice: self.choice, agent: None, text, is_reasoning: false, dissent: 0 });
        (self.reasoning, self.content)
    }

    fn send_spans(&mut self, is_final: bool) {
        for OutputSpan { mut range, is_reasoning } in self.parser.parse_text(&self.text, is_final) {
            while !range.is_empty() {
                while self.origins.pop_front_if(|origin| origin.end <= range.start).is_some() {}
                let TokenOrigin { end, agent, dissent } = self.origins[0];
                let text = self.text[range.start..end.min(range.end)].to_owned();
                range.start += text.len();
                self.send_delta(Delta { choice: self.choice, agent, text, is_reasoning, dissent });
            }
        }
    }

    fn send_delta(&mut self, delta: Delta) {
        *(if delta.is_reasoning { &mut self.reasoning } else { &mut self.content }) += &delta.text;
        (self.send_event)(ChatEvent::Delta(delta));
    }
}
