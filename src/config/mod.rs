//! The inputs of a run (team, settings, machine, grid and questions), with their defaults, checks and
//! warnings. The library and the command line share them, and therefore behave identically.

pub mod agreement;
mod chat_request;
mod command_defaults;
mod grid;
mod grid_defaults;
mod grid_expansion;
mod machine;
mod option_names;
pub mod probe;
mod protocol;
mod questions;
mod resolved_grid;
mod setters;
mod settings;
mod team;
mod templates;

pub use chat_request::{ChatInput, ChatRequest};
pub use grid::Grid;
pub use grid_expansion::ExpandedGrid;
pub use machine::Machine;
pub use protocol::Protocol;
pub use questions::Questions;
pub use resolved_grid::ResolvedGrid;
pub use settings::Settings;
pub use team::{Member, Team, list_team_presets, validate_team_size};
