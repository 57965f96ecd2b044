//! Loading of questions from a local file or a Hub dataset.
//!
//! Every file format is read into a `Table`. `ColumnMapping` assigns roles to its columns, and each row
//! becomes a `RawQuestion`. `AnswerFormat` is inferred from all rows and converts each one to a `Question`.

mod answer_format;
mod chat;
mod choices;
mod columns;
mod dataset_card;
mod delimited;
mod error;
mod filter;
mod gold;
mod hub_dataset;
mod ids;
mod in_memory;
mod json;
mod json_entries;
mod json_layout;
mod kind_inference;
mod limits;
mod line_counter;
mod markdown;
mod numbers;
mod options;
mod panic_guard;
mod parquet;
mod passage;
mod raw_question;
mod records;
mod samples;
mod selection;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod workbook;

pub use choices::Reading;
pub use error::DataError;
pub use filter::Filter;
pub use gold::CALCULATOR_ANNOTATION;
pub use in_memory::read_json_lines;
pub use numbers::DecimalMark;
pub use options::DataOptions;
pub use samples::load_sample_questions;
#[cfg(test)]
pub use samples::tests::check_arithmetic;

use self::answer_format::AnswerFormat;
use self::columns::ColumnMapping;
use self::hub_dataset::HubDatasetName;
use self::raw_question::RawQuestion;
use self::source::{DataSource, SourceName};
use self::table::Table;
use crate::hub::Hub;
use crate::scoring::{Kind, Question};
use crate::util::{Progress, quote_value};

/// The questions selected from one source.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// The file name without its directory, or `owner/name:config:split`.
    pub name: String,
    /// XXH3-128 of the source's bytes (of all its shards, in order), in hexadecimal.
    pub hash: String,
    pub questions: Vec<Question>,
    /// Messages about how the source was interpreted. They may quote the file's content.
    pub diagnostics: Vec<String>,
}

impl Dataset {
    fn from_table(
        name: String,
        hash: String,
        mut table: Table,
        options: &DataOptions,
    ) -> Result<Self, DataError> {
        if table.rows.is_empty() {
            return Err(DataError::invalid(name, "there are no questions; add one row per question"));
        }
        let mut diagnostics = std::mem::take(&mut table.diagnostics);
        let questions = build_questions(&table, options, &mut diagnostics)?;
        Ok(Self { name, hash, questions, diagnostics })
    }
}

/// False for the diagnostics that any valid dataset has: its column mapping, its kind and its filtered row count.
pub fn is_warning(diagnostic: &str) -> bool {
    !(diagnostic.starts_with("columns: ")
        || diagnostic.starts_with("answer kind: ")
        || diagnostic.ends_with(" rows match `filters`"))
}

/// Loads the file at `source` if it exists, and otherwise the Hub dataset `owner/name[:config[:split]]`.
pub fn load_dataset(
    source: &str,
    options: &DataOptions,
    hub: &Hub,
    progress: &dyn Progress,
) -> Result<Dataset, DataError> {
    options.validate()?;
    let dataset = match source::resolve_source(source)? {
        SourceName::File(source) => read_dataset(source, options)?,
        SourceName::Hub(name) => read_labelled_split(&name, options, hub, progress)?,
    };
    select_dataset_questions(dataset, options)
}

/// Applies `offset`, `limit` and `sample`, and reports missing gold answers among the remaining questions.
fn select_dataset_questions(mut dataset: Dataset, options: &DataOptions) -> Result<Dataset, DataError> {
    dataset.questions = selection::select_questions(dataset.questions, options)?;
    let missing_gold_count = dataset.questions.iter().filter(|question| question.gold.is_none()).count();
    if missing_gold_count > 0 {
        let question_count = dataset.questions.len();
        dataset
            .diagnostics
            .push(format!("{missing_gold_count} of {question_count} questions have no gold answer"));
    }
    Ok(dataset)
}

/// Reads the questions of `source` that pass `options.filters`.
fn read_dataset(source: DataSource, options: &DataOptions) -> Result<Dataset, DataError> {
    let (table, hash) = (source.read_table(options)?, source.compute_hash()?);
    Dataset::from_table(source.name, hash, table, options)
}

/// Reads the selected split of `name`. If that is the default split and has no gold answers, reads the first
/// alternative that has some instead.
fn read_labelled_split(
    name: &HubDatasetName,
    options: &DataOptions,
    hub: &Hub,
    progress: &dyn Progress,
) -> Result<Dataset, DataError> {
    let is_labelled = |dataset: &Dataset| dataset.questions.iter().any(|question| question.gold.is_some());
    let (split, alternatives) = name.list_splits(hub, progress)?;
    let mut dataset = read_dataset(split.download(hub, progress)?, options)?;
    if is_labelled(&dataset) {
        return Ok(dataset);
    }
    let unlabelled_name = quote_value(&split.name);
    for alternative in alternatives {
        let alternative_name = quote_value(&alternative.name);
        match alternative.download(hub, progress).and_then(|source| read_dataset(source, options)) {
            Ok(mut labelled) if is_labelled(&labelled) => {
                let note = format!("{unlabelled_name} has no gold answers, so {alternative_name} is used; name a split in `data` to override");
                labelled.diagnostics.insert(0, note);
                return Ok(labelled);
            }
            Ok(_) => {}
            // A retry would select another split, so a temporary failure must not be skipped.
            Err(error) if !error.kind().is_bad_input() => return Err(error),
            Err(error) => dataset.diagnostics.push(format!("{unlabelled_name} has no gold answers, and {alternative_name} cannot be used instead: {error}")),
        }
    }
    Ok(dataset)
}

/// Applies `offset`, `limit`, `sample` and `kind` to the built-in `questions`, and rejects all other options.
pub fn select_builtin_questions(
    questions: Vec<Question>,
    options: &DataOptions,
) -> Result<Vec<Question>, DataError> {
    options.validate()?;
    if let Some(parameter) = options.find_file_only_option() {
        return Err(DataError::Usage(format!(
            "`{parameter}` does not apply to the built-in questions; unset it, or set `data` to a file"
        )));
    }
    let questions = selection::select_questions(questions, options)?;
    let Some(kind) = options.kind else { return Ok(questions) };
    let answer_format = AnswerFormat::from_kind(kind);
    let convert_kind = |question: Question| {
        let id = question.id.clone();
        let location = format!("built-in question {id}");
        answer_format
            .build_question(id, RawQuestion::from(question))
            .map_err(|problem| DataError::invalid(location, problem))
    };
    questions.into_iter().map(convert_kind).collect()
}

/// Builds one question from user input, with the same rules as for a file of one row.
pub fn parse_single_question(
    text: &str,
    gold: Option<&str>,
    planted: Option<&str>,
    kind: Option<Kind>,
) -> Result<Question, DataError> {
    let mut raw_question = RawQuestion::from_text(text).map_err(DataError::Usage)?;
    raw_question.gold = gold.map(|gold| gold.trim().to_owned());
    raw_question.planted = planted.map(|planted| planted.trim().to_owned());
    let decimal_mark = DecimalMark::Point;
    let kind = kind.unwrap_or_else(|| kind_inference::infer_kind(&[&raw_question], Some(decimal_mark)).0);
    AnswerFormat::from_kind(kind).build_question("ask".into(), raw_question).map_err(DataError::Usage)
}

/// Converts the rows that pass `options.filters`. Ids and the answer format are derived from all rows, so
/// they are the same for every subset. An excluded row causes an error only if its id is invalid or it makes
/// the answer format ambiguous.
fn build_questions(
    table: &Table,
    options: &DataOptions,
    diagnostics: &mut Vec<String>,
) -> Result<Vec<Question>, DataError> {
    let columns = ColumnMapping::from_table(table, options)?;
    let mut raw_questions: Vec<_> =
        table.rows.iter().map(|row| RawQuestion::from_row(row, &columns)).collect();
    let mut valid_questions = Vec::from_iter(raw_questions.iter_mut().flatten());
    if columns.gold.is_some() || valid_questions.iter().any(|raw| raw.gold.is_some()) {
        gold::extract_gold_values(&mut valid_questions, diagnostics);
    } else {
        gold::derive_golds_from_solutions(&mut valid_questions);
    }
    diagnostics
        .push(columns.format_summary(table, raw_questions.iter().flatten().any(|raw| raw.gold.is_some())));
    let row_mask = filter::compute_row_mask(table, &options.filters, diagnostics)?;
    let ids = ids::assign_unique_ids(table, &columns, diagnostics)?;
    // Report invalid rows first, because they may be the reason that format inference fails.
    for ((row, raw), _) in
        table.rows.iter().zip(&raw_questions).zip(&row_mask).filter(|(_, is_kept)| **is_kept)
    {
        raw.as_ref().map_err(|problem| table.build_row_error(row.location, problem))?;
    }
    let answer_format = AnswerFormat::infer_from_rows(table, &raw_questions, options, diagnostics)?;
    let kept_rows =
        Vec::from_iter(table.rows.iter().zip(&row_mask).filter_map(|(row, is_kept)| is_kept.then_some(row)));
    diagnostics.extend(selection::check_limit_bias(&kept_rows, &columns.list_unused(table), options));
    let rows = table.rows.iter().zip(ids).zip(raw_questions).zip(row_mask);
    rows.filter_map(|(((row, id), raw), is_kept)| Some((row.location, id, raw.ok().filter(|_| is_kept)?)))
        .map(|(location, id, raw)| {
            answer_format.build_question(id, raw).map_err(|problem| table.build_row_error(location, problem))
        })
        .collect()
}
