//! The engine's thread.

mod census;
mod control;
mod operations;
mod stopwatch;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use rollick_core::{ExecutorError, RequestId, Scheduler, ValidRequest};
use rollick_model::{Digests, ModelExecutor, Schema};

use self::census::Census;
use self::operations::Operations;
use self::stopwatch::Stopwatch;
use crate::board::SharedBoard;
use crate::command::Command;
use crate::holds::Holds;
use crate::results::{Open, Results};
use crate::state::{Change, State};
use crate::{EngineError, Setup};

pub(crate) struct Worker {
    /// Before the executor, so that transfers lose their blocks before the memory goes.
    results: Results,
    executor: Box<dyn ModelExecutor>,
    scheduler: Scheduler,
    schema: Arc<Schema>,
    /// Of the tensors that the executor has.
    digests: Arc<Digests>,
    /// Their fingerprint, or the name of a tensor that a sleep dropped.
    fingerprint: Result<String, String>,
    state: State,
    operations: Operations,
    /// Requests that came during a pause, or after an operation that has yet to run. Each has the
    /// number of the last operation before it.
    deferred: BTreeMap<RequestId, (u64, Arc<ValidRequest>)>,
    deferred_samples: usize,
    census: Census,
    stopwatch: Stopwatch,
    board: SharedBoard,
}

impl Worker {
    pub fn new(setup: Setup, commands: Sender<Command>, board: SharedBoard) -> Self {
        let release = move |hold, outcome| _ = commands.send(Command::Release(hold, outcome));
        let holds = Holds::new(Arc::new(release), setup.executor.capacity().routes_per_row);
        let routing = setup.routing();
        let mut worker = Self {
            scheduler: Scheduler::new(setup.scheduler_config()),
            results: Results::new(holds, setup.weight_version.into(), routing),
            executor: setup.executor,
            schema: setup.schema,
            digests: Arc::new(setup.digests),
            fingerprint: Ok(String::new()),
            state: State::default(),
            operations: Operations::default(),
            deferred: BTreeMap::new(),
            deferred_samples: 0,
            census: Census::default(),
            stopwatch: Stopwatch::default(),
            board,
        };
        worker.identify_weights();
        worker.announce();
        worker
    }

    /// Serves commands until shutdown or a failure. However it ends, panics included, dropping its
    /// reply channels tells every waiting caller.
    pub fn run(mut self, commands: Receiver<Command>) -> Result<(), ExecutorError> {
        let mut busy = false;
        loop {
            let awaited = (!busy).then(|| commands.recv().unwrap_or(Command::Shutdown));
            for command in awaited.into_iter().chain(commands.try_iter()) {
                if let Command::Shutdown = command {
                    return Ok(());
                }
                self.take(command);
            }
            busy = self.turn()?;
        }
    }

    /// Does what is due, and then one step. False if there was none to do.
    fn turn(&mut self) -> Result<bool, ExecutorError> {
        self.operate()?;
        let started = Instant::now();
        self.plan()?;
        if !self.scheduler.awaits_output() && self.operations.will_drop_kv() {
            // Its requests cannot run, and may lack only the blocks of exports that it will drop.
            self.results.holds.revoke_exports(&mut self.scheduler);
            self.plan()?;
        }
        let busy = self.scheduler.awaits_output();
        if busy {
            let output = self.executor.collect()?;
            self.scheduler.update(output, &mut self.census.before(&mut self.results));
            self.stopwatch.collected(started.elapsed());
        }
        if self.scheduler.is_idle() {
            self.stopwatch.idle();
        }
        self.deliver();
        Ok(busy)
    }

    fn plan(&mut self) -> Result<(), ExecutorError> {
        while !self.frozen()
            && let Some(plan) = self.scheduler.schedule(&mut self.census.before(&mut self.results))
        {
            self.stopwatch.planned(&plan, &self.scheduler.stats());
            self.executor.submit(&plan)?;
        }
        Ok(())
    }

    fn take(&mut self, command: Command) {
        match command {
            Command::Submit { id, request, open } => self.submit(id, request, *open),
            Command::Abort(id) => self.abort(id),
            Command::Release(hold, outcome) => {
                let failed = self.results.holds.release(hold, outcome, &mut self.scheduler);
                if let Some((id, cause)) = failed {
                    self.results.fail(id, EngineError::Transfer(cause));
                    self.abort(id);
                }
            }
            Command::Operate(operation, done) => self.accept(operation, done),
            Command::Withdraw => self.operations.forget_withdrawn(),
            Command::ResetPrefixCache => self.scheduler.reset_prefix_cache(),
            Command::Follow(rules) => {
                self.apply(Change::Rules(rules));
                self.announce();
            }
            Command::Observe(observer) => self.results.observer = Some(observer),
            Command::Shutdown => unreachable!("it ends the loop"),
        }
    }

    fn submit(&mut self, id: RequestId, request: Arc<ValidRequest>, open: Open) {
        if let Some(refusal) = self.board.lock().refusal.clone() {
            return open.refuse(refusal);
        }
        self.results.open(id, open);
        self.census.open(id, request.n);
        if self.defers_requests() {
            self.deferred_samples += request.n as usize;
            self.deferred.insert(id, (self.operations.accepted, request));
        } else {
            self.start(id, &request);
        }
    }

    fn start(&mut self, id: RequestId, request: &Arc<ValidRequest>) {
        self.scheduler.add(id, request);
        let handoff = self.results.handoff(id);
        if handoff.export {
            self.scheduler.export(id);
        }
        if handoff.import.is_some() {
            self.scheduler.import(id);
        }
    }

    /// Starts the deferred requests that came before that operation. False if there are none.
    fn start_deferred(&mut self, operation: u64) -> bool {
        let due: Vec<_> =
            self.deferred.extract_if(.., |_, (after, _)| *after < operation).collect();
        for (id, (_, request)) in &due {
            self.deferred_samples -= request.n as usize;
            self.start(*id, request);
        }
        !due.is_empty()
    }

    fn abort(&mut self, id: RequestId) {
        if let Some((_, request)) = self.deferred.remove(&id) {
            self.deferred_samples -= request.n as usize;
            self.scheduler.add(id, &request);
        }
        self.results.holds.revoke_import(id, &mut self.scheduler);
        self.scheduler.abort(id, &mut self.census.before(&mut self.results));
    }

    fn deliver(&mut self) {
        let mut stats = self.scheduler.stats();
        stats.waiting += self.deferred_samples;
        // Before the replies, so that a caller with an answer sees counters that include it.
        let mut board = self.board.lock();
        (board.stats, board.time) = (stats, self.stopwatch.spent);
        self.census.report(&mut board.samples);
        drop(board);
        self.results.deliver();
    }
}
