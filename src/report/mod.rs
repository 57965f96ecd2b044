//! Writes the derived files of a run directory (summary, CSV tables, SVG figures, HTML page) and reports across runs.

mod answer_view;
mod axis;
mod chart;
mod compare;
mod csv_tables;
mod csv_writer;
mod error;
mod example;
mod figures;
mod html;
mod matrix;
mod page;
mod study;
#[cfg(test)]
mod tests;
mod theme;
mod trajectory_view;
mod transcript_view;
mod viewer;
mod vote_sample;

pub use compare::{RunComparison, compare_runs};
pub use csv_tables::iter_answer_rows;
pub use csv_writer::Row;
pub use error::ReportError;
pub use study::{StudyReport, write_study_report};

use std::path::Path;

use crate::analysis::summary::{ScoredRun, SharedSettings, Summary};
use crate::store::{Cell, RunDirectory, SUMMARY_FILE, Throughput, write_atomically, write_json_file};

pub const REPORT_FILE: &str = "report.html";

/// Scores the records of `run` and atomically replaces each of `summary.json`, `summary.csv`, `answers.csv`,
/// `models.csv`, `report.html` and `figures/*.svg`. `throughput` is that of the most recent sweep.
pub fn write_report(run: &RunDirectory, throughput: Option<Throughput>) -> Result<Summary, ReportError> {
    let scored_run = ScoredRun::from_directory(run)?;
    let summary = Summary::from_run(&scored_run, throughput);
    write_json_file(run.dir.join(SUMMARY_FILE), &summary)?;
    write_atomically(run.dir.join("summary.csv"), |writer| csv_tables::write_summary_csv(writer, &summary))?;
    write_atomically(run.dir.join("answers.csv"), |writer| {
        csv_tables::write_answers_csv(writer, &scored_run, &summary)
    })?;
    let model_rows = csv_tables::build_model_rows(&summary);
    if !model_rows.is_empty() {
        write_atomically(run.dir.join("models.csv"), |writer| csv_writer::write_table(writer, model_rows))?;
    }

    let figures = figures::render_figures(&summary)?;
    for figure in &figures {
        write_text_file(&run.dir.join("figures"), &figure.file, &figure.svg)?;
    }
    write_text_file(&run.dir, REPORT_FILE, &page::render_report_page(&scored_run, &summary, &figures)?)?;
    Ok(summary)
}

fn write_text_file(directory: &Path, file_name: &str, text: &str) -> Result<(), ReportError> {
    Ok(write_atomically(directory.join(file_name), |writer| writer.write_all(text.as_bytes()))?)
}

/// Formats the label of each cell without the settings that the page states once for all cells.
fn format_cell_labels<'a>(
    cells: impl IntoIterator<Item = &'a Cell>,
    shared_settings: &SharedSettings,
) -> Vec<String> {
    cells.into_iter().map(|cell| shared_settings.remove_from_cell(cell).to_string()).collect()
}
