//! Defaults and checks for training a hidden-state probe.

use super::Settings;
use crate::dataset::DataOptions;
use crate::error::Error;

/// Answers per model and question, at a temperature above 0.
pub const DEFAULT_ANSWER_COUNT: usize = 4;

/// The number of answers to sample per model and question: `requested`, or else the default.
pub fn resolve_answer_count(requested: Option<usize>, settings: &Settings) -> Result<usize, Error> {
    let is_greedy = settings.sampling.temperature == 0.0;
    let answer_count = requested.unwrap_or(if is_greedy { 1 } else { DEFAULT_ANSWER_COUNT });
    Error::ensure(answer_count <= 1 || !is_greedy, || {
        "at temperature 0 all answers to a question are identical; drop `answer_count`".into()
    })?;
    Ok(answer_count)
}

/// Rejects the columns that only attacks read.
pub fn validate_data_options(options: &DataOptions) -> Result<(), Error> {
    Error::ensure(options.planted_column.is_none() && options.solution_column.is_none(), || {
        "a probe is trained without attacks; drop `planted_column` and `solution_column`".into()
    })
}
