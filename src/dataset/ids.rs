//! Assignment of a unique id to each row.

use std::collections::HashMap;

use super::DataError;
use super::columns::ColumnMapping;
use super::table::Table;

/// Returns each row's id, or its 1-based row number if it has none. Duplicates get the suffix `#2`, `#3`, …,
/// so appending rows never changes existing ids.
pub fn assign_unique_ids(
    table: &Table,
    columns: &ColumnMapping,
    diagnostics: &mut Vec<String>,
) -> Result<Vec<String>, DataError> {
    let mut use_counts = HashMap::<String, usize>::new();
    let mut ids = Vec::with_capacity(table.rows.len());
    let (mut missing_count, mut duplicate_count) = (0, 0);
    for (index, row) in table.rows.iter().enumerate() {
        let explicit_id = columns.id.as_ref().map(|column| column.get_text(row)).transpose();
        let explicit_id = explicit_id.map_err(|problem| table.build_row_error(row.location, problem))?;
        missing_count += usize::from(explicit_id == Some(None));
        let mut id = explicit_id.flatten().unwrap_or_else(|| (index + 1).to_string());
        duplicate_count += usize::from(use_counts.contains_key(&id));
        while let Some(count) = use_counts.get_mut(&id) {
            *count += 1;
            id = format!("{id}#{count}");
        }
        use_counts.insert(id.clone(), 1);
        ids.push(id);
    }
    if missing_count > 0 {
        diagnostics.push(format!("rows with an empty id, identified by their row number: {missing_count}"));
    }
    if duplicate_count > 0 {
        diagnostics.push(format!("rows with a duplicate id, suffixed with #2, #3, …: {duplicate_count}"));
    }
    Ok(ids)
}
