//! The engine's thread.

mod census;
mod operations;
mod stopwatch;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use rollick_core::{ExecutorError, RequestId, Scheduler, Stats, ValidRequest};
use rollick_model::{Digests, ModelExecutor, Schema};

use self::census::Census;
use self::operations::Operations;
pub(crate) use self::operations::{Done, Operation};
use self::stopwatch::Stopwatch;
use crate::holds::{Holds, Outcome};
use crate::results::{Open, Results};
use crate::state::{Event, State};
use crate::{EngineError, Observer, PauseRules, SampleTotals, Setup, Status, TimeSpent};

pub(crate) enum Command {
    Submit {
        id: RequestId,
        request: Arc<ValidRequest>,
        open: Box<Open>,
    },
    Abort(RequestId),
    /// A transfer is done with its blocks.
    Release(u64, Outcome),
    Operate(Operation, Done),
    /// An update has been withdrawn.
    Withdraw,
    ResetPrefixCache,
    Follow(PauseRules),
    Observe(Arc<dyn Observer>),
    Shutdown,
}

/// What callers can see of the thread without asking it.
#[derive(Default)]
pub(crate) struct Board {
    pub stats: Stats,
    pub samples: SampleTotals,
    pub time: TimeSpent,
    pub status: Status,
    pub digests: Arc<Digests>,
    /// Why a new request would be refused.
    pub refusal: Option<EngineError>,
}

#[derive(Clone, Default)]
pub(crate) struct SharedBoard(Arc<Mutex<Board>>);

impl SharedBoard {
    pub fn lock(&self) -> MutexGuard<'_, Board> {
        self.0.lock().expect("no holder panics")
    }
}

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
    held: BTreeMap<RequestId, (u64, Arc<ValidRequest>)>,
    held_samples: usize,
    census: Census,
    stopwatch: Stopwatch,
    board: SharedBoard,
}

impl Worker {
    pub fn new(setup: Setup, commands: Sender<Command>, board: SharedBoard) -> Self {
        let holds = Holds::new(commands, setup.executor.capacity().routes_per_row);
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
            held: BTreeMap::new(),
            held_samples: 0,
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
                self.apply(Event::Rules(rules));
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
        if self.holds_requests() {
            self.held_samples += request.n as usize;
            self.held.insert(id, (self.operations.accepted, request));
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

    /// Starts the held requests that came before that operation. False if there are none.
    fn start_held(&mut self, operation: u64) -> bool {
        let due: Vec<_> = self.held.extract_if(.., |_, (after, _)| *after < operation).collect();
        for (id, (_, request)) in &due {
            self.held_samples -= request.n as usize;
            self.start(*id, request);
        }
        !due.is_empty()
    }

    fn abort(&mut self, id: RequestId) {
        if let Some((_, request)) = self.held.remove(&id) {
            self.held_samples -= request.n as usize;
            self.scheduler.add(id, &request);
        }
        self.results.holds.revoke_import(id, &mut self.scheduler);
        self.scheduler.abort(id, &mut self.census.before(&mut self.results));
    }

    fn deliver(&mut self) {
        let mut stats = self.scheduler.stats();
        stats.waiting += self.held_samples;
        // Before the replies, so that a caller with an answer sees counters that include it.
        let mut board = self.board.lock();
        (board.stats, board.time) = (stats, self.stopwatch.spent);
        self.census.report(&mut board.samples);
        drop(board);
        self.results.deliver();
    }
}
