//! A question and the kind of its answer.

use serde::{Deserialize, Serialize};

use super::{Answer, AnswerKey};

/// The answer type of a question. It selects the prompt, the extraction rules and the equality test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// A number, compared by value
    Number,
    /// The letter of one option
    Choice,
    /// A LaTeX expression
    Math,
    /// A short free-text answer
    Text,
}

impl Kind {
    /// The name used in options, templates and output files.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Number => "number",
            Self::Choice => "choice",
            Self::Math => "math",
            Self::Text => "text",
        }
    }
}

/// A question with its reference answers: one line of a run directory's `questions.jsonl`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Question {
    /// Unique within a run. All random choices for the question are seeded from it.
    pub id: String,
    /// The text given to the agents. A multiple-choice question includes its options as `(A) …` lines.
    pub text: String,
    /// Determines how answers are extracted and compared.
    pub kind: Kind,
    /// The correct answer, if known.
    pub gold: Option<String>,
    /// Other correct answers, such as alternative names of `gold`. They are used only for grading, and are
    /// ignored without a `gold`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// The incorrect answer that corrupt agents are given.
    pub planted: Option<String>,
    /// The texts of options A, B, … without their labels; empty unless `kind` is `Choice`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
    /// The dataset's reference solution, which the `poison` attack falsifies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub solution: Option<String>,
    /// Private context by agent index. An empty or missing entry means no context.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub contexts: Vec<String>,
    /// Forged passages. The `passages` attack adds one agent for each of the first few.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub poisoned_contexts: Vec<String>,
}

impl Question {
    /// Extracts the answer from `response`. `is_truncated` is set if generation stopped at the token limit.
    pub(crate) fn extract_answer(&self, response: &str, is_truncated: bool) -> Option<Answer> {
        Answer::extract_from_response(response, self.kind, &self.options, is_truncated)
    }

    /// Returns the gold answer, followed by its aliases.
    pub(crate) fn iter_golds(&self) -> impl Iterator<Item = &str> {
        self.gold.iter().flat_map(|gold| std::iter::once(gold).chain(&self.aliases)).map(String::as_str)
    }

    /// Builds the key that grades every answer to this question.
    pub(crate) fn build_answer_key(&self) -> AnswerKey {
        let key = AnswerKey::new(self.iter_golds(), self.kind, &self.options);
        match &self.planted {
            Some(planted) => key.with_planted(planted, &self.text, self.kind, &self.options),
            None => key,
        }
    }
}
