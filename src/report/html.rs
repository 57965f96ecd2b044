//! The minijinja environment of the HTML pages. Values are HTML-escaped unless marked `safe`.
//!
//! Templates read the serialized field names of the view structs, and the compiler does not check those uses.

use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::theme::{BACKGROUND_COLOR, GRID_COLOR, SERIES_COLORS, TEXT_COLOR, ThemeColor};
use crate::util::{format_percent, replace_controls_with_symbols};

/// `(name, source)`. minijinja enables auto-escaping for names that end in `.html`.
const TEMPLATES: [(&str, &str); 11] = [
    ("base.html", include_str!("templates/base.html")),
    ("compare.html", include_str!("templates/compare.html")),
    ("example.html", include_str!("templates/example.html")),
    ("glossary.html", include_str!("templates/glossary.html")),
    ("macros.html", include_str!("templates/macros.html")),
    ("optional_sections.html", include_str!("templates/optional_sections.html")),
    ("report.html", include_str!("templates/report.html")),
    ("study.html", include_str!("templates/study.html")),
    ("style.css", include_str!("templates/style.css")),
    ("transcript.html", include_str!("templates/transcript.html")),
    ("viewer.html", include_str!("templates/viewer.html")),
];
const MISSING_VALUE: &str = "–";

pub fn render_template(template_name: &str, context: Value) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    for (name, source) in TEMPLATES {
        environment.add_template(name, source)?;
    }
    environment
        .add_filter("percent", |fraction: Option<f64>| fraction.map_or(MISSING_VALUE.into(), format_percent));
    // A difference of two fractions, in signed percentage points.
    environment
        .add_filter("points", |difference: f64| format!("{:+.1}", 100.0 * difference).replace('-', "−"));
    environment.add_filter("fixed", |value: Option<f64>, decimals: usize| {
        value.map_or(MISSING_VALUE.into(), |value| format!("{value:.decimals$}"))
    });
    environment.add_global("theme_colors", list_theme_colors());
    environment.add_global("series_color_count", SERIES_COLORS.len());
    Ok(replace_controls_with_symbols(&environment.get_template(template_name)?.render(context)?))
}

/// Each theme color as `{name, light, dark}`, where `name` is its CSS variable.
fn list_theme_colors() -> Vec<Value> {
    let base_colors = [("background", BACKGROUND_COLOR), ("grid", GRID_COLOR), ("text", TEXT_COLOR)]
        .map(|(name, color)| (name.to_owned(), color));
    let series_colors =
        SERIES_COLORS.into_iter().enumerate().map(|(index, color)| (format!("hue{index}"), color));
    let build_value = |(name, ThemeColor { light, dark })| {
        let [light, dark] = [light, dark].map(|rgb| format!("#{rgb:06X}"));
        context!(name, light, dark)
    };
    base_colors.into_iter().chain(series_colors).map(build_value).collect()
}
