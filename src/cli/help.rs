//! Help text that several commands share.

use std::fmt::Display;

use crate::model::presets::DEFAULT_MODEL;

/// The forms that a model argument may take.
pub const MODEL_SYNTAX: &str =
    "A GGUF file, a checkpoint directory, owner/repo[:QUANT], or a name from `rrmaj models`";

/// Appends a default in clap's format, for a flag whose default is not declared to clap, or is a comma-separated list.
pub fn append_default(help: &str, default: impl Display) -> String {
    format!("{help} [default: {default}]")
}

/// The help text of `--model`. `purpose` is appended to the words "repeat it".
pub fn format_model_help(purpose: &str) -> String {
    append_default(&format!("{MODEL_SYNTAX}; repeat it {purpose}"), DEFAULT_MODEL)
}

/// Joins `values` with commas, as a list flag takes them.
pub fn format_list(values: &[impl Display]) -> String {
    Vec::from_iter(values.iter().map(ToString::to_string)).join(",")
}
