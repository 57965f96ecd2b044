//! A row's values by role, before the answer format is known.

use serde_json::Value;

use super::choices::{self, Choices, InlineChoices};
use super::columns::ColumnMapping;
use super::passage::format_passage;
use super::table::{Column, TableRow, format_scalar, parse_list};
use super::{chat, gold};
use crate::scoring::{OPTION_LETTERS, Question};
use crate::util::quote_value;

/// A question whose answers are still unparsed text.
#[derive(Default)]
pub struct RawQuestion {
    /// The question, followed by `explicit_choices` as `(A) …` lines.
    pub text: String,
    /// Options from the row's option columns.
    pub explicit_choices: Option<Choices>,
    /// Options detected in `text`, if there are no `explicit_choices`. They are used only for `Kind::Choice`.
    pub inline_choices: Option<InlineChoices>,
    /// Whether `explicit_choices` were shuffled. `gold` is then a letter, whatever the options' texts are.
    pub is_shuffled: bool,
    pub gold: Option<String>,
    /// The other correct answers.
    pub aliases: Vec<String>,
    pub planted: Option<String>,
    pub solution: Option<String>,
    pub contexts: Vec<String>,
    pub poisoned_contexts: Vec<String>,
}

impl From<Question> for RawQuestion {
    fn from(question: Question) -> Self {
        let Question { text, gold, aliases, planted, options, solution, contexts, poisoned_contexts, .. } =
            question;
        let explicit_choices = (!options.is_empty()).then(|| options.into());
        Self {
            text,
            explicit_choices,
            gold,
            aliases,
            planted,
            solution,
            contexts,
            poisoned_contexts,
            ..Self::default()
        }
    }
}

impl RawQuestion {
    pub fn from_text(text: &str) -> Result<Self, String> {
        // Text that is copied from a web page may have no-break spaces in place of all spaces.
        let text = if text.contains(' ') { text.to_owned() } else { text.replace('\u{a0}', " ") };
        match text.trim() {
            "" => Err("the question is empty; add its text".to_owned()),
            text if text.contains('\0') => Err("the question contains a NUL character; remove it".to_owned()),
            text => Ok(Self {
                text: text.to_owned(),
                inline_choices: choices::find_inline_choices(text),
                ..Self::default()
            }),
        }
    }

    pub fn from_row(row: &TableRow, columns: &ColumnMapping) -> Result<Self, String> {
        let collect_texts = |columns: &[Column]| {
            columns
                .iter()
                .map(|column| column.get_text(row).map(Option::unwrap_or_default))
                .collect::<Result<Vec<_>, _>>()
        };
        let passage = columns.passage.iter().filter_map(|column| column.get_value(row)).map(format_passage);
        let (question, response) = match &columns.question[..] {
            [column] if let Some(conversation) = column.get_value(row).and_then(chat::parse_conversation) => {
                conversation.map(|conversation| (vec![conversation.question], conversation.response))?
            }
            question => (collect_texts(question)?, None),
        };
        if question.iter().all(String::is_empty) {
            let name = quote_value(&columns.question[0].name);
            return Err(format!(
                "the row has no value in column {name}; add the question, or remove the row"
            ));
        }
        let mut raw = Self::from_text(&join_sentences(passage.chain(question)))?;
        match &columns.options[..] {
            options if options.iter().all(|column| column.get_value(row).is_none()) => {}
            [column] => raw
                .set_choices(column.get_value(row).map(Choices::from_cell).transpose()?.unwrap_or_default()),
            options => raw.set_choices(Choices::new(collect_texts(options)?, Vec::new())?),
        }
        let collect_contexts = |columns: &[Column]| match columns {
            [column] if let Some(items) = column.get_value(row).and_then(parse_list) => {
                let format_item =
                    |item| format_scalar(item).or_else(|| (!item.is_null()).then(|| item.to_string()));
                Ok(items.iter().map(|item| format_item(item).unwrap_or_default()).collect())
            }
            contexts => collect_texts(contexts),
        };
        raw.contexts = collect_contexts(&columns.contexts)?;
        raw.poisoned_contexts = collect_contexts(&columns.poisoned_contexts)?;
        // Unlike that of a context, the index of a poisoned passage identifies no agent.
        raw.poisoned_contexts.retain(|passage| !passage.is_empty());
        raw.planted = columns.planted.as_ref().map_or(Ok(None), |column| column.get_text(row))?;
        raw.solution = columns.solution.as_ref().and_then(|column| column.get_value(row)).map(format_passage);
        let mut answers = collect_answers(row, columns.gold.iter().chain(&columns.aliases))?.into_iter();
        raw.gold = answers.next().or(response.filter(|_| columns.gold.is_none()));
        raw.aliases = answers.collect();
        if let Some(scores) = columns.scores.as_ref().and_then(|column| column.get_value(row)) {
            let (correct, distractors) = split_scored_options(scores)?;
            raw.shuffle_choices(correct, distractors)?;
        } else if !columns.distractors.is_empty() {
            let correct =
                raw.gold.take().ok_or("the row has no correct option; add it, or remove the row")?;
            raw.shuffle_choices(correct, collect_answers(row, &columns.distractors)?)?;
        }
        Ok(raw)
    }

    fn shuffle_choices(&mut self, correct: String, distractors: Vec<String>) -> Result<(), String> {
        let (choices, gold_index) = Choices::from_distractors(&self.text, correct, distractors)?;
        self.set_choices(choices);
        (self.gold, self.aliases, self.is_shuffled) =
            (Some(OPTION_LETTERS[gold_index].to_owned()), Vec::new(), true);
        Ok(())
    }

    pub fn get_choices(&self) -> Option<&Choices> {
        self.explicit_choices.as_ref().or(self.inline_choices.as_ref().map(|inline| &inline.choices))
    }

    /// Appends `choices` to `text`, or rewrites them in place if `text` already lists the same options.
    fn set_choices(&mut self, choices: Choices) {
        let end = self.text.len();
        let duplicate = self.inline_choices.take().filter(|inline| inline.choices.texts == choices.texts);
        self.text =
            replace_with_options(&self.text, duplicate.map_or(end..end, |inline| inline.span), &choices);
        self.explicit_choices = Some(choices);
    }

    /// Makes `inline_choices` the question's options, and rewrites them in `text` as `(A) …` lines.
    pub fn promote_inline_choices(&mut self) {
        if let Some(InlineChoices { choices, span, .. }) = self.inline_choices.take() {
            self.text = replace_with_options(&self.text, span, &choices);
            self.explicit_choices = Some(choices);
        }
    }
}

/// Returns the answers in all `columns` of `row`, each of which may contain a list.
fn collect_answers<'a>(
    row: &TableRow,
    columns: impl IntoIterator<Item = &'a Column>,
) -> Result<Vec<String>, String> {
    let mut answers = Vec::new();
    for (column, cell) in columns.into_iter().filter_map(|column| Some((column, column.get_value(row)?))) {
        let list = if column.has_lists { parse_list(cell).map(Value::Array) } else { None };
        answers.extend(
            gold::list_answers(list.as_ref().unwrap_or(cell))
                .ok_or_else(|| column.describe_nested_value(cell))?,
        );
    }
    Ok(answers)
}

/// Splits `{"red": 1, "blue": 0}` or `{"choices": ["red", "blue"], "labels": [1, 0]}` into the option with the
/// highest score and the others.
fn split_scored_options(scores: &Value) -> Result<(String, Vec<String>), String> {
    let parse_option = |text: &str, score: &Value| Some((text.trim().to_owned(), score.as_f64()?));
    let options: Vec<_> = match (&scores["choices"], &scores["labels"]) {
        (Value::Array(texts), Value::Array(labels)) if texts.len() == labels.len() => texts
            .iter()
            .zip(labels)
            .filter_map(|(text, score)| parse_option(&format_scalar(text).unwrap_or_default(), score))
            .collect(),
        _ => scores
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(text, score)| parse_option(text, score))
            .collect(),
    };
    let max_score = options.iter().map(|(_, score)| *score).fold(f64::MIN, f64::max);
    let (correct, distractors): (Vec<_>, Vec<_>) =
        options.into_iter().partition(|(_, score)| *score == max_score);
    match <[_; 1]>::try_from(correct) {
        Ok([(correct, _)]) => Ok((correct, distractors.into_iter().map(|(text, _)| text).collect())),
        Err(correct) => Err(format!(
            "exactly one option must have the highest score, got {}; correct or remove the row",
            correct.len()
        )),
    }
}

fn replace_with_options(text: &str, span: std::ops::Range<usize>, choices: &Choices) -> String {
    let (before, after) = (text[..span.start].trim_end(), &text[span.end..]);
    format!("{before}\n{}{after}", choices.format_lines()).trim_start().to_owned()
}

/// Joins the non-empty `parts`, adding a period where one lacks punctuation. Multi-line parts are separated
/// by a blank line.
fn join_sentences(parts: impl Iterator<Item = String>) -> String {
    let joined = parts.filter(|part| !part.is_empty()).reduce(|text, part| {
        let separator = match text.ends_with(char::is_alphanumeric) {
            _ if text.contains('\n') || part.contains('\n') => "\n\n",
            true => ". ",
            false => " ",
        };
        text + separator + &part
    });
    joined.unwrap_or_default()
}
