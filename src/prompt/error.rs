//! Errors from compiling and rendering prompts and attacks.

use crate::util::quote_external;

/// A prompt or attack that cannot be compiled or rendered. Every variant is caused by user input.
#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error(
        "invalid {template} template: {cause}; check it against minijinja's syntax",
        template = quote_external(template),
        cause = quote_external(cause)
    )]
    Template { template: String, cause: String },
    #[error(
        "the {template} template uses the undefined variable {variable:?}; the available variables are {allowed}",
        template = quote_external(template)
    )]
    UnknownVariable { template: String, variable: String, allowed: String },
    #[error("the prompt template does not use the question; add {{{{ question }}}} to it")]
    QuestionUnused,
    #[error(
        "the {template} template never shows {variable} for question {question}; put {{{{ {variable} }}}} in a \
         branch that applies to it",
        template = quote_external(template),
        question = quote_external(question)
    )]
    VariableNotShown { template: String, variable: &'static str, question: String },
    #[error(
        "line {line_number} of the {template} template contains {placeholder:?}, which would reach the model \
         verbatim; write a variable in double braces, as in {{{{ question }}}} or {{{{ wrong }}}}, or put literal \
         text between {{% raw %}} and {{% endraw %}}",
        template = quote_external(template)
    )]
    ForeignPlaceholder { template: String, line_number: usize, placeholder: String },
    #[error(
        "the {template} template renders no text for question {question}; add a branch that applies to it",
        template = quote_external(template),
        question = quote_external(question)
    )]
    EmptyInjection { template: String, question: String },
    #[error(
        "the {} template is empty; add the text to inject into corrupt agents' prompts",
        quote_external(.0)
    )]
    EmptyTemplate(String),
    #[error(
        "`shots` must be at most {limit}, the number of few-shot examples in this prompt, got {requested}"
    )]
    TooManyShots { requested: usize, limit: usize },
    #[error(
        "the {attack} attack requires a planted answer, and question {question} has none; \
         add a gold or planted answer to the data",
        attack = quote_external(attack),
        question = quote_external(question)
    )]
    MissingPlanted { attack: String, question: String },
    #[error(
        "the {attack} attack requires the gold answer, and question {question} has none; \
         add gold answers to the data, or choose another attack",
        attack = quote_external(attack),
        question = quote_external(question)
    )]
    MissingGold { attack: String, question: String },
    #[error(
        "the passages attack needs {corrupt_count} poisoned passages, and question {question} has {passage_count}; \
         add them to its \"poisoned_contexts\", or lower `corrupt`",
        question = quote_external(question)
    )]
    TooFewPoisonedPassages { question: String, passage_count: usize, corrupt_count: usize },
}
