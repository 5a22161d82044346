//! What the emulator shows to DLPack's producers. Its tensors lie in host memory.

use rollick_core::ExecutorError;
use rollick_model::IntakeStream;

/// No GPU has it, so neither the emulator nor a GPU ever takes the other's tensors.
pub(super) const ORDINAL: i32 = i32::MAX;

pub(super) struct NoStream;

impl IntakeStream for NoStream {
    fn handle(&self) -> usize {
        0xe000
    }

    fn wait(&self) -> Result<(), ExecutorError> {
        Ok(())
    }
}
