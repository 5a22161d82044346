//! What a back end does with its weights and its memory.

use rollick_core::{Executor, ExecutorError};

use crate::{Decoder, DeviceLinear, DeviceValues, DeviceVector, Digest, Intake, Linear, Vector};

/// An executor whose weights can change. No plan is in flight during any of these calls.
pub trait ModelExecutor: Executor {
    /// Overwrites the weights that `update` has, asleep or awake.
    fn write_weights(&mut self, update: &Decoder<Linear, Vector>) -> Result<(), ExecutorError>;

    /// `None` unless it takes tensors in a GPU's memory.
    fn device_weights(&mut self) -> Option<Box<dyn DeviceWeights + '_>> {
        None
    }

    /// Frees the KV cache and all of a GPU's memory. It may be asleep already.
    fn sleep(&mut self, keep_weights: bool) -> Result<(), ExecutorError>;

    /// After an error it is still asleep, and may try again.
    fn wake(&mut self) -> Result<(), ExecutorError>;
}

/// The steps of an update from a GPU's memory, asleep or awake. Each is done with the tensors when it
/// returns, and only an error of `write` leaves the weights in doubt.
pub trait DeviceWeights {
    fn intake(&self) -> Intake;

    fn digest(&mut self, tensors: &[DeviceValues]) -> Result<Vec<Digest>, ExecutorError>;

    /// Gives the weights their memory on the GPU, if a sleep has freed it. Without `keep` the
    /// present values may be lost, since the update replaces them all.
    fn reserve(&mut self, keep: bool) -> Result<(), ExecutorError>;

    fn write(&mut self, update: &Decoder<DeviceLinear, DeviceVector>) -> Result<(), ExecutorError>;
}
