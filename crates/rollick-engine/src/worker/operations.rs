//! Pauses, updates and sleeps.
//!
//! An operation changes what the engine accepts as soon as it comes. It then waits, in order, for
//! quiet: no plan in flight, and either no request or all of them frozen.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rollick_core::ExecutorError;
use rollick_model::Weights;

use super::Worker;
use crate::{EngineError, PauseMode, SleepLevel, Status};

pub(crate) type Done = flume::Sender<Result<(), EngineError>>;

pub(crate) enum Operation {
    Pause {
        mode: PauseMode,
        clear_cache: bool,
    },
    Resume,
    /// Its caller withdraws it by taking the weights back.
    Update {
        weights: Arc<Mutex<Option<Weights>>>,
        version: Option<String>,
    },
    Sleep {
        level: SleepLevel,
        mode: PauseMode,
    },
    Wake,
}

struct Queued {
    number: u64,
    operation: Operation,
    done: Done,
}

#[derive(Default)]
pub(super) struct Operations {
    /// The number of the last one that was queued.
    pub accepted: u64,
    queue: VecDeque<Queued>,
    pause: Option<PauseMode>,
    sleep: Option<PauseMode>,
    /// The executor has freed its memory.
    offloaded: bool,
    /// A tensor that a sleep dropped and no update has brought back.
    missing: Option<String>,
}

impl Operations {
    pub fn holds_requests(&self) -> bool {
        !self.queue.is_empty() || self.pause.is_some() || self.sleep.is_some()
    }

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

    fn call_off_pauses(&mut self, chosen: impl Fn(PauseMode) -> bool) {
        self.queue.retain(|Queued { operation, done, .. }| {
            let off = matches!(operation, &Operation::Pause { mode, .. } if chosen(mode));
            _ = off.then(|| done.send(Err(EngineError::CalledOff)));
            !off
        });
    }

    fn refusal(&self) -> Option<EngineError> {
        match (self.pause, self.sleep) {
            (_, Some(PauseMode::Abort | PauseMode::Wait)) => Some(EngineError::Asleep),
            (Some(PauseMode::Abort | PauseMode::Wait), _) => Some(EngineError::Paused),
            (None, None) => self.missing.clone().map(EngineError::NoWeights),
            _ => None,
        }
    }
}

impl Worker {
    /// No step may be planned.
    pub(super) fn frozen(&self) -> bool {
        let Operations { pause, sleep, offloaded, missing, .. } = &self.operations;
        [pause, sleep].contains(&&Some(PauseMode::Keep)) || *offloaded || missing.is_some()
    }

    pub(super) fn accept(&mut self, operation: Operation, done: Done) {
        let operations = &mut self.operations;
        let mode = match operation {
            Operation::Pause { mode, .. } => {
                if mode == PauseMode::Keep {
                    operations.call_off_pauses(|earlier| earlier == PauseMode::Wait);
                }
                Some(*operations.pause.insert(mode))
            }
            Operation::Sleep { mode, .. } => Some(*operations.sleep.insert(mode)),
            Operation::Update { .. } | Operation::Wake => None,
            // It cannot wait for quiet, which is what it calls off.
            Operation::Resume => {
                operations.pause = None;
                operations.call_off_pauses(|_| true);
                return self.answer(&done, Ok(()));
            }
        };
        // Waking an engine that is awake must not wait for its requests.
        if matches!(operation, Operation::Wake) && operations.sleep.is_none() {
            return self.answer(&done, Ok(()));
        }
        operations.accepted += 1;
        operations.queue.push_back(Queued { number: operations.accepted, operation, done });
        if mode == Some(PauseMode::Abort) {
            self.results.open_requests().into_iter().for_each(|id| self.abort(id));
        }
        self.announce();
    }

    /// Runs the operations whose turn has come. An error leaves the executor unusable.
    pub(super) fn operate(&mut self) -> Result<(), ExecutorError> {
        while !self.scheduler.awaits_output()
            && (self.frozen() || self.scheduler.is_idle())
            && let Some(&Queued { number, .. }) = self.operations.queue.front()
            && (self.frozen() || !self.start_held(number))
            && let Some(Queued { operation, done, .. }) = self.operations.queue.pop_front()
        {
            let mut outcome = Ok(());
            match operation {
                Operation::Pause { clear_cache: true, .. } => self.scheduler.suspend_all(),
                Operation::Pause { .. } | Operation::Resume => {}
                Operation::Update { weights, version } => {
                    if let Some(weights) = &*weights.lock().expect("its caller only takes it") {
                        self.update(weights, version)?;
                    }
                }
                Operation::Sleep { level, mode } => self.sleep(level, mode)?,
                Operation::Wake => outcome = self.wake(),
            }
            self.answer(&done, outcome);
        }
        if !self.operations.holds_requests() {
            self.start_held(u64::MAX);
        }
        Ok(())
    }

    fn update(&mut self, weights: &Weights, version: Option<String>) -> Result<(), ExecutorError> {
        self.results.holds.revoke_all(&mut self.scheduler);
        self.executor.write_weights(&self.schema.decoder(weights))?;
        self.digests.extend(weights.digests.clone());
        self.scheduler.weights_changed(&mut self.results);
        let fingerprint = || self.schema.fingerprint(&self.digests).unwrap_or_default();
        self.results.weight_version = version.unwrap_or_else(fingerprint).into();
        Ok(())
    }

    fn sleep(&mut self, level: SleepLevel, mode: PauseMode) -> Result<(), ExecutorError> {
        self.results.holds.revoke_all(&mut self.scheduler);
        self.results.holds.source = None;
        self.scheduler.empty_cache();
        (self.operations.sleep, self.operations.offloaded) = (Some(mode), true);
        if level == SleepLevel::Discard {
            self.digests.clear();
        }
        self.executor.sleep(level == SleepLevel::Offload)
    }

    fn wake(&mut self) -> Result<(), EngineError> {
        if self.operations.offloaded {
            self.executor.wake().map_err(|error| EngineError::Wake(error.to_string()))?;
        }
        // A sleep that came after this call already holds.
        let next = self.operations.queue.iter().find_map(|queued| match queued.operation {
            Operation::Sleep { mode, .. } => Some(mode),
            _ => None,
        });
        (self.operations.sleep, self.operations.offloaded) = (next, false);
        Ok(())
    }

    /// A caller with an answer sees the state and the aborts that it brought.
    fn answer(&mut self, done: &Done, outcome: Result<(), EngineError>) {
        self.announce();
        self.deliver();
        _ = done.send(outcome);
    }

    /// Tells callers, and later transfers, what the engine now is.
    pub(super) fn announce(&mut self) {
        let (operations, fingerprint) =
            (&mut self.operations, self.schema.fingerprint(&self.digests));
        operations.missing = fingerprint.as_ref().err().map(|&name| name.into());
        let fingerprint = fingerprint.unwrap_or_default();
        let store = (!operations.offloaded).then(|| self.executor.kv_store());
        self.results.holds.source = store.map(|store| (store, fingerprint.as_str().into()));
        let mut board = self.board.lock();
        board.refusal = operations.refusal();
        board.status = Status {
            weight_version: self.results.weight_version.clone(),
            fingerprint,
            paused: operations.pause.is_some(),
            sleeping: operations.sleep.is_some(),
        };
    }
}
