//! Builds the back end, and queues each plan on the stream.

use std::collections::VecDeque;
use std::iter::successors;
use std::sync::Arc;

use rollick_core::{Capacity, Executor, ExecutorError, KvStore, Selection, StepOutput, StepPlan};
use rollick_model::{Decoder, Linear, ModelConfig, ModelExecutor, Vector};

use crate::buffers::{Allocator, Buffers};
use crate::gpu::{self, DevicePtr, Gpu, Graph, Launch, Target};
use crate::inputs::{Extent, Inputs, read_records};
use crate::kv_store::Store;
use crate::layout::{CopyParams, Output};
use crate::matrix::Matrix;
use crate::weights::Weights;
use crate::{CudaError, NUMERICS, step};

#[derive(Clone, Copy, Debug)]
pub enum KvSize {
    /// What the running samples could fill, within nine tenths of the GPU and what is free.
    Default,
    /// What this share of the GPU's total leaves after the weights and buffers.
    Utilization(f64),
    Blocks(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct CudaConfig {
    pub max_num_seqs: usize,
    pub max_model_len: usize,
    /// The most rows in a plan.
    pub max_rows: usize,
    pub kv_size: KvSize,
    pub decode_steps: usize,
    pub graphs: bool,
    /// For packing the weights.
    pub threads: usize,
}

impl CudaConfig {
    /// The most sequences in a plan.
    pub(crate) fn max_batch(&self) -> usize {
        self.max_num_seqs.min(self.max_rows)
    }

    /// The batch sizes that have a graph. Past 64, padding adds under a quarter to a batch.
    fn buckets(&self) -> impl Iterator<Item = usize> {
        let most = self.max_batch();
        let next =
            |rows: usize| rows + if rows < 16 { rows } else { (1 << rows.ilog2()).max(64) / 4 };
        successors(Some(1), move |&rows| (rows < most).then(|| next(rows).min(most)))
    }
}

/// An open GPU with its kernels loaded.
pub struct Cuda {
    pub(crate) gpu: Box<dyn Gpu>,
}

impl Cuda {
    pub fn open(target: Target) -> Result<Self, CudaError> {
        Ok(Self { gpu: gpu::open(target)? })
    }

    pub fn check(model: &ModelConfig) -> Result<(), CudaError> {
        // The kernels have what these families' layers need, and no more.
        const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
        if !FAMILIES.contains(&model.family()) {
            return Err(CudaError::Unusable(format!(
                "{} models are not supported on a GPU, only {} are; use --device cpu",
                model.family(),
                FAMILIES.join(", ")
            )));
        }
        match model.head_dim {
            64 | 128 => Ok(()),
            size => Err(CudaError::Unusable(format!(
                "head_dim {size} is not supported on a GPU, only 64 and 128 are; use --device cpu"
            ))),
        }
    }

    /// Uploads the weights, makes the buffers and builds the graphs.
    pub fn executor(
        self,
        model: &ModelConfig,
        weights: &Decoder<Linear, Vector>,
        config: &CudaConfig,
    ) -> Result<Box<dyn ModelExecutor>, CudaError> {
        Self::check(model)?;
        let (mut gpu, mut packed) = (self.gpu, Weights::zeros(weights, config.threads));
        let awake = Awake::new(&mut *gpu, model, config, &mut packed)?;
        packed.write(&mut *gpu, weights)?;
        Ok(Box::new(CudaExecutor {
            gpu,
            model: model.clone(),
            config: *config,
            kv_blocks: awake.buffers.cache.blocks,
            weights: packed,
            awake: Some(awake),
            selections: vec![None; config.max_num_seqs],
            in_flight: VecDeque::new(),
        }))
    }
}

/// Everything that holds addresses of device memory.
struct Awake {
    decoder: Decoder<Matrix, DevicePtr>,
    buffers: Buffers,
    /// One decode step for each bucket, smallest first.
    graphs: Vec<(usize, Graph)>,
    store: Arc<Store>,
}

impl Awake {
    fn new(
        gpu: &mut dyn Gpu,
        model: &ModelConfig,
        config: &CudaConfig,
        weights: &mut Weights,
    ) -> Result<Self, CudaError> {
        let mut memory = Allocator::new(gpu);
        let start = weights.upload(&mut memory)?;
        let (decoder, buffers) =
            (weights.decoder_at(start), Buffers::new(model, config, &mut memory)?);
        let mut graphs = Vec::new();
        for rows in config.buckets().filter(|_| config.graphs) {
            let extent = Extent::decode(rows, model);
            let calls =
                step::calls(gpu.properties().multiprocessors, &decoder, model, &buffers, extent);
            graphs.push((rows, gpu.graph(&calls)?));
        }
        // The cache must be zeroed before another stream writes to it.
        gpu.read(buffers.cache.start, 4)?;
        let store = Arc::new(Store::new(model, buffers.cache, gpu.copier()?));
        weights.settle(start);
        Ok(Self { decoder, buffers, graphs, store })
    }

    fn copy_blocks(&self, gpu: &mut dyn Gpu, plan: &StepPlan) -> Result<(), CudaError> {
        if plan.copies.is_empty() {
            return Ok(());
        }
        let pairs: Vec<_> = plan.copies.iter().map(|copy| [copy.from, copy.to]).collect();
        gpu.upload(self.buffers.copies, bytemuck::cast_slice(&pairs))?;
        let cache = &self.buffers.cache;
        let params = CopyParams {
            pairs: self.buffers.copies,
            cache: cache.start,
            blocks: cache.blocks as u32,
            block_vectors: (cache.block_bytes / 16) as u32,
        };
        let layers = self.store.layout().layers;
        Launch::new("copy_blocks", [pairs.len(), layers], 256, 0).run(gpu, params)
    }
}

struct InFlight {
    outputs: Vec<Output>,
    steps: usize,
    graphed: bool,
}

struct CudaExecutor {
    gpu: Box<dyn Gpu>,
    model: ModelConfig,
    config: CudaConfig,
    kv_blocks: usize,
    weights: Weights,
    awake: Option<Awake>,
    /// Each slot's, to size its records.
    selections: Vec<Option<Arc<Selection>>>,
    in_flight: VecDeque<InFlight>,
}

impl Executor for CudaExecutor {
    fn capacity(&self) -> Capacity {
        let decode_steps = self.config.decode_steps;
        Capacity { max_in_flight: 2, decode_steps, ..Capacity::plain(self.kv_blocks) }
    }

    fn numerics(&self) -> String {
        format!("{NUMERICS}-{}", self.gpu.properties().architecture)
    }

    fn describe(&self) -> String {
        self.gpu.properties().name.clone()
    }

    /// Every buffer has one copy: the stream's order keeps two plans in flight apart.
    fn submit(&mut self, plan: &StepPlan) -> Result<(), ExecutorError> {
        let (gpu, awake) = (&mut *self.gpu, self.awake.as_ref().expect("it is awake"));
        let Awake { decoder, buffers, graphs, .. } = awake;
        awake.copy_blocks(gpu, plan)?;
        buffers.slots.init(gpu, &plan.slot_inits)?;
        for init in &plan.slot_inits {
            self.selections[init.slot] = Some(init.selection.clone());
        }

        let rows = plan.tokens.len();
        let decodes = plan.picks.len() == rows;
        let graph = graphs.iter().find(|&&(bucket, _)| decodes && bucket >= rows);
        let inputs =
            Inputs::new(plan, graph.map_or(rows, |graph| graph.0), &self.model, &self.selections);
        gpu.upload(buffers.rows, bytemuck::cast_slice(&inputs.rows))?;
        gpu.upload(buffers.tiles, bytemuck::cast_slice(&inputs.tiles))?;
        gpu.upload(buffers.outputs, bytemuck::cast_slice(&inputs.outputs))?;
        gpu.upload(buffers.tables, bytemuck::cast_slice(&plan.blocks))?;
        // At least a word, so that a plan with no outputs still has something to wait for.
        let record_bytes = 4 * inputs.record_words.max(1);
        gpu.zero(buffers.records, record_bytes)?;
        for _ in 0..plan.steps {
            match graph {
                Some(&(_, graph)) => gpu.replay(graph)?,
                None => {
                    let multiprocessors = gpu.properties().multiprocessors;
                    for call in
                        step::calls(multiprocessors, decoder, &self.model, buffers, inputs.extent())
                    {
                        gpu.launch(&call.launch, &call.params)?;
                    }
                }
            }
        }
        gpu.start_download(buffers.records, record_bytes)?;
        let (outputs, steps, graphed) = (inputs.outputs, plan.steps, graph.is_some());
        self.in_flight.push_back(InFlight { outputs, steps, graphed });
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, ExecutorError> {
        let InFlight { outputs, steps, graphed } =
            self.in_flight.pop_front().expect("a plan is in flight");
        Ok(StepOutput { graphed, ..read_records(&outputs, steps, &self.gpu.finish_download()?) })
    }

    fn kv_store(&self) -> Arc<dyn KvStore> {
        self.awake.as_ref().expect("it is awake").store.clone()
    }
}

impl ModelExecutor for CudaExecutor {
    fn write_weights(&mut self, update: &Decoder<Linear, Vector>) -> Result<(), ExecutorError> {
        Ok(self.weights.write(&mut *self.gpu, update)?)
    }

    fn sleep(&mut self, keep_weights: bool) -> Result<(), ExecutorError> {
        self.weights.offload(&mut *self.gpu, keep_weights)?;
        self.awake = None;
        Ok(self.gpu.free_all()?)
    }

    fn wake(&mut self) -> Result<(), ExecutorError> {
        let config = CudaConfig { kv_size: KvSize::Blocks(self.kv_blocks), ..self.config };
        match Awake::new(&mut *self.gpu, &self.model, &config, &mut self.weights) {
            Ok(awake) => self.awake = Some(awake),
            Err(error) => {
                self.gpu.free_all()?;
                return Err(error.into());
            }
        }
        Ok(())
    }
}
