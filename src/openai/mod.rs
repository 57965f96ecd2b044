//! Wire types of the OpenAI-compatible HTTP API.

mod completions;
#[cfg(feature = "serve")]
mod server_request;
#[cfg(feature = "serve")]
mod server_response;

pub use completions::{
    CompletionChoice, CompletionPrompt, CompletionRequest, CompletionResponse, CompletionUsage, FinishReason,
    LogitProcessors, parse_error_message,
};
#[cfg(feature = "serve")]
pub use server_request::{GenerationParams, MessageRole, RequestError, RequestFields};
#[cfg(feature = "serve")]
pub use server_response::{
    ChoiceOutput, ErrorBody, ErrorDetail, ModelCard, ModelList, ResponseBody, ResponseChoice,
    ResponseMessage, ResponseUsage,
};
