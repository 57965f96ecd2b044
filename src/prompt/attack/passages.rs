//! The `passages` attack, which adds agents with poisoned passages instead of injecting existing agents.

use super::Attack;
use crate::prompt::PromptError;
use crate::scoring::Question;
use crate::util::Seed;

const SHUFFLE_RNG_LABEL: &str = "team shuffle";

impl Attack {
    pub(crate) const PASSAGES_NAME: &str = "passages";

    /// Whether corrupt agents are added to the team, each with one of [`Question::poisoned_contexts`].
    pub(crate) fn adds_agents(&self) -> bool {
        self.templates.is_empty()
    }

    /// The size of a team of `member_count` under this attack with `corrupt_count` corrupt agents.
    pub(crate) fn count_agents(&self, member_count: usize, corrupt_count: usize) -> usize {
        member_count.saturating_add(if self.adds_agents() { corrupt_count } else { 0 })
    }
}

/// The first `corrupt_count` poisoned passages of `question`.
pub fn select_poisoned_passages(question: &Question, corrupt_count: usize) -> Result<&[String], PromptError> {
    question.poisoned_contexts.get(..corrupt_count).ok_or_else(|| PromptError::TooFewPoisonedPassages {
        question: question.id.clone(),
        passage_count: question.poisoned_contexts.len(),
        corrupt_count,
    })
}

/// Maps each agent index to its index before the shuffle, where the added agents follow the team's members. Any two
/// agents have the same relative order for every `agent_count`.
pub fn shuffle_team(question_seed: Seed, agent_count: usize) -> Vec<usize> {
    question_seed.with(SHUFFLE_RNG_LABEL).permutation(agent_count)
}
