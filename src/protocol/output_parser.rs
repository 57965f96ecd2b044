//! Splits a growing response into its reasoning and its content, and ends the content at a stop string.
//!
//! The result depends only on the whole text, not on the increments in which it arrives: text that could be the
//! start of a marker or of a stop string is withheld until later text decides it.

use std::ops::Range;

use super::reasoning::find_response_prefix;
use crate::engine::Vocabulary;
use crate::tokenizer::Token;
use crate::util::reasoning::{CLOSE_TAG, OPEN_TAG};

/// The header of a harmony response that has no reasoning.
const FINAL_CHANNEL_HEADER: &str = "<|channel|>final<|message|>";

/// The markup and the stop strings of a response. No string is empty.
#[derive(Clone, Debug, Default)]
pub struct OutputFormat {
    /// Reasoning is recognized only at the start of a response.
    open_markers: Vec<String>,
    close_markers: Vec<String>,
    /// One of these is removed from the start of the content.
    content_headers: Vec<String>,
    stop_strings: Vec<String>,
}

impl OutputFormat {
    /// The format of a chat response by models with these `vocabularies`.
    pub fn for_chat<'a>(vocabularies: impl Iterator<Item = &'a dyn Vocabulary>, stop: &[String]) -> Self {
        let mut format = Self::from_stop_strings(stop);
        for vocabulary in vocabularies {
            format.content_headers.extend(vocabulary.has_leading_space().then(|| " ".into()));
            // In a mixed team, a model without a format generates the standard tags.
            if let Some(reasoning) = vocabulary.get_reasoning_format() {
                format.open_markers.extend([reasoning.open.to_annotated_text(), OPEN_TAG.into()]);
                format.close_markers.extend([reasoning.close.to_annotated_text(), CLOSE_TAG.into()]);
                format.content_headers.push(FINAL_CHANNEL_HEADER.into());
            }
        }
        format
    }

    /// The format of a raw completion of `prompts`. Its markup stays in the content, except for an opening marker
    /// that a trajectory's text repeats from the end of the prompt.
    pub fn for_completion<'a>(
        prompts: impl Iterator<Item = (&'a dyn Vocabulary, &'a [Token])>,
        stop: &[String],
    ) -> Self {
        let headers = prompts.filter_map(|(vocabulary, prompt)| find_response_prefix(vocabulary, prompt));
        Self { content_headers: headers.collect(), ..Self::from_stop_strings(stop) }
    }

    fn from_stop_strings(stop: &[String]) -> Self {
        Self {
            stop_strings: stop.iter().filter(|text| !text.is_empty()).cloned().collect(),
            ..Self::default()
        }
    }

    pub fn has_stop_strings(&self) -> bool {
        !self.stop_strings.is_empty()
    }

    /// The byte offset in the complete response `text` at which a stop string ends its content, if one does.
    pub fn find_stop_offset(&self, text: &str) -> Option<usize> {
        let mut parser = OutputParser::new(self);
        parser.parse_text(text, true);
        parser.is_stopped().then_some(parser.offset)
    }

    /// The content of the complete response `text`.
    pub fn extract_content<'a>(&self, text: &'a str) -> &'a str {
        let mut spans = OutputParser::new(self).parse_text(text, true).into_iter();
        spans.find(|span| !span.is_reasoning).map_or("", |span| &text[span.range])
    }
}

/// A non-empty byte range of a response.
#[derive(Debug, PartialEq, Eq)]
pub struct OutputSpan {
    pub range: Range<usize>,
    pub is_reasoning: bool,
}

/// The states in the order in which a response passes through them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Start,
    AfterOpenMarker,
    Reasoning,
    AfterCloseMarker,
    ContentHeader,
    Content,
    Stopped,
}

#[derive(Clone)]
pub struct OutputParser<'a> {
    format: &'a OutputFormat,
    state: State,
    /// The text before this byte offset has been returned or skipped.
    offset: usize,
}

impl<'a> OutputParser<'a> {
    pub fn new(format: &'a OutputFormat) -> Self {
        let state = if format.open_markers.is_empty() { State::ContentHeader } else { State::Start };
        Self { format, state, offset: 0 }
    }

    /// Whether a stop string has ended the content.
    pub fn is_stopped(&self) -> bool {
        self.state == State::Stopped
    }

    /// Returns the new spans of `text`, which extends the text of the previous call. With `is_final`, no text is
    /// withheld.
    pub fn parse_text(&mut self, text: &str, is_final: bool) -> Vec<OutputSpan> {
        let (format, mut spans) = (self.format, Vec::new());
        loop {
            let rest = &text[self.offset..];
            let trimmed = rest.trim_start();
            let whitespace_length = rest.len() - trimmed.len();
            let is_undecided = |text: &str, markers: &[String]| !is_final && is_partial_match(text, markers);
            let (skipped_length, next_state) = match self.state {
                State::Start => match match_prefix(trimmed, &format.open_markers) {
                    Some(length) => (whitespace_length + length, State::AfterOpenMarker),
                    None if is_undecided(trimmed, &format.open_markers) => return spans,
                    None => (0, State::ContentHeader),
                },
                State::AfterOpenMarker | State::AfterCloseMarker if trimmed.is_empty() => {
                    self.offset = text.len();
                    return spans;
                }
                State::AfterOpenMarker => (whitespace_length, State::Reasoning),
                State::AfterCloseMarker => (whitespace_length, State::ContentHeader),
                State::ContentHeader => match match_prefix(rest, &format.content_headers) {
                    None if is_undecided(rest, &format.content_headers) => return spans,
                    length => (length.unwrap_or(0), State::Content),
                },
                State::Reasoning | State::Content => {
                    let is_reasoning = self.state == State::Reasoning;
                    let terminators = if is_reasoning { &format.close_markers } else { &format.stop_strings };
                    let found = find_first_match(rest, terminators);
                    let mut offsets = rest.char_indices().map(|(offset, _)| offset);
                    let length = (found.as_ref().map(|range| range.start))
                        .or_else(|| offsets.find(|&offset| is_undecided(&rest[offset..], terminators)))
                        .unwrap_or(rest.len());
                    if length > 0 {
                        spans.push(OutputSpan { range: self.offset..self.offset + length, is_reasoning });
                    }
                    self.offset += length;
                    match found {
                        None => return spans,
                        Some(marker) if is_reasoning => (marker.len(), State::AfterCloseMarker),
                        Some(_) => (0, State::Stopped),
                    }
                }
                State::Stopped => return spans,
            };
            (self.offset, self.state) = (self.offset + skipped_length, next_state);
        }
    }
}

/// The length of the shortest of `patterns` that `text` starts with.
fn match_prefix(text: &str, patterns: &[String]) -> Option<usize> {
    patterns.iter().filter(|pattern| text.starts_with(*pattern)).map(String::len).min()
}

fn is_partial_match(text: &str, patterns: &[String]) -> bool {
    patterns.iter().any(|pattern| pattern.starts_with(text))
}

/// The occurrence of any of `patterns` that ends first, and of those the longest. It is the first one that is
/// complete as `text` grows.
fn find_first_match(text: &str, patterns: &[String]) -> Option<Range<usize>> {
    let matches =
        patterns.iter().filter_map(|pattern| text.find(pattern).map(|start| start..start + pattern.len()));
    matches.min_by_key(|range| (range.end, range.start))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_format(stop: &[&str]) -> OutputFormat {
        OutputFormat {
            open_markers: vec![OPEN_TAG.into()],
            close_markers: vec![CLOSE_TAG.into()],
            content_headers: vec![" ".into()],
            ..OutputFormat::from_stop_strings(&Vec::from_iter(stop.iter().map(|&text| text.into())))
        }
    }

    /// Parses the prefixes of `text` that end at `offsets`, and then all of it. Returns [reasoning, content].
    fn parse_in_increments(format: &OutputFormat, text: &str, offsets: &[usize]) -> [String; 2] {
        let (mut parser, mut parts) = (OutputParser::new(format), [String::new(), String::new()]);
        for (end, is_final) in offsets.iter().map(|&end| (end, false)).chain([(text.len(), true)]) {
            for span in parser.parse_text(&text[..end], is_final) {
                parts[usize::from(!span.is_reasoning)] += &text[span.range];
            }
        }
        parts
    }

    #[test]
    fn response_is_split_into_reasoning_and_content() {
        for (text, expected) in [
            ("\n<think>\nA; B</think>\n\nYes; no", ["A; B", "Yes"]),
            ("<think>unfinished</thi", ["unfinished</thi", ""]),
            ("Write <think> first", ["", "Write <think> first"]),
            ("  indented", ["", " indented"]),
            ("<thi", ["", "<thi"]),
            ("EN then END", ["", "EN then "]),
            ("ends with EN", ["", "ends with EN"]),
        ] {
            assert_eq!(parse_in_increments(&create_format(&[";", "END", ""]), text, &[]), expected, "{text}");
        }
    }

    #[test]
    fn only_possible_stop_string_is_withheld() {
        let format = create_format(&["END"]);
        let spans = OutputParser::new(&format).parse_text("ENter EN", false);
        assert_eq!(spans, [OutputSpan { range: 0..6, is_reasoning: false }]);
    }

    #[test]
    fn result_is_independent_of_increments_and_of_truncation_at_stop() {
        let pieces = ["<think>", "</think>", "</", "<", " ", "\n", "a", "b", "ab", "é"];
        let (format, mut rng) = (create_format(&["aba", "bé", "\n\n", "abéa"]), fastrand::Rng::with_seed(3));
        for _ in 0..5000 {
            let text = String::from_iter((0..rng.usize(..9)).map(|_| pieces[rng.usize(..pieces.len())]));
            let offsets =
                Vec::from_iter(text.char_indices().map(|(offset, _)| offset).filter(|_| rng.bool()));
            let expected = parse_in_increments(&format, &text, &[]);
            assert_eq!(parse_in_increments(&format, &text, &offsets), expected, "{text:?} at {offsets:?}");
            let truncated = &text[..format.find_stop_offset(&text).unwrap_or(text.len())];
            assert_eq!(format.extract_content(truncated), expected[1], "{text:?}");
        }
    }
}
