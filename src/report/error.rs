//! Errors from writing a report or comparing runs.

use std::io;
use std::path::PathBuf;

use crate::store::{Cell, StoreError};
use crate::util::{ErrorKind, format_path, quote_external};

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot render an SVG figure: {0}")]
    Figure(#[from] plotters::drawing::DrawingAreaErrorKind<io::Error>),
    #[error("cannot render an HTML template: {0}")]
    Template(#[from] minijinja::Error),
    #[error("`compare` requires at least 2 run directories, got {run_count}")]
    TooFewRuns { run_count: usize },
    #[error(
        "{run} and {previous_runs} have no completed question with the same id and text; \
         sweep the same dataset in each run directory, or complete the runs",
        run = quote_external(run),
        previous_runs = quote_external(previous_runs)
    )]
    NoCommonQuestion { run: String, previous_runs: String },
    #[error(
        "{run} and {reference_run} have no cell in common; sweep each run with the same protocol, K and attack, \
         such as {example}",
        run = quote_external(run),
        reference_run = quote_external(reference_run),
        example = quote_external(example)
    )]
    NoCommonCell { run: String, reference_run: String, example: Box<Cell> },
    #[error(
        "question {question_id:?} has different gold answers in {reference_run} and {run}; \
         compare runs of the same dataset",
        run = quote_external(run),
        reference_run = quote_external(reference_run)
    )]
    GoldMismatch { question_id: String, reference_run: String, run: String },
    #[error(
        "{} and {} have the same dataset, team and seed; merge them first with `rrmaj report` and `output`",
        format_path(&runs[0]),
        format_path(&runs[1])
    )]
    DuplicateRun { runs: [PathBuf; 2] },
}

impl ReportError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Store(error) => error.kind(),
            Self::Figure(_) | Self::Template(_) => ErrorKind::Internal,
            Self::TooFewRuns { .. } => ErrorKind::InvalidArgument,
            Self::NoCommonQuestion { .. }
            | Self::NoCommonCell { .. }
            | Self::GoldMismatch { .. }
            | Self::DuplicateRun { .. } => ErrorKind::Conflict,
        }
    }
}
