//! Waits that let other Python threads run, and that Ctrl-C ends.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, thread};

use pyo3::prelude::*;
use rollick::Control;

use crate::error::from_engine;

/// How long a signal may go unnoticed. The awaited event itself ends a wait at once.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Calls `wait` with a timeout until it gives something.
fn interruptibly<T: Send>(
    py: Python<'_>,
    mut wait: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<T> {
    loop {
        if let Some(value) = py.detach(|| wait(SIGNAL_INTERVAL)) {
            return Ok(value);
        }
        py.check_signals()?;
    }
}

pub fn until_done(py: Python<'_>, control: Control) -> PyResult<()> {
    let outcome = interruptibly(py, |timeout| control.wait_timeout(timeout));
    // Dropping it waits for an update that has begun.
    py.detach(move || drop(control));
    outcome?.map_err(from_engine)
}

/// For work that cannot be stopped. After Ctrl-C it goes on, and its result is dropped.
pub fn in_background<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (send, receive) = mpsc::channel();
    let worker = thread::Builder::new().spawn(move || _ = send.send(work()))?;
    let outcome = interruptibly(py, move |timeout| match receive.recv_timeout(timeout) {
        Err(RecvTimeoutError::Timeout) => None,
        outcome => Some(outcome),
    })?;
    Ok(outcome.unwrap_or_else(|_| {
        panic::resume_unwind(worker.join().expect_err("only a panic sends nothing"))
    }))
}
