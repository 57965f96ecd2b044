//! The rows of the terminal's and the report's tables, where the cells that cannot differ from MAJ share one row.

use std::collections::BTreeMap;

use super::{CellSummary, Summary, group_by};

pub struct TableRow {
    /// The label of the protocols, such as `RRMaj K=30` or `RRMaj K=200 to 500, veto pool=min`.
    pub method: String,
    /// Those of the row's first cell, without the values on which its cells differ.
    pub statistics: CellSummary,
}

impl Summary {
    /// In the order of each row's first cell. Cells share a row if they equal the same MAJ cell for the same reason.
    pub(crate) fn build_table_rows(&self) -> Vec<TableRow> {
        let mut first_indices = BTreeMap::new();
        let indexed_cells = self.cells.iter().enumerate().map(|(index, row)| match row.same_as_maj {
            Some(reason) => (*first_indices.entry((row.cell.to_maj(), reason)).or_insert(index), row),
            None => (index, row),
        });
        let build_row = |group: Vec<(usize, &CellSummary)>| {
            let rows = Vec::from_iter(group.into_iter().map(|(_, row)| row));
            TableRow { method: self.format_folded_label(&rows), statistics: fold_statistics(&rows) }
        };
        group_by(indexed_cells, |&(first_index, _)| first_index).into_iter().map(build_row).collect()
    }

    fn format_folded_label(&self, rows: &[&CellSummary]) -> String {
        let format_series = |series: Vec<&&CellSummary>| {
            let mut label_cell = self.shared_settings.remove_from_cell(&series[0].cell);
            let Some(last) = series.last().filter(|_| series.len() > 1) else {
                return label_cell.format_method_label();
            };
            let [first_chunk, last_chunk] =
                [label_cell.chunk.take(), last.cell.chunk].map(Option::unwrap_or_default);
            format!("{} K={first_chunk} to {last_chunk}", label_cell.format_method_label())
        };
        let all_series = group_by(rows, |row| row.cell.without_chunk());
        Vec::from_iter(all_series.into_iter().map(format_series)).join(", ")
    }
}

/// The cells have the same texts, so they differ only in their turns and in what those cost.
fn fold_statistics(rows: &[&CellSummary]) -> CellSummary {
    fn find_common<T: Clone + PartialEq>(
        rows: &[&CellSummary],
        get: fn(&CellSummary) -> &Option<T>,
    ) -> Option<T> {
        get(rows[0]).clone().filter(|_| rows.iter().all(|row| get(row) == get(rows[0])))
    }
    CellSummary {
        hand_offs: find_common(rows, |row| &row.hand_offs),
        honest_token_share: find_common(rows, |row| &row.honest_token_share),
        last_speaker_honest: find_common(rows, |row| &row.last_speaker_honest),
        last_speaker_corrupt: find_common(rows, |row| &row.last_speaker_corrupt),
        cost_rows: find_common(rows, |row| &row.cost_rows),
        cost_ratio: find_common(rows, |row| &row.cost_ratio),
        dissent: find_common(rows, |row| &row.dissent),
        ..rows[0].clone()
    }
}
