//! Carries out pauses, updates and sleeps.
//!
//! An operation changes the state as soon as it comes. It then waits, in order, for quiet: no plan
//! in flight, and either no request or no step allowed.

use std::sync::Arc;

use rollick_core::ExecutorError;
use rollick_model::{Digests, Weights};

use super::Worker;
use super::operations::{Operations, Queued};
use crate::command::{Done, Operation};
use crate::state::Change;
use crate::{EngineError, PauseMode, SleepLevel, Status};

impl Worker {
    /// No step may be planned.
    pub(super) fn frozen(&self) -> bool {
        !self.state.may_step() || self.operations.is_urgent()
    }

    /// A new request may not start yet.
    pub(super) fn defers_requests(&self) -> bool {
        !self.operations.queue.is_empty() || self.state.is_paused() || self.state.is_sleeping()
    }

    pub(super) fn accept(&mut self, operation: Operation, done: Done) {
        let (change, mode) = match operation {
            Operation::Pause { mode, .. } => (Some(Change::Pause(mode)), Some(mode)),
            Operation::Sleep { mode, .. } => (Some(Change::Sleep(mode)), Some(mode)),
            Operation::Resume => (Some(Change::Resume), None),
            Operation::Wake(tags) => (Some(Change::Wake(tags)), None),
            Operation::Update { .. } | Operation::ClearCache => (None, None),
        };
        change.into_iter().for_each(|change| self.apply(change));
        match operation {
            Operation::Pause { mode: PauseMode::Keep, .. } => {
                self.operations.call_off_pauses(|earlier| earlier == PauseMode::Wait);
            }
            _ if !self.state.is_paused() => self.operations.call_off_pauses(|_| true),
            _ => {}
        }
        // These have nothing left to do, and must not wait for requests.
        match operation {
            Operation::Resume => return self.answer(&done, Ok(())),
            Operation::Wake(_) if !self.state.is_waking() => return self.answer(&done, Ok(())),
            _ => {}
        }
        let Operations { accepted, queue } = &mut self.operations;
        *accepted += 1;
        queue.push_back(Queued { number: *accepted, operation, done });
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
            && (self.frozen() || !self.start_deferred(number))
            && let Some(Queued { operation, done, .. }) = self.operations.queue.pop_front()
        {
            let mut outcome = Ok(());
            match operation {
                Operation::Pause { clear_cache, .. } => {
                    self.apply(Change::Paused);
                    if clear_cache {
                        self.scheduler.suspend_all();
                    }
                }
                Operation::Resume => unreachable!("it is never queued"),
                Operation::Update { weights, version } => {
                    if let Some(weights) = &*weights.lock().expect("its caller only takes it") {
                        match self.admit(weights) {
                            Ok(digests) => self.update(weights, digests, version)?,
                            Err(refusal) => outcome = Err(refusal),
                        }
                    }
                }
                Operation::Sleep { level, .. } => self.sleep(level)?,
                Operation::Wake(_) => outcome = self.wake(),
                Operation::ClearCache => self.scheduler.suspend_all(),
            }
            self.answer(&done, outcome);
        }
        if !self.defers_requests() {
            self.start_deferred(u64::MAX);
        }
        Ok(())
    }

    pub(super) fn apply(&mut self, change: Change) {
        self.state = self.state.after(change);
    }

    /// Does what is left that could refuse an update, and gives the digests of its tensors.
    fn admit(&mut self, weights: &Weights) -> Result<Digests, EngineError> {
        let tensors = weights.on_device();
        if tensors.is_empty() {
            return Ok(weights.digests.clone());
        }
        let mut device = self.executor.device_weights().expect("it has an intake");
        let digests = device.digest(&tensors).map_err(EngineError::device_update)?;
        let digests = self.schema.check_digests(weights, digests)?;
        device.reserve(!weights.whole).map_err(EngineError::device_update)?;
        Ok(digests)
    }

    fn update(
        &mut self,
        weights: &Weights,
        digests: Digests,
        version: Option<String>,
    ) -> Result<(), ExecutorError> {
        self.results.holds.revoke_all(&mut self.scheduler);
        // The host's come first, as it reads a fused matrix back to write a part of it.
        self.executor.write_weights(&self.schema.decoder(weights))?;
        if !weights.on_device().is_empty() {
            let mut device = self.executor.device_weights().expect("it has an intake");
            device.write(&self.schema.decoder_on_device(weights))?;
        }
        Arc::make_mut(&mut self.digests).extend(digests);
        self.identify_weights();
        self.scheduler.weights_changed(&mut self.results);
        let fingerprint = || self.fingerprint.clone().unwrap_or_default();
        self.results.weight_version = version.unwrap_or_else(fingerprint).into();
        Ok(())
    }

    fn sleep(&mut self, level: SleepLevel) -> Result<(), ExecutorError> {
        self.results.holds.revoke_all(&mut self.scheduler);
        self.results.holds.source = None;
        self.scheduler.empty_cache();
        self.apply(Change::Slept);
        if level == SleepLevel::Discard {
            self.digests = Arc::default();
            self.identify_weights();
        }
        self.executor.sleep(level == SleepLevel::Offload)
    }

    fn wake(&mut self) -> Result<(), EngineError> {
        if self.state.is_freed() {
            self.executor.wake().map_err(|error| EngineError::Wake(error.to_string()))?;
        }
        self.apply(Change::Woke);
        Ok(())
    }

    pub(super) fn identify_weights(&mut self) {
        self.fingerprint = self.schema.fingerprint(&self.digests).map_err(String::from);
        self.apply(Change::Weights { whole: self.fingerprint.is_ok() });
    }

    /// A caller with an answer sees the state and the aborts that it brought.
    fn answer(&mut self, done: &Done, outcome: Result<(), EngineError>) {
        self.announce();
        self.deliver();
        _ = done.send(outcome);
    }

    /// Tells callers, and later transfers, what the engine now is.
    pub(super) fn announce(&mut self) {
        let (state, fingerprint) = (self.state, self.fingerprint.as_deref().unwrap_or_default());
        let store = (!state.is_freed()).then(|| self.executor.kv_store());
        self.results.holds.source = store.map(|store| (store, fingerprint.into()));
        let missing = self.fingerprint.as_ref().err().map_or("", String::as_str);
        let mut board = self.board.lock();
        // Adapters are still checked against weights that a sleep has dropped.
        if !self.digests.is_empty() {
            board.digests = self.digests.clone();
        }
        board.refusal = state.refusal().map(|refusal| refusal.error(missing));
        board.status = Status {
            weight_version: self.results.weight_version.clone(),
            fingerprint: fingerprint.into(),
            paused: state.is_paused(),
            sleeping: state.is_sleeping(),
            halted: !state.may_step(),
        };
    }
}
