//! Runs many agreement games concurrently, for each combination of group size and adversary count.

pub mod game;
mod results;
mod runner;
mod schedule;

pub use results::{AgreementCell, OutcomeRate};
pub use runner::{GameProgress, run_agreement_games};
pub use schedule::GameSchedule;
