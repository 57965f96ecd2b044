//! Number formats shared by messages, tables and reports.

/// Formats a `fraction` in `0..=1` as a percentage with one decimal, such as `43.2%`.
pub fn format_percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

/// Formats `count` with the singular or plural of `noun`: `1 question`, `2 questions`.
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
