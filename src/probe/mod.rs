//! Training hidden-state probes on a model's own responses.

mod held_out;
mod regression;
mod trainer;

pub use trainer::ProbeTrainer;
