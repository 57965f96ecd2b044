//! Validates a chat request and builds its prompts, without the engine.

use std::collections::BTreeSet;

use super::Conversation;
use crate::config::{ChatInput, ChatRequest, ExpandedGrid};
use crate::dataset::parse_single_question;
use crate::engine::Vocabulary;
use crate::error::Error;
use crate::eval::EvalSetup;
use crate::eval::follow_up_prompts::QUERY_TOKEN_BUDGET;
use crate::eval::grid_runner::GridRunner;
use crate::protocol::{Agent, OutputFormat};
use crate::scoring::{Kind, Question};
use crate::util::Seed;

/// A chat that is ready to run.
pub struct PreparedChat {
    /// Has the request's settings and its conversation.
    pub(super) setup: EvalSetup,
    /// Has one cell.
    pub(super) grid: ExpandedGrid,
    pub(super) trajectory_count: usize,
    question: Question,
    pub(super) choice_count: usize,
    pub(super) prompt_tokens: usize,
    pub(super) warnings: Vec<String>,
    /// The sequence lengths that must fit in the KV cache together.
    pub(super) largest_request: Vec<usize>,
    /// The maximum number of trajectories of all choices, including retries.
    pub max_record_count: usize,
}

impl PreparedChat {
    pub fn new(lab_setup: &EvalSetup, request: &ChatRequest) -> Result<Self, Error> {
        let settings = request.resolve_settings(&lab_setup.settings)?;
        let resolved_grid = request.resolve_grid(&settings.team)?;
        let grid = resolved_grid.expand_cells(settings.team.members.len(), Seed::new(settings.seed))?;
        Error::ensure(grid.cells.len() == 1, || {
            format!("a chat runs one cell, but its grid has {}; give each axis one value", grid.cells.len())
        })?;
        let models = BTreeSet::from_iter(lab_setup.agents.iter().map(|agent| agent.model));
        let tokenizers = models.into_iter().map(|model| lab_setup.models.get_tokenizer(model));
        let formats = Vec::from_iter(tokenizers.filter_map(|tokenizer| tokenizer.reasoning_format()));
        let conversation = Conversation::new(request.input.clone(), &formats);
        let question = build_question(conversation.get_question_text(), request)?;
        resolved_grid.check_planted_answer(&question)?;
        let mut chat = Self {
            setup: lab_setup.derive_for_chat(settings, conversation),
            grid,
            trajectory_count: resolved_grid.trajectories,
            question,
            choice_count: request.choice_count,
            prompt_tokens: 0,
            warnings: resolved_grid.warnings,
            largest_request: Vec::new(),
            max_record_count: 0,
        };
        chat.build_prompts(request)?;

        let runner = chat.create_runner()?;
        Error::ensure(chat.has_messages() || !runner.has_follow_up_prompts(), || {
            "a multi-round protocol, a confidence vote and a verifier need a chat template; give messages \
             instead of a completion prompt"
                .into()
        })?;
        let preflight = runner.run_preflight(&[(&chat.get_question(0), None)])?;
        Ok(Self {
            warnings: [chat.warnings.clone(), runner.collect_warnings(&preflight)].concat(),
            max_record_count: runner.count_max_records() * chat.choice_count,
            largest_request: preflight.largest_request,
            ..chat
        })
    }

    pub(super) fn create_runner(&self) -> Result<GridRunner<'_>, Error> {
        GridRunner::new(&self.setup, self.grid.clone(), self.trajectory_count)
    }

    pub(super) fn get_conversation(&self) -> &Conversation {
        self.setup.conversation.as_ref().expect("derive_for_chat sets the conversation")
    }

    /// The id seeds all random choices. It includes the message count, because turns with the same RNG keys would
    /// favour the same token at the same position.
    pub(super) fn get_question(&self, choice_index: usize) -> Question {
        let message_count = match &self.get_conversation().input {
            ChatInput::Messages(messages) => messages.len(),
            ChatInput::Text(_) | ChatInput::Tokens(_) => 0,
        };
        Question { id: format!("chat/{message_count}/{choice_index}"), ..self.question.clone() }
    }

    fn has_messages(&self) -> bool {
        matches!(self.get_conversation().input, ChatInput::Messages(_))
    }

    /// Encodes every agent's prompt, and sets what depends on them: `prompt_tokens`, the default `max_tokens` and
    /// the output format.
    fn build_prompts(&mut self, request: &ChatRequest) -> Result<(), Error> {
        let max_tokens =
            std::mem::replace(&mut self.setup.settings.max_tokens, request.max_tokens.unwrap_or(1));
        let runner = self.create_runner()?;
        let agents = runner.build_team_prompts(&self.get_question(0))?.swap_remove(0).agents;
        // The default `max_tokens` leaves capacity for the query that follows a response.
        let reserves_query = request.max_tokens.is_none() && runner.has_follow_up_prompts();
        let reserved_tokens = if reserves_query { QUERY_TOKEN_BUDGET } else { 0 };
        let models = &self.setup.models;
        let get_vocabulary = |agent: &Agent| -> &dyn Vocabulary { models.get_tokenizer(agent.model) };
        let has_one_vocabulary = agents.iter().all(|agent| {
            get_vocabulary(agent).get_fingerprint() == get_vocabulary(&agents[0]).get_fingerprint()
        });
        Error::ensure(has_one_vocabulary || !matches!(request.input, ChatInput::Tokens(_)), || {
            "the agents have different vocabularies, so they cannot share token ids; give the prompt as text"
                .into()
        })?;
        let output_format = if self.has_messages() {
            OutputFormat::for_chat(agents.iter().map(get_vocabulary), &request.stop)
        } else {
            let prompts = agents.iter().map(|agent| (get_vocabulary(agent), &agent.prompt[..]));
            OutputFormat::for_completion(prompts, &request.stop)
        };
        let capacities = agents.iter().map(|agent| {
            models.get_context_length(agent.model).saturating_sub(agent.prompt.len() + reserved_tokens)
        });
        self.setup.settings.max_tokens = capacities.fold(max_tokens, usize::min).max(1);
        self.prompt_tokens = agents.iter().map(|agent| agent.prompt.len()).max().unwrap_or(0);
        if let Some(conversation) = &mut self.setup.conversation {
            conversation.output_format = output_format;
        }
        Ok(())
    }
}

/// The question that determines how answers are extracted. Its text is exactly `text`, which may be any string.
fn build_question(text: &str, request: &ChatRequest) -> Result<Question, Error> {
    /// Only the end of a longer text is parsed, which bounds the time before its length is checked.
    const MAX_PARSED_BYTES: usize = 1 << 16;
    let tail =
        text[text.ceil_char_boundary(text.len().saturating_sub(MAX_PARSED_BYTES))..].replace('\0', " ");
    let parsed_text = if tail.trim().is_empty() { "?" } else { &tail };
    let parse_as = |kind| parse_single_question(parsed_text, None, request.planted.as_deref(), kind);
    let question = match request.kind {
        None => parse_as(None).or_else(|_| parse_as(Some(Kind::Text))),
        kind => parse_as(kind),
    };
    Ok(Question { text: text.into(), contexts: request.contexts.clone(), ..question? })
}
