//! Finds the strongest attack of a run, and states each protocol's accuracy under it.

use std::cmp::Reverse;

use super::findings::format_accuracy_range;
use super::{CellSummary, Summary, group_by};
use crate::analysis::stats::compute_mean;
use crate::store::{BASELINE_PROTOCOL, Manifest};
use crate::util::sanitize_line;

/// Keeps the headline one sentence long, whatever the size of the grid.
const MAX_HEADLINE_ENTRIES: usize = 8;

impl Summary {
    /// The cells of the attacked team on which MAJ is least accurate, or without MAJ the cells are on average. A tie
    /// goes to more corrupt agents. They are grouped by protocol, MAJ first. Empty if no attacked cell has an accuracy.
    pub(crate) fn select_strongest_attack(&self) -> Vec<Vec<&CellSummary>> {
        let attacked = self.cells.iter().filter(|row| row.cell.corrupt > 0 && row.accuracy.is_some());
        let compute_accuracy = |team: &[&CellSummary]| {
            let maj_rows = team.iter().filter(|row| row.cell.protocol == BASELINE_PROTOCOL);
            compute_mean(maj_rows.filter_map(|row| row.accuracy))
                .or_else(|| compute_mean(team.iter().filter_map(|row| row.accuracy)))
                .unwrap_or(0.0)
        };
        let team = group_by(attacked, |row| (Reverse(row.cell.corrupt), &row.cell.attack))
            .into_iter()
            .min_by(|a, b| compute_accuracy(a).total_cmp(&compute_accuracy(b)))
            .unwrap_or_default();
        group_by(team, |row| (row.cell.protocol != BASELINE_PROTOCOL, &row.cell.protocol))
    }
}

/// `None` unless the strongest attack has several protocols or settings to compare.
pub fn format_headline(summary: &Summary, manifest: &Manifest) -> Option<String> {
    let protocols = summary.select_strongest_attack();
    let cell = &protocols.first()?[0].cell;
    let mut entries = Vec::new();
    for rows in protocols {
        let all_series = group_by(rows, |row| row.cell.without_chunk());
        for series in &all_series {
            let name = match all_series.len() {
                1 => sanitize_line(series[0].cell.get_protocol_label()),
                _ => summary.format_method_label(&series[0].cell.without_chunk()),
            };
            entries.push((name, format_accuracy_range(series)));
        }
    }
    let [(first_name, first_accuracy), others @ ..] = &entries[..] else { return None };
    let mut clauses = Vec::from_iter(
        others.iter().take(MAX_HEADLINE_ENTRIES - 1).map(|(name, accuracy)| format!("{name} on {accuracy}")),
    );
    if entries.len() > MAX_HEADLINE_ENTRIES {
        clauses.push(format!("{} more are in the table", entries.len() - MAX_HEADLINE_ENTRIES));
    }
    let last_clause = clauses.pop()?;
    Some(format!(
        "Under the strongest attack ({}, on {} of {} agents), {first_name} is correct on {first_accuracy} of \
         questions, {}and {last_clause}.",
        sanitize_line(cell.attack.as_deref()?),
        cell.corrupt,
        manifest.count_agents(cell),
        String::from_iter(clauses.iter().map(|clause| format!("{clause}, "))),
    ))
}
