//! Parsing of locale-formatted numbers, with a decimal point or a decimal comma.

use std::sync::LazyLock;

use regex::Regex;

/// The separator between the integer and fractional parts of a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum DecimalMark {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

/// Compiles a pattern whose groups 1 to 4 capture the sign, integer part, fractional part and exponent.
fn compile_number_pattern(group_mark: &str, decimal_mark: &str) -> Regex {
    let whole = format!(r"[1-9][0-9]{{0,2}}(?:[{group_mark} '’\u00a0\u202f][0-9]{{3}})+|[0-9]+");
    Regex::new(&format!(r"^([-+−]?)({whole})(?:[{decimal_mark}]([0-9]+))?(?:[eE]([-+]?[0-9]{{1,2}}))?$"))
        .expect("the pattern is valid")
}

static POINT_PATTERN: LazyLock<Regex> = LazyLock::new(|| compile_number_pattern(",", "."));
static COMMA_PATTERN: LazyLock<Regex> = LazyLock::new(|| compile_number_pattern(".", ","));

impl DecimalMark {
    /// Rewrites `text` with a decimal point and without grouping, exponent or trailing zeros. No digit is
    /// rounded. Returns `None` if `text` is not a number under this mark.
    pub(crate) fn normalize_number(self, text: &str) -> Option<String> {
        let captures = if self == Self::Point { &POINT_PATTERN } else { &COMMA_PATTERN }.captures(text)?;
        let get_group = |index| captures.get(index).map_or("", |group| group.as_str());
        let whole: String = get_group(2).chars().filter(char::is_ascii_digit).collect();
        let exponent: isize = get_group(4).parse().unwrap_or(0);
        // Pad both sides with zeros, so that the exponent can shift the decimal point in either direction.
        let zeros = "0".repeat(exponent.unsigned_abs());
        let digits = format!("{zeros}{whole}{}{zeros}", get_group(3));
        let (whole, fraction) = digits.split_at((zeros.len() + whole.len()).checked_add_signed(exponent)?);
        let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
        let is_negative = matches!(get_group(1), "-" | "−") && !(whole.is_empty() && fraction.is_empty());
        let sign = if is_negative { "-" } else { "" };
        let whole = if whole.is_empty() { "0" } else { whole };
        Some(if fraction.is_empty() { format!("{sign}{whole}") } else { format!("{sign}{whole}.{fraction}") })
    }

    /// Whether `text` is a valid number under this mark only.
    pub(crate) fn is_required_by(self, text: &str) -> bool {
        let (pattern, other_pattern) = if self == Self::Point {
            (&POINT_PATTERN, &COMMA_PATTERN)
        } else {
            (&COMMA_PATTERN, &POINT_PATTERN)
        };
        pattern.is_match(text) && !other_pattern.is_match(text)
    }
}

/// Whether `text` is valid under both marks with different values, like `1,234`.
pub fn depends_on_mark(text: &str) -> bool {
    DecimalMark::Point
        .normalize_number(text)
        .zip(DecimalMark::Comma.normalize_number(text))
        .is_some_and(|(point, comma)| point != comma)
}
