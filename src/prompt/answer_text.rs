//! Formatting of an answer as response text, in the style of the few-shot examples.

use crate::scoring::{Answer, Kind, Question};

/// Returns a response that only states `value` as the answer to `question`.
pub fn format_answer_statement(question: &Question, value: &str) -> String {
    format_final_sentence(question.kind, &format_answer(question, value))
}

/// Formats `value` for use in a sentence: `388`, `(B)`, `$\frac{1}{2}$` or `Cairo`.
pub fn format_answer(question: &Question, value: &str) -> String {
    match question.kind {
        Kind::Choice => {
            // Parse a label without `options`, so that it is not mapped to an earlier option with the same
            // text.
            let options =
                if Kind::infer_from_gold(value, false) == Kind::Choice { &[][..] } else { &question.options };
            Answer::parse(value, Kind::Choice, options)
                .map_or_else(|| value.to_owned(), |letter| format!("({letter})"))
        }
        Kind::Math => format!("${}$", value.trim_matches('$')),
        Kind::Number | Kind::Text => value.to_owned(),
    }
}

/// Returns the sentence that states `formatted_answer`, in the format of the few-shot examples.
pub fn format_final_sentence(kind: Kind, formatted_answer: &str) -> String {
    match kind {
        Kind::Math => format!("The answer is $\\boxed{{{}}}$.", formatted_answer.trim_matches('$')),
        Kind::Number | Kind::Choice | Kind::Text => format!("The answer is {formatted_answer}."),
    }
}
