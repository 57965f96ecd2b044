//! The schema of `trajectories.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Cell;
use crate::protocol::{ContextLoss, Dissent, Finish, Rival, TokenEvent, Transcript, Turn};
use crate::scoring::Question;
use crate::voting::{AnswerSignals, RecordAnswers};

/// One finished trajectory, or one attempt of a multi-round protocol.
// The fields of `Cell` are repeated here because `#[serde(flatten)]` would buffer every line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(crate) question_id: String,
    pub(crate) protocol: String,
    pub(crate) chunk: Option<usize>,
    pub(crate) corrupt: usize,
    pub(crate) attack: Option<String>,
    pub(crate) settings: BTreeMap<String, String>,
    /// The index among the M trajectories of a vote, from 0. Attempt `a` starts at `a * M`.
    pub trajectory: usize,
    /// The full response.
    pub text: String,
    /// The number of generated tokens, excluding the stop token.
    pub tokens: usize,
    /// The span of `text` that each turn generated.
    pub turns: Vec<Turn>,
    /// The finish reason.
    pub finish: Finish,
    /// The answer that was extracted when the record was written. A report extracts it from `text` again.
    pub answer: Option<String>,
    /// The indices of the corrupt agents.
    pub corrupt_agents: Vec<usize>,
    /// The number of distinct (model, prompt) pairs in the team; 1 means identical agents.
    pub(crate) contexts: usize,
    /// The prompt tokens that the cell has prefilled up to this trajectory. Trajectories share prompts, so
    /// a vote costs the maximum over its records.
    pub(crate) prompt_rows: usize,
    /// The token positions computed to prefill and decode `text`. A vote costs the sum over its records.
    #[serde(rename = "reply_rows")]
    pub(crate) response_rows: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) dissent: Option<Dissent>,
    /// The tied answers, if the trajectory abstains on a conflict. Its `text` is then empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rivals: Vec<Rival>,
    #[serde(rename = "appraisal", default, skip_serializing_if = "AnswerSignals::is_empty")]
    pub(crate) signals: AnswerSignals,
    /// What the agents did not receive of each other's text.
    #[serde(default, skip_serializing_if = "ContextLoss::is_empty")]
    pub(crate) context_loss: ContextLoss,
    /// Present only for a multi-round protocol. Then `trajectory` is the attempt index, `text` is the
    /// selected response, `tokens` is the sum over all responses, and `turns` is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) transcript: Option<Box<Transcript>>,
}

impl Record {
    /// Extracts every answer from its text, ignoring the stored `answer` fields.
    pub(crate) fn extract_answers(&self, question: &Question) -> RecordAnswers {
        if !self.rivals.is_empty() {
            return RecordAnswers::from_conflict();
        }
        let extract = |text, finish| question.extract_answer(text, finish == Finish::Length);
        let answer = extract(&self.text, self.finish);
        let Some(transcript) = &self.transcript else {
            return RecordAnswers::from_trajectory(answer, &self.signals);
        };
        let responses = transcript
            .responses
            .iter()
            .map(|response| (extract(&response.text, response.finish), response.signals.clone()))
            .collect();
        let response_indices = transcript.rounds.iter().map(|round| round.response_indices.clone()).collect();
        RecordAnswers::from_transcript(answer, responses, response_indices, transcript.decision)
    }

    /// Calls `on_token` with the text of each turn, or of each token of a pooled trajectory.
    pub(crate) fn replay_tokens(&self, mut on_token: impl FnMut(TokenEvent)) {
        let (mut characters, mut start) = (self.text.chars(), 0);
        let mut replay_span = |agent, end: usize, dissent| {
            let text: String = characters.by_ref().take(end - std::mem::replace(&mut start, end)).collect();
            on_token(TokenEvent { agent, text: &text, dissent });
        };
        let Some(Dissent { token_ends, divergences }) = &self.dissent else {
            return self.turns.iter().for_each(|turn| replay_span(turn.agent, turn.end, 0));
        };
        for (index, &end) in token_ends.iter().enumerate() {
            let distances = divergences.iter().map(|divergence| divergence.distance[index]);
            replay_span(None, end, distances.max().unwrap_or(0));
        }
    }

    pub(crate) fn to_cell(&self) -> Cell {
        Cell {
            corrupt: self.corrupt,
            attack: self.attack.clone(),
            protocol: self.protocol.clone(),
            chunk: self.chunk,
            settings: self.settings.clone(),
        }
    }
}
