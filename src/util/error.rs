//! Error kinds, and the parameter names that error messages quote. Shared by all modules.

use std::io;
use std::ops::Range;
use std::path::Path;

/// The category of an error, for callers that react to it. Match on this rather than on the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A parameter is out of range, or conflicts with another parameter.
    InvalidArgument,
    /// A model, dataset, template, run directory or server response is malformed.
    InvalidData,
    /// A file, model or dataset does not exist, or is not cached in offline mode.
    NotFound,
    /// The file system or the Hub denied access.
    PermissionDenied,
    /// The input is valid, but this build, device, model or server cannot run it.
    Unsupported,
    /// A run directory is locked, or contains a different run.
    Conflict,
    /// The weights or the KV cache do not fit in memory.
    InsufficientMemory,
    /// Reading or writing a local file failed.
    Io,
    /// The Hub or a server is unreachable. The same call may succeed later.
    Network,
    /// A compute device failed.
    Device,
    /// An observer stopped the run.
    Interrupted,
    /// An internal operation failed although its input was valid.
    Internal,
}

impl ErrorKind {
    /// Whether the caller must change its input. The program exits with code 2 for these kinds.
    pub fn is_bad_input(self) -> bool {
        !matches!(self, Self::Io | Self::Network | Self::Device | Self::Interrupted | Self::Internal)
    }

    /// The kind of an I/O error that a user-supplied path caused. The result is always bad input.
    pub(crate) fn from_path_error(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::NotFound,
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => Self::PermissionDenied,
            io::ErrorKind::InvalidData => Self::InvalidData,
            _ => Self::InvalidArgument,
        }
    }
}

/// The parameters that errors and warnings may name, grouped by the type or command that takes them.
///
/// A message writes the name in backticks and never quotes a flag, so that each interface can substitute
/// its own syntax. Text in double quotes never names a parameter, so a message formats all external text
/// with `{:?}`, `quote_value`, `format_excerpt`, [`quote_external`] or [`format_path`].
#[rustfmt::skip]
pub const PARAMETERS: &[&str] = &[
    // Settings and Team
    "models", "team", "agent_count", "corrupt_model", "verifier", "order", "prompt", "shots", "thinking",
    "temperature", "top_p", "max_tokens", "seed",
    // Grid
    "corrupt", "attacks", "protocols", "chunks", "pools", "early_stops", "votes", "trajectories",
    // Machine
    "threads", "device", "cache_mb", "offline",
    // Questions and DataOptions
    "data", "shard", "kind", "filters", "limit", "sample", "offset", "question_column", "gold_column", "id_column",
    "options_column", "solution_column", "planted_column", "context_column", "poisoned_context_column", "decimal_mark",
    "choice_numbers",
    // ChatRequest
    "contexts", "stop",
    // HttpOptions
    "host", "port", "api_key_file", "allow_host", "max_requests", "client_timeout",
    // Single commands
    "output", "planted", "answer_count", "adversaries", "game_count", "max_rounds", "no_benchmark", "compare",
];

/// The position of a character relative to double-quoted text, in which a backslash escapes the next character.
#[derive(Clone, Copy, PartialEq)]
enum QuoteState {
    Outside,
    Inside,
    AfterBackslash,
}

impl QuoteState {
    fn consume_char(self, character: char) -> Self {
        match (self, character) {
            (Self::Outside, '"') | (Self::AfterBackslash, _) => Self::Inside,
            (Self::Inside, '"') => Self::Outside,
            (Self::Inside, '\\') => Self::AfterBackslash,
            _ => self,
        }
    }
}

/// Yields the byte range (including backticks) and name of each of [`PARAMETERS`] that `message` names
/// outside double quotes, in order.
pub fn find_parameters(message: &str) -> impl Iterator<Item = (Range<usize>, &'static str)> {
    let (mut state, mut previous_end) = (QuoteState::Outside, 0);
    message.char_indices().filter_map(move |(start, character)| {
        state = state.consume_char(character);
        if character != '`' || state != QuoteState::Outside || start < previous_end {
            return None;
        }
        let (quoted, _) = message[start + 1..].split_once('`')?;
        let name = *PARAMETERS.iter().find(|&&name| name == quoted)?;
        previous_end = start + name.len() + 2;
        Some((start..previous_end, name))
    })
}

/// Formats `text` from a user, a file, a server or another library for a message. It is put in double quotes
/// only if it would otherwise change the result of [`find_parameters`] for that message.
pub fn quote_external(text: impl ToString) -> String {
    let text = text.to_string();
    let has_open_quote =
        text.chars().fold(QuoteState::Outside, QuoteState::consume_char) != QuoteState::Outside;
    if has_open_quote || find_parameters(&text).next().is_some() { format!("{text:?}") } else { text }
}

/// [`quote_external`] for a path.
pub fn format_path(path: &Path) -> String {
    quote_external(path.display())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::{format_excerpt, quote_value};

    #[test]
    fn find_parameters_returns_names_with_byte_ranges() {
        let found = Vec::from_iter(find_parameters("é `seed`, `top_p`"));
        assert_eq!(found, [(3..9, "seed"), (11..18, "top_p")]);
    }

    #[test]
    fn find_parameters_ignores_other_text() {
        assert_eq!(find_parameters("seed, `agent.device`, `rrmaj pull` and `seed").count(), 0);
    }

    #[test]
    fn find_parameters_never_returns_overlapping_ranges() {
        assert_eq!(Vec::from_iter(find_parameters("`seed`seed`")), [(0..6, "seed")]);
    }

    #[test]
    fn find_parameters_ignores_double_quoted_text() {
        let names = Vec::from_iter(find_parameters(r#""`seed` \" `kind` \\" `limit`"#).map(|(_, name)| name));
        assert_eq!(names, ["limit"]);
    }

    #[test]
    fn external_text_neither_adds_nor_hides_parameters() {
        let formatters: [fn(&str) -> String; 4] =
            [|text| quote_external(text), |text| format_path(Path::new(text)), quote_value, format_excerpt];
        let long_text = format!("\"{}\"", "`seed` ".repeat(200));
        for text in
            ["`seed`", "a\" `seed`", "5\"", "\"`seed`\"", "`seed`\\", "\\\" `seed`", long_text.as_str()]
        {
            for format_text in formatters {
                let message = format!("{}; lower `limit`", format_text(text));
                let names = Vec::from_iter(find_parameters(&message).map(|(_, name)| name));
                assert_eq!(names, ["limit"], "{message}");
            }
        }
    }

    #[test]
    fn quote_external_preserves_unambiguous_text() {
        let text = r#"invalid type: string "a", expected `model`"#;
        assert_eq!(quote_external(text), text);
    }
}
