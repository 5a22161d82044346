//! Fork and join, a few hundred times a step.
//!
//! Workers spin between the ops of a step and park when the engine is idle. A join waits for
//! tasks, not for workers, so a worker that the system has descheduled delays nobody.

use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// After these, a waiting thread lets others have its core.
const SPINS: usize = 256;
const PARK_AFTER: Duration = Duration::from_millis(2);

struct Job<'a> {
    task: &'a (dyn Fn(usize, usize) + Sync),
    tasks: usize,
}

#[derive(Default)]
struct Shared {
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// Has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

pub(crate) struct Pool {
    cursors: Arc<[Cursor]>,
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// The caller is one of the `threads`. The default is one for each usable physical core.
    pub fn new(threads: Option<usize>) -> std::io::Result<Self> {
        let threads = threads.unwrap_or_else(|| {
            let usable = thread::available_parallelism().map_or(1, usize::from);
            usable.min(sysinfo::System::physical_core_count().unwrap_or(usable)).max(1)
        });
        let cursors = (0..threads).map(|_| Cursor::default()).collect();
        let mut pool = Self { cursors, shared: Arc::default(), workers: Vec::new() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("rollick-cpu-{index}"));
            pool.workers.push(builder.spawn(move || shared.work(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task(index, thread)` for each index below `tasks`, lowest first.
    pub fn run(&mut self, tasks: usize, task: impl Fn(usize, usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|index| task(index, 0));
        }
        let job = Job { task: &task, tasks };
        let shared = &self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        shared.unclaimed.store(tasks, Release);
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        shared.drain(0);
        wait_until(|| shared.unfinished.load(Acquire) == 0, thread::yield_now);
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }

    /// As [`Pool::run`], but each thread has its own run of neighbouring items, and then helps others.
    pub fn run_in_order(&mut self, items: usize, item: impl Fn(usize, usize) + Sync) {
        let (threads, cursors) = (self.threads(), self.cursors.clone());
        cursors.iter().for_each(|cursor| cursor.0.store(0, Relaxed));
        self.run(threads.min(items), |_, thread| {
            for owner in (thread..threads).chain(0..thread) {
                let (run, cursor) = (share(items, threads, owner), &cursors[owner].0);
                while cursor.load(Relaxed) < run.len()
                    && let Some(index) = run.clone().nth(cursor.fetch_add(1, Relaxed))
                {
                    item(index, thread);
                }
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            _ = worker.join();
        }
    }
}

impl Shared {
    fn work(&self, thread: usize) {
        while !self.closed.load(Acquire) {
            self.drain(thread);
            let mut since = None;
            let called = || self.unclaimed.load(Relaxed) > 0 || self.closed.load(Relaxed);
            wait_until(called, || {
                if since.get_or_insert_with(Instant::now).elapsed() < PARK_AFTER {
                    thread::yield_now();
                } else {
                    thread::park();
                }
            });
        }
    }

    fn drain(&self, thread: usize) {
        while let Ok(left) = self.unclaimed.fetch_update(AcqRel, Relaxed, |n| n.checked_sub(1)) {
            // SAFETY: `run` published this job before its tasks, and neither returns nor starts
            // another until the task that we have just claimed is finished.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
            if catch_unwind(AssertUnwindSafe(|| (job.task)(job.tasks - left, thread))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }
}

fn wait_until(ready: impl Fn() -> bool, mut rest: impl FnMut()) {
    loop {
        for _ in 0..SPINS {
            if ready() {
                return;
            }
            spin_loop();
        }
        rest();
    }
}

/// Part `index` of `0..len` cut into `parts` nearly equal ones.
#[inline(always)]
pub(crate) fn share(len: usize, parts: usize, index: usize) -> std::ops::Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_also_after_the_workers_have_parked() {
        let mut pool = Pool::new(Some(4)).unwrap();
        for round in 0..2000 {
            let runs: Vec<_> = (0..round % 13).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), |index, _| _ = runs[index].fetch_add(1, Relaxed));
            pool.run_in_order(runs.len(), |index, _| _ = runs[index].fetch_add(2, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 3));
            if round % 500 == 0 {
                thread::sleep(3 * PARK_AFTER);
            }
        }
    }

    #[test]
    #[should_panic = "a CPU kernel panicked"]
    fn a_panic_in_a_task_reaches_the_caller() {
        Pool::new(Some(2)).unwrap().run(8, |index, _| assert_ne!(index, 5));
    }
}
