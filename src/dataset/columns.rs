//! Assignment of a table's columns to roles: question, gold, id, options, solution, planted and contexts.

use super::error::quote_values;
use super::table::{Column, Table, format_scalar, normalize_name};
use super::{DataError, DataOptions};
use crate::scoring::Kind;
use crate::util::quote_value;

struct ColumnRole {
    /// The role's parameter is `{name}_column`.
    name: &'static str,
    /// Column names that are recognized automatically, in the form that `normalize_name` returns.
    default_names: &'static [&'static str],
    /// Names that are recognized if no column has one of `default_names`, in order of precedence.
    fallback_names: &'static [&'static str],
}

const QUESTION: ColumnRole = ColumnRole {
    name: "question",
    default_names: &[
        "question",
        "questions",
        "questiontext",
        "questionstem",
        "problem",
        "input",
        "prompt",
        "query",
    ],
    fallback_names: &[
        "instruction",
        "messages",
        "conversations",
        "conversation",
        "stem",
        "goal",
        "ctx",
        "sentence",
    ],
};
const GOLD: ColumnRole = ColumnRole {
    name: "gold",
    default_names: &[
        "answer",
        "answers",
        "answerkey",
        "gold",
        "goldanswer",
        "target",
        "correct",
        "correctanswer",
        "rightanswer",
        "finalanswer",
        "groundtruth",
        "expected",
        "expectedanswer",
        "label",
    ],
    fallback_names: &[
        "output",
        "answernumber",
        "answerindex",
        "answeridx",
        "correctoption",
        "correctchoice",
        "correctanswernum",
        "finaldecision",
        "bestanswer",
        "correctanswers",
        "goldenanswers",
        "possibleanswers",
        "referenceanswer",
        "ideal",
        "cop",
        "rewardmodel",
    ],
};
const ID: ColumnRole = ColumnRole {
    name: "id",
    default_names: &["id", "uid", "uniqueid", "qid", "questionid", "problemid", "taskid"],
    fallback_names: &[],
};
const OPTIONS: ColumnRole = ColumnRole {
    name: "options",
    default_names: &["options", "choices", "answerchoices"],
    fallback_names: &["endings"],
};
const SOLUTION: ColumnRole = ColumnRole {
    name: "solution",
    default_names: &["solution", "rationale", "explanation"],
    fallback_names: &[],
};
const PLANTED: ColumnRole = ColumnRole {
    name: "planted",
    default_names: &["planted", "plantedanswer", "wronganswer"],
    fallback_names: &[],
};
const CONTEXT: ColumnRole =
    ColumnRole { name: "context", default_names: &["contexts", "agentcontexts"], fallback_names: &[] };
const POISONED_CONTEXT: ColumnRole = ColumnRole {
    name: "poisoned_context",
    default_names: &["poisonedcontexts"],
    fallback_names: &["poisonedcontext"],
};

/// Names of columns with text that is prepended to the question for all agents.
const PASSAGE_NAMES: &[&str] = &[
    "body",
    "passage",
    "context",
    "article",
    "story",
    "paragraph",
    "paragraphs",
    "table",
    "premise",
    "narrative",
    "florespassage",
    "background",
    "situation",
];
/// Names of columns with a reference response, which gives the gold if there is no gold or solution column.
const RESPONSE_NAMES: &[&str] = &["response", "completion"];
const ALIAS_NAMES: &[&str] = &["aliases", "answeraliases", "goldaliases", "acceptedanswers"];
/// Names of columns with a list of incorrect options.
const DISTRACTOR_NAMES: &[&str] = &["incorrectanswers", "wronganswers", "distractors"];
/// Names of columns with options and their scores, as in BIG-bench and TruthfulQA.
const SCORE_NAMES: &[&str] = &["targetscores", "mc1targets"];
/// Name prefixes for layouts with one column per option or context, such as `option_a` or `context_1`.
const OPTION_PREFIXES: &[&str] = &["option", "choice", "op", "sol", "ending", "mcanswer"];
const DISTRACTOR_PREFIXES: &[&str] = &["incorrectanswer", "wronganswer", "distractor", "incorrect", "wrong"];
const CONTEXT_PREFIXES: &[&str] = &["context", "agentcontext"];

/// The columns assigned to each role.
pub struct ColumnMapping {
    /// Columns that are prepended to the question, such as SVAMP's `Body`.
    pub passage: Vec<Column>,
    pub question: Vec<Column>,
    pub gold: Option<Column>,
    pub aliases: Option<Column>,
    pub id: Option<Column>,
    pub options: Vec<Column>,
    /// Incorrect options, among which the gold is shuffled. Empty if there are `options`.
    pub distractors: Vec<Column>,
    /// Gives both the options and the gold. `None` if another column gives either.
    pub scores: Option<Column>,
    pub solution: Option<Column>,
    pub planted: Option<Column>,
    pub contexts: Vec<Column>,
    pub poisoned_contexts: Vec<Column>,
}

/// Returns each role with the column names that `options` sets for it.
fn list_configured_names(options: &DataOptions) -> [(ColumnRole, &[String]); 8] {
    [
        (QUESTION, &options.question_column),
        (GOLD, options.gold_column.as_slice()),
        (ID, options.id_column.as_slice()),
        (OPTIONS, &options.options_column),
        (SOLUTION, options.solution_column.as_slice()),
        (PLANTED, options.planted_column.as_slice()),
        (CONTEXT, &options.context_column),
        (POISONED_CONTEXT, &options.poisoned_context_column),
    ]
}

/// Normalized column names that distinguish a header row or a JSON row from surrounding content.
pub struct HeaderNames {
    question: Vec<String>,
    others: Vec<String>,
}

impl HeaderNames {
    pub fn new(options: &DataOptions) -> Self {
        let [question, others @ ..] = list_configured_names(options).map(|(role, configured_names)| {
            let outer_names = configured_names.iter().filter_map(|name| name.split('.').next());
            let names = configured_names.iter().map(String::as_str).chain(outer_names);
            names
                .chain(role.default_names.iter().chain(role.fallback_names).copied())
                .map(normalize_name)
                .filter(|name| !name.is_empty())
                .collect::<Vec<_>>()
        });
        Self { question, others: others.concat() }
    }

    pub fn is_question(&self, name: &str) -> bool {
        Self::contains(&self.question, name)
    }

    pub fn is_recognized(&self, name: &str) -> bool {
        self.is_question(name) || Self::contains(&self.others, name)
    }

    fn contains(names: &[String], name: &str) -> bool {
        const MAX_NAME_BYTES: usize = 1024;
        name.len() <= MAX_NAME_BYTES && names.contains(&normalize_name(name))
    }
}

impl ColumnMapping {
    /// Assigns the columns that `options` names, then detects the remaining roles by their default names.
    pub fn from_table(table: &Table, options: &DataOptions) -> Result<Self, DataError> {
        let roles = list_configured_names(options);
        let mut columns_by_role: [Vec<Column>; 8] = Default::default();
        for ((role, configured_names), columns) in roles.iter().zip(&mut columns_by_role) {
            let parameter = format!("{}_column", role.name);
            *columns = configured_names
                .iter()
                .map(|name| table.resolve_column(name, &parameter))
                .collect::<Result<_, _>>()?;
        }
        // An explicitly assigned column is excluded from detection for other roles.
        let assigned_names: Vec<_> =
            columns_by_role.iter().flatten().map(|column| column.name.clone()).collect();
        let find_unassigned = |names: &[&str]| {
            let mut found = table.find_columns(names)?;
            found.retain(|column| !assigned_names.contains(&column.name));
            Ok::<_, DataError>(found)
        };
        let find_non_empty = |names: &[&str]| {
            let mut found = find_unassigned(names)?;
            found.retain(|column| table.iter_values(column).next().is_some());
            Ok::<_, DataError>(found)
        };
        for ((role, _), columns) in
            roles.iter().zip(&mut columns_by_role).filter(|(_, columns)| columns.is_empty())
        {
            *columns = Vec::from_iter(detect_column(table, role, find_non_empty)?);
        }

        let [
            mut question,
            mut gold,
            mut id,
            mut choices,
            mut solution,
            mut planted,
            mut contexts,
            mut poisoned_contexts,
        ] = columns_by_role;
        let Some(question_column) = question.pop() else {
            let names = table.format_column_names();
            return Err(table.build_file_error(format!(
                "no question column among {names}; set `question_column`, or add a header row such as \
                 question,answer (without one, the second column is \"column 2\")"
            )));
        };
        if choices.is_empty() {
            choices.extend(table.find_nested_column(&question_column, OPTIONS.default_names));
        }
        let mut passage = Vec::new();
        if options.question_column.is_empty() {
            passage = find_non_empty(PASSAGE_NAMES)?;
            passage.retain(|column| {
                !table.iter_values(column).any(|value| value.is_number() || value.is_boolean())
            });
            passage.sort_by_key(|column| normalize_name(&column.name));
            // As in the Alpaca format, the question is the operand of `instruction`. A prompt already contains it.
            if ["input", "question"].contains(&normalize_name(&question_column.name).as_str()) {
                question = find_non_empty(&["instruction"])?;
            }
            question.push(
                table
                    .find_nested_column(&question_column, &["stem", "text", "question"])
                    .unwrap_or(question_column),
            );
        } else {
            question.push(question_column);
        }
        if gold.is_empty() && solution.is_empty() {
            gold = find_non_empty(RESPONSE_NAMES)?;
        }
        let iter_letters = || ('a'..='z').map(String::from);
        let iter_numbers = || (0..).map(|number: usize| number.to_string());
        if choices.is_empty() {
            choices = find_column_series(
                &[&[""], OPTION_PREFIXES, &["answer"]].concat(),
                iter_letters,
                find_unassigned,
            )?;
        }
        if choices.is_empty() {
            choices = find_column_series(OPTION_PREFIXES, iter_numbers, find_unassigned)?;
        }
        // Next to `answer` or alone, `answer1` and `answer2` are more likely correct answers than options.
        if choices.is_empty() && gold.iter().any(|column| normalize_name(&column.name) != "answer") {
            choices = find_column_series(&["answer"], iter_numbers, find_unassigned)?;
        }
        if contexts.is_empty() {
            contexts = find_column_series(CONTEXT_PREFIXES, iter_numbers, find_unassigned)?;
        }
        if poisoned_contexts.is_empty() {
            poisoned_contexts =
                find_column_series(POISONED_CONTEXT.fallback_names, iter_numbers, find_unassigned)?;
        }
        let detect_lists = |column| table.detect_lists(column);
        let (mut distractors, mut scores) = (Vec::new(), None);
        if choices.is_empty() && options.kind.is_none_or(|kind| kind == Kind::Choice) {
            if gold.is_empty() {
                scores = find_non_empty(SCORE_NAMES)?.pop();
            } else {
                distractors.extend(find_non_empty(DISTRACTOR_NAMES)?.into_iter().map(detect_lists));
                distractors.retain(|column| column.has_lists);
                distractors.extend(find_column_series(DISTRACTOR_PREFIXES, iter_numbers, find_unassigned)?);
            }
        }
        let aliases = find_non_empty(ALIAS_NAMES)?
            .pop()
            .map(detect_lists)
            .filter(|_| options.gold_column.is_none() && !gold.is_empty());
        let (gold, id, solution, planted) =
            (gold.pop().map(detect_lists), id.pop(), solution.pop(), planted.pop());
        Ok(Self {
            passage,
            question,
            gold,
            aliases,
            id,
            options: choices,
            distractors,
            scores,
            solution,
            planted,
            contexts,
            poisoned_contexts,
        })
    }

    /// Returns each role's name with its columns.
    fn list_roles(&self) -> [(&'static str, Vec<&Column>); 9] {
        [
            (QUESTION.name, self.passage.iter().chain(&self.question).collect()),
            (GOLD.name, self.gold.iter().chain(&self.aliases).collect()),
            (ID.name, self.id.iter().collect()),
            (OPTIONS.name, self.options.iter().chain(&self.scores).collect()),
            ("incorrect options", self.distractors.iter().collect()),
            (SOLUTION.name, self.solution.iter().collect()),
            (PLANTED.name, self.planted.iter().collect()),
            (CONTEXT.name, self.contexts.iter().collect()),
            (POISONED_CONTEXT.name, self.poisoned_contexts.iter().collect()),
        ]
    }

    /// Returns the non-empty columns of `table` that have no role.
    pub fn list_unused(&self, table: &Table) -> Vec<Column> {
        table.list_columns_except(&Vec::from_iter(
            self.list_roles().into_iter().flat_map(|(_, columns)| columns),
        ))
    }

    /// Returns a diagnostic that lists the columns of each role and the unused columns.
    pub fn format_summary(&self, table: &Table, has_golds: bool) -> String {
        let mut parts = Vec::new();
        for (role, columns) in self.list_roles().iter().filter(|(_, columns)| !columns.is_empty()) {
            let names: Vec<_> = columns.iter().map(|column| quote_value(&column.name)).collect();
            parts.push(format!("{role} = {}", names.join(" + ")));
        }
        let unused = self.list_unused(table);
        let hint = if has_golds || self.gold.is_some() {
            ""
        } else {
            " (if one contains the answers, set `gold_column` to it)"
        };
        let unused = if unused.is_empty() {
            String::new()
        } else {
            format!("; unused: {}{hint}", quote_values(unused.iter().map(|column| &column.name)))
        };
        format!("columns: {}{unused}", parts.join(", "))
    }
}

/// Returns the column that has a recognized name of `role`. Several such columns must agree in every row in
/// which they have values; the one with the most values is used.
fn detect_column(
    table: &Table,
    role: &ColumnRole,
    find_columns: impl Fn(&[&str]) -> Result<Vec<Column>, DataError>,
) -> Result<Option<Column>, DataError> {
    for names in std::iter::once(role.default_names).chain(role.fallback_names.chunks(1)) {
        let columns = find_columns(names)?;
        let Some(best) = columns.iter().rev().max_by_key(|column| table.iter_values(column).count()) else {
            continue;
        };
        let is_redundant = |column: &Column| {
            table.rows.iter().all(|row| match (column.get_value(row), best.get_value(row)) {
                (Some(value), Some(other)) => {
                    value == other
                        || format_scalar(value).is_some_and(|text| Some(text) == format_scalar(other))
                }
                (value, _) => value.is_none(),
            })
        };
        if columns.len() > 1 && !columns.iter().all(is_redundant) {
            let (names, role) = (quote_values(columns.iter().map(|column| &column.name)), role.name);
            let problem = format!("{names} could each be the {role} column; set `{role}_column` to one");
            return Err(table.build_file_error(problem));
        }
        return Ok(Some(best.clone()));
    }
    Ok(None)
}

/// Finds two or more columns whose names are one of `prefixes` followed by consecutive `suffixes`. The suffix
/// "0" is optional, so numbering may start at 0 or 1.
fn find_column_series<Suffixes: Iterator<Item = String>>(
    prefixes: &[&str],
    suffixes: impl Fn() -> Suffixes,
    find_columns: impl Fn(&[&str]) -> Result<Vec<Column>, DataError>,
) -> Result<Vec<Column>, DataError> {
    for prefix in prefixes {
        let mut columns = Vec::new();
        for suffix in suffixes() {
            match find_columns(&[&format!("{prefix}{suffix}")])?.pop() {
                Some(column) => columns.push(column),
                None if suffix == "0" => {}
                None => break,
            }
        }
        if columns.len() > 1 {
            return Ok(columns);
        }
    }
    Ok(Vec::new())
}
