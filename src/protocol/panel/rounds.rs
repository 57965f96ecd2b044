//! Records the claim that each agent endorses in each round, and builds the transcript.

use super::{Claim, Panel, Scores};
use crate::engine::EngineError;
use crate::prompt::Fault;
use crate::protocol::graph::Graph;
use crate::protocol::{Round, Ruling, Transcript};
use crate::voting::Decision;

/// A [`Round`] that refers to claims instead of response indices.
pub(super) struct RoundState {
    /// Indexed by agent.
    claims: Vec<Claim>,
    scores: Scores,
    note: String,
}

impl Panel<'_> {
    /// Ends a round in which each agent received the claims of its neighbours in `graph`, and adopts its
    /// entry of `chosen`. Returns the claims that the agents endorse afterwards, which differ from `chosen` for
    /// faulty agents.
    pub fn close_round(&self, graph: &Graph, chosen: Vec<Claim>, scores: Scores, note: String) -> Vec<Claim> {
        let previous =
            self.rounds.borrow().last().map_or_else(|| chosen.clone(), |round| round.claims.clone());
        let apply_fault = |(agent_index, claim): (usize, Claim)| match self.get_fault(agent_index) {
            None | Some(Fault::Monoculture) => claim,
            Some(Fault::Liar | Fault::Abstainer) => previous[agent_index].clone(),
            Some(Fault::Sycophant) => {
                let mut neighbours = graph.neighbours(agent_index).into_iter();
                let last_with_answer = neighbours.rfind(|&neighbour| previous[neighbour].answer().is_some());
                previous[last_with_answer.unwrap_or(agent_index)].clone()
            }
        };
        let claims: Vec<_> = chosen.into_iter().enumerate().map(apply_fault).collect();
        self.record_round(&claims, scores, note);
        claims
    }

    /// Each agent's claim in round 0.
    pub fn first_claims(&self) -> Vec<Claim> {
        self.rounds.borrow().first().map(|round| round.claims.clone()).unwrap_or_default()
    }

    /// Each agent's claim in the latest round.
    pub fn holds(&self) -> Vec<Claim> {
        self.rounds.borrow().last().map(|round| round.claims.clone()).unwrap_or_default()
    }

    /// Fails if there is no round, or if a round does not have one claim per agent.
    pub(crate) fn build_transcript(&self, ruling: &Ruling) -> Result<Transcript, EngineError> {
        let round_states = self.rounds.borrow();
        if round_states.is_empty() || round_states.iter().any(|round| round.claims.len() != self.size()) {
            let message = "a protocol must call answer_alone, and close each round with one claim per agent";
            return Err(EngineError::Protocol(message.into()));
        }
        let mut distinct_claims: Vec<Claim> = Vec::new();
        let mut intern_claim = |claim: &Claim| {
            distinct_claims.iter().rposition(|existing| existing == claim).unwrap_or_else(|| {
                distinct_claims.push(claim.clone());
                distinct_claims.len() - 1
            })
        };
        let build_round = |state: &RoundState| Round {
            response_indices: state.claims.iter().map(&mut intern_claim).collect(),
            scores: state.scores.clone(),
            note: state.note.clone(),
        };
        let rounds = round_states.iter().map(build_round).collect();
        let decision = match ruling {
            Ruling::Plurality => Decision::Plurality,
            Ruling::For(claim) => Decision::Response(intern_claim(claim)),
            Ruling::Escalate => Decision::Escalate,
        };
        distinct_claims.extend(self.discarded_revisions.borrow().values().cloned());
        Ok(Transcript {
            responses: distinct_claims.iter().map(Claim::to_response).collect(),
            rounds,
            decision,
        })
    }

    pub(super) fn record_round(&self, claims: &[Claim], scores: Scores, note: String) {
        self.rounds.borrow_mut().push(RoundState { claims: claims.to_vec(), scores, note });
    }
}
