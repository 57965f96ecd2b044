//! Builds the template context of `report.html` and renders it.

use std::cmp::Reverse;

use minijinja::context;
use minijinja::value::Serde;
use serde::Serialize;

use super::figures::Figure;
use super::matrix::AccuracyMatrix;
use super::viewer::Viewer;
use super::{ReportError, format_cell_labels, html};
use crate::analysis::summary::{CellSummary, Coverage, ScoredRun, Summary, TableRow, group_by};
use crate::store::{Cell, RunIdentity};
use crate::util::{format_count, sanitize_line};

/// A table row's statistics with its display labels.
#[derive(Serialize)]
struct ResultRow<'a> {
    #[serde(flatten)]
    statistics: &'a CellSummary,
    team: String,
    method: &'a str,
    /// The reason why the cell equals MAJ, if it does.
    maj_equivalence: Option<String>,
    /// Whether the cell is one of `Summary::best_chunks`.
    is_best_chunk: bool,
    /// The number of escalations per reason.
    escalation_counts: Option<String>,
}

pub fn render_report_page<'a>(
    scored_run: &'a ScoredRun<'a>,
    summary: &Summary,
    figures: &[Figure],
) -> Result<String, ReportError> {
    let manifest = &scored_run.run.manifest;
    let table_rows = summary.build_table_rows();
    let rows = table_rows.iter().map(|TableRow { method, statistics }| ResultRow {
        statistics,
        team: statistics.cell.format_team_label(),
        method,
        maj_equivalence: statistics.same_as_maj.map(|reason| reason.to_string()),
        is_best_chunk: summary.best_chunks.contains(&statistics.cell),
        escalation_counts: statistics.coverage.as_ref().map(Coverage::format_escalations),
    });
    let rows_by_team =
        group_by(rows, |row| (Reverse(row.statistics.cell.corrupt), &row.statistics.cell.attack));
    let context = context! {
        summary => Serde(summary),
        manifest => Serde(manifest),
        team => describe_team(&manifest.settings),
        teams => Serde(rows_by_team),
        labels => Serde(format_cell_labels(&manifest.cells, &summary.shared_settings)),
        method_labels => Vec::from_iter(manifest.cells.iter().map(|cell| summary.format_method_label(cell))),
        shared_settings => summary.shared_settings.format_settings(),
        has_rounds => manifest.cells.iter().any(Cell::has_rounds),
        has_trajectories => !manifest.cells.iter().all(Cell::has_rounds),
        has_variable_token_cost => summary.has_variable_token_cost(),
        matrix => Serde(AccuracyMatrix::from_summary(summary)),
        figures => Serde(figures),
        viewer => Serde(Viewer::from_run(scored_run, summary)?),
    };
    Ok(html::render_template("report.html", context)?)
}

/// Returns a line such as `5 agents of model-a, model-b; model-c for corrupt agents; model-d verifies`.
pub fn describe_team(identity: &RunIdentity) -> String {
    let is_agent_model = |model_index: usize| identity.team.iter().any(|agent| agent.model == model_index);
    let agent_models = identity.models.iter().enumerate().filter(|(index, _)| is_agent_model(*index));
    let model_names = Vec::from_iter(agent_models.map(|(_, model)| model.name.as_str())).join(", ");
    let other_roles: String =
        [(identity.corrupt_model, "for corrupt agents"), (identity.verifier, "verifies")]
            .into_iter()
            .filter_map(|(index, role)| Some(format!("; {} {role}", identity.models.get(index?)?.name)))
            .collect();
    sanitize_line(&format!("{} of {model_names}{other_roles}", format_count(identity.team.len(), "agent")))
}
