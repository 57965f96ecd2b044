//! The template data of the accuracy matrix: one row per method, one column per attack and corrupt count.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::analysis::summary::{CellSummary, Summary, group_by};

/// A matrix with more entries per grid cell than this is mostly empty, and is omitted.
const MAX_ENTRIES_PER_CELL: usize = 8;

#[derive(Serialize)]
pub struct AccuracyMatrix<'a> {
    /// The column labels: the clean team first, then sorted by attack and corrupt count.
    teams: Vec<String>,
    methods: Vec<MatrixRow<'a>>,
}

#[derive(Serialize)]
struct MatrixRow<'a> {
    label: String,
    /// By column. `None` if the grid has no cell for this method and team.
    cells: Vec<Option<&'a CellSummary>>,
}

impl<'a> AccuracyMatrix<'a> {
    /// `None` if the matrix would be sparse, or so small that it only repeats the results table.
    pub fn from_summary(summary: &'a Summary) -> Option<Self> {
        let get_team_key = |row: &&'a CellSummary| (&row.cell.attack, row.cell.corrupt);
        let teams = group_by(&summary.cells, get_team_key);
        let methods = group_by(&summary.cells, |row| row.cell.without_attack());
        let protocol_count = BTreeSet::from_iter(summary.cells.iter().map(|row| &row.cell.protocol)).len();
        let attacked_team_count = teams.iter().filter(|team| team[0].cell.attack.is_some()).count();
        let is_large =
            teams.len() > 1 && methods.len() > 1 && (attacked_team_count > 1 || protocol_count > 2);
        let is_dense = teams.len() * methods.len() <= MAX_ENTRIES_PER_CELL * summary.cells.len();
        let build_row = |method: &Vec<&'a CellSummary>| MatrixRow {
            label: summary.format_method_label(&method[0].cell),
            cells: teams
                .iter()
                .map(|team| method.iter().copied().find(|row| get_team_key(row) == get_team_key(&team[0])))
                .collect(),
        };
        (is_large && is_dense).then(|| Self {
            teams: teams.iter().map(|team| team[0].cell.format_team_label()).collect(),
            methods: methods.iter().map(build_row).collect(),
        })
    }
}
