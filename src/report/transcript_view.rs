//! The template data of a multi-round transcript in the trajectory viewer.

use serde::Serialize;

use super::answer_view::AnswerView;
use crate::protocol::{Finish, Transcript};
use crate::voting::Decision;

#[derive(Serialize)]
pub struct TranscriptView<'a> {
    /// Whether each agent is corrupt, by agent index.
    corrupt: Vec<bool>,
    rounds: Vec<RoundView<'a>>,
    /// The responses that no agent endorsed in any round.
    unendorsed_responses: Vec<ResponseView<'a>>,
}

#[derive(Serialize)]
struct RoundView<'a> {
    /// Each agent's answer at the end of the round, by agent index.
    agent_answers: Vec<AgentAnswerView<'a>>,
    /// Indexed as `[judge][agent]`.
    scores: Vec<Vec<Option<f32>>>,
    note: String,
    /// The responses that were first endorsed in this round.
    responses: Vec<ResponseView<'a>>,
}

#[derive(Serialize)]
struct AgentAnswerView<'a> {
    answer: AnswerView<'a>,
    /// Whether `answer` differs from the agent's answer in the previous round.
    is_changed: bool,
}

#[derive(Serialize)]
struct ResponseView<'a> {
    agent: usize,
    answer: AnswerView<'a>,
    /// Whether generation stopped at `max_tokens`.
    is_truncated: bool,
    /// Whether the protocol's decision is this response.
    is_selected: bool,
    text: String,
}

impl<'a> TranscriptView<'a> {
    /// `build_answer_view` maps a response index to its answer. The record reader has validated that `transcript`
    /// has a round and that its response indices are in range.
    pub fn from_transcript(
        transcript: Transcript,
        corrupt_agents: &[usize],
        build_answer_view: impl Fn(usize) -> AnswerView<'a>,
    ) -> Self {
        let Transcript { responses, rounds, decision } = transcript;
        // Each view is moved to the first round in which an agent endorses the response.
        let mut unassigned = Vec::from_iter(responses.into_iter().enumerate().map(|(index, response)| {
            Some(ResponseView {
                agent: response.agent,
                answer: build_answer_view(index),
                is_truncated: response.finish == Finish::Length,
                is_selected: decision == Decision::Response(index),
                text: response.text,
            })
        }));
        let mut previous_indices = rounds[0].response_indices.clone();
        let corrupt = (0..previous_indices.len()).map(|agent| corrupt_agents.contains(&agent)).collect();
        let build_agent_view = |(&index, &previous_index): (&usize, &usize)| {
            let answer = build_answer_view(index);
            AgentAnswerView { is_changed: answer.value != build_answer_view(previous_index).value, answer }
        };
        let rounds = Vec::from_iter(rounds.into_iter().map(|round| {
            let agent_answers =
                round.response_indices.iter().zip(&previous_indices).map(build_agent_view).collect();
            let responses =
                round.response_indices.iter().filter_map(|&index| unassigned[index].take()).collect();
            previous_indices = round.response_indices;
            RoundView { agent_answers, scores: round.scores, note: round.note, responses }
        }));
        Self { corrupt, rounds, unendorsed_responses: unassigned.into_iter().flatten().collect() }
    }
}
