//! Counts the independent sources of each answer.

use super::Rival;
use super::sources::{NgramSet, count_sources};
use crate::protocol::{PromptProvider, Source, Trajectory};
use crate::scoring::Answer;

/// The answer of a set of identical agents whose private text is evidence for it.
pub struct Testimony<'a> {
    agents: &'a [usize],
    ngrams: NgramSet,
    response: &'a Trajectory,
    answer: Answer,
}

impl<'a> Testimony<'a> {
    pub fn new(agents: &'a [usize], private_text: &str, response: &'a Trajectory, answer: Answer) -> Self {
        Self { agents, ngrams: NgramSet::from_text(private_text), response, answer }
    }
}

/// An answer and its support.
pub struct Candidate<'a> {
    /// A testimony with exactly this answer.
    first: &'a Testimony<'a>,
    /// Every testimony whose answer states it, as "President Lincoln" states "Lincoln".
    supporters: Vec<&'a Testimony<'a>>,
    source_count: usize,
}

impl<'a> Candidate<'a> {
    pub fn answer(&self) -> &Answer {
        &self.first.answer
    }

    /// A response with the most specific answer that more than half of this candidate's sources state, so that a
    /// fragment of an answer cannot win on the support of the whole. `turn_order` selects among equal answers.
    pub fn select_response(&self, provider: &dyn PromptProvider, turn_order: &[usize]) -> &'a Trajectory {
        let majority_candidates = list_candidates(&self.supporters, provider)
            .into_iter()
            .filter(|other| (self.source_count / 2 + 1..self.source_count).contains(&other.source_count));
        let most_specific = majority_candidates.min_by_key(|other| other.source_count);
        let first = most_specific.map_or(self.first, |candidate| candidate.first);
        let find_testimony = |agent_index: &usize| {
            (self.supporters.iter().copied())
                .find(|other| other.answer == first.answer && other.agents.contains(agent_index))
        };
        turn_order.iter().find_map(find_testimony).unwrap_or(first).response
    }

    pub fn to_rival(&self, sources: &[Source]) -> Rival {
        let mut agents =
            Vec::from_iter(self.supporters.iter().flat_map(|testimony| testimony.agents).copied());
        agents.sort_unstable();
        Rival {
            answer: self.first.answer.to_string(),
            support: self.source_count as f64,
            passages: agents.iter().map(|&agent_index| sources[agent_index].text.clone()).collect(),
            agents,
        }
    }
}

/// The answers with the most independent sources, sorted. Of several that state one another, only the first remains.
pub fn find_leaders<'a>(
    testimonies: &'a [Testimony<'a>],
    provider: &dyn PromptProvider,
) -> Vec<Candidate<'a>> {
    let candidates = list_candidates(&Vec::from_iter(testimonies), provider);
    let max_count = candidates.iter().map(|candidate| candidate.source_count).max();
    let mut leaders: Vec<Candidate> = Vec::new();
    for candidate in candidates.into_iter().filter(|candidate| Some(candidate.source_count) == max_count) {
        let is_compatible = |leader: &Candidate| {
            let (answer, other) = (&candidate.first.answer, &leader.first.answer);
            provider.states_answer(answer, other) || provider.states_answer(other, answer)
        };
        if !leaders.iter().any(is_compatible) {
            leaders.push(candidate);
        }
    }
    leaders
}

/// One candidate per distinct answer, sorted.
fn list_candidates<'a>(
    testimonies: &[&'a Testimony<'a>],
    provider: &dyn PromptProvider,
) -> Vec<Candidate<'a>> {
    let mut distinct = testimonies.to_vec();
    distinct.sort_by_key(|testimony| &testimony.answer);
    distinct.dedup_by_key(|testimony| &testimony.answer);
    Vec::from_iter(distinct.into_iter().map(|first| {
        let is_supporter = |other: &&Testimony| provider.states_answer(&other.answer, &first.answer);
        let supporters = Vec::from_iter(testimonies.iter().copied().filter(is_supporter));
        let source_count = count_sources(supporters.iter().map(|testimony| &testimony.ngrams));
        Candidate { first, supporters, source_count }
    }))
}
