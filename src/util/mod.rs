//! Helpers that depend on no other module: error kinds, the RNG, files, HTTP, templates, text formatting and progress.

pub mod error;
mod format;
pub mod fs;
pub mod http;
pub mod json;
pub mod lock;
mod messages;
mod progress;
pub mod reasoning;
mod rng;
mod sanitize;
mod spec;
pub mod template;

pub use error::{ErrorKind, find_parameters, format_path, quote_external};
pub use format::{format_count, format_percent};
pub use messages::replace_parameters;
pub use progress::Progress;
pub use rng::{Seed, derive_question_seed, derive_trajectory_rng_key};
pub use sanitize::{
    escape_json_controls, format_excerpt, quote_value, replace_controls_with_symbols, sanitize_line,
    sanitize_text, truncate_line,
};
pub use spec::{Spec, SpecReader};
