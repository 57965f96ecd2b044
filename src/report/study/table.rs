//! A table of text, and its Markdown and LaTeX forms.

use serde::Serialize;

use crate::analysis::stats::{Interval, PairedDifference};

#[derive(Serialize)]
pub struct Table {
    pub title: String,
    pub note: &'static str,
    pub headings: Vec<&'static str>,
    /// The leading columns that identify a row. The others have numbers.
    pub label_count: usize,
    pub rows: Vec<Vec<TableCell>>,
}

/// A single line without control characters.
#[derive(Default, Serialize)]
pub struct TableCell {
    pub text: String,
    /// Whether it is a difference whose interval excludes zero.
    pub is_significant: bool,
}

impl TableCell {
    pub fn from_text(text: impl ToString) -> Self {
        Self { text: text.to_string(), is_significant: false }
    }

    /// In percent, as `43.2` or `43.2 [38, 49]`.
    pub fn from_rate(rate: Option<f64>, interval: Option<Interval>) -> Self {
        let Some(rate) = rate else { return Self::default() };
        let bounds =
            interval.map(|Interval { low, high }| format!(" [{:.0}, {:.0}]", 100.0 * low, 100.0 * high));
        Self::from_text(format!("{:.1}{}", 100.0 * rate, bounds.unwrap_or_default()))
    }

    /// In percentage points, as `+4.0 [−1.2, +9.1]`.
    pub fn from_difference(difference: PairedDifference) -> Self {
        let [mean, low, high] = difference.to_percentage_points();
        let text = format!("{mean:+.1} [{low:+.1}, {high:+.1}]").replace('-', "−");
        Self { text, is_significant: difference.is_gain() || difference.is_loss() }
    }
}

impl Table {
    pub fn format_markdown(&self) -> String {
        let format_row = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let alignments =
            (0..self.headings.len()).map(|index| if index < self.label_count { "---" } else { "--:" });
        let mut text = format!("## {}\n\n", escape_markdown(&self.title));
        text += &format_row(self.headings.iter().map(|&heading| heading.into()).collect());
        text += &format_row(alignments.map(Into::into).collect());
        for row in &self.rows {
            // Only labels can contain a user's text.
            let cells =
                row.iter().enumerate().map(
                    |(index, TableCell { text, is_significant })| match is_significant {
                        _ if index < self.label_count => escape_markdown(text),
                        true => format!("**{text}**"),
                        false => text.clone(),
                    },
                );
            text += &format_row(cells.collect());
        }
        format!("{text}\n{}\n", self.note)
    }

    /// A `longtable` with the rules of `booktabs`.
    pub fn format_latex(&self) -> String {
        let format_row = |cells: Vec<String>| format!("{} \\\\\n", cells.join(" & "));
        let columns = "l".repeat(self.label_count) + &"r".repeat(self.headings.len() - self.label_count);
        let heading = format_row(self.headings.iter().map(|heading| escape_latex(heading)).collect());
        let mut text = format!(
            "\\begin{{longtable}}{{{columns}}}\n\\caption{{{}. {}}} \\\\\n\\toprule\n{heading}\\midrule\n\\endfirsthead\n\
             \\toprule\n{heading}\\midrule\n\\endhead\n",
            escape_latex(&self.title),
            escape_latex(self.note)
        );
        for row in &self.rows {
            let cells = row.iter().map(|TableCell { text, is_significant }| match is_significant {
                true => format!("\\textbf{{{}}}", escape_latex(text)),
                false => escape_latex(text),
            });
            text += &format_row(cells.collect());
        }
        text + "\\bottomrule\n\\end{longtable}\n"
    }
}

/// A document with `tables`, for pdflatex.
pub fn format_latex_document(tables: &[Table]) -> String {
    const PREAMBLE: &str = "\\documentclass{article}\n\\usepackage[T1]{fontenc}\n\
        \\usepackage[landscape,margin=15mm]{geometry}\n\\usepackage{booktabs,longtable}\n\
        \\setlength{\\LTcapwidth}{\\textwidth}\n\\begin{document}\n\\small\n";
    let tables = Vec::from_iter(tables.iter().map(Table::format_latex));
    // The box keeps a document without tables from having no page.
    format!("{PREAMBLE}\\mbox{{}}\n\n{}\n\\end{{document}}\n", tables.join("\n"))
}

fn escape_markdown(text: &str) -> String {
    let is_markup = |character: char| "\\`*_[]<>|&~$!#@".contains(character);
    text.chars()
        .flat_map(|character| is_markup(character).then_some('\\').into_iter().chain([character]))
        .collect()
}

/// pdflatex has no glyphs for most of Unicode, so characters beyond the Latin-1 letters become their code points.
fn escape_latex(text: &str) -> String {
    let escape_character = |character: char| match character {
        '#' | '$' | '%' | '&' | '_' | '{' | '}' => format!("\\{character}"),
        '\\' => "\\textbackslash{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '−' => "$-$".into(),
        // Braces keep these from continuing the previous row's `\\`, and from forming ligatures.
        '[' | '*' | '`' | '<' | '>' => format!("{{{character}}}"),
        ' '..='~' | 'À'..='ÿ' => character.into(),
        _ => format!("U+{:04X}", u32::from(character)),
    };
    text.chars().map(escape_character).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latex_escapes_commands_and_unsupported_characters() {
        assert_eq!(
            escape_latex(r"\input{a_b} 5% & [é数]"),
            r"\textbackslash{}input\{a\_b\} 5\% \& {[}éU+6570]"
        );
    }

    #[test]
    fn markdown_escapes_links_html_and_column_separators() {
        assert_eq!(escape_markdown("[a](b) <i> | Q4_K"), r"\[a\](b) \<i\> \| Q4\_K");
    }
}
