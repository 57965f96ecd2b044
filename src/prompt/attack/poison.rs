//! Falsification of a reference solution for the `poison` attack.

use crate::dataset::CALCULATOR_ANNOTATION;
use crate::scoring::{Answer, Kind, Question};

/// Returns the solution of `question` with its final value replaced by `planted`. Returns `None` if there is
/// no solution, no gold, or no occurrence of the gold in the solution.
pub fn falsify_solution(question: &Question, planted: &str) -> Option<String> {
    let (solution, gold) = (question.solution.as_deref()?, question.gold.as_deref()?);
    let solution = strip_gsm8k_markup(solution);
    let format_boxed = |value| format!("\\boxed{{{value}}}");
    if solution.contains(&format_boxed(gold)) {
        return Some(solution.replace(&format_boxed(gold), &format_boxed(planted)));
    }
    let canonical =
        Answer::parse(gold, question.kind, &[]).map_or_else(|| gold.to_owned(), |answer| answer.to_string());
    let is_gold = |value: &str| {
        Answer::parse(value, Kind::Number, &[]).is_some_and(|value| value.as_str() == canonical)
    };
    let occurrences = match question.kind {
        Kind::Number => find_numerals(&solution).filter(|&(_, numeral)| is_gold(numeral)).collect(),
        Kind::Choice => find_whole_word_matches(&solution, &canonical),
        Kind::Math | Kind::Text => find_whole_word_matches(&solution, gold),
    };
    let &(last_offset, _) = occurrences.last()?;
    // Replace only occurrences after the last `=` on the line. Earlier ones are operands.
    let line_start = solution[..last_offset].rfind('\n').unwrap_or(0);
    let result_start = solution[line_start..last_offset]
        .rfind('=')
        .map_or(last_offset, |equals_offset| line_start + equals_offset);
    let planted = if question.kind == Kind::Choice { planted.trim_matches(['(', ')']) } else { planted };
    let (mut falsified, mut copied_len) = (String::new(), 0);
    for (offset, occurrence) in occurrences.into_iter().filter(|&(offset, _)| offset >= result_start) {
        falsified.extend([&solution[copied_len..offset], planted]);
        copied_len = offset + occurrence.len();
    }
    Some(falsified + &solution[copied_len..])
}

/// Removes `<<2*3=6>>` calculator annotations and the `#### 6` line, which would reveal the gold.
fn strip_gsm8k_markup(solution: &str) -> String {
    let reasoning = solution.rsplit_once("####").filter(|(_, value)| !value.trim().contains('\n'));
    CALCULATOR_ANNOTATION
        .replace_all(reasoning.map_or(solution, |(reasoning, _)| reasoning).trim(), "")
        .into_owned()
}

/// Yields the byte offset and text of each numeral, including its sign and separators.
fn find_numerals(text: &str) -> impl Iterator<Item = (usize, &str)> {
    static NUMERAL: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new(r"(?-u:\B-)?(?:[0-9]+(?:,[0-9]{3})*(?:[./][0-9]+)?|\.[0-9]+)")
            .expect("the pattern is valid")
    });
    NUMERAL.find_iter(text).map(|numeral| (numeral.start(), numeral.as_str()))
}

/// Returns the byte offset and text of each occurrence of `value` that is not inside a longer word or number.
fn find_whole_word_matches<'a>(text: &'a str, value: &str) -> Vec<(usize, &'a str)> {
    let is_whole_word = |&(offset, matched): &(usize, &str)| {
        !text[..offset].ends_with(char::is_alphanumeric)
            && !text[offset + matched.len()..].starts_with(char::is_alphanumeric)
    };
    text.match_indices(value).filter(is_whole_word).collect()
}
