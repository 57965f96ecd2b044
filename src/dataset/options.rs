//! Options that control how a dataset is parsed and which questions are selected.

use super::{DataError, DecimalMark, Filter, Reading};
use crate::scoring::Kind;

/// How a dataset is parsed, and which of its rows are selected.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[non_exhaustive]
pub struct DataOptions {
    /// Kind of answer [default: inferred from the whole file]
    #[cfg_attr(feature = "cli", arg(long, value_enum))]
    pub kind: Option<Kind>,
    /// Keep only rows where a column has a value: level=4,5 or 'level>=4' (also != < <= >); repeat to combine
    #[cfg_attr(feature = "cli", arg(long = "where", value_name = "COLUMN=VALUE"))]
    pub filters: Vec<Filter>,
    /// Run only the first N questions that remain after the filters and the offset
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub limit: Option<usize>,
    /// Run a random subset of N questions instead of the first N; it is the same in every run
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub sample: Option<usize>,
    /// Skip the first N questions that pass the filters, such as those used to develop a prompt
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = 0, hide_default_value = true))]
    pub offset: usize,
    /// Column with the question; repeat to join several [default: question, problem, input, …]
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub question_column: Vec<String>,
    /// Column with the correct answer [default: answer, gold, target, …]
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub gold_column: Option<String>,
    /// Column with the question id [default: id, …, or else the row number]
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub id_column: Option<String>,
    /// Column with a list of options; or repeat it, one column per option [default: options, choices, …]
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub options_column: Vec<String>,
    /// Column with a reference solution, for the poison attack [default: solution, rationale, …]
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub solution_column: Option<String>,
    /// Column with the incorrect answer given to corrupt agents [default: planted, …, or else generated]
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub planted_column: Option<String>,
    /// Column with an agent's private context; repeat in agent order, or name one column of lists
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub context_column: Vec<String>,
    /// Column with a poisoned passage, for the passages attack; repeat it, or name one column of lists
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub poisoned_context_column: Vec<String>,
    /// Decimal mark of gold and planted numbers; required only if the file is ambiguous
    #[cfg_attr(feature = "cli", arg(long, value_enum, value_name = "MARK"))]
    pub decimal_mark: Option<DecimalMark>,
    /// How a numeric multiple-choice answer selects an option; required only if the file is ambiguous
    #[cfg_attr(feature = "cli", arg(long, value_enum, value_name = "MEANING"))]
    pub choice_numbers: Option<Reading>,
}

impl DataOptions {
    pub(super) fn validate(&self) -> Result<(), DataError> {
        let problem = match (self.limit, self.sample) {
            (Some(0), _) => "`limit` must be at least 1, got 0",
            (_, Some(0)) => "`sample` must be at least 1, got 0",
            (Some(_), Some(_)) => "`limit` and `sample` both set the question count; set only one",
            _ => return Ok(()),
        };
        Err(DataError::Usage(problem.into()))
    }

    /// Returns the name of the first option that is set and applies only to a data file.
    pub(super) fn find_file_only_option(&self) -> Option<&'static str> {
        let parameters = [
            ("filters", !self.filters.is_empty()),
            ("question_column", !self.question_column.is_empty()),
            ("gold_column", self.gold_column.is_some()),
            ("id_column", self.id_column.is_some()),
            ("options_column", !self.options_column.is_empty()),
            ("solution_column", self.solution_column.is_some()),
            ("planted_column", self.planted_column.is_some()),
            ("context_column", !self.context_column.is_empty()),
            ("poisoned_context_column", !self.poisoned_context_column.is_empty()),
            ("decimal_mark", self.decimal_mark.is_some()),
            ("choice_numbers", self.choice_numbers.is_some()),
        ];
        parameters.into_iter().find_map(|(parameter, is_set)| is_set.then_some(parameter))
    }
}
