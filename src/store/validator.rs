//! Validation of a record against its run's manifest and questions.

use rustc_hash::FxHashMap;

use super::{Cell, Record, RunDirectory};
use crate::protocol::Transcript;
use crate::util::format_excerpt;
use crate::voting::{AnswerSignals, Decision};

/// Identifies a record within a run: `(question index, cell index, trajectory index)`.
pub(super) type RecordKey = (usize, usize, usize);

/// Why a line of `trajectories.jsonl` is not a valid record of its run.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RecordError {
    #[error("the line exceeds {max_mib} MiB")]
    TooLong { max_mib: usize },
    #[error("{}", format_excerpt(.0))]
    InvalidJson(String),
    #[error("question {} is not in questions.jsonl", format_excerpt(&format!("{:?}", .0)))]
    UnknownQuestion(String),
    #[error("the record's cell is not in run.json")]
    UnknownCell,
    #[error(
        "trajectory index {index} is out of range: the cell has at most {max_count} records per question"
    )]
    TrajectoryOutOfRange { index: usize, max_count: usize },
    #[error("agent index {index} is out of range for a team of {agent_count}")]
    AgentOutOfRange { index: usize, agent_count: usize },
    #[error("turn {start}..{end} is not a valid range in a text of {char_count} characters")]
    TurnOutOfRange { start: usize, end: usize, char_count: usize },
    #[error("the offsets or lengths in \"dissent\" do not match the text")]
    InvalidDissent,
    #[error("a confidence or approval must be from 0 to 1, got {0}")]
    ProbabilityOutOfRange(f32),
    #[error("the record of a multi-round protocol has no transcript")]
    MissingTranscript,
    #[error("the record of a token-level protocol has a transcript")]
    UnexpectedTranscript,
    #[error("the transcript has no rounds")]
    EmptyTranscript,
    #[error("\"holds\" or \"scores\" of round {round_index} does not match a team of {agent_count}")]
    InvalidRound { round_index: usize, agent_count: usize },
    #[error("response index {index} is out of range for a transcript of {response_count} responses")]
    ResponseOutOfRange { index: usize, response_count: usize },
}

/// Checks every index and offset in a record, so that the analysis and the report can use them unchecked.
#[derive(Debug)]
pub(super) struct RecordValidator {
    question_indices: FxHashMap<String, usize>,
    cell_indices: FxHashMap<Cell, usize>,
    /// The maximum number of records per question, by cell index.
    max_record_counts: Vec<usize>,
    /// By cell index.
    agent_counts: Vec<usize>,
}

impl RecordValidator {
    pub fn new(run: &RunDirectory) -> Self {
        let manifest = &run.manifest;
        let count_max_records = |cell: &Cell| cell.most_records(manifest.trajectories);
        Self {
            question_indices: run.questions.iter().map(|question| question.id.clone()).zip(0..).collect(),
            cell_indices: manifest.cells.iter().cloned().zip(0..).collect(),
            max_record_counts: manifest.cells.iter().map(count_max_records).collect(),
            agent_counts: manifest.cells.iter().map(|cell| manifest.count_agents(cell)).collect(),
        }
    }

    /// Returns the key of `record` if it is valid.
    pub fn validate_record(&self, record: &Record) -> Result<RecordKey, RecordError> {
        let Some(&question_index) = self.question_indices.get(&record.question_id) else {
            return Err(RecordError::UnknownQuestion(record.question_id.clone()));
        };
        let (cell, &cell_index) =
            self.cell_indices.get_key_value(&record.to_cell()).ok_or(RecordError::UnknownCell)?;
        let (max_count, agent_count) = (self.max_record_counts[cell_index], self.agent_counts[cell_index]);
        if record.trajectory >= max_count {
            return Err(RecordError::TrajectoryOutOfRange { index: record.trajectory, max_count });
        }
        let speakers = record.turns.iter().flat_map(|turn| &turn.agent);
        let divergences = record.dissent.iter().flat_map(|dissent| &dissent.divergences);
        let pooled_agents = divergences.flat_map(|divergence| &divergence.agents);
        check_agent_indices(
            speakers.chain(&record.corrupt_agents).chain(pooled_agents).copied(),
            agent_count,
        )?;
        check_agent_indices(record.rivals.iter().flat_map(|rival| &rival.agents).copied(), agent_count)?;
        check_text_offsets(record)?;
        check_answer_signals(&record.signals)?;
        match (&record.transcript, cell.has_rounds()) {
            (Some(transcript), true) => check_transcript(transcript, agent_count)?,
            (None, true) => return Err(RecordError::MissingTranscript),
            (Some(_), false) => return Err(RecordError::UnexpectedTranscript),
            (None, false) => {}
        }
        Ok((question_index, cell_index, record.trajectory))
    }
}

fn check_agent_indices(
    mut indices: impl Iterator<Item = usize>,
    agent_count: usize,
) -> Result<(), RecordError> {
    match indices.find(|&index| index >= agent_count) {
        Some(index) => Err(RecordError::AgentOutOfRange { index, agent_count }),
        None => Ok(()),
    }
}

fn check_transcript(transcript: &Transcript, agent_count: usize) -> Result<(), RecordError> {
    let Transcript { responses, rounds, decision } = transcript;
    check_agent_indices(responses.iter().map(|response| response.agent), agent_count)?;
    if rounds.is_empty() {
        return Err(RecordError::EmptyTranscript);
    }
    for (round_index, round) in rounds.iter().enumerate() {
        let is_square =
            round.scores.len() == agent_count && round.scores.iter().all(|row| row.len() == agent_count);
        if round.response_indices.len() != agent_count || !(round.scores.is_empty() || is_square) {
            return Err(RecordError::InvalidRound { round_index, agent_count });
        }
    }
    let selected_index = if let Decision::Response(index) = decision { Some(index) } else { None };
    let mut response_indices = rounds.iter().flat_map(|round| &round.response_indices).chain(selected_index);
    if let Some(&index) = response_indices.find(|&&index| index >= responses.len()) {
        return Err(RecordError::ResponseOutOfRange { index, response_count: responses.len() });
    }
    responses.iter().try_for_each(|response| check_answer_signals(&response.signals))
}

/// Checks that the character offsets of the turns and of the dissent lie within `record.text`.
fn check_text_offsets(record: &Record) -> Result<(), RecordError> {
    let char_count = record.text.chars().count();
    if let Some(turn) = record.turns.iter().find(|turn| turn.start > turn.end || turn.end > char_count) {
        return Err(RecordError::TurnOutOfRange { start: turn.start, end: turn.end, char_count });
    }
    if let Some(dissent) = &record.dissent
        && (dissent.token_ends.iter().any(|&end| end > char_count)
            || dissent
                .divergences
                .iter()
                .any(|divergence| divergence.distance.len() != dissent.token_ends.len()))
    {
        return Err(RecordError::InvalidDissent);
    }
    Ok(())
}

fn check_answer_signals(signals: &AnswerSignals) -> Result<(), RecordError> {
    let mut probabilities = signals.confidence.into_iter().chain(signals.approval);
    match probabilities.find(|probability| !(0.0..=1.0).contains(probability)) {
        Some(probability) => Err(RecordError::ProbabilityOutOfRange(probability)),
        None => Ok(()),
    }
}
