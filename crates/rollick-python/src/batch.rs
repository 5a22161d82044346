//! Requests in flight, and a file descriptor that becomes readable when one of them ends.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use pyo3::prelude::*;
use rollick::{Engine, Request};

use crate::error::{EngineError, from_engine};
use crate::fork::ProcessLocal;
use crate::output::{Output, Wanted};

type Running = FuturesUnordered<BoxFuture<'static, PyResult<Output>>>;

/// Holds both ends, so that a late wake-up never writes to a closed socket.
struct Bell {
    writer: UnixStream,
    reader: UnixStream,
}

impl Bell {
    fn new() -> io::Result<Self> {
        let (writer, reader) = UnixStream::pair()?;
        writer.set_nonblocking(true)?;
        reader.set_nonblocking(true)?;
        Ok(Self { writer, reader })
    }

    fn silence(&self) {
        while (&self.reader).read(&mut [0; 256]).is_ok_and(|count| count > 0) {}
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // A socket that is full is readable already.
        _ = (&self.writer).write(&[0]);
    }
}

#[pyclass(frozen, module = "rollick._native")]
pub struct Batch {
    running: ProcessLocal<Mutex<Running>>,
    bell: Arc<Bell>,
}

impl Batch {
    pub fn submit(engine: &Engine, requests: Vec<Request>) -> PyResult<Self> {
        let bell = Arc::new(Bell::new()?);
        let running = requests.into_iter().enumerate().map(|(index, request)| {
            let wanted = Wanted::from(&request.params);
            let output = engine.submit(request).map_err(from_engine)?.output();
            let converted = output.map(move |output| {
                (output.and_then(|output| Output::new(index, &output, wanted)))
                    .map_err(|error| EngineError::new_err(format!("prompt {index}: {error}")))
            });
            Ok(converted.boxed())
        });
        let running = running.collect::<PyResult<Running>>()?;
        Ok(Self { running: ProcessLocal::new(Mutex::new(running)), bell })
    }

    fn running(&self) -> PyResult<MutexGuard<'_, Running>> {
        Ok(self.running.get()?.lock().expect("no holder panics"))
    }
}

#[pymethods]
impl Batch {
    /// Wait for it only after `take` has given `None`.
    fn fileno(&self) -> RawFd {
        self.bell.reader.as_raw_fd()
    }

    /// A finished request's output, if there is one.
    fn take(&self, py: Python<'_>) -> PyResult<Option<Output>> {
        py.detach(|| {
            let mut running = self.running()?;
            self.bell.silence();
            let waker = Waker::from(self.bell.clone());
            match running.poll_next_unpin(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => output.transpose(),
                Poll::Pending => Ok(None),
            }
        })
    }

    /// Aborts the requests that have not been taken.
    fn close(&self) {
        if let Ok(mut running) = self.running() {
            running.clear();
        }
    }
}
