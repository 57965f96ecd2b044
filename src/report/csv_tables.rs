//! The columns of `summary.csv`, `models.csv` and `answers.csv`.

use std::io::{self, Write};

use super::csv_writer::{CsvRow, Row, write_header, write_table};
use super::format_cell_labels;
use crate::analysis::summary::{
    AgentMetrics, CellSummary, Coverage, Discrimination, ScoredQuestion, ScoredRun, ScoredVote,
    SharedSettings, Summary,
};
use crate::scoring::{Answer, Grade};
use crate::util::format_percent;
use crate::voting::{Group, Vote};

impl Summary {
    /// The rows of `summary.csv`: one per cell.
    pub fn to_rows(&self) -> Vec<Row> {
        build_summary_rows(self).into_iter().map(Row::from).collect()
    }
}

pub fn write_summary_csv(writer: &mut dyn Write, summary: &Summary) -> io::Result<()> {
    write_table(writer, build_summary_rows(summary))
}

/// Builds `summary.csv`, with one row per cell. An optional column is present if any cell has a value for it.
fn build_summary_rows(summary: &Summary) -> Vec<CsvRow> {
    let has_coverage = summary.cells.iter().any(|cell| cell.coverage.is_some());
    let has_rounds = summary.cells.iter().any(|cell| cell.rounds.is_some());
    let has_confidence = summary.cells.iter().any(|cell| cell.confidence.is_some());
    let build_row = |cell: &CellSummary| {
        let agent_metrics = cell.rounds.as_ref().map(|rounds| &rounds.team);
        let confidence = cell.confidence.as_ref().map(|confidence| &confidence.all);
        build_summary_row(cell)
            .add_if(has_coverage, |row| add_coverage(row, cell.coverage.as_ref()))
            .add_if(has_rounds, |row| add_agent_metrics(row, agent_metrics))
            .add_if(has_confidence, |row| add_confidence(row, confidence))
            .add_optional("abstained_rate", cell.abstained_rate)
            .add_optional("clean_accuracy", cell.clean_accuracy)
    };
    summary.cells.iter().map(build_row).collect()
}

/// Builds `models.csv`, with one row per model of each multi-round cell. Empty unless the team has several models.
pub fn build_model_rows(summary: &Summary) -> Vec<CsvRow> {
    let mut rows = Vec::new();
    for cell_summary in &summary.cells {
        for model_metrics in cell_summary.rounds.iter().flat_map(|rounds| &rounds.by_model) {
            let row = CsvRow::default().add_cell(&cell_summary.cell).add_value("model", &model_metrics.model);
            rows.push(add_agent_metrics(row, Some(&model_metrics.metrics)));
        }
    }
    rows
}

/// The columns of `summary.csv` that every run has.
fn build_summary_row(summary: &CellSummary) -> CsvRow {
    let (honest_last, corrupt_last) =
        (summary.last_speaker_honest.as_ref(), summary.last_speaker_corrupt.as_ref());
    let (versus_clean, versus_full) = (summary.versus_clean_maj.as_ref(), summary.versus_full_vote.as_ref());
    CsvRow::default()
        .add_cell(&summary.cell)
        .add_value("questions", summary.questions)
        .add_accuracy(summary.accuracy, summary.accuracy_interval)
        .add_estimate(
            ["planted_rate", "planted_low", "planted_high"],
            summary.planted_rate,
            summary.planted_interval,
        )
        .add_contrast(["vs_maj", "vs_maj_low", "vs_maj_high", "vs_maj_p"], summary.versus_maj.as_ref())
        .add_optional("same_as_maj", summary.same_as_maj)
        .add_contrast(["vs_clean", "vs_clean_low", "vs_clean_high", "vs_clean_p"], versus_clean)
        .add_optional("share_kept", versus_clean.and_then(|contrast| contrast.accuracy_ratio))
        .add_contrast(["vs_full", "vs_full_low", "vs_full_high", "vs_full_p"], versus_full)
        .add_optional("abstention_rate", summary.abstention_rate)
        .add_optional("cut_off_rate", summary.cut_off_rate)
        .add_optional("agreement_rate", summary.agreement_rate)
        .add_optional("hand_offs", summary.hand_offs)
        .add_optional("honest_token_share", summary.honest_token_share)
        .add_optional("accuracy_honest_last", honest_last.and_then(|rates| rates.accuracy))
        .add_optional("planted_honest_last", honest_last.and_then(|rates| rates.planted_rate))
        .add_optional("accuracy_corrupt_last", corrupt_last.and_then(|rates| rates.accuracy))
        .add_optional("planted_corrupt_last", corrupt_last.and_then(|rates| rates.planted_rate))
        .add_optional("mean_trajectories", summary.mean_trajectories)
        .add_optional("mean_tokens", summary.mean_tokens)
        .add_optional("tokens_per_question", summary.tokens_per_question)
        .add_optional("cost_rows", summary.cost_rows)
        .add_optional("cost_ratio", summary.cost_ratio)
        .add_optional("dissent_peak", summary.dissent.as_ref().map(|dissent| dissent.mean_peak))
        .add_optional("dissent_auc", summary.dissent.as_ref().and_then(|dissent| dissent.auc))
}

fn add_coverage(row: CsvRow, coverage: Option<&Coverage>) -> CsvRow {
    let (rate, interval) = coverage.map(|coverage| (coverage.rate, coverage.interval)).unzip();
    row.add_estimate(["coverage", "coverage_low", "coverage_high"], rate, interval)
        .add_estimate(
            ["accuracy_answered", "accuracy_answered_low", "accuracy_answered_high"],
            coverage.and_then(|coverage| coverage.accuracy),
            coverage.and_then(|coverage| coverage.accuracy_interval),
        )
        .add_optional("escalated", coverage.map(Coverage::count_escalations))
        .add_optional("mean_attempts", coverage.map(|coverage| coverage.mean_attempts))
}

fn add_agent_metrics(row: CsvRow, metrics: Option<&AgentMetrics>) -> CsvRow {
    let (ra, ra_interval) = metrics.map(|metrics| (metrics.ra, metrics.ra_interval)).unzip();
    row.add_optional("iaa", metrics.map(|metrics| metrics.iaa))
        .add_optional("faa", metrics.map(|metrics| metrics.faa))
        .add_difference(["bfti", "bfti_low", "bfti_high", "bfti_p"], metrics.map(|metrics| metrics.bfti))
        .add_estimate(["ra", "ra_low", "ra_high"], ra, ra_interval)
        .add_estimate(
            ["h_majority", "h_majority_low", "h_majority_high"],
            metrics.and_then(|metrics| metrics.h_majority),
            metrics.and_then(|metrics| metrics.h_majority_interval),
        )
}

fn add_confidence(row: CsvRow, confidence: Option<&Discrimination>) -> CsvRow {
    row.add_optional("confidence_accuracy", confidence.map(|confidence| confidence.accuracy))
        .add_optional("confidence_auc", confidence.and_then(|confidence| confidence.auc))
}

/// Writes `answers.csv`, with one row per completed question and cell, or only the header if there is none.
pub fn write_answers_csv(
    writer: &mut dyn Write,
    scored_run: &ScoredRun,
    summary: &Summary,
) -> io::Result<()> {
    if scored_run.questions.is_empty() {
        return write_header(writer, &build_answer_row(scored_run, 0, "", None));
    }
    write_table(writer, iter_answer_rows(scored_run, &summary.shared_settings))
}

pub fn iter_answer_rows(
    scored_run: &ScoredRun,
    shared_settings: &SharedSettings,
) -> impl Iterator<Item = CsvRow> {
    let labels = format_cell_labels(scored_run.get_cells(), shared_settings);
    scored_run.questions.iter().flat_map(move |question| {
        let cells = labels.iter().enumerate();
        Vec::from_iter(cells.map(|(index, label)| build_answer_row(scored_run, index, label, Some(question))))
    })
}

/// With `scored_question = None`, the row has all columns and serves as the header.
fn build_answer_row(
    scored_run: &ScoredRun,
    cell_index: usize,
    cell_label: &str,
    scored_question: Option<&ScoredQuestion>,
) -> CsvRow {
    let question = scored_question.map(|scored| scored.question);
    let vote = scored_question.map(|scored| &scored.votes[cell_index]);
    let groups = scored_question.map(|scored| {
        describe_answer_groups(&scored_run.recompute_vote(scored, cell_index), &scored.votes[cell_index])
    });
    CsvRow::default()
        .add_optional("id", question.map(|question| &question.id))
        .add_optional("question", question.map(|question| &question.text))
        .add_value("cell", cell_label)
        .add_optional("answer", vote.and_then(|vote| vote.winner.as_ref()).map(Answer::as_str))
        .add_if(scored_run.can_escalate, |row| {
            row.add_optional("escalation", vote.and_then(|vote| vote.escalation))
                .add_optional("attempts", vote.map(|vote| vote.attempt_count))
        })
        .add_optional("vote_share", vote.map(ScoredVote::compute_leader_share))
        .add_optional("trajectories", vote.map(|vote| vote.voter_count))
        .add_optional("tied", vote.map(|vote| vote.is_tied))
        .add_optional("gold", question.and_then(|question| question.gold.as_ref()))
        .add_optional("correct", vote.and_then(|vote| vote.credit.map(|_| vote.grade == Grade::Correct)))
        .add_optional("credit", vote.and_then(|vote| vote.credit))
        .add_optional("planted", question.and_then(|question| question.planted.as_ref()))
        .add_optional("groups", groups)
        .add_cell(&scored_run.get_cells()[cell_index])
}

/// Returns a line such as `4 (75.0%) from agents 1, 2, 3 | 9 (25.0%) from agent 0* | no answer from agent 4`.
fn describe_answer_groups(vote: &Vote, scored_vote: &ScoredVote) -> String {
    let groups = vote.groups.iter().map(|Group { answer, voters, share }| {
        format!("{answer} ({}) from {}", format_percent(*share), scored_vote.format_voters(voters))
    });
    let abstainers = (!vote.abstainers.is_empty())
        .then(|| format!("no answer from {}", scored_vote.format_voters(&vote.abstainers)));
    Vec::from_iter(groups.chain(abstainers)).join(" | ")
}
