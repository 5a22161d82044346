//! A forked child has the engine's memory, but none of its threads.

use std::{mem, process};

use pyo3::PyResult;

use crate::error::EngineError;

/// A value that only the process that made it may use or drop.
pub struct ProcessLocal<T> {
    value: Option<T>,
    process: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process: process::id() }
    }

    pub fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.process == process::id()).ok_or_else(|| {
            EngineError::new_err(
                "an engine does not survive a fork; start one in this process instead",
            )
        })
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process != process::id() {
            mem::forget(self.value.take());
        }
    }
}
