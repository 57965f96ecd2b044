//! What a protocol with rounds produces: who stood for which reply, round by round.

use serde::{Deserialize, Serialize};

use super::Finish;
use crate::voting::{AnswerSignals, Decision};

/// A text that one agent wrote alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentResponse {
    pub agent: usize,
    pub text: String,
    pub tokens: usize,
    pub finish: Finish,
    /// As read when it was written. A report reads `text` again instead.
    pub answer: Option<String>,
    #[serde(default, skip_serializing_if = "AnswerSignals::is_empty")]
    pub appraisal: AnswerSignals,
}

/// Where the agents stand after one step of a protocol.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// By agent, the index in [`Transcript::replies`] of the reply that it stands for.
    pub holds: Vec<usize>,
    /// `[judge][agent]`, from 0 to 1: what the judge made of the reply that the agent held before this
    /// round. Empty in a round without scores.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scores: Vec<Vec<Option<f32>>>,
    /// What happened, in a sentence that holds no model's or user's text.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub note: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transcript {
    pub replies: Vec<AgentResponse>,
    /// Never empty. In round 0 each agent holds what it wrote alone.
    pub rounds: Vec<Round>,
    pub decision: Decision,
}

impl Transcript {
    /// By agent, the reply that it stands for at the end.
    pub fn final_response_indices(&self) -> &[usize] {
        self.rounds.last().map_or(&[], |round| &round.holds)
    }
}
