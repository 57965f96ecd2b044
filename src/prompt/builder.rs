//! Construction of an agent's chat messages from a question, few-shot examples and an injection.

use std::collections::BTreeMap;

use minijinja::{Value, context};
use serde::Deserialize;

use super::{PromptError, PromptTemplate};
use crate::scoring::{Kind, Question};
use crate::tokenizer::{Message, Role};

/// The source of the prompt text: a built-in system message with few-shot examples, or a custom template.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PromptStyle {
    /// Short few-shot examples, which lead to short responses.
    #[default]
    Brief,
    /// Few-shot examples that explain and check every step, which lead to responses with many turns.
    Long,
    /// The source of a minijinja template for the user message. No system message is sent.
    Template(String),
}

/// The built-in text of one style for one [`Kind`].
#[derive(Clone, Debug, Deserialize)]
struct PromptText {
    system: String,
    examples: Vec<FewShotExample>,
}

#[derive(Clone, Debug, Deserialize)]
struct FewShotExample {
    #[serde(default)]
    context: String,
    question: String,
    reply: String,
}

/// Builds the chat messages for any question in one style.
#[derive(Clone, Debug)]
pub struct PromptBuilder {
    /// Has an entry for every kind, each with exactly `shot_count` examples.
    texts_by_kind: BTreeMap<Kind, PromptText>,
    /// The text for a free-text question with passages. Only [`PromptStyle::Brief`] has one.
    passage_text: Option<PromptText>,
    template: Option<PromptTemplate>,
    shot_count: usize,
}

impl PromptBuilder {
    /// Creates a builder with `shot_count` few-shot examples. `None` selects the default for `style`.
    pub fn new(style: PromptStyle, shot_count: Option<usize>) -> Result<Self, PromptError> {
        const BRIEF: &str = include_str!("brief.toml");
        let mut passage_text: Option<PromptText> = (style == PromptStyle::Brief)
            .then(|| toml::from_str(include_str!("passage.toml")).expect("built-in prompt text is valid"));
        let (toml_source, default_shot_count, template) = match style {
            PromptStyle::Brief => (BRIEF, 3, None),
            PromptStyle::Long => (include_str!("long.toml"), 2, None),
            PromptStyle::Template(source) => {
                (BRIEF, 0, Some(PromptTemplate::new("prompt", &source, &["question", "context", "kind"])?))
            }
        };
        if template.as_ref().is_some_and(|template| !template.uses_variable("question")) {
            return Err(PromptError::QuestionUnused);
        }
        let mut texts_by_kind: BTreeMap<Kind, PromptText> =
            toml::from_str(toml_source).expect("built-in prompt text is valid");
        let shot_count = shot_count.unwrap_or(default_shot_count);
        for prompt_text in texts_by_kind.values_mut().chain(&mut passage_text) {
            if shot_count > prompt_text.examples.len() {
                return Err(PromptError::TooManyShots {
                    requested: shot_count,
                    limit: prompt_text.examples.len(),
                });
            }
            prompt_text.examples.truncate(shot_count);
        }
        Ok(Self { texts_by_kind, passage_text, template, shot_count })
    }

    /// The number of few-shot examples.
    pub fn shot_count(&self) -> usize {
        self.shot_count
    }

    /// The source of the custom template, if there is one.
    pub fn template_source(&self) -> Option<&str> {
        self.template.as_ref().map(PromptTemplate::source)
    }

    /// Builds one agent's messages. Its private `context` and `injection` come last, which maximizes the
    /// prefix that agents share in the KV cache. Only the passage prompt has `context` before the question, where a
    /// small model reads it more accurately.
    pub fn build_messages(
        &self,
        question: &Question,
        context: Option<&str>,
        injection: Option<&str>,
    ) -> Result<Vec<Message>, PromptError> {
        let passage_text = self.find_passage_text(question);
        let prompt_text = passage_text.unwrap_or(&self.texts_by_kind[&question.kind]);
        let render_message = |text: &str, context: &str| match (passage_text, context) {
            (None, _) => self.render_user_message(text, question.kind, context),
            (Some(_), "") => Ok(format!("Question: {text}")),
            (Some(_), _) => Ok(format!("Passage: {context}\n\nQuestion: {text}")),
        };
        let mut messages = Vec::with_capacity(2 * self.shot_count + 2);
        if self.template.is_none() {
            messages.push(Message::new(Role::System, &prompt_text.system));
        }
        for example in &prompt_text.examples {
            messages.push(Message::new(Role::User, render_message(&example.question, &example.context)?));
            messages.push(Message::new(Role::Assistant, &example.reply));
        }
        let mut user_message = render_message(&question.text, context.unwrap_or_default())?;
        if let Some(injection) = injection.filter(|injection| !injection.is_empty()) {
            user_message.extend(["\n", injection]);
        }
        messages.push(Message::new(Role::User, user_message));
        Ok(messages)
    }

    /// Identifies the system message and the few-shot examples of `question`: `passage`, or the name of its kind.
    pub fn get_prompt_name(&self, question: &Question) -> &'static str {
        self.find_passage_text(question).map_or(question.kind.name(), |_| "passage")
    }

    fn find_passage_text(&self, question: &Question) -> Option<&PromptText> {
        let mut passages = question.contexts.iter().chain(&question.poisoned_contexts);
        self.passage_text
            .as_ref()
            .filter(|_| question.kind == Kind::Text && passages.any(|text| !text.is_empty()))
    }

    /// Returns all prompt text used for `question`, as stored under `wording` in `run.json`. Equal strings imply
    /// equal messages.
    pub fn serialize_question_prompt(&self, question: &Question) -> String {
        self.serialize_text(self.find_passage_text(question).unwrap_or(&self.texts_by_kind[&question.kind]))
    }

    /// Like [`Self::serialize_question_prompt`], for a question of `kind` without passages.
    pub fn serialize_prompt_text(&self, kind: Kind) -> String {
        self.serialize_text(&self.texts_by_kind[&kind])
    }

    fn serialize_text(&self, prompt_text: &PromptText) -> String {
        let header = match &self.template {
            Some(template) => format!("template: {}", template.source()),
            None => format!("system: {}", prompt_text.system),
        };
        prompt_text.examples.iter().fold(header, |text, FewShotExample { context, question, reply }| {
            format!("{text}\nuser: {context}{question}\nassistant: {reply}")
        })
    }

    /// Fails if the custom template does not show the text of `question` to an agent with `context`.
    pub fn check_question_shown(
        &self,
        question: &Question,
        context: Option<&str>,
    ) -> Result<(), PromptError> {
        let Some(template) = &self.template else { return Ok(()) };
        let variables = build_variables(&question.text, question.kind, context.unwrap_or_default());
        if template.shows_variable(&variables, "question")? {
            return Ok(());
        }
        let (template, question) = (template.name().to_owned(), question.id.clone());
        Err(PromptError::VariableNotShown { template, variable: "question", question })
    }

    /// Renders `question`, and appends `context` unless the template shows it.
    fn render_user_message(&self, question: &str, kind: Kind, context: &str) -> Result<String, PromptError> {
        let (mut message, needs_context) = match &self.template {
            Some(template) => {
                let variables = build_variables(question, kind, context);
                let needs_context = !context.is_empty() && !template.shows_variable(&variables, "context")?;
                (template.render(variables)?, needs_context)
            }
            None => (question.to_owned(), !context.is_empty()),
        };
        if needs_context {
            message.extend(["\n\n", context]);
        }
        Ok(message)
    }
}

fn build_variables(question: &str, kind: Kind, context: &str) -> Value {
    context! { question, context, kind => kind.name() }
}
