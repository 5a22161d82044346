//! The server's jobs for torch.distributed, which wait here until a Python thread takes them.

use std::sync::{Mutex, mpsc};

use pyo3::prelude::*;
use rollick::NamedTensor;
use rollick::cli::collective::Job;

use crate::tensor;

#[pyclass(frozen, module = "rollick._native")]
pub struct GroupJobs {
    pub sender: mpsc::Sender<Job>,
    receiver: Mutex<mpsc::Receiver<Job>>,
}

#[pymethods]
impl GroupJobs {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender, receiver: Mutex::new(receiver) }
    }

    /// Waits for the next, for as long as it takes.
    fn take(&self, py: Python<'_>) -> GroupJob {
        let job = py.detach(|| self.receiver.lock().expect("no holder panics").recv());
        let job = job.expect("this holds a sender");
        GroupJob { task: job.to_json(), job: Some(job), tensors: Vec::new() }
    }
}

#[pyclass(module = "rollick._native")]
pub struct GroupJob {
    /// In JSON.
    #[pyo3(get)]
    task: String,
    job: Option<Job>,
    tensors: Vec<NamedTensor>,
}

#[pymethods]
impl GroupJob {
    /// Copies the tensor, since the server's threads could not free torch's memory without Python.
    fn keep(&mut self, py: Python<'_>, name: String, capsule: &Bound<'_, PyAny>) -> PyResult<()> {
        self.tensors.push(tensor::copy(py, name, capsule)?);
        Ok(())
    }

    fn finish(&mut self, error: Option<String>) {
        let tensors = std::mem::take(&mut self.tensors);
        if let Some(job) = self.job.take() {
            job.finish(error.map_or(Ok(tensors), Err));
        }
    }
}
