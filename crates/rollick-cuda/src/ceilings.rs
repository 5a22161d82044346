//! What this GPU can do at best, for the benchmark to compare with.

use std::time::Instant;

use rollick_core::Ceilings;

use crate::allocator::Allocator;
use crate::gpu::{Gpu, Launch};
use crate::layout::CeilingParams;
use crate::{Cuda, CudaError};

/// Together far larger than the L2 cache.
const BYTES_PER_MULTIPROCESSOR: usize = 8 << 20;
const THREADS: usize = 256;

impl Cuda {
    /// The arithmetic ceiling is that of `mma.sync`. Hopper's `wgmma` has a higher one.
    pub fn measure_ceilings(mut self) -> Result<Ceilings, CudaError> {
        let gpu = &mut *self.gpu;
        let multiprocessors = gpu.properties().multiprocessors;
        let (blocks, bytes) = (4 * multiprocessors, multiprocessors * BYTES_PER_MULTIPROCESSOR);
        let buffer = Allocator::new(gpu).zeroed("the bandwidth test", bytes)?;
        let params = CeilingParams { buffer, vectors: (bytes / 16) as u32, rounds: 1 };
        let mut rate =
            |kernel| rounds_per_second(gpu, Launch::new(kernel, [blocks, 1], THREADS, 0), params);
        let flops_per_round = blocks * THREADS / 32 * 8 * (2 * 16 * 8 * 16);
        Ok(Ceilings {
            flops: flops_per_round as f64 * rate("multiply_add")?,
            bandwidth: bytes as f64 * rate("read_memory")?,
        })
    }
}

/// Doubles the rounds until a launch is long enough for the host's clock, and takes the best rate.
fn rounds_per_second(
    gpu: &mut dyn Gpu,
    launch: Launch,
    mut params: CeilingParams,
) -> Result<f64, CudaError> {
    let (mut best, mut long_runs) = (0f64, 0);
    while long_runs < 4 {
        let start = Instant::now();
        launch.run(gpu, params)?;
        gpu.read(params.buffer, 4)?;
        let seconds = start.elapsed().as_secs_f64();
        best = best.max(f64::from(params.rounds) / seconds);
        if seconds < 0.03 { params.rounds *= 2 } else { long_runs += 1 }
    }
    Ok(best)
}
