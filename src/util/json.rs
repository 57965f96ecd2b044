//! Formatting of JSON parse errors.

/// Returns the message of `error` without its line and column, which are relative to the parsed slice and
/// not to the file.
pub fn format_json_error(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause).to_owned()
}
