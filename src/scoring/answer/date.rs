//! Detection of answers that a spreadsheet has converted to dates.

use std::sync::LazyLock;

use regex::Regex;

use crate::scoring::Kind;

/// Rejects a gold or planted `value` that is a date, such as `02-Jan`, which would parse as the number 2. The
/// error is the predicate of a sentence; the caller prepends the subject that identifies `value`.
pub fn check_not_date(value: &str, kind: Kind, options: &[String]) -> Result<(), &'static str> {
    static DATE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        let month = "(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|mrz|mär|mai|okt|dez)";
        let with_month_name = format!(r"\d\d?(-|/|\. ?){month}\.?([-/ ]\d+)?|{month}-\d+");
        let numeric = r"\d{4}-\d\d-\d\d|\d\d?(/\d\d?/|\.\d\d?\.)\d{2,4}";
        Regex::new(&format!(r"(?i)^({with_month_name}|{numeric})([ T]\d\d?:[\d:]+)?$"))
            .expect("the pattern is valid")
    });
    if kind == Kind::Text || !DATE_PATTERN.is_match(value) || options.iter().any(|option| option == value) {
        return Ok(());
    }
    Err("is a date, which a spreadsheet may have converted from a value such as 1/2; format the column as \
         text and enter the value again, or set the kind to text")
}
