//! `rrmaj serve`, on loopback.

mod access;
mod completions;
mod fixture;
mod lifecycle;
mod validation;
mod votes;

pub use fixture::{Server, TEXT_PATH, wait_until};
