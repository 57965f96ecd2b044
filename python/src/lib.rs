//! The extension module of the `rrmaj` Python package. It uses only the crate's public API.
//!
//! Every library call runs as a [`job::Job`] on native threads that never take the GIL. Results cross the boundary as
//! the JSON that the program writes.

#![forbid(unsafe_code)]

mod errors;
mod job;
mod keywords;
mod lab;
mod loaded_lab;
mod options;
mod protocol;
mod results;

use pyo3::prelude::*;

#[pymodule]
fn _rrmaj(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<job::Job>()?;
    module.add_class::<lab::Lab>()?;
    module.add_class::<results::Run>()?;
    module.add_function(wrap_pyfunction!(keywords::get_keyword, module)?)?;
    module.add_function(wrap_pyfunction!(results::start_grading, module)?)
}
