//! The jobs that the server leaves to a host with torch.distributed, which the Python package is.

use std::net::IpAddr;
use std::sync::mpsc;

use rollick_engine::NamedTensor;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use utoipa::ToSchema;

/// Where the server sends its jobs. The host must not let one hold up the others.
pub struct Host {
    pub jobs: mpsc::Sender<Job>,
    /// The ordinal of the GPU that NCCL is to use.
    pub gpu: usize,
}

pub(crate) type Outcome = Result<Vec<NamedTensor>, String>;

pub struct Job {
    pub(crate) task: Task,
    pub(crate) done: oneshot::Sender<Outcome>,
}

impl Job {
    /// Its task, as python/rollick/_groups.py reads it.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.task).expect("a task is plain data")
    }

    /// Gives the tensors that were to be kept, or the cause of a failure.
    pub fn finish(self, outcome: Result<Vec<NamedTensor>, String>) {
        // The server may have stopped waiting.
        _ = self.done.send(outcome);
    }
}

/// Groups go by a serial number, since a name is used again after a failure.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Task {
    Join { serial: u64, membership: Membership, gpu: usize, seconds: f64 },
    Receive { serial: u64, tensors: Vec<Incoming> },
    Leave { serial: u64 },
}

#[derive(Serialize)]
pub(crate) struct Membership {
    pub name: String,
    /// Already checked against the flag.
    pub address: IpAddr,
    pub port: u16,
    pub rank: u32,
    pub world_size: u32,
    pub backend: GroupBackend,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum GroupBackend {
    #[default]
    Nccl,
    Gloo,
}

/// One broadcast from rank 0.
#[derive(Serialize)]
pub(crate) struct Incoming {
    pub name: String,
    /// As torch names it.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// The others are received only so that the sender can go on.
    pub keep: bool,
}
