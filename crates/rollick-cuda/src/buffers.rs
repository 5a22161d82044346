//! Device memory. All of it is allocated on waking, so graphs may hold its addresses.

use bytemuck::Pod;
use rollick_core::{BLOCK_SIZE, Limits};
use rollick_model::ModelConfig;

use crate::gpu::{DevicePtr, Gpu};
use crate::inputs::{QUERIES_PER_TILE, record_words};
use crate::layout::{Output, QueryTile, Row, padded};
use crate::slots::Slots;
use crate::{CudaConfig, CudaError, KvSize};

/// Logits exist for at most this many rows at a time.
const MAX_LOGIT_ROWS: usize = 256;
const DEFAULT_UTILIZATION: f64 = 0.9;

/// Allocates, keeps count, and says what did not fit.
pub(crate) struct Allocator<'a> {
    pub gpu: &'a mut dyn Gpu,
    used: usize,
}

impl<'a> Allocator<'a> {
    pub fn new(gpu: &'a mut dyn Gpu) -> Self {
        Self { gpu, used: 0 }
    }

    pub fn alloc(&mut self, purpose: &str, bytes: usize) -> Result<DevicePtr, CudaError> {
        match self.gpu.alloc(bytes) {
            Err(CudaError::Memory(_)) => Err(CudaError::Memory(format!(
                "no room for {purpose} ({} MB more, with {} MB taken and {} MB free); free the GPU, \
                 or lower --kv-cache-tokens, --gpu-memory-utilization, --max-num-seqs or \
                 --max-num-batched-tokens",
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

/// The paged KV cache: `[layer][block]`, so that one layer's blocks share pages.
#[derive(Clone, Copy)]
pub(crate) struct KvCache {
    pub start: DevicePtr,
    pub blocks: usize,
    /// Of one block in one layer.
    pub block_bytes: usize,
}

impl KvCache {
    /// Comes last, and takes what the engine's share of the GPU has left.
    fn new(
        model: &ModelConfig,
        config: &CudaConfig,
        memory: &mut Allocator,
    ) -> Result<Self, CudaError> {
        let block_bytes = 2 * 2 * BLOCK_SIZE * model.kv_size();
        let all_layers = block_bytes * model.num_layers();
        let device = memory.gpu.memory()?;
        let left =
            |share: f64| ((device.total as f64 * share) as usize).saturating_sub(memory.used);
        let blocks = match config.kv_size {
            KvSize::Blocks(blocks) => blocks,
            KvSize::Utilization(share) => left(share) / all_layers,
            KvSize::Default => {
                // The driver needs some more for graphs.
                let room = left(DEFAULT_UTILIZATION).min(device.free / 20 * 19);
                (room / all_layers)
                    .min(config.max_num_seqs * config.max_model_len.div_ceil(BLOCK_SIZE))
            }
        };
        if blocks == 0 {
            return Err(CudaError::Memory(format!(
                "the weights and buffers take {} of {} MB, which leaves no KV cache; raise \
                 --gpu-memory-utilization, or free the GPU",
                memory.used / 1_000_000,
                device.total / 1_000_000,
            )));
        }
        // Zeroed, because attention needs even unseen values to be finite.
        let start = memory.zeroed("the KV cache", blocks * all_layers)?;
        Ok(Self { start, blocks, block_bytes })
    }

    pub fn layer(&self, layer: usize) -> DevicePtr {
        self.start + (layer * self.blocks * self.block_bytes) as u64
    }
}

pub(crate) struct Buffers {
    // What the host says about a plan.
    pub rows: DevicePtr,
    pub tiles: DevicePtr,
    pub outputs: DevicePtr,
    pub tables: DevicePtr,
    pub copies: DevicePtr,
    pub slots: Slots,

    pub angles: DevicePtr,
    // Activations. The residual stream and what feeds the rotation or the selector are f32.
    pub hidden: DevicePtr,
    pub normed: DevicePtr,
    pub qkv: DevicePtr,
    pub queries: DevicePtr,
    pub attended: DevicePtr,
    pub gated: DevicePtr,
    pub logit_rows: usize,
    pub logits: DevicePtr,
    pub edited_logits: DevicePtr,

    pub records: DevicePtr,
    pub cache: KvCache,
}

impl Buffers {
    pub fn new(
        model: &ModelConfig,
        config: &CudaConfig,
        memory: &mut Allocator,
    ) -> Result<Self, CudaError> {
        let (rows, sequences) = (config.max_rows, config.max_batch());
        let mut angles = vec![0.0; config.max_model_len * model.head_dim];
        for (position, angles) in angles.chunks_exact_mut(model.head_dim).enumerate() {
            model.ropes[0].write_cos_sin(position, angles);
        }
        let angles = memory.filled("the rope table", &angles)?;
        let slots = Slots::new(model.vocab_size, config.max_num_seqs, memory)?;

        let tiles_per_row = (model.num_heads / model.num_kv_heads).div_ceil(QUERIES_PER_TILE);
        let longest = |mask| record_words(Limits::MAX_LOGPROBS, mask, model.vocab_size);
        let record_words = sequences * config.decode_steps * longest(true) + rows * longest(false);
        if u32::try_from(record_words).is_err() {
            return Err(CudaError::Memory("lower --decode-steps or --max-num-seqs".into()));
        }
        let logit_rows = rows.min(MAX_LOGIT_ROWS);
        // Zeroed, because products read the padding of their inputs.
        let mut buffer = |count: usize, size: usize| memory.zeroed("activations", count * size);
        Ok(Self {
            rows: buffer(rows, size_of::<Row>())?,
            tiles: buffer(rows * tiles_per_row, size_of::<QueryTile>())?,
            outputs: buffer(rows, size_of::<Output>())?,
            tables: buffer(sequences * config.max_model_len.div_ceil(BLOCK_SIZE), 4)?,
            copies: buffer(sequences, 8)?,
            slots,
            angles,
            hidden: buffer(rows, 4 * padded(model.hidden_size))?,
            normed: buffer(rows, 2 * padded(model.hidden_size))?,
            qkv: buffer(rows, 4 * padded(model.q_size() + 2 * model.kv_size()))?,
            queries: buffer(rows, 2 * model.q_size())?,
            attended: buffer(rows, 2 * padded(model.q_size()))?,
            gated: buffer(rows, 2 * padded(model.max_mlp_width()))?,
            logit_rows,
            logits: buffer(logit_rows, 4 * padded(model.vocab_size))?,
            edited_logits: buffer(logit_rows.min(sequences), 4 * padded(model.vocab_size))?,
            records: memory.alloc("results", 4 * record_words)?,
            cache: KvCache::new(model, config, memory)?,
        })
    }
}
