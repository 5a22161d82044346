//! The engine's thread.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};

use rollick_core::{
    Executor, ExecutorError, RequestId, Scheduler, SchedulerConfig, Stats, ValidRequest,
};

use crate::Observer;
use crate::results::{Open, Results};

pub(crate) enum Command {
    Submit { id: RequestId, request: Arc<ValidRequest>, open: Box<Open> },
    Abort(RequestId),
    ResetPrefixCache,
    Observe(Arc<dyn Observer>),
    Shutdown,
}

/// Serves commands until shutdown or a failure. However it ends, panics included, dropping its
/// reply channels tells every waiting caller.
pub(crate) fn run(
    executor: &mut dyn Executor,
    config: SchedulerConfig,
    commands: Receiver<Command>,
    stats: &Mutex<Stats>,
) -> Result<(), ExecutorError> {
    let mut scheduler = Scheduler::new(config);
    let mut results = Results::default();
    loop {
        let awaited = scheduler.is_idle().then(|| commands.recv().unwrap_or(Command::Shutdown));
        for command in awaited.into_iter().chain(commands.try_iter()) {
            match command {
                Command::Submit { id, request, open } => {
                    scheduler.add(id, &request);
                    results.open(id, *open);
                }
                Command::Abort(id) => scheduler.abort(id, &mut results),
                Command::ResetPrefixCache => scheduler.reset_prefix_cache(),
                Command::Observe(observer) => results.observer = Some(observer),
                Command::Shutdown => return Ok(()),
            }
        }
        while let Some(plan) = scheduler.schedule(&mut results) {
            executor.submit(&plan)?;
        }
        if scheduler.awaits_output() {
            scheduler.update(executor.collect()?, &mut results);
        }
        // Before the replies, so that a caller with an answer sees counters that include it.
        *stats.lock().expect("no holder panics") = scheduler.stats();
        results.deliver();
    }
}
