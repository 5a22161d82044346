//! Lines of a rollout file, written and parsed by the code that the command uses.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rollick::cli::exchange;

use crate::bell::lock;
use crate::request::value_error;

/// A line with the keys of the JSON object `fields`, and then those of `extra`.
#[pyfunction]
pub fn rollout_line<'py>(
    py: Python<'py>,
    fields: &str,
    extra: &str,
) -> PyResult<Bound<'py, PyBytes>> {
    let line = exchange::line(fields, extra).map_err(|error| value_error(format!("{error:#}")))?;
    Ok(PyBytes::new(py, &line))
}

#[pyclass(frozen, module = "rollick._native")]
pub struct RolloutReader(Mutex<exchange::Reader>);

#[pymethods]
impl RolloutReader {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let reader = exchange::Reader::open(&path);
        Ok(Self(Mutex::new(reader.map_err(|error| value_error(format!("{error:#}")))?)))
    }

    /// The next line's place, and as JSON objects its origin, its sample and its other keys.
    fn take(&self, py: Python<'_>) -> PyResult<Option<[String; 4]>> {
        let line = py.detach(|| lock(&self.0).next());
        line.transpose().map_err(|error| value_error(format!("{error:#}")))
    }
}
