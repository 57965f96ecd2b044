//! Compares several runs with a reference run, paired by question.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use minijinja::context;
use minijinja::value::Serde;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::csv_writer::{CsvRow, write_table};
use super::page::describe_team;
use super::{ReportError, format_cell_labels, html};
use crate::analysis::stats::{Interval, PairedDifference};
use crate::analysis::summary::{Contrast, ScoredQuestion, ScoredRun, SharedSettings, estimate_rate};
use crate::store::{Cell, RunDirectory, write_file_set};
use crate::util::{format_count, sanitize_line};

/// The results of several runs on their common questions. Its texts are sanitized for terminals.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RunComparison {
    /// Summary sentences, the most important first.
    pub findings: Vec<String>,
    /// The number of questions that every run has completed, matched by id and text.
    pub questions: usize,
    /// The runs. The first is the reference.
    pub teams: Vec<ComparedRun>,
    /// One row per cell of each run, ordered by cell and then by run.
    pub rows: Vec<ComparisonRow>,
    /// The settings that are omitted from the cell labels.
    pub shared_settings: SharedSettings,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ComparedRun {
    /// The path of the run directory.
    pub name: String,
    /// The agent count and model names.
    pub description: String,
    /// M, the number of trajectories per vote.
    pub trajectories: usize,
    /// The number of this run's questions that are excluded from the comparison.
    pub questions_left_out: usize,
}

/// The result of one run in one cell.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ComparisonRow {
    #[serde(flatten)]
    pub cell: Cell,
    /// The run's index in [`RunComparison::teams`].
    pub team: usize,
    pub accuracy: Option<f64>,
    pub accuracy_interval: Option<Interval>,
    pub planted_rate: Option<f64>,
    /// The fraction of questions without a verdict.
    pub abstained_rate: Option<f64>,
    /// The `accuracy` of the same run and protocol on the clean team, for an attacked cell.
    pub clean_accuracy: Option<f64>,
    /// The paired difference from the reference run, with intervals that are simultaneous over all rows. `None`
    /// for the reference run itself, and in a cell that it lacks.
    pub versus_first: Option<Contrast>,
}

/// The scored versions of one question, by run index.
type PairedQuestion<'a> = Vec<&'a ScoredQuestion<'a>>;

/// For each cell of any run, the `(run index, cell index)` in each run that has it, by ascending run index.
type CellLocations<'a> = BTreeMap<&'a Cell, Vec<(usize, usize)>>;

/// Scores `runs` and compares each with `runs[0]`.
pub fn compare_runs(runs: &[RunDirectory]) -> Result<RunComparison, ReportError> {
    if runs.len() < 2 {
        return Err(ReportError::TooFewRuns { run_count: runs.len() });
    }
    let run_names: Vec<String> = runs.iter().map(|run| sanitize_line(&run.dir.to_string_lossy())).collect();
    let scored_runs = runs.iter().map(ScoredRun::from_directory).collect::<Result<Vec<_>, _>>()?;
    let questions = find_common_questions(&scored_runs, &run_names)?;
    let rows = build_rows(&locate_cells(runs, &run_names)?, &questions);

    let describe_run = |(run, name): (&RunDirectory, String)| ComparedRun {
        name,
        description: describe_team(&run.manifest.settings),
        trajectories: run.manifest.trajectories,
        questions_left_out: run.questions.len() - questions.len(),
    };
    let compared_runs: Vec<ComparedRun> = runs.iter().zip(run_names).map(describe_run).collect();
    let mut findings = build_findings(&compared_runs, &rows, &questions);
    if BTreeSet::from_iter(runs.iter().map(|run| run.manifest.numerics_version)).len() > 1 {
        findings.push(
            "The runs have different numerics versions, which alone can change their responses.".into(),
        );
    }
    Ok(RunComparison {
        findings,
        questions: questions.len(),
        shared_settings: SharedSettings::from_cells(rows.iter().map(|row| &row.cell)),
        teams: compared_runs,
        rows,
    })
}

fn find_common_questions<'a>(
    runs: &'a [ScoredRun<'a>],
    run_names: &[String],
) -> Result<Vec<PairedQuestion<'a>>, ReportError> {
    let get_key = |scored: &ScoredQuestion<'a>| (&scored.question.id, &scored.question.text);
    let mut common: Vec<PairedQuestion> = runs[0].questions.iter().map(|question| vec![question]).collect();
    for (run_index, run) in runs.iter().enumerate().skip(1) {
        let questions_by_key: FxHashMap<_, _> =
            run.questions.iter().map(|question| (get_key(question), question)).collect();
        common.retain_mut(|versions| {
            versions.extend(questions_by_key.get(&get_key(versions[0])));
            versions.len() > run_index
        });
        let run = run_names[run_index].clone();
        if common.is_empty() {
            return Err(ReportError::NoCommonQuestion {
                run,
                previous_runs: run_names[..run_index].join(" and "),
            });
        }
        if let Some(versions) =
            common.iter().find(|versions| !versions[0].key.has_same_golds(&versions[run_index].key))
        {
            let question_id = versions[0].question.id.clone();
            return Err(ReportError::GoldMismatch { question_id, reference_run: run_names[0].clone(), run });
        }
    }
    Ok(common)
}

/// Fails if a run has no cell in common with the reference run.
fn locate_cells<'a>(
    runs: &'a [RunDirectory],
    run_names: &[String],
) -> Result<CellLocations<'a>, ReportError> {
    let (mut locations, reference_cells) = (CellLocations::new(), &runs[0].manifest.cells);
    for (run_index, run) in runs.iter().enumerate() {
        if !run.manifest.cells.iter().any(|cell| reference_cells.binary_search(cell).is_ok()) {
            return Err(ReportError::NoCommonCell {
                run: run_names[run_index].clone(),
                reference_run: run_names[0].clone(),
                example: Box::new(reference_cells[0].clone()),
            });
        }
        for (cell_index, cell) in run.manifest.cells.iter().enumerate() {
            locations.entry(cell).or_default().push((run_index, cell_index));
        }
    }
    Ok(locations)
}

fn build_rows(cells: &CellLocations, questions: &[PairedQuestion]) -> Vec<ComparisonRow> {
    let iter_votes = |(run_index, cell_index): (usize, usize)| {
        questions.iter().map(move |versions| &versions[run_index].votes[cell_index])
    };
    let paired_cells = cells.values().filter(|locations| locations[0].0 == 0);
    let comparison_count = paired_cells.map(|locations| locations.len() - 1).sum();
    let mut rows = Vec::new();
    for (&cell, locations) in cells {
        let clean_locations =
            cells.get(&cell.without_attack()).filter(|_| cell.corrupt > 0).map_or(&[][..], Vec::as_slice);
        for &location @ (run_index, _) in locations {
            let (accuracy, accuracy_interval) =
                estimate_rate(iter_votes(location).filter_map(|vote| vote.credit));
            let reference = Some(locations[0]).filter(|&(first_run, _)| first_run == 0 && run_index > 0);
            rows.push(ComparisonRow {
                cell: cell.clone(),
                team: run_index,
                accuracy,
                accuracy_interval,
                planted_rate: estimate_rate(iter_votes(location).filter_map(|vote| vote.planted_credit)).0,
                abstained_rate: estimate_rate(
                    iter_votes(location).map(|vote| f64::from(vote.winner.is_none())),
                )
                .0,
                clean_accuracy: clean_locations
                    .iter()
                    .find(|clean| clean.0 == run_index)
                    .and_then(|&clean| estimate_rate(iter_votes(clean).filter_map(|vote| vote.credit)).0),
                versus_first: reference.and_then(|reference| {
                    let pairs = Vec::from_iter(iter_votes(location).zip(iter_votes(reference)));
                    Contrast::from_pairs(&pairs, comparison_count)
                }),
            });
        }
    }
    rows
}

fn build_findings(runs: &[ComparedRun], rows: &[ComparisonRow], questions: &[PairedQuestion]) -> Vec<String> {
    let prefix = format!("On {}", format_count(questions.len(), "shared question"));
    let missing_gold_count = questions.iter().filter(|versions| !versions[0].has_gold()).count();
    let mut findings: Vec<String> = if missing_gold_count == questions.len() {
        vec![format!("{prefix} there is no gold answer, so only the teams' agreement is compared.")]
    } else {
        (1..runs.len())
            .map(|index| format!("{prefix}, {}.", describe_accuracy_difference(runs, rows, index)))
            .collect()
    };
    if (1..questions.len()).contains(&missing_gold_count) {
        let excluded = format_count(missing_gold_count, "question");
        findings.push(format!("Accuracy leaves out {excluded} without a gold answer."));
    }
    let rows_by_cell = rows.chunk_by(|a, b| a.cell == b.cell);
    let unshared_count = rows_by_cell.filter(|cell_rows| cell_rows.len() < runs.len()).count();
    if unshared_count > 0 {
        findings.push(format!(
            "The table has {} that not every run has; a difference is shown only where {} has the cell too.",
            format_count(unshared_count, "cell"),
            runs[0].name
        ));
    }
    for run in runs.iter().filter(|run| run.questions_left_out > 0) {
        let excluded = format_count(run.questions_left_out, "question");
        findings.push(format!(
            "All figures leave out {excluded} of {} that not every run has finished.",
            run.name
        ));
    }
    // M does not affect multi-round protocols.
    let depends_on_trajectory_count = !rows.iter().all(|row| row.cell.has_rounds());
    if depends_on_trajectory_count && runs.iter().any(|run| run.trajectories != runs[0].trajectories) {
        findings.push(
            "The runs vote on different numbers of trajectories, which alone can move accuracy.".into(),
        );
    }
    findings
}

/// States in how many cells the accuracy of `runs[run_index]` differs significantly from the reference run's.
fn describe_accuracy_difference(runs: &[ComparedRun], rows: &[ComparisonRow], run_index: usize) -> String {
    let differences: Vec<PairedDifference> = rows
        .iter()
        .filter(|row| row.team == run_index)
        .filter_map(|row| row.versus_first.as_ref()?.accuracy)
        .collect();
    let gain_count = differences.iter().filter(|difference| difference.is_gain()).count();
    let loss_count = differences.iter().filter(|difference| difference.is_loss()).count();
    let (name, reference, cells) =
        (&runs[run_index].name, &runs[0].name, format_count(differences.len(), "cell"));
    match (gain_count, loss_count) {
        (0, 0) => format!("{name} is not shown to differ in accuracy from {reference} in any cell"),
        (_, 0) => format!("{name} is more accurate than {reference} in {gain_count} of {cells}"),
        (0, _) => format!("{name} is less accurate than {reference} in {loss_count} of {cells}"),
        _ => format!(
            "{name} is more accurate than {reference} in {gain_count} of {cells}, and less in {loss_count}"
        ),
    }
}

impl RunComparison {
    /// Writes `compare.html` and `compare.csv`. Creates `output_directory` if it does not exist. The files of
    /// another comparison are renamed, and the result has their new paths.
    pub fn write_files(&self, output_directory: &Path) -> Result<Vec<PathBuf>, ReportError> {
        let context = context! {
            comparison => Serde(self),
            labels => Serde(format_cell_labels(self.rows.iter().map(|row| &row.cell), &self.shared_settings)),
            shared_settings => self.shared_settings.format_settings(),
        };
        let (page, mut table) = (html::render_template("compare.html", context)?, Vec::new());
        write_table(&mut table, self.rows.iter().map(|row| self.build_csv_row(row)))
            .expect("writing to memory succeeds");
        Ok(write_file_set(output_directory, "compare", &[("html", page.as_bytes()), ("csv", &table)])?)
    }

    fn build_csv_row(&self, row: &ComparisonRow) -> CsvRow {
        let (run, contrast) = (&self.teams[row.team], row.versus_first.as_ref());
        CsvRow::default()
            .add_value("run", &run.name)
            .add_value("team", &run.description)
            .add_cell(&row.cell)
            .add_value("questions", self.questions)
            .add_accuracy(row.accuracy, row.accuracy_interval)
            .add_optional("planted_rate", row.planted_rate)
            .add_contrast(["vs_first", "vs_first_low", "vs_first_high", "vs_first_p"], contrast)
            .add_optional("same_verdict", contrast.map(|contrast| contrast.same_verdict))
            .add_optional("cost_ratio", contrast.and_then(|contrast| contrast.cost_ratio))
            .add_optional("abstained_rate", row.abstained_rate)
            .add_optional("clean_accuracy", row.clean_accuracy)
    }
}
