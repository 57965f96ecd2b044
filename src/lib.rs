//! Round-robin majority voting: several quantized language models generate one trajectory in turns, and
//! the answers of several trajectories are voted on.
//!
//! A [`Lab`] is a team ([`Settings`]) on a [`Machine`]. It evaluates a [`Question`], or a set of
//! [`Questions`], in every cell of a [`Grid`].
//!
//! ```no_run
//! use rrmaj::{Grid, Lab, Machine, Question, Settings, Team};
//!
//! let lab = Lab::new(Settings::new(Team::plain(5)?), Machine::default())?;
//! let question = Question::new("What is 17 * 23?", Some("401"), None)?;
//! for verdict in lab.ask(question, &Grid::default().with_corrupt([2]))?.verdicts {
//!     println!("{}: {:?}", verdict.cell, verdict.vote.answer);
//! }
//! # Ok::<(), rrmaj::Error>(())
//! ```
//!
//! Fields have the meaning of the corresponding command-line flags. The option types are
//! non-exhaustive: start from `default()` or `new`, then assign fields or call their `with_*` methods.
//! [`Error::kind`] classifies failures. To add a protocol, see [`protocols`] and [`rules`].
//!
//! The default `cli` feature builds the `rrmaj` program. A crate that needs only the library can disable it.

#![deny(unsafe_code)]
#![cfg_attr(not(feature = "internals"), warn(missing_docs))]
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, reason = "only cli/ calls some commands"))]

mod agreement;
mod analysis;
mod api;
mod backend;
#[cfg(feature = "cli")]
mod cli;
mod config;
mod dataset;
mod diagnostics;
mod engine;
mod error;
mod eval;
mod gguf;
mod hub;
mod model;
mod openai;
mod probe;
mod prompt;
mod protocol;
mod remote;
mod report;
mod scoring;
#[cfg(feature = "serve")]
mod serve;
mod store;
mod tokenizer;
mod util;
mod voting;

pub use api::{Lab, grade_lines};
#[cfg(feature = "cli")]
pub use cli::main as run_command_line;
pub use config::{Grid, Machine, Protocol, Questions, Settings, Team};
pub use error::Error;
pub use eval::Run;
pub use scoring::Question;
pub use util::ErrorKind;

/// The field types of [`Settings`], [`Team`], [`Machine`], [`Grid`] and [`Questions`].
///
/// Most implement `FromStr` with the syntax of their flag, as in `"q2".parse::<Pooling>()`.
pub mod options {
    pub use crate::backend::{Device, Sampling};
    pub use crate::config::Member;
    pub use crate::dataset::{DataOptions, DecimalMark, Filter, Reading};
    pub use crate::prompt::{Attack, PromptStyle};
    pub use crate::protocol::{Order, PoolRule as Pooling};
    pub use crate::remote::Server;
    pub use crate::scoring::Kind;
    pub use crate::store::Shard;
    pub use crate::voting::{EarlyStop, VoteRule};
}

/// The results of a [`Lab`]. They serialize to the JSON of `rrmaj ask` and of `summary.json`.
pub mod results {
    pub use crate::analysis::summary::{CellSummary, Interval, Summary};
    pub use crate::eval::{GradedRecord, Observer, Outcome, Status, Verdict};
    pub use crate::protocol::{Finish, Rival, Turn};
    pub use crate::report::Row;
    pub use crate::store::{Cell, Record, Throughput};
    pub use crate::util::Progress;
    pub use crate::voting::{Escalation, Group, Vote};
}

/// For an interface that shows the library's errors and warnings to its own users.
pub mod messages {
    pub use crate::util::{replace_parameters, sanitize_text};
}

/// The input and the results of [`Lab::chat`]: multi-turn conversations and completion prompts, with streaming.
pub mod chat {
    pub use crate::config::{ChatInput, ChatRequest};
    pub use crate::eval::{ChatEvent, ChatResponse, ChatStream, Choice, Delta, Selection, Usage};
    pub use crate::tokenizer::{Message, Role};
}

/// The OpenAI-compatible server of `rrmaj serve`.
#[cfg(feature = "serve")]
pub mod server {
    pub use crate::serve::{HttpOptions, HttpServer};
}

/// User-defined token-level protocols and turn orders: implement [`TokenProtocol`](protocols::TokenProtocol),
/// and add [`Protocol::from_token_protocol`] to a [`Grid`].
pub mod protocols {
    pub use crate::engine::EngineError;
    pub use crate::protocol::{Capabilities, TokenProtocol, TrajectoryBuilder};
    pub use crate::util::Seed;
}

/// User-defined multi-round protocols: implement [`Rules`](rules::Rules), and add [`Protocol::of`] to a [`Grid`].
pub mod rules {
    pub use crate::engine::EngineError;
    pub use crate::protocol::graph::{Graph, Shape};
    pub use crate::protocol::{Claim, Needs, Panel, Rules, Ruling, Scores};
    pub use crate::scoring::Answer;
    pub use crate::util::{Seed, SpecReader};
}

/// For this repository's own benchmarks and tests. Any of it may change at any time.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::backend::{
        AttentionRow, Batch, BatchLimits, CacheCapacity, CpuBackend, DeviceError, PAGE_TOKENS, PageId,
        SampledToken, StateRun, StateSource,
    };
    pub use crate::engine::{
        Engine, EngineConfig, GenerateRequest, GroupClient, KvCacheConfig, LocalRunner, LogitsRow,
        ModelClient, ModelInfo, ModelRunner, SamplerOutput, SamplerTask, Sequence, StepOutput,
    };
    pub use crate::eval::EvalSetup;
    pub use crate::hub::{Hub, Repo};
    pub use crate::model::presets::DEFAULT_MODEL;
    pub use crate::model::resolver::resolve_model;
    pub use crate::model::{Decoder, LoadMonitor, ModelFile};
    pub use crate::report::write_report;
    pub use crate::store::{BASELINE_PROTOCOL, Manifest, ProbeFile, RunDirectory};
    pub use crate::tokenizer::{Message, Role, Token};
}
