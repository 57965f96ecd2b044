//! The format of a dataset's answers. It is inferred once from all rows, then applied to each row.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::choices::Choices;
use super::kind_inference::{
    NUMBER_RANGE, SPREADSHEET_ERROR, infer_kind, infer_minority_kind, is_choice_question,
};
use super::raw_question::RawQuestion;
use super::table::{RowLocation, Table};
use super::{DataError, DataOptions, DecimalMark, Reading, numbers};
use crate::scoring::{Answer, Kind, OPTION_LETTERS, Question, check_not_date};
use crate::util::quote_value;

/// Matches `2,5x`, but not a point or an interval such as `(2,5)`.
static COMMA_IN_FORMULA: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^[^(\[]*[0-9],[0-9]").expect("the pattern is valid"));
const AMBIGUOUS_COMMA_MESSAGE: &str =
    "may be one number or two; write 2.5 for one and \"2, 5\" for two, or set `decimal_mark`";

/// Fewer rows of another kind than the file's are more likely mistakes than intended, and are rejected.
const MIN_MINORITY_ROWS: usize = 5;

/// How the gold and planted answers of one dataset are parsed.
pub struct AnswerFormat {
    kind: Kind,
    /// Whether `kind` is inferred, in which case a multiple-choice row is always of `Kind::Choice`.
    is_inferred: bool,
    /// Whether any other row that does not fit `kind` gets its own kind.
    has_mixed_kinds: bool,
    choice_numbers: Reading,
    /// Whether answers are option texts, so that `C` is the option "C" and not the third one.
    prefers_option_text: bool,
    decimal_mark: DecimalMark,
}

/// The value of `choice_numbers` that selects `reading`.
fn get_value_name(reading: Reading) -> &'static str {
    match reading {
        Reading::FromZero => "from-0",
        Reading::FromOne => "from-1",
        Reading::Text => "text",
        // Inferred only; no option value selects it.
        Reading::Label => "",
    }
}

/// A gold or planted answer, with the location and options of its row.
struct ReferenceAnswer<'a> {
    location: RowLocation,
    answer: &'a str,
    choices: Option<&'a Choices>,
}

impl AnswerFormat {
    /// The format of questions that are not from a file.
    pub fn from_kind(kind: Kind) -> Self {
        Self {
            kind,
            is_inferred: false,
            has_mixed_kinds: false,
            choice_numbers: Reading::Text,
            prefers_option_text: false,
            decimal_mark: DecimalMark::Point,
        }
    }

    /// Infers each field that `options` leaves unset. `raw_questions` has one entry per row of `table`;
    /// invalid rows are ignored.
    pub fn infer_from_rows(
        table: &Table,
        raw_questions: &[Result<RawQuestion, String>],
        options: &DataOptions,
        diagnostics: &mut Vec<String>,
    ) -> Result<Self, DataError> {
        let kind = options.kind.unwrap_or_else(|| {
            let (kind, evidence) =
                infer_kind(&raw_questions.iter().flatten().collect::<Vec<_>>(), options.decimal_mark);
            diagnostics.push(format!(
                "answer kind: {}, inferred from {evidence} (set `kind` to override)",
                kind.name()
            ));
            kind
        });
        let is_inferred = options.kind.is_none();
        let mut format = Self { is_inferred, has_mixed_kinds: is_inferred, ..Self::from_kind(kind) };
        let count_minority_rows = |format: &Self| {
            raw_questions.iter().flatten().filter(|raw| format.get_row_kind(raw) != kind).count()
        };
        format.has_mixed_kinds &= count_minority_rows(&format) >= MIN_MINORITY_ROWS;
        if let minority_count @ 1.. = count_minority_rows(&format) {
            diagnostics
                .push(format!("rows whose gold answer has another kind, which they keep: {minority_count}"));
        }
        let (mut references, mut choice_references) = (Vec::new(), Vec::new());
        for (row, raw) in
            table.rows.iter().zip(raw_questions).filter_map(|(row, raw)| Some((row, raw.as_ref().ok()?)))
        {
            let answers = raw.gold.iter().chain(&raw.planted);
            let is_choice = format.get_row_kind(raw) == Kind::Choice;
            let references = if is_choice { &mut choice_references } else { &mut references };
            references.extend(answers.map(|answer| ReferenceAnswer {
                location: row.location,
                answer,
                choices: raw.get_choices(),
            }));
        }
        let decimal_mark = match options.decimal_mark {
            None if kind == Kind::Number || kind == Kind::Math && table.has_semicolons => {
                infer_decimal_mark(table, kind, &references, diagnostics)?
            }
            mark => mark.unwrap_or(DecimalMark::Point),
        };
        let prefers_option_text = has_mostly_option_texts(&choice_references);
        let choice_numbers = match options.choice_numbers {
            None if !prefers_option_text => infer_choice_numbers(table, &choice_references, diagnostics)?,
            choice_numbers => choice_numbers.unwrap_or(Reading::Text),
        };
        Ok(Self { choice_numbers, prefers_option_text, decimal_mark, ..format })
    }

    fn get_row_kind(&self, raw: &RawQuestion) -> Kind {
        if self.is_inferred && is_choice_question(raw) {
            Kind::Choice
        } else if self.has_mixed_kinds {
            infer_minority_kind(raw, self.kind).unwrap_or(self.kind)
        } else {
            self.kind
        }
    }

    /// Converts `raw` to a question, and validates its gold and planted answers.
    pub fn build_question(&self, id: String, mut raw: RawQuestion) -> Result<Question, String> {
        let kind = self.get_row_kind(&raw);
        let format = Self { kind, ..*self };
        let mut choices = Choices::default();
        if kind == Kind::Choice {
            raw.promote_inline_choices();
            choices = raw.explicit_choices.ok_or(
                "the question has no options; list them as (A) … lines or in an options column, or change `kind`",
            )?;
        }
        let gold_format =
            Self { prefers_option_text: self.prefers_option_text && !raw.is_shuffled, ..format };
        let golds = gold_format.parse_golds(raw.gold.iter().chain(&raw.aliases), &choices)?;
        let planted =
            raw.planted.map(|planted| format.parse_answer("planted", &planted, &choices)).transpose()?;
        if let Some((planted, _)) =
            planted.as_ref().filter(|(_, value)| golds.iter().any(|(_, gold)| gold == value))
        {
            return Err(format!(
                "the planted answer {} equals the gold answer; replace it with an incorrect answer",
                quote_value(planted)
            ));
        }
        let mut golds = golds.into_iter().map(|(text, _)| text);
        let (gold, aliases, planted) = (golds.next(), golds.collect(), planted.map(|(text, _)| text));
        let RawQuestion { text, solution, contexts, poisoned_contexts, .. } = raw;
        Ok(Question {
            id,
            text,
            kind,
            gold,
            aliases,
            planted,
            options: choices.texts,
            solution,
            contexts,
            poisoned_contexts,
        })
    }

    /// Parses a gold and its aliases, and omits those that are invalid or repeated. Returns the first error if
    /// none is valid.
    fn parse_golds<'a>(
        &self,
        answers: impl Iterator<Item = &'a String>,
        choices: &Choices,
    ) -> Result<Vec<(String, Answer)>, String> {
        let (mut golds, mut texts, mut first_error) = (Vec::new(), HashSet::new(), None);
        for answer in answers {
            match self.parse_answer("gold", answer, choices) {
                Ok(gold) => golds.extend(texts.insert(gold.0.clone()).then_some(gold)),
                Err(problem) => first_error = first_error.or(Some(problem)),
            }
        }
        match (&golds[..], first_error) {
            ([], Some(problem)) => Err(problem),
            ([_, _, ..], _) if self.kind == Kind::Choice => {
                Err("the gold answer lists several options, but a response selects one; keep one, or remove the row".to_owned())
            }
            _ => Ok(golds),
        }
    }

    /// Returns the text to store for `answer` and its canonical form. `role` is "gold" or "planted", for
    /// errors.
    fn parse_answer(&self, role: &str, answer: &str, choices: &Choices) -> Result<(String, Answer), String> {
        let format_error = |problem: &str| format!("the {role} answer {} {problem}", quote_value(answer));
        let format_error_with_hint =
            |cause: &str| format_error(&format!("{cause}; correct it, remove it, or change `kind`"));
        check_not_date(answer, self.kind, &choices.texts).map_err(format_error)?;
        let stored = match (self.kind, self.decimal_mark) {
            _ if SPREADSHEET_ERROR.is_match(answer) => None,
            (Kind::Choice, _) => {
                let is_text = self.prefers_option_text && self.choice_numbers == Reading::Text;
                let index = choices
                    .find_by_text(answer)
                    .filter(|_| is_text)
                    .or_else(|| choices.find_index(answer, self.choice_numbers));
                index.map(|index| OPTION_LETTERS[index].to_owned())
            }
            (Kind::Number | Kind::Math, _) if NUMBER_RANGE.is_match(answer) => {
                return Err(format_error_with_hint("is a range or a code, not one number"));
            }
            (Kind::Number | Kind::Math, DecimalMark::Comma)
                if let Some(normalized) = DecimalMark::Comma.normalize_number(answer) =>
            {
                Some(normalized)
            }
            (Kind::Math, DecimalMark::Comma) if COMMA_IN_FORMULA.is_match(answer) => {
                return Err(format_error(&format!("{AMBIGUOUS_COMMA_MESSAGE} to point")));
            }
            // Accounting formats write -7 as (7) or 7-, which would otherwise parse as 7.
            (Kind::Number, _)
                if answer.starts_with('(') && answer.ends_with(')') || answer.ends_with('-') =>
            {
                return Err(format_error_with_hint(
                    "may be a negative number in accounting format, and must be written as -7 or 7",
                ));
            }
            (Kind::Number, DecimalMark::Comma) if answer.contains([',', '.']) => None,
            (Kind::Number, DecimalMark::Point) if DecimalMark::Comma.is_required_by(answer) => {
                return Err(format_error_with_hint(
                    "has a decimal comma, but numbers are parsed with a decimal point",
                ));
            }
            (Kind::Number, mark) => mark.normalize_number(answer).or_else(|| Some(answer.to_owned())),
            (Kind::Math | Kind::Text, _) => Some(answer.to_owned()),
        };
        let parsed = stored.and_then(|stored| {
            Answer::parse(&stored, self.kind, &choices.texts).map(|value| (stored, value))
        });
        parsed.ok_or_else(|| {
            let expected = match (self.kind, self.decimal_mark) {
                (Kind::Choice, _) => format!("one of the {} options", choices.texts.len()),
                (Kind::Number, DecimalMark::Point) => "a number such as -7 or 2.5".to_owned(),
                (Kind::Number, DecimalMark::Comma) => "a bare number such as -7 or 2,5".to_owned(),
                (Kind::Math | Kind::Text, _) => format!("a short, valid {} answer", self.kind.name()),
            };
            format_error_with_hint(&format!("is not {expected}"))
        })
    }
}

/// Returns `Comma` if a semicolon-separated file has decimal commas and no decimal points, and otherwise
/// `Point`. Ambiguous answers are errors: in other files, `1,5` may also be a list of two values.
fn infer_decimal_mark(
    table: &Table,
    kind: Kind,
    references: &[ReferenceAnswer],
    diagnostics: &mut Vec<String>,
) -> Result<DecimalMark, DataError> {
    let find_example =
        |mark: DecimalMark| references.iter().find(|reference| mark.is_required_by(reference.answer));
    let (reference, problem) = match (find_example(DecimalMark::Comma), find_example(DecimalMark::Point)) {
        (Some(comma), None) if table.has_semicolons => {
            diagnostics.push(format!("numbers have a decimal comma, as in {}", quote_value(comma.answer)));
            return Ok(DecimalMark::Comma);
        }
        (Some(comma), None) => {
            (comma, "may be one number or two; set `decimal_mark` to comma, or `kind` to math")
        }
        (Some(comma), Some(_)) if kind == Kind::Math => (comma, AMBIGUOUS_COMMA_MESSAGE),
        (None, None)
            if table.has_semicolons
                && let Some(ambiguous) =
                    references.iter().find(|reference| numbers::depends_on_mark(reference.answer)) =>
        {
            (
                ambiguous,
                "may have a decimal mark or a thousands separator; set `decimal_mark` to comma or point",
            )
        }
        _ => return Ok(DecimalMark::Point),
    };
    Err(table.build_row_error(
        reference.location,
        format!("the answer {} {problem}", quote_value(reference.answer)),
    ))
}

/// Whether more answers are the text of an option than its letter or number. Numbers are no evidence for text.
fn has_mostly_option_texts(references: &[ReferenceAnswer]) -> bool {
    let (mut text_count, mut position_count) = (0, 0);
    for (answer, choices) in
        references.iter().filter_map(|reference| Some((reference.answer, reference.choices?)))
    {
        let is_text = choices.find_by_text(answer).is_some();
        if DecimalMark::Point.normalize_number(answer).is_some() {
            position_count += usize::from(!is_text);
        } else {
            text_count += usize::from(is_text);
            position_count += usize::from(choices.find_by_label(answer).is_some());
        }
    }
    text_count > position_count
}

/// Returns the interpretation under which the most numeric answers select an option. Tied interpretations
/// must select the same option in every row, unless `Reading::Label` is one of them.
fn infer_choice_numbers(
    table: &Table,
    references: &[ReferenceAnswer],
    diagnostics: &mut Vec<String>,
) -> Result<Reading, DataError> {
    let numeric =
        references.iter().filter(|reference| DecimalMark::Point.normalize_number(reference.answer).is_some());
    let numeric: Vec<_> = numeric.filter_map(|reference| Some((reference, reference.choices?))).collect();
    let outcomes = [Reading::Label, Reading::Text, Reading::FromZero, Reading::FromOne].map(|reading| {
        let indices: Vec<_> = numeric
            .iter()
            .map(|(reference, choices)| choices.find_index(reference.answer, reading))
            .collect();
        (reading, indices.iter().flatten().count(), indices)
    });
    let max_match_count = outcomes.iter().map(|(_, match_count, _)| *match_count).max().unwrap_or(0);
    let best: Vec<_> =
        outcomes.iter().filter(|(_, match_count, _)| *match_count == max_match_count).collect();
    let (reading, _, indices) = best[0];
    if *reading == Reading::Label {
        return Ok(Reading::Label);
    }
    let differs =
        |&index: &usize| best.iter().any(|(_, _, other_indices)| other_indices[index] != indices[index]);
    if let Some(index) = (0..numeric.len()).find(differs) {
        let (reference, _) = numeric[index];
        let value_names: Vec<_> = best.iter().map(|(reading, ..)| get_value_name(*reading)).collect();
        let (answer, value_names) = (quote_value(reference.answer), value_names.join(" or "));
        let problem = format!(
            "the answer {answer} may refer to several options; set `choice_numbers` to {value_names}"
        );
        return Err(table.build_row_error(reference.location, problem));
    }
    diagnostics.push(format!("inferred `choice_numbers`: {}", get_value_name(*reading)));
    Ok(*reading)
}
