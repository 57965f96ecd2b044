//! Follow-up prompts of multi-round protocols, in which an agent judges a response or revises its own.

use super::EvalSetup;
use super::agent_specs::AgentPromptSpec;
use crate::engine::{EngineError, Vocabulary};
use crate::error::Error;
use crate::prompt::format_answer_statement;
use crate::protocol::{Agent, ContextLoss, Finish, FollowUp, Needs, PromptProvider};
use crate::scoring::{Answer, Kind, Question};
use crate::tokenizer::{Message, Role, Token, escape_role_markers};

/// Token allowance for a query or instruction, including its chat markup.
pub(super) const QUERY_TOKEN_BUDGET: usize = 256;
/// Token allowance for a judge's answer to a query.
const VERDICT_TOKEN_BUDGET: usize = 8;
/// Token allowance per agent in a feedback note, excluding any quoted response.
const NOTE_LINE_TOKEN_BUDGET: usize = 32;

impl EvalSetup {
    /// The maximum length of a follow-up prompt for `agent` plus its completion, capped at the model's
    /// context length.
    pub(super) fn compute_max_follow_up_tokens(
        &self,
        agent: &Agent,
        agent_count: usize,
        needs: &Needs,
    ) -> usize {
        let max_tokens = self.settings.max_tokens;
        let tokens_per_agent = NOTE_LINE_TOKEN_BUDGET + if needs.quotes_replies { max_tokens } else { 0 };
        let required_tokens =
            agent.prompt.len() + max_tokens + QUERY_TOKEN_BUDGET + agent_count * tokens_per_agent;
        required_tokens.min(self.models.get_context_length(agent.model))
    }
}

/// Builds the follow-up prompts of one team on one question.
pub struct FollowUpPrompts<'a> {
    pub setup: &'a EvalSetup,
    pub question: &'a Question,
    /// This and `prompt_specs` are indexed by agent.
    pub agents: &'a [Agent],
    pub prompt_specs: &'a [AgentPromptSpec],
    pub needs: &'a Needs,
}

impl FollowUpPrompts<'_> {
    /// Encodes `follow_up` with its note or response replaced by `quoted`.
    fn encode_follow_up(
        &self,
        agent_index: usize,
        follow_up: FollowUp,
        quoted: &str,
    ) -> Result<Vec<Token>, Error> {
        let AgentPromptSpec { model, context, injection } = &self.prompt_specs[agent_index];
        let messages = match follow_up {
            FollowUp::Note(_) => {
                let context_with_note =
                    context.as_ref().map_or(quoted.into(), |context| format!("{context}\n\n{quoted}"));
                self.setup.build_messages(self.question, Some(&context_with_note), injection.as_deref())?
            }
            FollowUp::Review { query, .. } => {
                let mut messages =
                    self.setup.build_messages(self.question, context.as_deref(), injection.as_deref())?;
                messages.extend([Message::new(Role::Assistant, quoted), Message::new(Role::User, query)]);
                messages
            }
        };
        let tokenizer = self.setup.models.get_tokenizer(*model);
        Ok(match follow_up {
            FollowUp::Note(_) => tokenizer.encode_prompt(&messages, self.setup.settings.thinking)?,
            // A judge's first token must be its verdict.
            FollowUp::Review { .. } => tokenizer.encode_direct_prompt(&messages)?,
        })
    }
}

impl PromptProvider for FollowUpPrompts<'_> {
    /// Quoted text that exceeds the limit is truncated from the start, an eighth at a time, because a
    /// response has its answer at the end.
    fn build_prompt(
        &self,
        agent_index: usize,
        follow_up: FollowUp,
    ) -> Result<(Agent, ContextLoss), EngineError> {
        let (mut quoted, completion_budget) = match follow_up {
            FollowUp::Note(note) => (note.to_owned(), self.setup.settings.max_tokens),
            FollowUp::Review { response, .. } => (response.to_owned(), VERDICT_TOKEN_BUDGET),
        };
        let max_sequence_tokens =
            self.setup.compute_max_follow_up_tokens(&self.agents[agent_index], self.agents.len(), self.needs);
        let model = self.prompt_specs[agent_index].model;
        let tokenizer = self.setup.models.get_tokenizer(model);
        // Characters are dropped first, because that can join the parts of a role marker.
        let (_, dropped_characters) = tokenizer.encode_supported(&mut quoted)?;
        quoted = escape_role_markers(&quoted, tokenizer.text_role_markers());
        let mut loss = ContextLoss { truncated_quotes: 0, dropped_characters };
        loop {
            let prompt = self
                .encode_follow_up(agent_index, follow_up, &quoted)
                .map_err(|error| EngineError::Protocol(error.to_string()))?;
            if prompt.len() + completion_budget <= max_sequence_tokens || quoted.is_empty() {
                return Ok((Agent { model, prompt: prompt.into() }, loss));
            }
            quoted.drain(..quoted.ceil_char_boundary(quoted.len().div_ceil(8)));
            loss.truncated_quotes = 1;
        }
    }

    fn find_stop_offset(&self, response: &str) -> Option<usize> {
        self.setup.conversation.as_ref()?.output_format.find_stop_offset(response)
    }

    fn extract_answer(&self, response: &str, finish: Finish) -> Option<Answer> {
        self.question.extract_answer(response, finish == Finish::Length)
    }

    fn states_answer(&self, answer: &Answer, other: &Answer) -> bool {
        answer == other || self.question.kind == Kind::Text && answer.contains_phrase(other)
    }

    fn format_answer(&self, answer: &Answer) -> String {
        format_answer_statement(self.question, answer.as_str())
    }
}
