//! What a back end does with its weights and its memory.

use rollick_core::{Executor, ExecutorError};

use crate::{Decoder, Linear, Vector};

/// An executor whose weights can change. No plan is in flight during any of these calls.
pub trait ModelExecutor: Executor {
    /// Overwrites the weights that `update` has, asleep or awake.
    fn write_weights(&mut self, update: &Decoder<Linear, Vector>) -> Result<(), ExecutorError>;

    /// Frees the KV cache and all of a GPU's memory. It may be asleep already.
    fn sleep(&mut self, keep_weights: bool) -> Result<(), ExecutorError>;

    /// After an error it is still asleep, and may try again.
    fn wake(&mut self) -> Result<(), ExecutorError>;
}
