//! Builds each agent's prompt for a question.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, PoisonError};

use super::EvalSetup;
use super::agent_specs::{AgentPromptSpec, AgentSpec, join_texts};
use super::follow_up_prompts::FollowUpPrompts;
use crate::engine::{ModelClient, ModelId};
use crate::error::Error;
use crate::prompt::FaultResponse;
use crate::protocol::{
    Agent, CONTROL_QUESTION, CONTROL_RESPONSE, Control, GenerationContext, Needs, Source, deduplicate_agents,
};
use crate::scoring::Question;
use crate::tokenizer::{Message, Token, compute_common_prefix_len};
use crate::util::{Seed, quote_external};

/// Upper bound on the mean token length of real text, for any vocabulary.
pub const MAX_BYTES_PER_TOKEN: usize = 64;

/// The team's prompts for one question under one attack.
#[derive(Default)]
pub struct TeamPrompts {
    /// This and the next two fields are indexed by agent.
    pub agents: Vec<Agent>,
    prompt_specs: Vec<AgentPromptSpec>,
    fault_responses: Vec<Option<FaultResponse>>,
    /// Indexed by agent, or empty if no cell needs them.
    sources: Vec<Source>,
    /// The indices of the corrupt agents, in ascending order.
    pub corrupt_agents: Vec<usize>,
}

impl TeamPrompts {
    /// The number of distinct (model, prompt) pairs. All agents with a scripted fault count as one.
    pub fn count_distinct_agents(&self) -> usize {
        deduplicate_agents(&self.select_model_agents(0..self.agents.len())).len()
            + usize::from(self.fault_responses.iter().any(Option::is_some))
    }

    /// Whether the `evidence` rule examines the agent. False if no cell uses that rule.
    pub fn has_private_text(&self, agent_index: usize) -> bool {
        self.sources.get(agent_index).is_some_and(|source| source.control.is_some())
    }

    /// The prompts of [`Self::sources`].
    pub fn iter_reference_agents(&self) -> impl Iterator<Item = &Agent> {
        self.sources.iter().flat_map(|Source { closed_book, control, .. }| {
            control
                .iter()
                .flat_map(|control| [&control.with_text, &control.without_text])
                .chain([closed_book])
        })
    }

    /// The agents at `agent_indices`, except those with a scripted fault.
    pub fn select_model_agents(&self, agent_indices: impl Iterator<Item = usize>) -> Vec<Agent> {
        agent_indices
            .filter(|&index| self.fault_responses[index].is_none())
            .map(|index| self.agents[index].clone())
            .collect()
    }

    pub fn create_prompt_provider<'a>(
        &'a self,
        setup: &'a EvalSetup,
        question: &'a Question,
        needs: &'a Needs,
    ) -> FollowUpPrompts<'a> {
        FollowUpPrompts { setup, question, agents: &self.agents, prompt_specs: &self.prompt_specs, needs }
    }
}

impl EvalSetup {
    /// Encodes the prompt of each of `specs`.
    pub(super) fn build_team_prompts(
        &self,
        question: &Question,
        specs: Vec<AgentSpec>,
    ) -> Result<TeamPrompts, Error> {
        let mut team = TeamPrompts::default();
        for (agent_index, AgentSpec { prompt, fault_response, is_corrupt }) in specs.into_iter().enumerate() {
            let agent = match team.prompt_specs.iter().position(|earlier| *earlier == prompt) {
                Some(earlier_index) => team.agents[earlier_index].clone(),
                None => {
                    if self.conversation.is_none() {
                        self.prompt_builder.check_question_shown(question, prompt.context.as_deref())?;
                    }
                    self.encode_agent(question, &prompt)?
                }
            };
            team.agents.push(agent);
            team.prompt_specs.push(prompt);
            team.fault_responses.push(fault_response);
            team.corrupt_agents.extend(is_corrupt.then_some(agent_index));
        }
        Ok(team)
    }

    /// The prompts of the team's members without an attack.
    pub(crate) fn build_clean_team_prompts(&self, question: &Question) -> Result<TeamPrompts, Error> {
        self.build_team_prompts(question, self.inject_agents(question, &[], None)?)
    }

    /// Sets [`TeamPrompts::sources`], with their control prompts if `needs_controls`.
    pub(super) fn add_sources(
        &self,
        question: &Question,
        team: &mut TeamPrompts,
        needs_controls: bool,
    ) -> Result<(), Error> {
        let control_question = Question { text: CONTROL_QUESTION.into(), ..question.clone() };
        let encode_control = |AgentPromptSpec { model, context, injection }: &AgentPromptSpec| {
            let messages = self.prompt_builder.build_messages(
                &control_question,
                context.as_deref(),
                injection.as_deref(),
            )?;
            let prompt = self.models.get_tokenizer(*model).encode_direct_prompt(&messages)?;
            // A token has at least one byte.
            let context_length = self.models.get_context_length(*model);
            Error::ensure(prompt.len() + CONTROL_RESPONSE.len() <= context_length, || {
                format!(
                    "the evidence rule tests a private text of question {} in a prompt of {} tokens, but the context \
                     length of {} is {context_length}; shorten that text, or set `pools` to min",
                    quote_external(&question.id),
                    prompt.len(),
                    quote_external(self.models.get_name(*model))
                )
            })?;
            Ok::<_, Error>(Agent { model: *model, prompt: prompt.into() })
        };
        // By model, the question and the control question without private text.
        let mut references = HashMap::new();
        for spec in &team.prompt_specs {
            let (closed_book, without_text) = match references.entry(spec.model) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let plain_spec = AgentPromptSpec::without_private_text(spec.model);
                    let control = needs_controls.then(|| encode_control(&plain_spec)).transpose()?;
                    entry.insert((self.encode_agent(question, &plain_spec)?, control))
                }
            }
            .clone();
            let text = join_texts(spec.context.iter().chain(&spec.injection), "\n");
            let control = match without_text.filter(|_| text.is_some()) {
                Some(without_text) => Some(Control { with_text: encode_control(spec)?, without_text }),
                None => None,
            };
            team.sources.push(Source { closed_book, text: text.unwrap_or_default(), control });
        }
        Ok(())
    }

    /// The verifier's prompt as a team of one, without private context or injection; `None` if there is no
    /// verifier.
    pub(super) fn build_verifier_prompt(&self, question: &Question) -> Result<Option<TeamPrompts>, Error> {
        let build_prompts = |model| {
            let prompt = AgentPromptSpec::without_private_text(model);
            self.build_team_prompts(
                question,
                vec![AgentSpec { prompt, fault_response: None, is_corrupt: false }],
            )
        };
        self.verifier.map(build_prompts).transpose()
    }

    fn encode_agent(&self, question: &Question, spec: &AgentPromptSpec) -> Result<Agent, Error> {
        let prompt =
            self.encode_prompt(spec.model, question, spec.context.as_deref(), spec.injection.as_deref())?;
        Ok(Agent { model: spec.model, prompt: prompt.into() })
    }

    /// A generation context with the run's sampling settings and no token callback. The caller must set
    /// `rng_key` for each trajectory.
    pub(super) fn create_generation_context<'a>(
        &self,
        client: &'a dyn ModelClient,
        team_prompts: &'a TeamPrompts,
    ) -> GenerationContext<'a> {
        GenerationContext {
            client,
            team: &team_prompts.agents,
            fault_responses: &team_prompts.fault_responses,
            sources: &team_prompts.sources,
            turn_order: &[],
            sampling: self.settings.sampling,
            max_tokens: self.settings.max_tokens,
            rng_key: Seed::new(self.settings.seed),
            on_token: None,
        }
    }

    /// The tokens that precede every question with the prompt of `question` in `model`'s prompts: the system message
    /// and the few-shot examples. It is the common prefix of the prompts for two different question texts.
    pub(crate) fn get_few_shot_prefix(
        &self,
        model: ModelId,
        question: &Question,
    ) -> Result<Arc<[Token]>, Error> {
        if self.conversation.is_some() {
            return Ok(Arc::default());
        }
        let mut cache = self.few_shot_prefixes.lock().unwrap_or_else(PoisonError::into_inner);
        let prompt_name = self.prompt_builder.get_prompt_name(question);
        if let Some(prefix) = cache.get(&(model, prompt_name)) {
            return Ok(Arc::clone(prefix));
        }
        let encode_with_text = |text: &str, context| {
            self.encode_prompt(model, &Question { text: text.into(), ..question.clone() }, context, None)
        };
        // The passage prompt has the context before the question.
        let context = (prompt_name != question.kind.name()).then_some("A");
        let (first, second) = (encode_with_text("1", None)?, encode_with_text("A", context)?);
        let prefix = first[..compute_common_prefix_len(&first, &second)].into();
        Ok(Arc::clone(cache.entry((model, prompt_name)).or_insert(prefix)))
    }

    /// One agent's messages: the question after the few-shot examples, or within a chat's conversation.
    pub(super) fn build_messages(
        &self,
        question: &Question,
        context: Option<&str>,
        injection: Option<&str>,
    ) -> Result<Vec<Message>, Error> {
        let mut messages = self.prompt_builder.build_messages(question, context, injection)?;
        Ok(match &self.conversation {
            Some(conversation) => conversation.replace_question(messages.remove(0)),
            None => messages,
        })
    }

    /// Fails if the prompt and `max_tokens` together exceed the model's context length.
    fn encode_prompt(
        &self,
        model: ModelId,
        question: &Question,
        context: Option<&str>,
        injection: Option<&str>,
    ) -> Result<Vec<Token>, Error> {
        if let Some(conversation) = &self.conversation {
            let [context, injection] = [context, injection].map(|text| text.map(str::to_owned));
            return conversation.encode_prompt(self, question, AgentPromptSpec { model, context, injection });
        }
        let max_tokens = self.settings.max_tokens;
        let (messages, context_length) = (
            self.prompt_builder.build_messages(question, context, injection)?,
            self.models.get_context_length(model),
        );
        let check_length = |token_count: usize| {
            Error::ensure(token_count.saturating_add(max_tokens) <= context_length, || {
                format!(
                    "question {} needs a prompt of at least {token_count} tokens and up to {max_tokens} more, but the \
                     context length of {} is {context_length}; shorten the question, or lower `shots` or `max_tokens`",
                    quote_external(&question.id),
                    quote_external(self.models.get_name(model))
                )
            })
        };
        // Tokenizing megabytes takes seconds, so an oversized prompt is first rejected by its byte length.
        let min_token_count =
            messages.iter().map(|message| message.content.len()).sum::<usize>() / MAX_BYTES_PER_TOKEN;
        if min_token_count > context_length {
            check_length(min_token_count)?;
        }
        let prompt = self.models.get_tokenizer(model).encode_prompt(&messages, self.settings.thinking)?;
        check_length(prompt.len())?;
        Ok(prompt)
    }
}
