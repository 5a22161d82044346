//! What the control routes remember between calls.

pub mod collective;
pub(crate) mod deltas;
pub(crate) mod groups;
pub(crate) mod senders;
pub(crate) mod staging;

use std::sync::Mutex;

use serde::Deserialize;
use utoipa::ToSchema;

#[derive(Default)]
pub(crate) struct Controls {
    /// Updates go one at a time, so that retries neither reorder nor multiply them in memory.
    pub updating: tokio::sync::Mutex<()>,
    pub deltas: deltas::Deltas,
    pub groups: groups::Groups,
    pub staging: staging::Staging,
    /// A repeated /continue_generation must not overtake the update that the first one applies.
    pub continuing: tokio::sync::Mutex<()>,
    pub released: Mutex<Vec<MemoryTag>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MemoryTag {
    Weights,
    KvCache,
    CudaGraph,
}
