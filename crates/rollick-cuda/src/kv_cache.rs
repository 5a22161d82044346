//! The paged KV cache, whose blocks also hold recurrent states.

use rollick_core::setting::GPU_MEMORY_UTILIZATION;
use rollick_core::{BLOCK_SIZE, Capacity, StepPlan};
use rollick_model::{DeltaNetSpec, ModelConfig};

use crate::allocator::Allocator;
use crate::gpu::{DevicePtr, Gpu, Launch};
use crate::layout::{CopyParams, NONE};
use crate::{CudaConfig, CudaError, KvSize};

const DEFAULT_UTILIZATION: f64 = 0.9;

/// The sizes of one DeltaNet layer's state. kernels/delta_net.cu explains them.
#[derive(Clone, Copy)]
pub(crate) struct StateLayout {
    pub strips: usize,
    pub history_units: usize,
    pub units: usize,
}

impl StateLayout {
    pub const KEY_DIM: usize = 128;
    pub const STRIP: usize = 16;
    pub const UNIT_BYTES: usize = 4 * 4 * Self::KEY_DIM;

    pub fn new(spec: &DeltaNetSpec) -> Self {
        let strips = spec.value_dim.div_ceil(Self::STRIP);
        let history_units = (4 * (spec.taps - 1) * spec.channels()).div_ceil(Self::UNIT_BYTES);
        Self { strips, history_units, units: history_units + 4 * strips * spec.value_heads }
    }
}

/// `[layer][block]`, so that one layer's blocks share pages.
#[derive(Clone, Copy)]
pub(crate) struct KvCache {
    pub start: DevicePtr,
    /// Those with attention.
    pub layers: usize,
    pub blocks: usize,
    /// Of one block in one layer.
    pub block_bytes: usize,
    /// The blocks of one sample's recurrent state.
    pub state_blocks: usize,
    /// Has room for all the copies of a plan.
    copies: DevicePtr,
}

fn block_bytes(model: &ModelConfig) -> usize {
    2 * 2 * BLOCK_SIZE * model.kv_size()
}

impl KvCache {
    pub fn state_blocks(model: &ModelConfig) -> usize {
        let units: usize = model.delta_net_layers().map(|spec| StateLayout::new(&spec).units).sum();
        (units * StateLayout::UNIT_BYTES)
            .div_ceil(block_bytes(model) * model.attention_layers().count())
    }

    /// Comes last, and takes what the engine's share of the GPU has left.
    pub fn new(
        model: &ModelConfig,
        config: &CudaConfig,
        memory: &mut Allocator,
    ) -> Result<Self, CudaError> {
        let (layers, block_bytes) = (model.attention_layers().count(), block_bytes(model));
        let (all_layers, state_blocks) = (block_bytes * layers, Self::state_blocks(model));
        let copies = memory.alloc("activations", 8 * config.max_batch() * (1 + state_blocks))?;

        let (device, used) = (memory.gpu.memory()?, memory.used);
        let left = |share: f64| ((device.total as f64 * share) as usize).saturating_sub(used);
        let reserved = Capacity { state_blocks, ..Capacity::plain(0) }.reserved_blocks();
        let blocks = match config.kv_size {
            KvSize::Blocks(blocks) => blocks,
            KvSize::Utilization(share) => left(share) / all_layers,
            KvSize::Default => {
                // The driver needs some more for graphs.
                let room = left(DEFAULT_UTILIZATION).min(device.free / 20 * 19);
                let per_sample = config.max_model_len.div_ceil(BLOCK_SIZE) + reserved;
                (room / all_layers).min(config.max_num_seqs * per_sample)
            }
        };
        if blocks <= reserved && !matches!(config.kv_size, KvSize::Blocks(_)) {
            return Err(CudaError::Memory(format!(
                "the weights and buffers take {} of {} MB, which leaves no KV cache; raise \
                 {GPU_MEMORY_UTILIZATION}, or free the GPU",
                used / 1_000_000,
                device.total / 1_000_000,
            )));
        }
        let start = memory.alloc("the KV cache", blocks * all_layers)?;
        Ok(Self { start, layers, blocks, block_bytes, state_blocks, copies })
    }

    pub fn layer(&self, layer: usize) -> DevicePtr {
        self.start + (layer * self.blocks * self.block_bytes) as u64
    }

    /// Makes a plan's copies, and clears the states that it starts.
    pub fn prepare(&self, gpu: &mut dyn Gpu, plan: &StepPlan) -> Result<(), CudaError> {
        let new = plan.chunks.iter().filter(|chunk| chunk.position == 0);
        let cleared = new.flat_map(|chunk| &plan.blocks[chunk.state.clone()]).map(|&to| [NONE, to]);
        let pairs: Vec<_> =
            plan.copies.iter().map(|copy| [copy.from, copy.to]).chain(cleared).collect();
        if pairs.is_empty() {
            return Ok(());
        }
        gpu.upload(self.copies, bytemuck::cast_slice(&pairs))?;
        let params = CopyParams {
            pairs: self.copies,
            cache: self.start,
            blocks: self.blocks as u32,
            block_vectors: (self.block_bytes / 16) as u32,
        };
        Launch::new("copy_blocks", [pairs.len(), self.layers], 256, 0).run(gpu, params)
    }
}
