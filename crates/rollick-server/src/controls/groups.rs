//! The process groups that the server is in. The host holds their connections.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use rollick_engine::NamedTensor;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::timeout;

use super::collective::{Host, Incoming, Job, Membership, Outcome, Task};
use crate::error::ApiError;

/// slime has a group for each pipeline stage. The same limit holds for the joins in progress.
const MAX_GROUPS: usize = 64;

pub(crate) struct Groups {
    host: OnceLock<Host>,
    by_name: Mutex<HashMap<String, Arc<ProcessGroup>>>,
    serials: AtomicU64,
    joining: Semaphore,
    closed: watch::Sender<bool>,
}

struct ProcessGroup {
    serial: u64,
    /// Broadcasts are matched by their order, so buckets go one at a time.
    turn: tokio::sync::Mutex<()>,
}

impl Default for Groups {
    fn default() -> Self {
        let (host, by_name, serials, closed) = Default::default();
        Self { host, by_name, serials, joining: Semaphore::new(MAX_GROUPS), closed }
    }
}

fn failure(message: String) -> ApiError {
    // slime waits for its own side before it reads the reply, so it may never show this.
    tracing::warn!("{}", message.escape_debug());
    ApiError::new(StatusCode::BAD_REQUEST, None, message)
}

impl Groups {
    pub fn set_host(&self, host: Host) {
        _ = self.host.set(host);
    }

    /// Ends every wait for a sender, which would hold up a shutdown.
    pub fn close(&self) {
        self.closed.send_replace(true);
    }

    pub(crate) fn host(&self) -> Result<&Host, ApiError> {
        let message = "only a server that the Python package started can join a process group: \
            run `python -m rollick serve`, or save a checkpoint and use /update_weights_from_disk";
        self.host.get().ok_or_else(|| failure(message.into()))
    }

    /// Replaces any group of that name, whose sender may have died.
    pub(crate) async fn join(
        &self,
        membership: Membership,
        limit: Duration,
    ) -> Result<(), ApiError> {
        let name = membership.name.clone();
        self.leave(&name);
        let full = || failure(format!("the server is in, or joining, {MAX_GROUPS} groups"));
        let _permit = self.joining.try_acquire().map_err(|_| full())?;
        if self.lock().len() >= MAX_GROUPS {
            return Err(full());
        }
        let (serial, gpu) = (self.serials.fetch_add(1, Ordering::Relaxed), self.host()?.gpu);
        let task = Task::Join { serial, membership, gpu, seconds: limit.as_secs_f64() };
        if let Err(cause) = self.run(task, limit).await {
            self.send(Task::Leave { serial });
            return Err(failure(format!("cannot join the group {name}: {cause}")));
        }
        let group = Arc::new(ProcessGroup { serial, turn: Default::default() });
        if let Some(old) = self.lock().insert(name, group) {
            self.send(Task::Leave { serial: old.serial });
        }
        Ok(())
    }

    /// A failure leaves the group, since its members no longer agree on what comes next.
    pub(crate) async fn receive(
        &self,
        name: &str,
        tensors: Vec<Incoming>,
        limit: Duration,
    ) -> Result<Vec<NamedTensor>, ApiError> {
        let group = self.lock().get(name).cloned().ok_or_else(|| unknown(name))?;
        let _turn = group.turn.lock().await;
        let outcome = self.run(Task::Receive { serial: group.serial, tensors }, limit).await;
        let mut groups = self.lock();
        // Leaving cuts a broadcast short, and NCCL need not report that.
        if !groups.get(name).is_some_and(|now| Arc::ptr_eq(now, &group)) {
            return Err(failure(format!("the server left the group {name} during the bucket")));
        }
        outcome.map_err(|cause| {
            groups.remove(name);
            self.send(Task::Leave { serial: group.serial });
            failure(format!("the bucket did not come, so the group {name} was left: {cause}"))
        })
    }

    /// False if the server was not in it.
    pub(crate) fn leave(&self, name: &str) -> bool {
        let group = self.lock().remove(name);
        group.map(|group| self.send(Task::Leave { serial: group.serial })).is_some()
    }

    fn send(&self, task: Task) -> oneshot::Receiver<Outcome> {
        let (done, outcome) = oneshot::channel();
        // Without a host the job is dropped, which the receiver shows.
        _ = self.host.get().map(|host| host.jobs.send(Job { task, done }));
        outcome
    }

    async fn run(&self, task: Task, limit: Duration) -> Outcome {
        let mut closed = self.closed.subscribe();
        tokio::select! {
            outcome = timeout(limit, self.send(task)) => match outcome {
                Ok(outcome) => outcome.unwrap_or_else(|_| Err("Python dropped the job".into())),
                Err(_) => Err(format!("it timed out; --weight-timeout-seconds is {}", limit.as_secs())),
            },
            _ = closed.wait_for(|&closed| closed) => Err("the server is shutting down".into()),
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<ProcessGroup>>> {
        self.by_name.lock().expect("no holder panics")
    }
}

pub(crate) fn unknown(name: &str) -> ApiError {
    let problem =
        format!("is {name:?}, a group that the server is not in; see /init_weights_update_group");
    ApiError::bad_request("group_name", &problem)
}
