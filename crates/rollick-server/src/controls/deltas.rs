//! The checkpoint that SkyRL's deltas are applied to.

use std::sync::{Mutex, MutexGuard};

use rollick_engine::PatchedCheckpoint;

use crate::error::ApiError;
use crate::unsupported::{FROM_A_FOLDER, unsupported};

/// The trainer's weights as of its last delta, once it has begun.
#[derive(Default)]
pub(crate) struct Deltas(Mutex<Option<PatchedCheckpoint>>);

impl Deltas {
    /// It is held while files are read, so only threads that may block take it.
    pub fn lock(&self) -> MutexGuard<'_, Option<PatchedCheckpoint>> {
        self.0.lock().expect("no holder panics")
    }

    pub fn with<T>(
        &self,
        act: impl FnOnce(&mut PatchedCheckpoint) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        act(self
            .lock()
            .as_mut()
            .ok_or_else(|| unsupported("this kind of transfer", FROM_A_FOLDER))?)
    }
}
