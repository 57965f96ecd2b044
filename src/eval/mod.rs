//! Runs a grid of cells on questions: prompts, preflight checks, generation and recording.

mod agent_specs;
mod ask;
mod chat;
mod checkpoint;
mod chunk_size_monitor;
mod driver;
mod engine_loader;
mod estimate;
mod follow_up_prompts;
mod grid_runner;
mod memory_plan;
mod model_registry;
mod observer;
mod replay;
mod setup;
mod shared_router;
mod stored_run;
mod sweep;
mod team_prompts;
mod workload;

pub use ask::{Outcome, TokenCallback, Verdict, run_single_question};
pub use chat::{
    ChatDispatcher, ChatEvent, ChatResponse, ChatStream, Choice, Delta, PreparedChat, Selection, Usage,
};
pub use checkpoint::Checkpoint;
pub use driver::run_concurrently;
pub use estimate::SweepEstimate;
pub use memory_plan::{MemoryPlan, Placement};
pub(crate) use observer::StatusTracker;
pub use observer::{Observer, Status};
pub use setup::EvalSetup;
pub use shared_router::{EngineStatus, SharedRouter};
pub use stored_run::{GradedRecord, Run};
pub use sweep::Sweep;
