//! Chats: one cell of a grid, run on a conversation or a completion prompt with per-call settings.
//!
//! The caller's thread validates and tokenizes a request ([`PreparedChat`]). One thread then runs all chats of a
//! lab ([`ChatDispatcher`]), and sends each its events ([`ChatStream`]).

mod conversation;
mod delta_writer;
mod dispatcher;
mod generation;
mod preparation;
mod response;
mod selection;

pub(super) use conversation::Conversation;
pub use dispatcher::{ChatDispatcher, ChatStream};
pub use preparation::PreparedChat;
pub use response::{ChatEvent, ChatResponse, Choice, Delta, Selection, Usage};
