//! The stream that DLPack's producers make wait for their work.

use cudarc::driver::result;
use rollick_core::ExecutorError;
use rollick_model::IntakeStream;

use super::context::Context;
use crate::CudaError;

pub(super) struct Waiting(pub Context);

// SAFETY: the context owns only its stream, and any thread that has entered it may use that.
unsafe impl Send for Waiting {}
// SAFETY: as above, since the driver's calls are thread-safe.
unsafe impl Sync for Waiting {}

impl IntakeStream for Waiting {
    fn handle(&self) -> usize {
        self.0.stream as usize
    }

    fn wait(&self) -> Result<(), ExecutorError> {
        let _entered = self.0.enter().map_err(CudaError::from)?;
        // SAFETY: the stream is alive.
        Ok(unsafe { result::stream::synchronize(self.0.stream) }.map_err(CudaError::from)?)
    }
}
