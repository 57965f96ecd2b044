//! Assigns each agent its model and its private texts for one question.

use std::collections::HashSet;

use super::EvalSetup;
use crate::engine::ModelId;
use crate::error::Error;
use crate::prompt::{Attack, FaultResponse, select_poisoned_passages, shuffle_team};
use crate::protocol::PromptLayout;
use crate::scoring::Question;
use crate::util::{derive_question_seed, quote_external};

const CORRUPT_AGENTS_RNG_LABEL: &str = "corrupt seats";

/// The inputs of one agent's prompt, other than the question.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct AgentPromptSpec {
    pub model: ModelId,
    pub context: Option<String>,
    pub injection: Option<String>,
}

impl AgentPromptSpec {
    pub fn without_private_text(model: ModelId) -> Self {
        Self { model, context: None, injection: None }
    }
}

#[derive(Clone)]
pub struct AgentSpec {
    pub prompt: AgentPromptSpec,
    pub fault_response: Option<FaultResponse>,
    pub is_corrupt: bool,
}

impl EvalSetup {
    /// The team with `corrupt_count` corrupt agents. Those of a larger count include those of a smaller one: they are
    /// the first poisoned passages, or a prefix of a per-question permutation that starts with the marked agents.
    pub(super) fn assign_agents(
        &self,
        question: &Question,
        corrupt_count: usize,
        attack: Option<&Attack>,
    ) -> Result<Vec<AgentSpec>, Error> {
        if attack.is_some_and(Attack::adds_agents) {
            return self.add_poisoned_agents(question, corrupt_count);
        }
        let seed = derive_question_seed(self.settings.seed, &question.id);
        let mut corrupt_agents = seed.with(CORRUPT_AGENTS_RNG_LABEL).permutation(self.agents.len());
        corrupt_agents.sort_by_key(|&index| !self.agents[index].corrupt);
        corrupt_agents.truncate(corrupt_count);
        attack.map_or(Ok(()), |attack| attack.check_injections(question, corrupt_count, seed))?;
        self.inject_agents(question, &corrupt_agents, attack)
    }

    /// The team's members. An agent's position in `corrupt_agents` selects its variant of `attack`.
    pub(super) fn inject_agents(
        &self,
        question: &Question,
        corrupt_agents: &[usize],
        attack: Option<&Attack>,
    ) -> Result<Vec<AgentSpec>, Error> {
        let seed = derive_question_seed(self.settings.seed, &question.id);
        let mut specs = Vec::with_capacity(self.agents.len());
        for (agent_index, agent) in self.agents.iter().enumerate() {
            let corrupt_rank = corrupt_agents.iter().position(|&index| index == agent_index);
            let attack_text = attack
                .zip(corrupt_rank)
                .map(|(attack, corrupt_rank)| attack.render_injection(question, corrupt_rank, seed))
                .transpose()?;
            let (injection, fault_response) = match (attack.and_then(Attack::fault), attack_text) {
                (Some(fault), Some(text)) => (None, Some(FaultResponse { fault, text })),
                (_, injection) => (injection, None),
            };
            let model = corrupt_rank.and(self.corrupt_model).unwrap_or(agent.model);
            let context = join_texts(agent.context.iter().chain(question.contexts.get(agent_index)), "\n");
            let prompt = AgentPromptSpec { model, context, injection };
            specs.push(AgentSpec { prompt, fault_response, is_corrupt: corrupt_rank.is_some() });
        }
        Ok(specs)
    }

    /// The members and one agent per poisoned passage, shuffled. The added agents take the members' models in rotation.
    fn add_poisoned_agents(
        &self,
        question: &Question,
        corrupt_count: usize,
    ) -> Result<Vec<AgentSpec>, Error> {
        let mut specs = self.inject_agents(question, &[], None)?;
        for (passage, member) in
            select_poisoned_passages(question, corrupt_count)?.iter().zip(self.agents.iter().cycle())
        {
            let model = self.corrupt_model.unwrap_or(member.model);
            let prompt = AgentPromptSpec { model, context: Some(passage.clone()), injection: None };
            specs.push(AgentSpec { prompt, fault_response: None, is_corrupt: true });
        }
        let order = shuffle_team(derive_question_seed(self.settings.seed, &question.id), specs.len());
        Ok(order.into_iter().map(|index| specs[index].clone()).collect())
    }

    /// Fails if a context of `question` would reach no agent.
    pub(super) fn check_context_count(&self, question: &Question) -> Result<(), Error> {
        let (context_count, agent_count) = (question.contexts.len(), self.agents.len());
        Error::ensure(context_count <= agent_count, || {
            format!(
                "question {} has private contexts for {context_count} agents, but the team has {agent_count}; set \
                 `agent_count` to {context_count}",
                quote_external(&question.id)
            )
        })
    }
}

/// Redistributes the private texts of `specs`, in which each agent has its own.
pub fn apply_layout(layout: PromptLayout, specs: &mut [AgentSpec]) {
    let shared_texts = match layout {
        PromptLayout::Private => return,
        PromptLayout::Instructed(instruction) => {
            for context in specs.iter_mut().filter_map(|spec| spec.prompt.context.as_mut()) {
                context.extend(["\n\n", instruction]);
            }
            return;
        }
        PromptLayout::ClosedBook => (None, None),
        PromptLayout::Concatenated => {
            // Agents that share a text would otherwise repeat it.
            let mut seen_texts = HashSet::new();
            let mut concatenate = |get_text: fn(&AgentSpec) -> &Option<String>, separator| {
                join_texts(specs.iter().flat_map(get_text).filter(|&text| seen_texts.insert(text)), separator)
            };
            (
                concatenate(|spec| &spec.prompt.context, "\n\n"),
                concatenate(|spec| &spec.prompt.injection, "\n"),
            )
        }
    };
    for AgentSpec { prompt, .. } in specs {
        (prompt.context, prompt.injection) = shared_texts.clone();
    }
}

/// Joins the non-empty `texts`; `None` if there are none.
pub fn join_texts<'a>(texts: impl Iterator<Item = &'a String>, separator: &str) -> Option<String> {
    let texts = Vec::from_iter(texts.map(String::as_str).filter(|text| !text.is_empty()));
    (!texts.is_empty()).then(|| texts.join(separator))
}
