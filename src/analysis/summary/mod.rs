//! The statistics of a run: the contents of `summary.json`.

mod cell_summary;
mod confidence;
mod contrast;
mod coverage;
mod findings;
mod headline;
mod label;
#[cfg(test)]
mod protocol_tests;
mod reference_cells;
mod rounds;
mod scored_record;
mod scored_run;
mod shared_settings;
#[cfg(test)]
pub mod synthetic;
mod table_rows;
#[cfg(test)]
mod tests;

pub use super::stats::{Interval, PairedDifference};

pub use cell_summary::{CellSummary, SameAsMaj, estimate_rate};
pub use confidence::{ConfidenceSummary, Discrimination};
pub use contrast::Contrast;
pub use coverage::Coverage;
pub use reference_cells::{ReferenceCells, group_by};
pub use rounds::{AgentMetrics, RoundsSummary};
pub use scored_record::ScoredRecord;
pub use scored_run::{ScoredQuestion, ScoredRun, ScoredVote};
pub use shared_settings::SharedSettings;
pub use table_rows::TableRow;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::protocol::ContextLoss;
use crate::store::{Cell, ShardSet, Throughput};

/// The contents of `summary.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Plain-text conclusions, with the main one first. The list is never empty, and has no control
    /// characters.
    pub findings: Vec<String>,
    /// The number of questions that are finished in every cell. All statistics cover only these.
    pub questions: usize,
    /// The number of finished questions without a gold answer, which accuracy excludes.
    pub(crate) questions_without_gold: usize,
    /// The number of questions that are unfinished in at least one cell.
    pub unfinished_questions: usize,
    /// M, the number of trajectories per vote.
    pub trajectories: usize,
    /// One entry per cell, in sorted cell order.
    pub cells: Vec<CellSummary>,
    /// The settings that the labels of `cells` omit.
    pub(crate) shared_settings: SharedSettings,
    /// The cells that are significantly more accurate than every other K of their team and protocol.
    pub(crate) best_chunks: Vec<Cell>,
    /// The throughput of the latest sweep invocation.
    pub throughput: Option<Throughput>,
}

impl Summary {
    pub(crate) fn from_run(scored_run: &ScoredRun, throughput: Option<Throughput>) -> Self {
        let reference_cells = ReferenceCells::from_cells(scored_run.get_cells());
        let summarize_cell = |index| CellSummary::from_run(scored_run, &reference_cells, index);
        let cells: Vec<CellSummary> =
            (0..reference_cells.len()).into_par_iter().map(summarize_cell).collect();
        let mut summary = Self {
            findings: Vec::new(),
            questions: scored_run.questions.len(),
            questions_without_gold: scored_run
                .questions
                .iter()
                .filter(|question| !question.has_gold())
                .count(),
            unfinished_questions: scored_run.run.questions.len() - scored_run.questions.len(),
            trajectories: scored_run.run.manifest.trajectories,
            best_chunks: find_best_chunks(scored_run, &cells),
            cells,
            shared_settings: SharedSettings::from_cells(scored_run.get_cells()),
            throughput,
        };
        summary.findings = findings::format_findings(&summary, &scored_run.run.manifest);
        let votes = scored_run.questions.iter().flat_map(|question| &question.votes);
        let context_loss: ContextLoss =
            votes.flat_map(|vote| &vote.records).map(|record| record.context_loss).sum();
        summary.findings.extend(context_loss.format_warnings());
        summary.findings.extend(scored_run.run.manifest.shards.as_ref().map(ShardSet::format_missing_shards));
        summary.findings.extend(findings::format_pooled_datasets(&scored_run.run.manifest.data));
        summary
    }

    /// The label of `cell`'s protocol, with only the settings that distinguish this run's cells.
    pub(crate) fn format_method_label(&self, cell: &Cell) -> String {
        self.shared_settings.remove_from_cell(cell).format_method_label()
    }

    /// Whether any cell has rounds or retries, so that tokens per question differ from M times tokens per
    /// response.
    pub(crate) fn has_variable_token_cost(&self) -> bool {
        self.cells.iter().any(|row| row.cell.has_rounds() || row.cell.parse_vote_policy().rule.is_some())
    }
}

/// In each series of k cells that differ only in K, finds the one that beats each of the other k - 1,
/// corrected for k - 1 comparisons. The false positive rate is at most 2.5% / (k - 1) per cell, and so
/// at most 5% per series.
fn find_best_chunks(scored_run: &ScoredRun, cells: &[CellSummary]) -> Vec<Cell> {
    let find_best_cell = |series: Vec<usize>| {
        let get_accuracy = |index: usize| cells[index].accuracy.unwrap_or(0.0);
        let leader = *series.iter().max_by(|&&a, &&b| get_accuracy(a).total_cmp(&get_accuracy(b)))?;
        let leader_beats = |other| {
            let credits =
                scored_run.pair_votes(leader, other).into_iter().filter_map(|(a, b)| a.credit.zip(b.credit));
            PairedDifference::from_pairs(credits, series.len() - 1)
                .is_some_and(|difference| difference.is_gain())
        };
        let is_best = series.len() > 1 && series.iter().all(|&other| other == leader || leader_beats(other));
        is_best.then(|| cells[leader].cell.clone())
    };
    group_by(0..cells.len(), |&index| cells[index].cell.without_chunk())
        .into_iter()
        .filter_map(find_best_cell)
        .collect()
}
