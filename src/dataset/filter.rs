//! Row filters, which select rows by the value of a column.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::str::FromStr;

use super::DataError;
use super::error::quote_values;
use super::table::{Table, TableRow};
use crate::util::quote_value;

/// Each operator with the orderings of a cell relative to the bound that satisfy it. Two-character operators
/// come first, so that they match before their prefixes.
const ORDER_OPERATORS: [(&str, &[Ordering]); 4] = [
    ("<=", &[Ordering::Less, Ordering::Equal]),
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<", &[Ordering::Less]),
    (">", &[Ordering::Greater]),
];

/// A condition on one column, such as `level>=4` or `subject=algebra,geometry`.
#[derive(Clone, Debug)]
pub struct Filter {
    column: String,
    predicate: Predicate,
}

#[derive(Clone, Debug)]
enum Predicate {
    /// `values` are lowercase. An empty string matches an empty cell.
    OneOf {
        values: Vec<String>,
        is_negated: bool,
    },
    Order {
        bound: f64,
        accepted: &'static [Ordering],
    },
}

fn parse_number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// Whether `cell` and `value` are equal as text or as numbers. Numeric comparison is limited to magnitudes
/// below 1e15, so that long ids are not rounded to the same `f64`.
fn is_equal_value(cell: &str, value: &str) -> bool {
    cell == value
        || parse_number(cell).is_some_and(|cell| cell.abs() < 1e15 && Some(cell) == parse_number(value))
}

impl FromStr for Filter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let format_usage =
            || "write COLUMN=VALUE, or use != < <= > >= inside quotes, as in 'level>=4'".to_owned();
        let (column, rest) = text.split_at(text.find(['=', '!', '<', '>']).ok_or_else(format_usage)?);
        let order = ORDER_OPERATORS
            .iter()
            .find_map(|(operator, accepted)| Some((rest.strip_prefix(operator)?, accepted)));
        let predicate = if let Some((value, accepted)) = order {
            let bound = parse_number(value)
                .ok_or_else(|| format!("< and > require a number, got {}", quote_value(value)))?;
            Predicate::Order { bound, accepted }
        } else {
            let value = ["!=", "==", "="]
                .iter()
                .find_map(|operator| rest.strip_prefix(operator))
                .ok_or_else(format_usage)?;
            let values = value.split(',').chain([value]).map(|value| value.trim().to_lowercase()).collect();
            Predicate::OneOf { values, is_negated: rest.starts_with('!') }
        };
        if column.trim().is_empty() {
            Err(format_usage())
        } else {
            Ok(Self { column: column.to_owned(), predicate })
        }
    }
}

impl Predicate {
    fn accepts_cell(&self, cell: &str) -> Result<bool, String> {
        match self {
            Self::OneOf { values, is_negated } => {
                let cell = cell.to_lowercase();
                Ok(values.iter().any(|value| is_equal_value(&cell, value)) != *is_negated)
            }
            Self::Order { .. } if cell.is_empty() => Ok(false),
            Self::Order { bound, accepted } => {
                match parse_number(cell).and_then(|cell| cell.partial_cmp(bound)) {
                    Some(order) => Ok(accepted.contains(&order)),
                    None => Err(format!(
                        "{} is not a number; use = with a list of values in `filters` instead",
                        quote_value(cell)
                    )),
                }
            }
        }
    }
}

/// Returns, for each row, whether it passes all `filters`. Returns an error if no row passes.
pub fn compute_row_mask(
    table: &Table,
    filters: &[Filter],
    diagnostics: &mut Vec<String>,
) -> Result<Vec<bool>, DataError> {
    let mut row_mask = vec![true; table.rows.len()];
    for filter in filters {
        let column = table.resolve_column(&filter.column, "filters")?;
        let get_cell_text = |row: &TableRow| column.get_text(row).map(Option::unwrap_or_default);
        let mut rejected_values = BTreeSet::new();
        for (row, is_kept) in table.rows.iter().zip(&mut row_mask).filter(|(_, is_kept)| **is_kept) {
            let value = get_cell_text(row).map_err(|problem| table.build_row_error(row.location, problem))?;
            *is_kept = filter
                .predicate
                .accepts_cell(&value)
                .map_err(|problem| table.build_row_error(row.location, problem))?;
            if !*is_kept {
                rejected_values.insert(value);
            }
        }
        if !row_mask.contains(&true) {
            let (name, values) = (quote_value(&column.name), quote_values(rejected_values));
            return Err(
                table.build_file_error(format!("no rows match `filters`; the values of {name} are {values}"))
            );
        }
    }
    if !filters.is_empty() {
        diagnostics.push(format!(
            "{} of {} rows match `filters`",
            row_mask.iter().filter(|&&is_kept| is_kept).count(),
            row_mask.len()
        ));
    }
    Ok(row_mask)
}
