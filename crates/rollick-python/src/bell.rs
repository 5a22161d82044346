//! Wakes the threads and event loops that wait for a batch, without ever calling into Python.

use std::io::{self, Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::task::Wake;
use std::time::Duration;

use pyo3::prelude::*;

/// Holds both ends, so that a late ring never writes to a closed socket.
struct Sockets {
    writer: UnixStream,
    reader: UnixStream,
    wait_ids: Mutex<Vec<u64>>,
}

impl Sockets {
    fn ring(&self, wait_id: u64) {
        let mut wait_ids = lock(&self.wait_ids);
        if wait_ids.is_empty() {
            // It holds at most this one byte, so the write cannot fail for want of room.
            _ = (&self.writer).write(&[0]);
        }
        wait_ids.push(wait_id);
    }
}

/// One file descriptor for all the waits of an event loop. Each wait has an id.
#[pyclass(frozen, module = "rollick._native")]
pub struct Bell(Arc<Sockets>);

#[pymethods]
impl Bell {
    #[new]
    fn new() -> io::Result<Self> {
        let (writer, reader) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Sockets { writer, reader, wait_ids: Mutex::default() })))
    }

    /// Readable while `answer` has ids to give.
    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The ids of the waits that have rung since the last call.
    fn answer(&self) -> Vec<u64> {
        let mut wait_ids = lock(&self.0.wait_ids);
        _ = (&self.0.reader).read(&mut [0]);
        mem::take(&mut wait_ids)
    }
}

/// Those who wait for one batch. Each reads `wakes` before it looks for results, and then waits for
/// a later one, so none is missed even if another waiter takes its result.
#[derive(Default)]
pub struct Waiters {
    state: Mutex<State>,
    woken: Condvar,
}

#[derive(Default)]
struct State {
    wakes: u64,
    bells: Vec<(Weak<Sockets>, u64)>,
}

impl Waiters {
    pub fn wakes(&self) -> u64 {
        lock(&self.state).wakes
    }

    pub fn wait(&self, seen: u64, timeout: Duration) {
        drop(self.woken.wait_timeout_while(lock(&self.state), timeout, |s| s.wakes == seen));
    }

    pub fn listen(&self, seen: u64, bell: &Bell, wait_id: u64) {
        let mut state = lock(&self.state);
        if state.wakes == seen {
            state.bells.push((Arc::downgrade(&bell.0), wait_id));
        } else {
            bell.0.ring(wait_id);
        }
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.state);
        state.wakes += 1;
        for (bell, wait_id) in state.bells.drain(..) {
            bell.upgrade().inspect(|bell| bell.ring(wait_id));
        }
        self.woken.notify_all();
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
