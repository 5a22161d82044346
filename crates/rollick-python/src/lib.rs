//! The module `rollick._native`, which python/rollick wraps.
//!
//! No thread that Rust starts ever calls into Python. Results, log records and jobs wait until a
//! Python thread takes them, so nothing can deadlock on the GIL or outlive the interpreter.

mod batch;
mod bell;
mod device;
mod engine;
mod error;
mod fork;
mod groups;
mod log;
mod origin;
mod output;
mod request;
mod rollouts;
mod settings;
mod tensor;
mod wait;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{batch::Batch, engine::Engine, error::EngineError, log::take_log, tensor::Tensor};

    #[pymodule_export]
    use crate::{bell::Bell, error::AdaptersFullError};

    #[pymodule_export]
    use crate::device::{DeviceTensor, Intake};

    #[pymodule_export]
    use crate::groups::{GroupJob, GroupJobs};

    #[pymodule_export]
    use crate::rollouts::{RolloutReader, rollout_line};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The JSON of the engine's default parameters, which a test holds the Python class to.
    #[pyfunction]
    fn default_params() -> String {
        serde_json::to_string(&rollick::SamplingParams::default()).expect("they are plain data")
    }

    /// Whether these parameters have a grammar, or another mask that takes time to make.
    #[pyfunction]
    fn is_guided(params: &str) -> bool {
        crate::request::params(params).is_ok_and(|params| params.guided_by().is_some())
    }

    /// The seed of item `index` of a run, unrelated to those of its other items.
    #[pyfunction]
    fn derive_seed(run_seed: u64, index: u64) -> u64 {
        rollick::derive_seed(run_seed, index)
    }

    #[pyfunction]
    fn promises_another_format(path: std::path::PathBuf) -> bool {
        rollick::cli::exchange::promises_another_format(&path)
    }

    /// A fresh seed, under 2^53.
    #[pyfunction]
    fn random_seed() -> u64 {
        rollick::random_seed()
    }

    #[pyfunction]
    fn run_command(py: Python<'_>, args: Vec<OsString>, jobs: Option<&Bound<'_, GroupJobs>>) -> u8 {
        let jobs = jobs.map(|jobs| jobs.get().sender.clone());
        py.detach(|| rollick::cli::run_with(args, jobs))
    }
}
