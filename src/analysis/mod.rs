//! Statistics over the records of a run.

pub mod pooled;
pub mod stats;
pub mod summary;
