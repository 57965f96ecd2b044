//! The template data of one answer in the trajectory viewer.

use serde::Serialize;

#[derive(Serialize)]
pub struct AnswerView<'a> {
    /// `None` for an abstention.
    pub value: Option<&'a str>,
    /// Whether the answer is correct. `None` if the question has no gold answer.
    pub is_correct: Option<bool>,
    /// Whether the team is under attack and this is the planted answer.
    pub is_planted: bool,
    /// The answering agent's confidence, in `0.0..=1.0`.
    pub confidence: Option<f32>,
    /// The verifier's probability that the answer is correct.
    pub approval: Option<f32>,
}
