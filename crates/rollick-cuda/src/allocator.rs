//! Hands out device memory.

use bytemuck::Pod;

use rollick_core::setting::{
    GPU_MEMORY_UTILIZATION, KV_CACHE_TOKENS, MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS,
};

use crate::CudaError;
use crate::gpu::{DevicePtr, Gpu};

/// Allocates, keeps count, and says what did not fit.
pub(crate) struct Allocator<'a> {
    pub gpu: &'a mut dyn Gpu,
    pub used: usize,
}

impl<'a> Allocator<'a> {
    pub fn new(gpu: &'a mut dyn Gpu) -> Self {
        Self { gpu, used: 0 }
    }

    pub fn alloc(&mut self, purpose: &str, bytes: usize) -> Result<DevicePtr, CudaError> {
        match self.gpu.alloc(bytes) {
            Err(CudaError::Memory(_)) => Err(CudaError::Memory(format!(
                "no room for {purpose} ({} MB more, with {} MB taken and {} MB free); free the GPU, \
                 or lower {KV_CACHE_TOKENS}, {GPU_MEMORY_UTILIZATION}, {MAX_NUM_SEQS} or \
                 {MAX_NUM_BATCHED_TOKENS}",
                bytes / 1_000_000,
                self.used / 1_000_000,
                self.gpu.memory()?.free / 1_000_000,
            ))),
            result => {
                self.used += bytes;
                result
            }
        }
    }

    pub fn zeroed(&mut self, purpose: &str, bytes: usize) -> Result<DevicePtr, CudaError> {
        let start = self.alloc(purpose, bytes)?;
        self.gpu.zero(start, bytes)?;
        Ok(start)
    }

    pub fn filled<T: Pod>(&mut self, purpose: &str, values: &[T]) -> Result<DevicePtr, CudaError> {
        let start = self.alloc(purpose, size_of_val(values))?;
        self.gpu.upload(start, bytemuck::cast_slice(values))?;
        Ok(start)
    }
}
