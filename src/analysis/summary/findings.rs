//! The sentences of `Summary::findings`. A difference is claimed only if its interval excludes zero.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::headline::format_headline;
use super::{CellSummary, SameAsMaj, Summary, group_by};
use crate::analysis::stats::PairedDifference;
use crate::store::{BASELINE_PROTOCOL, Cell, Fingerprint, Manifest};
use crate::util::{format_count, format_percent, sanitize_line};

/// Truncation rate at which a caveat warns that `max_tokens`, not the protocol, may explain a result.
const TRUNCATION_WARNING_RATE: f64 = 0.1;

/// A verb phrase, and the predicate that a difference must satisfy for the phrase to apply.
type SignificanceCheck = (&'static str, fn(&PairedDifference) -> bool);
const SIGNIFICANCE_CHECKS: [SignificanceCheck; 2] =
    [("beats", PairedDifference::is_gain), ("loses to", PairedDifference::is_loss)];
const NOT_SIGNIFICANT: &str = "is not shown to differ from";

/// Returns the main finding first, and the caveats last.
pub fn format_findings(summary: &Summary, manifest: &Manifest) -> Vec<String> {
    if summary.questions == 0 {
        return vec!["No question is finished in every cell yet; run the sweep again to resume it.".into()];
    }
    let mut findings = Vec::new();
    if summary.questions_without_gold == summary.questions {
        findings.push(format!(
            "No question has a gold answer, so there is no accuracy: answers.csv contains the verdicts on {}.",
            format_count(summary.questions, "question")
        ));
    } else {
        findings.extend(format_headline(summary, manifest));
        findings.extend(format_main_findings(summary, manifest));
    }
    findings.extend(format_caveats(summary));
    findings
}

impl Summary {
    /// `None` unless the token limit truncated enough responses to distort a cell's accuracy.
    pub(crate) fn format_truncation_caveat(&self) -> Option<String> {
        let max_rate = self.cells.iter().filter_map(|row| row.cut_off_rate).fold(0.0, f64::max);
        (max_rate >= TRUNCATION_WARNING_RATE).then(|| {
            format!(
                "Up to {} of a cell's responses were truncated; start a new run with a higher token limit.",
                format_percent(max_rate)
            )
        })
    }
}

/// At most two sentences, whatever the size of the grid.
fn format_main_findings(summary: &Summary, manifest: &Manifest) -> Vec<String> {
    // The team of the headline comes first, then the others by descending corrupt count.
    let get_team = |row: &CellSummary| (Reverse(row.cell.corrupt), row.cell.attack.clone());
    let strongest_team = summary.select_strongest_attack().first().map(|rows| get_team(rows[0]));
    let teams = group_by(&summary.cells, |row| (Some(get_team(row)) != strongest_team, get_team(row)));
    let mut ranked: Vec<_> = teams.iter().flat_map(|team| rank_series(team)).collect();
    // Series that are equivalent to MAJ are reported in a caveat instead.
    if !ranked.iter().all(|series| is_equivalent_to_maj(series)) {
        ranked.retain(|series| !is_equivalent_to_maj(series));
    }
    match &ranked[..] {
        [first, others @ ..] if others.len() > 1 => {
            vec![format_series_finding(summary, first, manifest), format_remaining_cells(&others.concat())]
        }
        all_series => {
            all_series.iter().map(|series| format_series_finding(summary, series, manifest)).collect()
        }
    }
}

/// Groups a team's cells into series, which differ only in K, and sorts these by descending maximum
/// accuracy. A MAJ cell that only serves as the reference is omitted.
fn rank_series<'a>(team: &[&'a CellSummary]) -> Vec<Vec<&'a CellSummary>> {
    let has_reference = team.iter().any(|row| row.versus_maj.is_some());
    let rows = team.iter().copied().filter(|row| !has_reference || row.versus_maj.is_some());
    let mut all_series = group_by(rows, |row| row.cell.without_chunk());
    // A MAJ variant, such as one with early stopping, sorts last.
    let is_maj = |series: &[&CellSummary]| series[0].cell.protocol == BASELINE_PROTOCOL;
    all_series.sort_by(|a, b| {
        is_maj(a).cmp(&is_maj(b)).then(compute_accuracy_range(b).1.total_cmp(&compute_accuracy_range(a).1))
    });
    all_series
}

fn format_series_finding(summary: &Summary, series: &[&CellSummary], manifest: &Manifest) -> String {
    let Cell { corrupt, attack, .. } = &series[0].cell;
    let agent_count = manifest.count_agents(&series[0].cell);
    let team_clause = match attack {
        Some(attack) => format!("With {corrupt} of {agent_count} agents corrupt ({})", sanitize_line(attack)),
        None => "With a clean team".into(),
    };
    let best = series.iter().find(|row| summary.best_chunks.contains(&row.cell));
    let best_chunk = match best.and_then(|row| row.cell.chunk) {
        Some(chunk) => format!("; K={chunk} is best"),
        None if series.len() > 1 && !is_equivalent_to_maj(series) => "; the data single out no best K".into(),
        None => String::new(),
    };
    let coverage = if let [row] = series { format_coverage(row) } else { None };
    format!(
        "{team_clause}, {}{best_chunk}{}.",
        format_comparison(summary, series),
        coverage.unwrap_or_default()
    )
}

/// A clause with the coverage and selective accuracy; `None` if the cell escalated no question.
fn format_coverage(row: &CellSummary) -> Option<String> {
    let coverage = row.coverage.as_ref().filter(|coverage| coverage.count_escalations() > 0)?;
    Some(match coverage.accuracy {
        Some(accuracy) => {
            format!(
                "; it answers {} of questions, and {} of those correctly",
                format_percent(coverage.rate),
                format_percent(accuracy)
            )
        }
        None => format!("; it answers {} of questions", format_percent(coverage.rate)),
    })
}

/// Whether the reference of `row` is a MAJ cell with the same vote rule, rather than plain MAJ.
fn shares_vote_rule(summary: &Summary, row: &CellSummary) -> bool {
    let maj_cell = row.cell.to_maj();
    maj_cell.parse_vote_policy().rule.is_some()
        && maj_cell != row.cell
        && summary.cells.iter().any(|other| other.cell == maj_cell)
}

/// One sentence that aggregates the cells without a finding of their own.
fn format_remaining_cells(rows: &[&CellSummary]) -> String {
    let differences: Vec<PairedDifference> =
        rows.iter().filter_map(|row| get_accuracy_difference(row)).collect();
    if differences.is_empty() {
        return format!(
            "In {}, accuracy is {}.",
            format_count(rows.len(), "other cell"),
            format_accuracy_range(rows)
        );
    }
    let [gains, losses] = SIGNIFICANCE_CHECKS.map(|(_, is_significant)| {
        match differences.iter().filter(|difference| is_significant(difference)).count() {
            0 => "none".into(),
            count => count.to_string(),
        }
    });
    let others = format_count(differences.len(), "other cell");
    format!("Of {others}, the data show {gains} to beat MAJ and {losses} to lose to it.")
}

/// Compares one series with MAJ, over all its values of K.
fn format_comparison(summary: &Summary, series: &[&CellSummary]) -> String {
    let first = series[0];
    let label_cell = summary.shared_settings.remove_from_cell(&first.cell);
    let name =
        if series.len() == 1 { label_cell.format_method_label() } else { label_cell.format_series_label() };
    let reference_name = if shares_vote_rule(summary, first) { "MAJ under the same rule" } else { "MAJ" };
    let accuracy = format_accuracy_range(series);
    if is_equivalent_to_maj(series) {
        return format!(
            "{name} cannot differ from {reference_name}, and is correct on {accuracy} of questions"
        );
    }
    let maj_accuracy =
        first.versus_maj.as_ref().and_then(|contrast| contrast.reference_accuracy).map(format_percent);
    let Some((difference, maj_accuracy)) = get_accuracy_difference(first).zip(maj_accuracy) else {
        return format!("{name} is correct on {accuracy} of questions");
    };
    if series.len() == 1 {
        let outcome = SIGNIFICANCE_CHECKS
            .iter()
            .find(|(_, is_significant)| is_significant(&difference))
            .map_or(NOT_SIGNIFICANT, |(phrase, _)| phrase);
        let [mean, low, high] = difference.to_percentage_points();
        return format!(
            "{name} {outcome} {reference_name}: {accuracy} correct against {maj_accuracy}, or {mean:+.1} points (95% interval {low:+.1} to {high:+.1})"
        );
    }
    let format_clause = |(phrase, is_significant): &SignificanceCheck| {
        let rows: Vec<_> = series
            .iter()
            .copied()
            .filter(|row| get_accuracy_difference(row).is_some_and(|difference| is_significant(&difference)))
            .collect();
        let chunks: Vec<String> = rows.iter().filter_map(|row| Some(row.cell.chunk?.to_string())).collect();
        let chunk_list =
            if rows.len() == series.len() { "every K".into() } else { format!("K={}", chunks.join(", ")) };
        (!rows.is_empty()).then(|| {
            format!(
                "{phrase} {reference_name} at {chunk_list} ({} correct against {maj_accuracy})",
                format_accuracy_range(&rows)
            )
        })
    };
    let outcome = SIGNIFICANCE_CHECKS
        .iter()
        .filter_map(format_clause)
        .reduce(|gain, loss| format!("{gain} and {loss}"));
    format!(
        "{name} {}",
        outcome.unwrap_or_else(|| format!(
            "{NOT_SIGNIFICANT} {reference_name} at any K ({accuracy} correct against {maj_accuracy})"
        ))
    )
}

fn format_caveats(summary: &Summary) -> Vec<String> {
    let mut caveats = Vec::new();
    if summary.cells.iter().any(|row| shares_vote_rule(summary, row)) {
        caveats.push(
            "A cell with a vote rule is compared with MAJ under the same rule, where the run has that."
                .into(),
        );
    }
    let max_escalations =
        summary.cells.iter().filter_map(|row| Some(row.coverage.as_ref()?.count_escalations())).max();
    if let Some(max_count @ 1..) = max_escalations {
        let has_gold = summary.questions > summary.questions_without_gold;
        caveats.push(format!(
            "A cell escalated up to {max_count} of {}{}.",
            format_count(summary.questions, "question"),
            if has_gold { "; accuracy counts those as incorrect" } else { "" }
        ));
    }
    let without_hand_off = summary.cells.iter().filter(|row| row.same_as_maj == Some(SameAsMaj::NoHandOff));
    if let Some(chunk) = without_hand_off.filter_map(|row| row.cell.chunk).min() {
        caveats.push(format!(
            "Cells marked \"{}\" (K={chunk} is the smallest) cannot differ from MAJ: every response ended within one turn.",
            SameAsMaj::NoHandOff
        ));
    }
    if summary.cells.iter().any(|row| row.same_as_maj == Some(SameAsMaj::IdenticalAgents)) {
        caveats.push(format!(
            "Cells marked \"{}\" cannot differ from MAJ: all agents have the same model and prompt.",
            SameAsMaj::IdenticalAgents
        ));
    }
    caveats.extend(summary.format_truncation_caveat());
    if (1..summary.questions).contains(&summary.questions_without_gold) {
        let without_gold = format_count(summary.questions_without_gold, "question");
        caveats.push(format!("Accuracy leaves out {without_gold} without a gold answer."));
    }
    if summary.unfinished_questions > 0 {
        let unfinished = format_count(summary.unfinished_questions, "question");
        caveats.push(format!("All figures leave out {unfinished} not yet finished in every cell."));
    }
    caveats
}

/// A caveat for a run whose `files` have several names, as after a merge.
pub fn format_pooled_datasets(files: &[Fingerprint]) -> Option<String> {
    let names = Vec::from_iter(BTreeSet::from_iter(files.iter().map(|file| sanitize_line(&file.name))));
    (names.len() > 1).then(|| format!("All figures pool the questions of {}.", names.join(" and ")))
}

fn get_accuracy_difference(row: &CellSummary) -> Option<PairedDifference> {
    row.versus_maj.as_ref()?.accuracy
}

fn is_equivalent_to_maj(series: &[&CellSummary]) -> bool {
    series.iter().all(|row| row.same_as_maj.is_some())
}

pub(super) fn format_accuracy_range(series: &[&CellSummary]) -> String {
    let (min, max) = compute_accuracy_range(series);
    if min == max {
        format_percent(min)
    } else {
        format!("{} to {}", format_percent(min), format_percent(max))
    }
}

/// The minimum and the maximum accuracy in `series`.
fn compute_accuracy_range(series: &[&CellSummary]) -> (f64, f64) {
    series.iter().filter_map(|row| row.accuracy).fold((1.0, 0.0), |(low, high), x| (x.min(low), x.max(high)))
}
