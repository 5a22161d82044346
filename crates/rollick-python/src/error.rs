//! Rust's errors as Python's exceptions.

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use rollick::{AdapterError, LoadError};

pyo3::create_exception!(
    rollick,
    EngineError,
    PyRuntimeError,
    "The engine could not do what was asked, though the input was valid."
);

pyo3::create_exception!(
    rollick,
    AdaptersFullError,
    PyValueError,
    "The engine already has `max_loras` adapters."
);

pub fn from_engine(error: rollick::EngineError) -> PyErr {
    match error {
        rollick::EngineError::Request(_) | rollick::EngineError::Weights(_) => {
            PyValueError::new_err(error.to_string())
        }
        _ => EngineError::new_err(error.to_string()),
    }
}

pub fn from_adapter(error: AdapterError) -> PyErr {
    match error {
        AdapterError::Full(_) => AdaptersFullError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

pub fn from_load(error: LoadError) -> PyErr {
    match error {
        LoadError::Device(problem) => EngineError::new_err(problem),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// Says which value failed to convert. An integer out of range becomes a `ValueError`.
pub fn naming(py: Python<'_>, what: &str, error: PyErr) -> PyErr {
    let message = format!("{what}: {}", error.value(py));
    if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else {
        PyValueError::new_err(message)
    }
}
