//! The text that agents receive: prompts, templates, attacks and scripted faults.

mod answer_text;
mod attack;
mod builder;
mod error;
mod fault;
mod placeholder;
mod template;
#[cfg(test)]
mod tests;

pub use answer_text::format_answer_statement;
pub use attack::{Attack, select_poisoned_passages, shuffle_team};
pub use builder::{PromptBuilder, PromptStyle};
pub use error::PromptError;
pub use fault::{Fault, FaultResponse};
use template::PromptTemplate;
