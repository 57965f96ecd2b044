//! The input of one voter to a vote.

use serde::{Deserialize, Serialize};

use crate::scoring::{Answer, Embedding};

/// Optional scores of an answer. Each is computed only if the cell's vote uses it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AnswerSignals {
    /// The author's probability that its answer is correct.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confidence: Option<f32>,
    /// The verifier's probability that the answer is correct.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<f32>,
    /// The embedding of a free-text answer, used to group paraphrases.
    #[serde(rename = "meaning", default, skip_serializing_if = "Option::is_none")]
    pub embedding: Option<Embedding>,
}

impl AnswerSignals {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The answer of one voter: a trajectory, or an agent in a multi-round protocol.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ballot<'a> {
    /// `None` is an abstention.
    pub answer: Option<&'a Answer>,
    pub signals: Option<&'a AnswerSignals>,
}

impl<'a> Ballot<'a> {
    pub fn confidence(&self) -> Option<f32> {
        self.signals?.confidence
    }

    pub fn approval(&self) -> Option<f32> {
        self.signals?.approval
    }

    pub fn embedding(&self) -> Option<&'a Embedding> {
        self.signals?.embedding.as_ref()
    }
}

impl<'a> From<Option<&'a Answer>> for Ballot<'a> {
    fn from(answer: Option<&'a Answer>) -> Self {
        Self { answer, signals: None }
    }
}
