//! The queue of pauses, updates and sleeps.

use std::collections::VecDeque;

use crate::command::{Done, Operation};
use crate::{EngineError, PauseMode};

pub(super) struct Queued {
    pub number: u64,
    pub operation: Operation,
    pub done: Done,
}

/// The operations that wait for their turn.
#[derive(Default)]
pub(super) struct Operations {
    /// The number of the last one that was queued.
    pub accepted: u64,
    pub queue: VecDeque<Queued>,
}

impl Operations {
    pub fn will_drop_kv(&self) -> bool {
        self.queue.iter().any(|queued| {
            matches!(queued.operation, Operation::Update { .. } | Operation::Sleep { .. })
        })
    }

    pub fn forget_withdrawn(&mut self) {
        self.queue.retain(|queued| match &queued.operation {
            Operation::Update { weights, .. } => weights.lock().is_ok_and(|slot| slot.is_some()),
            _ => true,
        });
    }

    /// The next one does not wait for requests to finish.
    pub fn is_urgent(&self) -> bool {
        let next = self.queue.front().map(|queued| &queued.operation);
        matches!(next, Some(Operation::Wake(_) | Operation::ClearCache))
    }

    pub fn call_off_pauses(&mut self, chosen: impl Fn(PauseMode) -> bool) {
        self.queue.retain(|Queued { operation, done, .. }| {
            let off = matches!(operation, &Operation::Pause { mode, .. } if chosen(mode));
            _ = off.then(|| done.send(Err(EngineError::CalledOff)));
            !off
        });
    }
}
