//! A caller's side of a submitted request.

use std::collections::HashMap;
use std::sync::mpsc;
use std::time::Duration;

use rollick_core::RequestId;
use rollick_text::TextStream;

use crate::command::Command;
use crate::transcript::Decoding;
use crate::{EngineError, Event, RequestOutput};

/// Aborts a request from elsewhere.
#[derive(Clone)]
pub struct AbortHandle {
    pub(crate) id: RequestId,
    pub(crate) commands: mpsc::Sender<Command>,
}

impl AbortHandle {
    /// Ends the unfinished samples, which keep their tokens so far.
    pub fn abort(&self) {
        _ = self.commands.send(Command::Abort(self.id));
    }
}

/// A submitted request. Dropping it aborts the request.
#[must_use = "dropping a pending request aborts it"]
pub struct Pending {
    pub(crate) handle: AbortHandle,
    pub(crate) events: flume::Receiver<Result<Event, EngineError>>,
}

impl Pending {
    /// Blocks until every sample has ended.
    pub fn wait(self) -> Result<RequestOutput, EngineError> {
        self.events.recv().unwrap_or(Err(EngineError::Stopped)).map(whole)
    }

    /// `None` if it is not done in time.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<RequestOutput, EngineError>> {
        Some(receive_within(&self.events, timeout)?.map(whole))
    }

    /// [`Pending::wait`] for any async runtime.
    pub async fn output(self) -> Result<RequestOutput, EngineError> {
        self.events.recv_async().await.unwrap_or(Err(EngineError::Stopped)).map(whole)
    }

    /// Ends the unfinished samples. Waiting then gives their tokens so far.
    pub fn abort(&self) {
        self.handle.abort();
    }

    /// Lets another thread abort the request while this one waits.
    pub fn abort_handle(&self) -> AbortHandle {
        self.handle.clone()
    }
}

pub(crate) fn receive_within<T>(
    receiver: &flume::Receiver<Result<T, EngineError>>,
    timeout: Duration,
) -> Option<Result<T, EngineError>> {
    match receiver.recv_timeout(timeout) {
        Err(flume::RecvTimeoutError::Timeout) => None,
        received => Some(received.unwrap_or(Err(EngineError::Stopped))),
    }
}

fn whole(event: Event) -> RequestOutput {
    match event {
        Event::Done(output) => output,
        Event::Delta(_) => unreachable!("only streams get deltas"),
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.events.is_disconnected() {
            self.abort();
        }
    }
}

/// A request whose tokens come as they are made. Dropping it aborts the request.
///
/// The engine never waits for it: tokens that are not read are kept, as a whole reply's would be.
#[must_use = "dropping a stream aborts its request"]
pub struct Streaming {
    pending: Pending,
    decoding: Option<Decoding>,
    texts: HashMap<usize, Option<TextStream>>,
    verdict: flume::Receiver<EngineError>,
}

impl Streaming {
    pub(crate) fn new(
        pending: Pending,
        decoding: Option<Decoding>,
        verdict: flume::Receiver<EngineError>,
    ) -> Self {
        Self { pending, decoding, texts: HashMap::new(), verdict }
    }

    /// Waits until the engine has taken the request. A pause or a sleep cannot refuse it after that.
    pub async fn accepted(&self) -> Result<(), EngineError> {
        self.verdict.recv_async().await.map_or(Ok(()), Err)
    }

    /// The next event, up to [`Event::Done`] or an error.
    pub async fn next(&mut self) -> Result<Event, EngineError> {
        let mut event =
            self.pending.events.recv_async().await.unwrap_or(Err(EngineError::Stopped))?;
        if let Event::Delta(delta) = &mut event {
            delta.charge = None;
        }
        if let (Event::Delta(delta), Some(decoding)) = (&mut event, &self.decoding) {
            let stream = self.texts.entry(delta.index).or_default();
            delta.text = Some(decoding.advance(stream, &delta.tokens, delta.finish.as_ref())?);
        }
        Ok(event)
    }

    /// Lets another thread abort the request while this one waits.
    pub fn abort_handle(&self) -> AbortHandle {
        self.pending.abort_handle()
    }
}
