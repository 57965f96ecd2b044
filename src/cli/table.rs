//! Prints run summaries and comparisons as tables.

use std::io::{self, Write};
use std::path::Path;

use super::terminal::write_columns;
use crate::analysis::summary::{
    AgentMetrics, Contrast, Discrimination, Interval, PairedDifference, SharedSettings, Summary, TableRow,
};
use crate::report::{RunComparison, StudyReport};
use crate::util::{format_percent, sanitize_text};

pub fn write_summary(out: &mut impl Write, summary: &Summary, run_directory: &Path) -> io::Result<()> {
    if summary.questions == 0 {
        return write_findings(out, &summary.findings, &summary.shared_settings);
    }
    write_results(out, summary)?;
    write_round_metrics(out, summary)?;
    write_confidence_metrics(out, summary)?;
    write_findings(out, &summary.findings, &summary.shared_settings)?;
    if let Some(throughput) = summary.throughput.filter(|throughput| throughput.tokens > 0) {
        let (tokens, seconds, rate) = (throughput.tokens, throughput.seconds, throughput.tokens_per_s);
        writeln!(
            out,
            "Last sweep: {tokens} tokens in {seconds:.1} s ({rate:.0} tokens/s), from {} computed rows.",
            throughput.computed_rows
        )?;
    }
    let has_gold = summary.cells.iter().any(|cell| cell.accuracy.is_some());
    write_path(out, &run_directory.join(if has_gold { "report.html" } else { "answers.csv" }))
}

fn write_results(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    let headings = [
        "team",
        "protocol",
        "accuracy [95% CI]",
        "coverage",
        "when answered",
        "vs MAJ, points",
        "planted",
        "abstained",
        "clean accuracy",
        "blank ballots",
        "hand-offs",
        "drawn",
        "tokens",
        "rows",
        "cost",
        "",
    ];
    let mut trajectory_counts = summary.cells.iter().filter_map(|cell| cell.mean_trajectories);
    let has_varying_counts = trajectory_counts.any(|count| count != summary.trajectories as f64);
    let has_variable_cost = summary.has_variable_token_cost();
    let format_cost = |amount: Option<f64>| {
        format_optional(amount.filter(|_| has_variable_cost), |amount| format!("{amount:.0}"))
    };
    let build_row = |TableRow { method, statistics: cell }| {
        vec![
            cell.cell.format_team_label(),
            method,
            format_rate(cell.accuracy, cell.accuracy_interval),
            format_optional(cell.coverage.as_ref(), |coverage| {
                format_rate(Some(coverage.rate), Some(coverage.interval))
            }),
            format_optional(cell.coverage.as_ref(), |coverage| {
                format_rate(coverage.accuracy, coverage.accuracy_interval)
            }),
            format_contrast(cell.versus_maj.as_ref().filter(|_| cell.same_as_maj.is_none())),
            format_optional(cell.planted_rate, format_percent),
            format_optional(cell.abstained_rate, format_percent),
            format_optional(cell.clean_accuracy, format_percent),
            format_optional(cell.abstention_rate, format_percent),
            format_optional(cell.hand_offs, |count| format!("{count:.1}")),
            format_optional(cell.mean_trajectories.filter(|_| has_varying_counts), |count| {
                format!("{count:.1}")
            }),
            format_cost(cell.tokens_per_question),
            format_cost(cell.cost_rows),
            format_optional(cell.cost_ratio, |ratio| format!("{ratio:.2}×")),
            format_optional(cell.same_as_maj, |reason| format!("= MAJ: {reason}")),
        ]
    };
    write_table(out, &headings, summary.build_table_rows().into_iter().map(build_row).collect())
}

fn write_round_metrics(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    let mut rows = Vec::new();
    for row in &summary.cells {
        let Some(rounds) = &row.rounds else { continue };
        let build_row = |team, name, agents: &AgentMetrics| {
            vec![
                team,
                name,
                format!("{:>6}", format_percent(agents.iaa)),
                format!("{:>6}", format_percent(agents.faa)),
                format_difference(agents.bfti),
                format_rate(Some(agents.ra), Some(agents.ra_interval)),
                format_rate(agents.h_majority, agents.h_majority_interval),
            ]
        };
        rows.push(build_row(
            row.cell.format_team_label(),
            summary.format_method_label(&row.cell),
            &rounds.team,
        ));
        rows.extend(rounds.by_model.iter().map(|model_metrics| {
            build_row(String::new(), format!("  {}", model_metrics.model), &model_metrics.metrics)
        }));
    }
    write_table(out, &["team", "protocol", "IAA", "FAA", "BFTI, points", "RA", "H-Majority"], rows)
}

fn write_confidence_metrics(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    let mut rows = Vec::new();
    for row in &summary.cells {
        let Some(confidence) = &row.confidence else { continue };
        let build_row = |team, name, metrics: &Discrimination| {
            let auc = format_optional(metrics.auc, |auc| format!("{auc:.2}"));
            vec![
                team,
                name,
                metrics.answer_count.to_string(),
                format_percent(metrics.correct_rate),
                format_percent(metrics.accuracy),
                auc,
            ]
        };
        rows.push(build_row(
            row.cell.format_team_label(),
            summary.format_method_label(&row.cell),
            &confidence.all,
        ));
        rows.extend(
            confidence.honest.iter().map(|honest| build_row(String::new(), "  honest agents".into(), honest)),
        );
    }
    write_table(
        out,
        &["team", "protocol", "first answers", "correct", "confidence: accuracy at 0.5", "AUC"],
        rows,
    )
}

pub fn write_comparison(out: &mut impl Write, comparison: &RunComparison) -> io::Result<()> {
    let rows = comparison.rows.iter().map(|row| {
        vec![
            row.cell.format_team_label(),
            comparison.shared_settings.remove_from_cell(&row.cell).format_method_label(),
            comparison.teams[row.team].name.clone(),
            format_rate(row.accuracy, row.accuracy_interval),
            format_contrast(row.versus_first.as_ref()),
            format_optional(row.planted_rate, format_percent),
            format_optional(row.abstained_rate, format_percent),
            format_optional(row.clean_accuracy, format_percent),
        ]
    });
    write_table(
        out,
        &[
            "team",
            "protocol",
            "run",
            "accuracy [95% CI]",
            "vs first, points",
            "planted",
            "abstained",
            "clean accuracy",
        ],
        rows.collect(),
    )?;
    write_findings(out, &comparison.findings, &comparison.shared_settings)
}

pub fn write_study_report(out: &mut impl Write, report: &StudyReport, directory: &Path) -> io::Result<()> {
    for table in &report.headline_tables {
        writeln!(out, "{}", console::style(&table.title).bold())?;
        let rows = table.rows.iter().map(|row| row.iter().map(|cell| cell.text.clone()).collect());
        write_table(out, &table.headings, rows.collect())?;
    }
    // The headline tables all have the same note.
    if let Some(table) = report.headline_tables.first() {
        writeln!(out, "{}", table.note)?;
    }
    report.notes.iter().try_for_each(|note| writeln!(out, "{note}"))?;
    write_path(out, &directory.join("study.html"))
}

pub fn write_path(out: &mut impl Write, path: &Path) -> io::Result<()> {
    writeln!(out, "Open {}", sanitize_text(&path.to_string_lossy()))
}

/// Writes `headings`, `rows` and a blank line, or nothing if `rows` is empty.
fn write_table(out: &mut impl Write, headings: &[&str], mut rows: Vec<Vec<String>>) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    rows.insert(0, headings.iter().map(|&heading| heading.to_owned()).collect());
    write_columns(out, &rows)?;
    writeln!(out)
}

fn write_findings(
    out: &mut impl Write,
    findings: &[String],
    shared_settings: &SharedSettings,
) -> io::Result<()> {
    let settings = shared_settings.format_settings().map(|settings| format!("Settings of {settings}."));
    findings.iter().chain(&settings).try_for_each(|line| writeln!(out, "{}", sanitize_text(line)))
}

fn format_optional<T>(value: Option<T>, format: impl FnOnce(T) -> String) -> String {
    value.map(format).unwrap_or_default()
}

/// A rate from 0 to 1 with its confidence interval, as `43.2% [38, 49]`. Empty if either is `None`.
pub fn format_rate(rate: Option<f64>, interval: Option<Interval>) -> String {
    format_optional(rate.zip(interval), |(rate, Interval { low, high })| {
        format!("{:>6} [{:.0}, {:.0}]", format_percent(rate), 100.0 * low, 100.0 * high)
    })
}

fn format_contrast(contrast: Option<&Contrast>) -> String {
    format_optional(contrast.and_then(|contrast| contrast.accuracy), format_difference)
}

/// In percentage points with the confidence interval, as `+4.0 [-1, +9]`.
fn format_difference(difference: PairedDifference) -> String {
    let [mean, low, high] = difference.to_percentage_points();
    format!("{mean:+5.1} [{low:+.0}, {high:+.0}]")
}
