//! End-to-end tests of the binary, mostly on tiny models with random weights.
//!
//! A test of an error checks the exit code and the flags, paths or values that the message must name. It does
//! not check the rest of the message.

mod agree;
mod ask;
mod bad_input;
mod chat;
#[cfg(unix)]
mod checkpoint;
mod device;
mod guarantees;
mod library;
mod limits;
#[cfg(target_os = "linux")]
mod locks;
mod mock_server;
mod multi_round;
mod outputs;
mod probe;
mod pull;
mod real_model;
mod remote;
mod resume;
mod retrieval;
mod serve;
mod shards;
mod study;
mod support;
mod thinking;
mod token_protocol;
mod voting;
