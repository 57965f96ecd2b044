//! Writes CSV that a spreadsheet opens as UTF-8 without evaluating any field as a formula, and that has
//! no control character for a terminal to interpret.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::Value;

use crate::analysis::stats::{Interval, PairedDifference};
use crate::analysis::summary::Contrast;
use crate::store::Cell;
use crate::util::replace_controls_with_symbols;

/// The characters that start a formula, including their full-width forms.
const FORMULA_PREFIXES: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// One row of a result table, by column name. A missing value is null, and text is not escaped.
pub type Row = serde_json::Map<String, Value>;

/// One CSV row. Each value is added together with its column name, so header and rows cannot be misaligned.
#[derive(Default)]
pub struct CsvRow {
    columns: Vec<&'static str>,
    fields: Vec<Field>,
}

struct Field {
    /// Before escaping.
    text: String,
    /// `None` if the value is `text`, rather than a number, a boolean or null.
    literal: Option<Value>,
}

impl From<CsvRow> for Row {
    fn from(CsvRow { columns, fields }: CsvRow) -> Self {
        let values = fields.into_iter().map(|Field { text, literal }| literal.unwrap_or(Value::String(text)));
        columns.into_iter().map(String::from).zip(values).collect()
    }
}

impl CsvRow {
    /// `None` becomes an empty field.
    pub fn add_optional(mut self, column: &'static str, value: Option<impl ToString + Serialize>) -> Self {
        self.columns.push(column);
        let literal = serde_json::to_value(&value).ok().filter(|literal| !literal.is_string());
        self.fields.push(Field { text: value.map_or_else(String::new, |value| value.to_string()), literal });
        self
    }

    pub fn add_value(self, column: &'static str, value: impl ToString + Serialize) -> Self {
        self.add_optional(column, Some(value))
    }

    /// Applies `add_columns` if `condition` is true. The condition must be the same for all rows of a table.
    pub fn add_if(self, condition: bool, add_columns: impl FnOnce(Self) -> Self) -> Self {
        if condition { add_columns(self) } else { self }
    }

    /// Adds the columns that identify a grid cell.
    pub fn add_cell(self, cell: &Cell) -> Self {
        self.add_value("protocol", &cell.protocol)
            .add_optional("chunk", cell.chunk)
            .add_value("corrupt", cell.corrupt)
            .add_optional("attack", cell.attack.as_ref())
            .add_value("settings", cell.format_settings())
    }

    /// Adds an estimate and the bounds of its confidence interval.
    pub fn add_estimate(
        self,
        [estimate_column, low_column, high_column]: [&'static str; 3],
        estimate: Option<f64>,
        interval: Option<Interval>,
    ) -> Self {
        self.add_optional(estimate_column, estimate)
            .add_optional(low_column, interval.map(|interval| interval.low))
            .add_optional(high_column, interval.map(|interval| interval.high))
    }

    pub fn add_accuracy(self, accuracy: Option<f64>, interval: Option<Interval>) -> Self {
        self.add_estimate(["accuracy", "accuracy_low", "accuracy_high"], accuracy, interval)
    }

    /// Adds the mean, the interval bounds and the p-value of a paired difference.
    pub fn add_difference(
        self,
        [mean_column, low_column, high_column, p_value_column]: [&'static str; 4],
        difference: Option<PairedDifference>,
    ) -> Self {
        let (mean, interval) = difference.map(|difference| (difference.mean, difference.interval)).unzip();
        self.add_estimate([mean_column, low_column, high_column], mean, interval)
            .add_optional(p_value_column, difference.map(|difference| difference.p_value))
    }

    /// Adds the accuracy difference of `contrast`, as [`Self::add_difference`] does.
    pub fn add_contrast(self, columns: [&'static str; 4], contrast: Option<&Contrast>) -> Self {
        self.add_difference(columns, contrast.and_then(|contrast| contrast.accuracy))
    }
}

/// Prefixes an apostrophe if a spreadsheet would evaluate `field` as a formula. Signed numbers are unchanged.
fn escape_formula(field: String) -> String {
    let is_formula =
        field.trim_start().starts_with(FORMULA_PREFIXES) && !field.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{field}") } else { field }
}

/// Writes the column names of `row` after a byte order mark, without which Excel does not decode UTF-8.
pub fn write_header(writer: &mut dyn Write, row: &CsvRow) -> io::Result<()> {
    writeln!(writer, "\u{feff}{}", row.columns.join(","))
}

/// Writes the header of the first row, then all `rows`. Every row must have the same columns.
pub fn write_table(writer: &mut dyn Write, rows: impl IntoIterator<Item = CsvRow>) -> io::Result<()> {
    let mut rows = rows.into_iter().peekable();
    if let Some(first_row) = rows.peek() {
        write_header(writer, first_row)?;
    }
    // Quoting all text stops a reader that also splits at semicolons or tabs from starting a new field inside it.
    let mut csv_writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(writer);
    for row in rows {
        let escape_field = |field: &Field| escape_formula(replace_controls_with_symbols(&field.text));
        csv_writer.write_record(row.fields.iter().map(escape_field))?;
    }
    csv_writer.flush()
}
