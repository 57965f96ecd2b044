//! Finds reasoning blocks in a response, from its text alone.
//!
//! Generation keeps every response readable by this module: it prepends an opening marker that was part of
//! the prompt, and follows a marker that is not listed here with [`OPEN_TAG`] or [`CLOSE_TAG`].

use std::sync::LazyLock;

use regex::Regex;

pub const OPEN_TAG: &str = "<think>";
pub const CLOSE_TAG: &str = "</think>";

/// The (opening, closing) markers of published models.
pub const KNOWN_MARKERS: [(&str, &str); 17] = [
    (OPEN_TAG, CLOSE_TAG),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<Thought>", "</Thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<scratchpad>", "</scratchpad>"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|think|>", "<|end|><|begin|>assistant<|content|>"),
    ("<start_working_out>", "<end_working_out>"),
];

/// Harmony's final channel without a preceding role marker, and as decoded without special tokens.
const PARTIAL_CLOSING_MARKERS: [&str; 2] = ["<|channel|>final<|message|>", "assistantfinal"];

/// Tags that some models put before the text that follows their reasoning.
const RESPONSE_TAGS: [&str; 5] =
    ["<response>", "<Output>", "<|begin_of_solution|>", "<|START_RESPONSE|>", "<|START_TEXT|>"];

/// Ends a harmony message. It is part of the closing marker, so it is no stop token and may end a response's text.
const MESSAGE_END: &str = "<|end|>";

static OPENING: LazyLock<Regex> = LazyLock::new(|| compile_literals(KNOWN_MARKERS.map(|(open, _)| open)));
static CLOSING: LazyLock<Regex> = LazyLock::new(|| {
    compile_literals(KNOWN_MARKERS.map(|(_, close)| close).into_iter().chain(PARTIAL_CLOSING_MARKERS))
});

fn compile_literals<'a>(literals: impl IntoIterator<Item = &'a str>) -> Regex {
    Regex::new(&Vec::from_iter(literals.into_iter().map(regex::escape)).join("|"))
        .expect("escaped literals are a valid pattern")
}

pub fn contains_opening_marker(text: &str) -> bool {
    OPENING.is_match(text)
}

/// Returns the text after the last closing marker, if there is one.
pub fn strip_closed_blocks(text: &str) -> Option<&str> {
    CLOSING.find_iter(text).last().map(|marker| &text[marker.end()..])
}

/// Whether `response` ends inside a reasoning block.
pub fn is_inside_reasoning(response: &str) -> bool {
    contains_opening_marker(strip_closed_blocks(response).unwrap_or(response))
}

/// Returns the text after the last closed block and before any unclosed one. If nothing follows the last
/// closed block, returns the text before the first block.
pub fn strip_reasoning(response: &str) -> &str {
    let find_block = |text: &str| OPENING.find(text).map(|marker| marker.start());
    let rest = match strip_closed_blocks(response).map(str::trim_start) {
        None => response,
        Some("") => return &response[..find_block(response).unwrap_or(0)],
        Some(rest) => RESPONSE_TAGS.iter().find_map(|tag| rest.strip_prefix(tag)).unwrap_or(rest),
    };
    rest[..find_block(rest).unwrap_or(rest.len())].trim_end_matches(MESSAGE_END)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_known_block_is_stripped() {
        for (open, close) in KNOWN_MARKERS {
            for (response, expected, is_inside) in [
                (format!("{open}4?{close}\n\nIt is 9."), "It is 9.", false),
                (format!("4?{close}It is 9."), "It is 9.", false),
                (format!("{open}It is 4."), "", true),
                (format!("{open}It is 4.{close}\n"), "", false),
                (format!("It is 4.{close}"), "", false),
                (format!("It is 9.{open}4?{close}"), "It is 9.", false),
                (format!("{open}4?{close}It is 9.{open}Or 5"), "It is 9.", true),
            ] {
                assert_eq!(strip_reasoning(&response), expected, "{response}");
                assert_eq!(is_inside_reasoning(&response), is_inside, "{response}");
            }
        }
    }

    #[test]
    fn response_tags_and_partial_markers_are_stripped() {
        for response in [
            "<think>4?</think><response>9",
            "<|channel|>final<|message|>9",
            "9<|end|>",
            "analysisIs it 4?assistantfinal9",
        ] {
            assert_eq!(strip_reasoning(response), "9", "{response}");
        }
    }

    #[test]
    fn text_without_markers_is_unchanged() {
        let response = " [Reasoning] I think 3 < 4, <b>so</b> 9.\n";
        assert_eq!(strip_reasoning(response), response);
    }
}
