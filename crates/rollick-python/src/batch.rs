//! Requests in flight, and their results as they come.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt};
use pyo3::prelude::*;
use rollick::{AbortHandle, Engine, Event, Request, Streaming};

use crate::bell::{Bell, Waiters, lock};
use crate::error::{EngineError, from_engine};
use crate::fork::ProcessLocal;
use crate::origin::Origins;
use crate::output::{Completion, Group, Wanted};

/// A group, or with `by_sample` first each of its samples with its index, and then the rest of it.
#[derive(IntoPyObject)]
pub enum Item {
    Sample(usize, Completion),
    Group(Group),
}

type Items = BoxStream<'static, Result<Item, rollick::EngineError>>;
/// With the index of their prompt.
type Indexed = BoxStream<'static, PyResult<(usize, Item)>>;

struct Running {
    items: Mutex<SelectAll<Indexed>>,
    origins: Origins,
    aborts: Vec<AbortHandle>,
    waiters: Arc<Waiters>,
}

#[pyclass(frozen, module = "rollick._native")]
pub struct Batch(ProcessLocal<Running>);

impl Batch {
    pub fn submit(
        engine: &Engine,
        requests: Vec<Request>,
        first: usize,
        origins: Origins,
        by_sample: bool,
    ) -> PyResult<Self> {
        let (mut all, mut aborts) = (SelectAll::new(), Vec::new());
        for (index, request) in requests.into_iter().enumerate() {
            let wanted = Wanted::from(&request.params);
            let items = if by_sample {
                let streaming = engine.stream_samples(request).map_err(from_engine)?;
                aborts.push(streaming.abort_handle());
                samples(streaming, index, wanted)
            } else {
                let pending = engine.submit(request).map_err(from_engine)?;
                aborts.push(pending.abort_handle());
                let output = pending.output().into_stream();
                output
                    .map(move |output| Group::new(index, &output?, wanted).map(Item::Group))
                    .boxed()
            };
            let named =
                move |error| EngineError::new_err(format!("prompt {}: {error}", first + index));
            all.push(items.map(move |item| item.map(|item| (index, item)).map_err(named)).boxed());
        }
        let running = Running { items: Mutex::new(all), origins, aborts, waiters: Arc::default() };
        Ok(Self(ProcessLocal::new(running)))
    }
}

fn samples(streaming: Streaming, index: usize, wanted: Wanted) -> Items {
    let next = move |streaming: Option<Streaming>| async move {
        let mut streaming = streaming?;
        let item = streaming.next().await.and_then(|event| match event {
            Event::Delta(delta) => {
                Ok(Item::Sample(delta.index, Completion::of_delta(delta, wanted)))
            }
            Event::Done(mut output) => {
                output.completions.clear();
                Group::new(index, &output, wanted).map(Item::Group)
            }
        });
        let rest = matches!(item, Ok(Item::Sample(..))).then_some(streaming);
        Some((item, rest))
    };
    stream::unfold(Some(streaming), next).boxed()
}

#[pymethods]
impl Batch {
    /// Read this, call `take` until it gives `None`, and only then `wait` or `listen` with it.
    fn wakes(&self) -> PyResult<u64> {
        Ok(self.0.get()?.waiters.wakes())
    }

    /// The next result, if there is one.
    fn take<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let running = self.0.get()?;
        let next = py.detach(|| {
            let waker = Waker::from(running.waiters.clone());
            let polled = lock(&running.items).poll_next_unpin(&mut Context::from_waker(&waker));
            match polled {
                Poll::Ready(item) => item.inspect(|_| running.origins.catch_up()).transpose(),
                Poll::Pending => Ok(None),
            }
        });
        let Some((index, item)) = next? else { return Ok(None) };
        let is_sample = matches!(item, Item::Sample(..));
        let item = item.into_pyobject(py)?;
        if is_sample {
            running.origins.stamp(index, &item.get_item(1)?)?;
        } else {
            for sample in item.get_item("completions")?.try_iter()? {
                running.origins.stamp(index, &sample?)?;
            }
        }
        Ok(Some(item))
    }

    /// Returns when there may be more to take, or after `seconds`.
    fn wait(&self, py: Python<'_>, wakes: u64, seconds: f64) -> PyResult<()> {
        let waiters = &self.0.get()?.waiters;
        py.detach(|| waiters.wait(wakes, Duration::from_secs_f64(seconds)));
        Ok(())
    }

    /// Rings `bell` once, when there may be more to take.
    fn listen(&self, wakes: u64, bell: &Bell, wait_id: u64) -> PyResult<()> {
        self.0.get()?.waiters.listen(wakes, bell, wait_id);
        Ok(())
    }

    /// Ends the unfinished samples, which then come with their tokens so far.
    fn abort(&self) -> PyResult<()> {
        self.0.get()?.aborts.iter().for_each(AbortHandle::abort);
        Ok(())
    }

    /// Aborts the requests that have not been taken, and drops their results.
    fn close(&self) {
        if let Ok(running) = self.0.get() {
            lock(&running.items).clear();
        }
    }
}
