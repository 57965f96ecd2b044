mod aggregator;
mod early_stop;
mod rule;
mod tally;

use super::{Vote, tally_plurality};
use crate::scoring::{Answer, Kind};
use crate::util::derive_question_seed;

/// `None` if `text` is not a number.
fn parse_number(text: &str) -> Option<Answer> {
    Answer::parse(text, Kind::Number, &[])
}

/// One answer per digit; `-` is an abstention.
fn parse_answers(digits: &str) -> Vec<Option<Answer>> {
    digits.chars().map(|digit| parse_number(&digit.to_string())).collect()
}

fn tally_answers(answers: &[Option<Answer>], run_seed: u64) -> Vote {
    tally_plurality(answers.iter().map(Option::as_ref), derive_question_seed(run_seed, "q"))
}
