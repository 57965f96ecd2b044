//! Scheduling for hybrid models, whose linear-attention layers have a recurrent state instead of keys and values.
//!
//! A row needs the state after its parent node. Only some nodes have a snapshot of it, so a sequence is replayed from
//! the nearest one. A replayed row computes the same bits again, so snapshots affect only the row count.

mod admission;
mod chains;
mod demand;
mod planner;

pub use admission::StateAdmission;
pub use demand::{IdleSequences, assign_owners};
pub use planner::StatePlanner;
