//! Device memory. All of it is allocated on waking, so graphs may hold its addresses.

use rollick_core::setting::{DECODE_STEPS, MAX_NUM_SEQS};
use rollick_core::{BLOCK_SIZE, Limits};
use rollick_model::{DeltaNetSpec, ExpertsSpec, ModelConfig, NormPlace, Rope};

use crate::adapters::reduced_width;
use crate::allocator::Allocator;
use crate::gpu::DevicePtr;
use crate::kv_cache::{KvCache, StateLayout};
use crate::layout::{LogitRow, Row, RowGroup, Span, TILE, Task, padded};
use crate::records::record_words;
use crate::slots::Slots;
use crate::step::{POOL_BYTES, PROGRESS_BYTES};
use crate::tasks::SEGMENT;
use crate::tiling::SLICE_BYTES_PER_MULTIPROCESSOR;
use crate::{CudaConfig, CudaError};

/// Logits exist for at most this many rows at a time.
const MAX_LOGIT_ROWS: usize = 256;
/// For the results of attention's segments. On the 8B shape it serves 4 million tokens of context.
const MAX_PARTIAL_BYTES: usize = 256 << 20;

/// What the host says about a plan.
pub(crate) struct PlanBuffers {
    pub rows: DevicePtr,
    pub chunks: DevicePtr,
    pub outputs: DevicePtr,
    pub output_rows: DevicePtr,
    /// The masks of guides, and chosen ids.
    pub lists: DevicePtr,
    pub tables: DevicePtr,
    pub decode_tasks: DevicePtr,
    pub prefill_tasks: DevicePtr,
    pub members: DevicePtr,
    pub adapters: DevicePtr,
}

#[derive(Default)]
pub(crate) struct ExpertBuffers {
    pub weights: DevicePtr,
    pub counts: DevicePtr,
    pub entries: DevicePtr,
    pub groups: DevicePtr,
    pub gated: DevicePtr,
    pub results: DevicePtr,
    /// Null if they are not recorded.
    pub routes: DevicePtr,
    pub routes_per_row: usize,
}

#[derive(Default)]
pub(crate) struct DeltaBuffers {
    pub prepared: DevicePtr,
    pub out: DevicePtr,
}

pub(crate) struct Buffers {
    pub plan: PlanBuffers,
    pub slots: Slots,
    /// For each rope.
    pub angles: Vec<DevicePtr>,

    // The inputs of products are bf16, and all other activations are f32.
    pub hidden: DevicePtr,
    pub weighted: DevicePtr,
    pub squares: DevicePtr,
    pub qkv: DevicePtr,
    /// A DeltaNet's, or a router's logits.
    pub gates: DevicePtr,
    pub queries: DevicePtr,
    pub attended: DevicePtr,
    pub gated: DevicePtr,
    /// A result on its way to the residual stream.
    pub term: DevicePtr,
    pub reduced: DevicePtr,
    pub reduced_width: usize,
    pub experts: ExpertBuffers,
    pub delta: DeltaBuffers,

    /// How many segments of rows can have a result.
    pub partials: usize,
    pub partial_sums: DevicePtr,
    pub partial_masses: DevicePtr,
    pub slices: DevicePtr,
    /// One for each multiprocessor, and zero between launches.
    pub arrival_counts: DevicePtr,

    pub logit_rows: usize,
    pub logits: DevicePtr,
    pub edited_logits: DevicePtr,
    pub progress: DevicePtr,
    pub pools: DevicePtr,
    pub records: DevicePtr,
    pub cache: KvCache,
}

/// Zeroed, because products read the padding of their inputs.
fn buffer(memory: &mut Allocator, count: usize, size: usize) -> Result<DevicePtr, CudaError> {
    if count * size == 0 { Ok(0) } else { memory.zeroed("activations", count * size) }
}

fn angles(rope: &Rope, positions: usize, memory: &mut Allocator) -> Result<DevicePtr, CudaError> {
    let mut angles = vec![0.0; positions * rope.size()];
    for (position, angles) in angles.chunks_exact_mut(rope.size().max(1)).enumerate() {
        rope.write_cos_sin(position, angles);
    }
    memory.filled("the rope table", &angles)
}

impl ExpertBuffers {
    fn new(
        spec: ExpertsSpec,
        model: &ModelConfig,
        config: &CudaConfig,
        memory: &mut Allocator,
    ) -> Result<Self, CudaError> {
        let (rows, routes_per_row) = (config.max_rows, config.routes_per_row(model));
        let routed_rows = rows.max(config.max_decode_rows() * config.decode_steps);
        Ok(Self {
            weights: buffer(memory, rows, 4 * (spec.top_k + 1))?,
            counts: buffer(memory, spec.count, 4)?,
            entries: buffer(memory, spec.count, 4 * rows)?,
            groups: buffer(memory, rows * spec.top_k, size_of::<RowGroup>())?,
            gated: buffer(memory, rows * spec.top_k, 2 * padded(spec.expert.width))?,
            results: buffer(memory, rows * spec.top_k, 4 * padded(model.hidden_size))?,
            routes: buffer(memory, routed_rows, 2 * routes_per_row)?,
            routes_per_row,
        })
    }
}

impl DeltaBuffers {
    fn new(spec: DeltaNetSpec, rows: usize, memory: &mut Allocator) -> Result<Self, CudaError> {
        let values = StateLayout::new(&spec).strips * StateLayout::STRIP + 4;
        let width = spec.key_heads * 2 * StateLayout::KEY_DIM + spec.value_heads * values;
        Ok(Self {
            prepared: buffer(memory, rows, 4 * width)?,
            out: buffer(memory, rows, 2 * padded(spec.value_size()))?,
        })
    }
}

impl Buffers {
    pub fn new(
        model: &ModelConfig,
        config: &CudaConfig,
        memory: &mut Allocator,
    ) -> Result<Self, CudaError> {
        let (rows, sequences) = (config.max_rows, config.max_batch());
        let multiprocessors = memory.gpu.properties().multiprocessors;
        let most_ids = Limits::MAX_LOGPROB_TOKEN_IDS;
        let list_words = config.max_decode_rows() * model.vocab_size.div_ceil(32) + rows * most_ids;
        let longest = |mask| record_words(Limits::MAX_LOGPROBS, most_ids, mask, model.vocab_size);
        let record_words = sequences * config.decode_steps * longest(true) + rows * longest(false);
        if u32::try_from(record_words).is_err() {
            return Err(CudaError::Memory(format!("lower {DECODE_STEPS} or {MAX_NUM_SEQS}")));
        }

        let (routed, delta) = (model.routed_layers().next(), model.delta_net_layers().next());
        let qkv = model.attention_layers().map(|spec| model.qkv_size(&spec));
        let qkv = qkv.chain(delta.map(|spec| spec.channels())).fold(0, usize::max);
        let gates = delta.map(|spec| spec.gate_size()).max(routed.map(|spec| spec.router_size()));
        let shared = routed.and_then(|spec| spec.shared).map_or(0, |shared| shared.width);
        let has_terms =
            shared > 0 || model.layers.iter().any(|layer| layer.norms != NormPlace::Input);
        let (hidden, vocab) = (padded(model.hidden_size), padded(model.vocab_size));
        let reduced_width = config.max_lora_rank.map_or(0, reduced_width);
        let partials = (config.max_decode_rows() * config.max_model_len.div_ceil(SEGMENT))
            .min(MAX_PARTIAL_BYTES / (4 * model.q_size()));
        // A task has at least one row, or 64 queries of one.
        let tasks_per_row = (model.num_heads / model.num_kv_heads).div_ceil(64);
        let logit_rows = rows.min(MAX_LOGIT_ROWS);
        let table_blocks = config.max_model_len.div_ceil(BLOCK_SIZE) + KvCache::state_blocks(model);
        let angles = model.ropes.iter().map(|rope| angles(rope, config.max_model_len, memory));
        Ok(Self {
            angles: angles.collect::<Result<_, _>>()?,
            plan: PlanBuffers {
                rows: buffer(memory, rows, size_of::<Row>())?,
                chunks: buffer(memory, rows, size_of::<Span>())?,
                outputs: buffer(memory, rows, size_of::<LogitRow>())?,
                output_rows: buffer(memory, rows, 4)?,
                lists: buffer(memory, list_words, 4)?,
                tables: buffer(memory, sequences * table_blocks, 4)?,
                decode_tasks: buffer(memory, 1 + partials * tasks_per_row, size_of::<Task>())?,
                prefill_tasks: buffer(memory, 1 + rows * tasks_per_row, size_of::<Task>())?,
                members: buffer(memory, rows + partials, 4)?,
                adapters: buffer(memory, sequences, size_of::<DevicePtr>())?,
            },
            slots: Slots::new(model.vocab_size, config.max_num_seqs, memory)?,
            hidden: buffer(memory, rows, 4 * hidden)?,
            weighted: buffer(memory, rows, 2 * hidden)?,
            squares: buffer(memory, rows, 4 * hidden / TILE)?,
            qkv: buffer(memory, rows, 4 * padded(qkv))?,
            gates: buffer(memory, rows, 4 * padded(gates.unwrap_or(0)))?,
            queries: buffer(memory, rows, 2 * model.q_size())?,
            attended: buffer(memory, rows, 2 * padded(model.q_size()))?,
            gated: buffer(memory, rows, 2 * padded(model.max_mlp_width().max(shared)))?,
            term: buffer(memory, rows * usize::from(has_terms), 4 * hidden)?,
            reduced: buffer(memory, rows * routed.map_or(1, |spec| spec.top_k), 2 * reduced_width)?,
            reduced_width,
            experts: match routed {
                Some(spec) => ExpertBuffers::new(spec, model, config, memory)?,
                None => ExpertBuffers::default(),
            },
            delta: match delta {
                Some(spec) => DeltaBuffers::new(spec, rows, memory)?,
                None => DeltaBuffers::default(),
            },
            partials,
            partial_sums: buffer(memory, partials, 4 * model.q_size())?,
            partial_masses: buffer(memory, partials, 8 * model.num_heads)?,
            slices: memory
                .alloc("activations", multiprocessors * SLICE_BYTES_PER_MULTIPROCESSOR)?,
            arrival_counts: buffer(memory, multiprocessors, 4)?,
            logit_rows,
            logits: buffer(memory, logit_rows, 4 * vocab)?,
            edited_logits: buffer(memory, logit_rows.min(config.max_decode_rows()), 4 * vocab)?,
            progress: buffer(memory, multiprocessors, PROGRESS_BYTES)?,
            pools: buffer(memory, multiprocessors, POOL_BYTES)?,
            records: memory.alloc("results", 4 * record_words)?,
            cache: KvCache::new(model, config, memory)?,
        })
    }
}
