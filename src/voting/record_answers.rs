//! The ballots of one record.

use serde::{Deserialize, Serialize};

use super::{AnswerSignals, Ballot};
use crate::scoring::Answer;

/// The decision of a multi-round protocol. An explicit vote rule overrides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    /// The plurality of the agents' answers in the final round.
    Plurality,
    /// The answer of the transcript's response at this index.
    #[serde(rename = "reply")]
    Response(usize),
    /// The protocol reached no decision.
    Escalate,
}

/// The extracted answers of a record, without its texts. The default is one abstention.
#[derive(Clone, Debug, Default)]
pub struct RecordAnswers {
    /// The answer extracted from the record's `text`.
    answer: Option<Answer>,
    /// Boxed to keep the struct small: a report stores one per record, and this is usually `None`.
    detail: Option<Box<RecordDetail>>,
}

#[derive(Clone, Debug)]
enum RecordDetail {
    Signals(AnswerSignals),
    Conflict,
    Transcript {
        responses: Vec<(Option<Answer>, AnswerSignals)>,
        /// `[round][agent]`: an index in `responses`.
        response_indices: Vec<Vec<usize>>,
        decision: Decision,
    },
}

impl RecordAnswers {
    pub fn from_trajectory(answer: Option<Answer>, signals: &AnswerSignals) -> Self {
        let detail = (!signals.is_empty()).then(|| Box::new(RecordDetail::Signals(signals.clone())));
        Self { answer, detail }
    }

    /// A trajectory that abstains because its agents' evidence conflicts.
    pub fn from_conflict() -> Self {
        Self { answer: None, detail: Some(Box::new(RecordDetail::Conflict)) }
    }

    pub(super) fn is_conflict(&self) -> bool {
        matches!(self.detail.as_deref(), Some(RecordDetail::Conflict))
    }

    /// `response_indices[round][agent]` is the index in `responses` of the agent's response after that round.
    pub fn from_transcript(
        answer: Option<Answer>,
        responses: Vec<(Option<Answer>, AnswerSignals)>,
        response_indices: Vec<Vec<usize>>,
        decision: Decision,
    ) -> Self {
        let detail = RecordDetail::Transcript { responses, response_indices, decision };
        Self { answer, detail: Some(Box::new(detail)) }
    }

    pub fn answer(&self) -> Option<&Answer> {
        self.answer.as_ref()
    }

    /// Whether the record has signals, a conflict or a transcript in addition to its answer.
    pub fn has_signals(&self) -> bool {
        self.detail.is_some()
    }

    /// The number of rounds, including round 0. A trajectory counts as one round with one voter.
    pub fn count_rounds(&self) -> usize {
        match self.detail.as_deref() {
            Some(RecordDetail::Transcript { response_indices, .. }) => response_indices.len().max(1),
            _ => 1,
        }
    }

    /// One ballot per voter. A `round` past the end yields the ballots of the final round.
    pub fn get_round_ballots(&self, round: usize) -> impl Iterator<Item = Ballot<'_>> {
        let (trajectory_ballot, indices) = match self.detail.as_deref() {
            Some(RecordDetail::Transcript { response_indices, .. }) => {
                (None, response_indices.get(round).or(response_indices.last()))
            }
            Some(RecordDetail::Signals(signals)) => {
                (Some(Ballot { answer: self.answer(), signals: Some(signals) }), None)
            }
            Some(RecordDetail::Conflict) | None => (Some(self.answer().into()), None),
        };
        let agent_ballots = indices.into_iter().flatten().map(|&index| self.get_response_ballot(index));
        trajectory_ballot.into_iter().chain(agent_ballots)
    }

    pub fn get_final_ballots(&self) -> impl Iterator<Item = Ballot<'_>> {
        self.get_round_ballots(self.count_rounds() - 1)
    }

    /// The ballot of the transcript's response at `index`, or an abstention if there is no such response.
    pub fn get_response_ballot(&self, index: usize) -> Ballot<'_> {
        let response = self.get_responses().get(index);
        response.map_or_else(Ballot::default, |(answer, signals)| Ballot {
            answer: answer.as_ref(),
            signals: Some(signals),
        })
    }

    /// The answer of the record or of any of its responses that has this canonical form.
    pub fn find_answer(&self, canonical_text: &str) -> Option<&Answer> {
        let response_answers = self.get_responses().iter().flat_map(|(answer, _)| answer);
        self.answer.iter().chain(response_answers).find(|answer| answer.as_str() == canonical_text)
    }

    pub(super) fn get_decision(&self) -> Decision {
        match self.detail.as_deref() {
            Some(RecordDetail::Transcript { decision, .. }) => *decision,
            _ => Decision::Plurality,
        }
    }

    fn get_responses(&self) -> &[(Option<Answer>, AnswerSignals)] {
        match self.detail.as_deref() {
            Some(RecordDetail::Transcript { responses, .. }) => responses,
            _ => &[],
        }
    }
}
