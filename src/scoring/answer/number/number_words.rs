//! Parsing of numbers in English words. Each parser that consumes a prefix returns the value and the
//! remaining text.

use num_bigint::BigInt;
use num_rational::BigRational;

use crate::scoring::answer::words::{is_one_of, split_while, strip_phrase};

const BELOW_TWENTY: [&str; 20] = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
];
const TENS: [&str; 8] = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"];
const SCALES: [(&str, u64); 5] = [
    ("hundred", 100),
    ("thousand", 1_000),
    ("million", 1_000_000),
    ("billion", 1_000_000_000),
    ("trillion", 1_000_000_000_000),
];
const DENOMINATORS: [(&str, u64); 10] = [
    ("half", 2),
    ("third", 3),
    ("quarter", 4),
    ("fourth", 4),
    ("fifth", 5),
    ("sixth", 6),
    ("seventh", 7),
    ("eighth", 8),
    ("ninth", 9),
    ("tenth", 10),
];

/// Parses the number at the start of `text`, such as "two hundred and five" or "three quarters".
pub fn parse_number(text: &str) -> Option<(BigRational, &str)> {
    if !text.starts_with(|c: char| c.is_ascii_alphabetic()) {
        return None;
    }
    // These must be the entire text: before other words they quantify something else, as in "half the cake".
    for (name, numerator, denominator) in [("half", 1, 2), ("a dozen", 12, 1)] {
        if text.eq_ignore_ascii_case(name) {
            return Some((BigRational::new(numerator.into(), denominator.into()), ""));
        }
    }
    parse_fraction(text).or_else(|| {
        let (whole, rest) = parse_integer(text)?;
        let (fraction, rest) = parse_added_fraction(rest)
            .or_else(|| parse_decimal_places(rest))
            .unwrap_or((BigRational::default(), rest));
        let value = fraction + BigInt::from(whole);
        let (word, after) = split_next_word(rest);
        Some(match parse_scale(word) {
            Some(scale) => (value * BigInt::from(scale), after),
            None => (value, rest),
        })
    })
}

/// Parses a leading " and a half" or a similar fraction.
pub fn parse_added_fraction(text: &str) -> Option<(BigRational, &str)> {
    parse_fraction(strip_phrase(text, " and ")?)
}

pub fn parse_scale(word: &str) -> Option<u64> {
    lookup_word(word, &SCALES)
}

fn lookup_word(word: &str, table: &[(&str, u64)]) -> Option<u64> {
    table.iter().find(|(name, _)| word.eq_ignore_ascii_case(name)).map(|&(_, value)| value)
}

fn split_next_word(text: &str) -> (&str, &str) {
    split_while(text.strip_prefix([' ', '-']).unwrap_or(text), u8::is_ascii_alphabetic)
}

fn parse_below_hundred(word: &str) -> Option<u64> {
    let find_index = |names: &[&str]| names.iter().position(|name| word.eq_ignore_ascii_case(name));
    find_index(&BELOW_TWENTY).or_else(|| Some(20 + 10 * find_index(&TENS)?)).map(|value| value as u64)
}

fn parse_fraction(text: &str) -> Option<(BigRational, &str)> {
    let (word, rest) = split_next_word(text);
    let numerator = if is_one_of(word, &["a", "an"]) { 1 } else { parse_below_hundred(word)? };
    let (ordinal, rest) = split_next_word(rest);
    // The ordinal must agree in number: "three quarters" is a fraction, "three fourth graders" is not.
    let denominator =
        lookup_word(if numerator == 1 { ordinal } else { ordinal.strip_suffix('s')? }, &DENOMINATORS)?;
    Some((BigRational::new(numerator.into(), denominator.into()), rest))
}

/// Parses leading decimal places such as " point two five".
fn parse_decimal_places(text: &str) -> Option<(BigRational, &str)> {
    let mut rest = strip_phrase(text, " point")?;
    let (mut numerator, mut denominator) = (0_u64, 1_u64);
    while let (word, after) = split_next_word(rest)
        && let Some(digit @ 0..=9) = parse_below_hundred(word)
    {
        denominator = denominator.checked_mul(10)?;
        (numerator, rest) = (numerator * 10 + digit, after);
    }
    (denominator > 1).then(|| (BigRational::new(numerator.into(), denominator.into()), rest))
}

fn parse_integer(text: &str) -> Option<(u64, &str)> {
    // `group` accumulates the value since the last scale word of 1,000 or more. The next word below 100 must
    // be less than `addend_limit`.
    let (mut total, mut group, mut addend_limit) = (0_u64, 0_u64, 100);
    let (mut parsed, mut rest) = (None, text);
    loop {
        let (word, after) = split_next_word(rest);
        rest = after;
        match (parse_below_hundred(word), parse_scale(word)) {
            (Some(value), _) if value < addend_limit => {
                (group, addend_limit) = (group + value, if value >= 20 { 10 } else { 0 })
            }
            (_, Some(100)) if (1..100).contains(&group) => (group, addend_limit) = (group * 100, 100),
            (_, Some(scale @ 1000..)) if group > 0 => {
                (total, group, addend_limit) = (total.checked_add(group * scale)?, 0, 100)
            }
            _ if parsed.is_none()
                && group == 0
                && is_one_of(word, &["a"])
                && parse_scale(split_next_word(rest).0).is_some() =>
            {
                group = 1;
                continue;
            }
            _ if parsed.is_some() && addend_limit == 100 && is_one_of(word, &["and"]) => continue,
            _ => return parsed,
        }
        parsed = Some((total.checked_add(group)?, rest));
    }
}
