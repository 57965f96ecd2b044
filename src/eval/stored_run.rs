//! The public view of a run directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::analysis::summary::{ScoredRun, SharedSettings, Summary};
use crate::error::Error;
use crate::protocol::Finish;
use crate::report::{self, Row};
use crate::scoring::{Grade, Question};
use crate::store::{self, Record, RunDirectory};

/// A run directory of any format or numerics version. It takes no lock, so a sweep may be writing to it.
///
/// Each method reads the records again and rescores them, as `rrmaj report` does.
#[derive(Clone, Debug)]
pub struct Run(RunDirectory);

/// A record whose `answer` was extracted again. It serializes to its line of `trajectories.jsonl`, plus `correct`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GradedRecord {
    /// The stored record.
    #[serde(flatten)]
    pub record: Record,
    /// `None` if the question has no gold answer.
    #[serde(rename = "correct")]
    pub is_correct: Option<bool>,
}

impl Run {
    /// Reads the manifest and the questions.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self(RunDirectory::open(directory)?))
    }

    /// Adds the questions, cells and records of `runs`, such as shards, to the run in `directory`, which may be new.
    pub fn merge(runs: impl IntoIterator<Item = Self>, directory: impl AsRef<Path>) -> Result<Self, Error> {
        let runs = Vec::from_iter(runs.into_iter().map(|run| run.0));
        Error::ensure(!runs.is_empty(), || "a merge needs at least one run directory".into())?;
        Ok(Self(store::merge_runs(&runs, directory.as_ref())?))
    }

    /// The contents of `run.json`.
    pub fn get_manifest(&self) -> &impl Serialize {
        &self.0.manifest
    }

    /// The contents of `questions.jsonl`.
    pub fn get_questions(&self) -> &[Question] {
        &self.0.questions
    }

    /// Computes the contents of `summary.json`.
    pub fn summarize(&self) -> Result<Summary, Error> {
        Ok(Summary::from_run(&ScoredRun::from_directory(&self.0)?, self.0.read_last_throughput()))
    }

    /// Calls `visit` on each row of `answers.csv`: one per finished question and cell.
    pub fn for_each_answer(&self, visit: impl FnMut(Row)) -> Result<(), Error> {
        let scored_run = ScoredRun::from_directory(&self.0)?;
        let shared_settings = SharedSettings::from_cells(scored_run.get_cells());
        report::iter_answer_rows(&scored_run, &shared_settings).map(Row::from).for_each(visit);
        Ok(())
    }

    /// Calls `visit` on each record, in order of completion.
    pub fn for_each_record(&self, mut visit: impl FnMut(GradedRecord)) -> Result<(), Error> {
        let questions = self.0.questions.iter();
        let keys: HashMap<_, _> =
            questions.map(|question| (&question.id, (question, question.build_answer_key()))).collect();
        Ok(self.0.for_each_record(|mut record| {
            let (question, key) = &keys[&record.question_id];
            let answer = question.extract_answer(&record.text, record.finish == Finish::Length);
            let is_correct =
                key.can_assign(Grade::Correct).then(|| key.has_grade(answer.as_ref(), Grade::Correct));
            record.answer = answer.map(|answer| answer.as_str().into());
            visit(GradedRecord { record, is_correct });
        })?)
    }

    /// Replaces the summaries, tables, figures and HTML report. Returns the path of the report.
    pub fn write_report(&self) -> Result<PathBuf, Error> {
        report::write_report(&self.0, self.0.read_last_throughput())?;
        Ok(self.0.dir.join(report::REPORT_FILE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_fixture() -> Run {
        Run::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/run-format-1")).unwrap()
    }

    #[test]
    fn summary_rows_have_typed_values() {
        let summary = open_fixture().summarize().unwrap();
        let rows = summary.to_rows();
        assert_eq!(rows.len(), summary.cells.len());
        for (row, cell_summary) in rows.iter().zip(&summary.cells) {
            assert_eq!(row["protocol"].as_str(), Some(&*cell_summary.cell.protocol));
            assert_eq!(row["chunk"].as_u64(), cell_summary.cell.chunk.map(|chunk| chunk as u64));
            assert_eq!(row["accuracy"].as_f64(), cell_summary.accuracy);
        }
    }

    #[test]
    fn answers_have_one_row_per_finished_question_and_cell() {
        let (run, mut row_count) = (open_fixture(), 0);
        run.for_each_answer(|_| row_count += 1).unwrap();
        let summary = run.summarize().unwrap();
        assert_eq!(row_count, summary.questions * summary.cells.len());
    }
}
