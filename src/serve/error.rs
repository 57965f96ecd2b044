//! Errors in OpenAI's format, with their status codes. Clients retry 5xx, so bad input must get 4xx.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::engine::EngineError;
use crate::error::Error;
use crate::openai::{ErrorBody, ErrorDetail, RequestError};
use crate::util::{ErrorKind, replace_parameters};

/// The library's parameters that a body field sets, as (parameter, field).
const FIELD_NAMES: [(&str, &str); 13] = [
    ("contexts", "contexts"),
    ("stop", "stop"),
    ("protocols", "model"),
    ("chunks", "chunk"),
    ("trajectories", "trajectories"),
    ("pools", "pool"),
    ("votes", "vote"),
    ("early_stops", "early_stop"),
    ("kind", "kind"),
    ("planted", "planted"),
    ("temperature", "temperature"),
    ("top_p", "top_p"),
    ("max_tokens", "max_tokens"),
];

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    field: Option<&'static str>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None, code: None }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// The error of a request that was valid when it was submitted.
    pub fn from_generation_error(error: Error) -> Self {
        let status = match error {
            Error::Server(_) | Error::Engine(EngineError::Remote { .. }) => StatusCode::BAD_GATEWAY,
            _ if error.kind() == ErrorKind::InvalidArgument => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, ..error.into() }
    }

    pub fn to_body(&self) -> ErrorBody<'_> {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        ErrorBody { error: ErrorDetail { message: &self.message, kind, param: self.field, code: self.code } }
    }
}

impl From<RequestError> for ApiError {
    fn from(RequestError { field, message }: RequestError) -> Self {
        Self { field, ..Self::new(StatusCode::BAD_REQUEST, message) }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status =
            if error.is_bad_input() { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR };
        let is_too_long = matches!(
            error,
            Error::Engine(EngineError::ContextTooLong { .. } | EngineError::CacheTooSmall { .. })
        );
        Self {
            status,
            message: substitute_fields(&error.to_string()),
            field: error.parameters().into_iter().find_map(find_field_name),
            code: is_too_long.then_some("context_length_exceeded"),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.to_body())).into_response();
        let extra_header = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(extra_header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

fn find_field_name(parameter: &str) -> Option<&'static str> {
    FIELD_NAMES.iter().find(|&&(name, _)| name == parameter).map(|&(_, field)| field)
}

/// Replaces each parameter in a library message with the body field that sets it.
pub fn substitute_fields(message: &str) -> String {
    replace_parameters(message, |parameter| format!("`{}`", find_field_name(parameter).unwrap_or(parameter)))
}
