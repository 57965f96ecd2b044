//! Reads keyword arguments by the library's parameter names.

use std::path::PathBuf;
use std::str::FromStr;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyString};
use rrmaj::ErrorKind;

use crate::errors::{create_exception, format_message};

/// The keyword that sets the library's `parameter`. Keywords are named after the program's flags.
#[pyfunction]
pub fn get_keyword(parameter: &str) -> &str {
    match parameter {
        "agent_count" => "agents",
        "attacks" => "attack",
        "choice_count" => "n",
        "chunks" => "k",
        "early_stops" => "early_stop",
        "filters" => "where",
        "models" => "model",
        "planted" => "plant",
        "pools" => "pool",
        "protocols" => "protocol",
        "trajectories" => "m",
        "votes" => "vote",
        other => other,
    }
}

/// The keyword arguments of one call. An argument of `None` counts as omitted.
pub struct Keywords<'a, 'py>(pub &'a Bound<'py, PyDict>);

impl<'py> Keywords<'_, 'py> {
    pub fn get_argument(&self, parameter: &'static str) -> PyResult<Option<Argument<'py>>> {
        let keyword = get_keyword(parameter);
        let value = self.0.get_item(keyword)?.filter(|value| !value.is_none());
        Ok(value.map(|value| Argument { keyword, value }))
    }

    pub fn read_value<T>(
        &self,
        parameter: &'static str,
        convert: impl Fn(&Argument<'py>) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        self.get_argument(parameter)?.as_ref().map(convert).transpose()
    }

    /// Accepts one value or an iterable of them.
    pub fn read_list<T>(
        &self,
        parameter: &'static str,
        convert: impl Fn(&Argument<'py>) -> PyResult<T>,
    ) -> PyResult<Vec<T>> {
        let Some(argument) = self.get_argument(parameter)? else { return Ok(Vec::new()) };
        let Argument { keyword, value } = &argument;
        let is_scalar = value.is_instance_of::<PyString>() || value.is_instance_of::<PyBytes>();
        match value.try_iter() {
            Ok(items) if !is_scalar => {
                items.map(|item| convert(&Argument { keyword, value: item? })).collect()
            }
            _ => Ok(vec![convert(&argument)?]),
        }
    }
}

/// A keyword's value, or one element of it.
pub struct Argument<'py> {
    keyword: &'static str,
    pub value: Bound<'py, PyAny>,
}

impl Argument<'_> {
    pub fn to_u64(&self) -> PyResult<u64> {
        match self.value.extract::<u64>() {
            Ok(integer) if !self.value.is_instance_of::<PyBool>() => Ok(integer),
            Err(error) if error.is_instance_of::<PyOverflowError>(self.value.py()) => {
                Err(self.create_value_error("expected an integer from 0 to 2**64 - 1"))
            }
            _ => Err(self.create_type_error("an int")),
        }
    }

    pub fn to_usize(&self) -> PyResult<usize> {
        Ok(self.to_u64()?.try_into().unwrap_or(usize::MAX))
    }

    pub fn to_f32(&self) -> PyResult<f32> {
        self.value.extract().map_err(|_| self.create_type_error("a float"))
    }

    pub fn to_bool(&self) -> PyResult<bool> {
        self.value.extract().map_err(|_| self.create_type_error("a bool"))
    }

    pub fn to_text(&self) -> PyResult<String> {
        let text = self.value.cast::<PyString>().map_err(|_| self.create_type_error("a str"))?;
        text.extract().map_err(|_| self.create_value_error("it contains a lone surrogate"))
    }

    /// A name or a path, with a leading `~` expanded as a shell would.
    pub fn to_path(&self) -> PyResult<PathBuf> {
        let expanded = self.value.py().import("os.path")?.call_method1("expanduser", (&self.value,));
        expanded.and_then(|path| path.extract()).map_err(|_| self.create_type_error("a str or a path"))
    }

    /// Like [`Self::to_path`], for the library's parameters that take text.
    pub fn to_path_text(&self) -> PyResult<String> {
        self.to_path()?.into_os_string().into_string().map_err(|_| self.create_value_error("it is not UTF-8"))
    }

    /// Parses a `str` with the syntax of the corresponding flag.
    pub fn parse<T: FromStr<Err = String>>(&self) -> PyResult<T> {
        self.parse_text(&self.to_text()?)
    }

    pub fn parse_text<T: FromStr<Err = String>>(&self, text: &str) -> PyResult<T> {
        text.parse().map_err(|problem: String| self.create_value_error(&problem))
    }

    pub fn create_value_error(&self, problem: &str) -> PyErr {
        let message = format!("invalid `{}` {:?}: {}", self.keyword, self.value, format_message(problem));
        create_exception(self.value.py(), ErrorKind::InvalidArgument, &message, vec![self.keyword])
    }

    pub fn create_type_error(&self, expected_type: &str) -> PyErr {
        match self.value.get_type().name() {
            Ok(name) => {
                PyTypeError::new_err(format!("`{}` must be {expected_type}, got {name}", self.keyword))
            }
            Err(error) => error,
        }
    }
}
