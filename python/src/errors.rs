//! Converts library errors and warnings for Python.

use pyo3::prelude::*;
use rrmaj::messages::{replace_parameters, sanitize_text};
use rrmaj::{Error, ErrorKind};

use crate::keywords::get_keyword;

/// Replaces the parameters that `message` names with keywords, and makes it safe to print.
pub fn format_message(message: &str) -> String {
    let format_keyword = |parameter: &str| format!("`{}`", get_keyword(parameter));
    // `replace_parameters` knows only the parameters that have a flag, which `choice_count` lacks.
    let message = message.replace("`choice_count`", &format_keyword("choice_count"));
    sanitize_text(&replace_parameters(&message, format_keyword))
}

pub fn convert_error(py: Python<'_>, error: &Error) -> PyErr {
    let keywords = Vec::from_iter(error.parameters().into_iter().map(get_keyword));
    create_exception(py, error.kind(), &format_message(&error.to_string()), keywords)
}

/// An instance of the class for `kind` in `rrmaj.errors`.
pub fn create_exception(py: Python<'_>, kind: ErrorKind, message: &str, keywords: Vec<&str>) -> PyErr {
    let class_name = match kind {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::InvalidData => "InvalidDataError",
        ErrorKind::NotFound => "NotFoundError",
        ErrorKind::PermissionDenied => "PermissionDeniedError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::Conflict => "ConflictError",
        ErrorKind::InsufficientMemory => "InsufficientMemoryError",
        ErrorKind::Io => "IoError",
        ErrorKind::Network => "NetworkError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Internal => "InternalError",
        _ => "RrmajError",
    };
    let instantiate = || {
        let exception = py.import("rrmaj.errors")?.call_method1(class_name, (message,))?;
        exception.setattr("parameters", pyo3::types::PyTuple::new(py, keywords)?)?;
        Ok(PyErr::from_value(exception))
    };
    instantiate().unwrap_or_else(|import_error| import_error)
}
