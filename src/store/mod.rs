//! The run directory: its schema, reader and writer, and resuming and merging runs. docs/outputs.md
//! specifies the format.

mod attacks;
mod cell;
mod error;
mod files;
mod identity;
mod manifest;
mod merge;
mod metadata;
mod numerics;
mod probe_file;
mod reader;
mod record;
mod resume;
mod run_directory;
mod shards;
mod study;
#[cfg(test)]
mod tests;
mod validator;
mod writer;

pub use attacks::resolve_attacks;
pub use cell::{BASELINE_PROTOCOL, Cell, EARLY_STOP_SETTING, ResolvedCell};
pub use error::StoreError;
pub use files::{SUMMARY_FILE, remove_stale_files, write_atomically, write_file_set, write_json_file};
pub use manifest::{AgentRecord, FORMAT_VERSION, Fingerprint, Manifest, RunIdentity, Throughput};
pub use merge::merge_runs;
pub use numerics::NUMERICS_VERSION;
pub use probe_file::{FittedProbe, HeldOutMetrics, ProbeFile, ProbeSettings, hash_question_text};
pub use record::Record;
pub use run_directory::RunDirectory;
pub use shards::{Shard, ShardSet};
pub use study::{StudyDirectory, StudyRun};
pub use writer::{RunWriter, check_output_directory};
