//! Resolves, converts and loads models. One decoder runs every architecture.

mod architecture;
#[cfg(test)]
mod architecture_tests;
mod config;
pub mod convert;
mod decoder;
pub mod embedder;
mod error;
mod file;
mod load_monitor;
pub mod presets;
pub mod random_model;
#[cfg(test)]
mod reference_tests;
pub mod resolver;
mod weights;

pub use config::ModelConfig;
pub use decoder::Decoder;
#[cfg(test)]
pub use decoder::compute_uncached;
pub use error::ModelError;
pub use file::ModelFile;
pub use load_monitor::LoadMonitor;
