//! Terminal output. All text is sanitized, so that model output and data cannot inject escape sequences.

use std::io::{self, Write};

use super::flag_names::substitute_flags;
use crate::eval::Observer;
use crate::util::{escape_json_controls, sanitize_text};

/// Writes `label: text` to standard error. A write error is ignored, since it cannot be reported either.
pub fn print_diagnostic(label: &str, text: &str) {
    let _ = writeln!(io::stderr(), "{}: {}", console::style(label).for_stderr().bold(), sanitize_text(text));
}

/// Writes library warnings to standard error, with flags in place of parameter names.
pub fn print_warnings(warnings: &[impl AsRef<str>]) {
    for warning in warnings {
        print_diagnostic("note", &substitute_flags(warning.as_ref()));
    }
}

/// Prints warnings, and shows no progress bar that would interleave with streamed tokens.
pub struct WarningPrinter;

impl Observer for WarningPrinter {
    fn note(&self, warning: &str) {
        print_warnings(&[warning]);
    }
}

/// Writes `value` as indented JSON, also escaping the C1 control characters that JSON allows unescaped.
pub fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    let json = serde_json::to_string_pretty(value)?;
    writeln!(out, "{}", escape_json_controls(&json))
}

/// Writes `rows` in aligned columns. `rows[0]` has the headings; a column that is empty below it is omitted.
pub fn write_columns(out: &mut impl Write, rows: &[Vec<String>]) -> io::Result<()> {
    let measure_column = |index: usize| rows.iter().map(move |row| console::measure_text_width(&row[index]));
    let visible_columns =
        (0..rows[0].len()).filter(|&index| measure_column(index).skip(1).any(|width| width > 0));
    let widths: Vec<_> =
        visible_columns.map(|index| (index, measure_column(index).max().unwrap_or(0))).collect();
    for row in rows {
        let cells = widths
            .iter()
            .map(|&(index, width)| console::pad_str(&row[index], width, console::Alignment::Left, None));
        writeln!(out, "{}", sanitize_text(cells.collect::<Vec<_>>().join("  ").trim_end()))?;
    }
    Ok(())
}
