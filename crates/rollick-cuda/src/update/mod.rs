//! Updates from tensors that are on the GPU already. The host sees their digests, and no value.

mod digest;
mod pack;
#[cfg(test)]
mod tests;

use rollick_core::ExecutorError;
use rollick_model::{
    Decoder, DeviceLinear, DeviceValues, DeviceVector, DeviceWeights, Digest, Intake,
};

use crate::gpu::Gpu;
use crate::weights::Weights;

pub(crate) struct Updater<'a> {
    pub gpu: &'a mut dyn Gpu,
    pub weights: &'a mut Weights,
}

impl DeviceWeights for Updater<'_> {
    fn intake(&self) -> Intake {
        let (gpu, stream) = self.gpu.intake();
        Intake { gpu, stream, weight_bytes: self.weights.bytes() }
    }

    fn digest(&mut self, tensors: &[DeviceValues]) -> Result<Vec<Digest>, ExecutorError> {
        Ok(digest::digests(self.gpu, tensors)?)
    }

    fn reserve(&mut self, keep: bool) -> Result<(), ExecutorError> {
        Ok(self.weights.reserve(self.gpu, keep)?)
    }

    fn write(&mut self, update: &Decoder<DeviceLinear, DeviceVector>) -> Result<(), ExecutorError> {
        let start = self.weights.start().expect("their memory is reserved");
        let queued = self.weights.decoder_at(start).try_zip(
            update,
            &mut &mut *self.gpu,
            |matrix, linear, gpu| pack::linear(*gpu, matrix, linear),
            |target, vector, gpu| pack::vector(*gpu, *target, vector),
        );
        // The tensors' owner may free them as soon as this returns.
        let finished = self.gpu.read(start, 0);
        Ok(queued.and(finished).map(drop)?)
    }
}
