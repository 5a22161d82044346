//! Builds the back end, and queues each plan on the stream.

use std::collections::VecDeque;
use std::sync::Arc;

use rollick_core::setting::KV_CACHE_TOKENS;
use rollick_core::{
    BLOCK_SIZE, Capacity, Executor, ExecutorError, KvStore, Selection, StepOutput, StepPlan,
};
use rollick_model::{Decoder, DeviceWeights, Linear, ModelConfig, ModelExecutor, Vector};

use crate::adapters::Resident;
use crate::allocator::Allocator;
use crate::buffers::Buffers;
use crate::drafter::Drafter;
use crate::gpu::{self, Gpu, Graph, Target};
use crate::guides::Guides;
use crate::inputs::{Extent, Inputs, Job};
use crate::kv_store::Store;
use crate::layout::LogitRow;
use crate::records::{read_records, read_routes};
use crate::step::Network;
use crate::tasks::SEGMENT;
use crate::update::Updater;
use crate::weights::Weights;
use crate::{CudaConfig, CudaError, KvSize, NUMERICS, config};

/// An open GPU with its kernels loaded.
pub struct Cuda {
    pub(crate) gpu: Box<dyn Gpu>,
}

impl Cuda {
    pub fn open(target: Target) -> Result<Self, CudaError> {
        Ok(Self { gpu: crate::probe::log_launches(gpu::open(target)?)? })
    }

    pub fn check(model: &ModelConfig) -> Result<(), CudaError> {
        config::check_model(model)
    }

    /// Uploads the weights, makes the buffers and builds the graphs.
    pub fn executor(
        self,
        model: &ModelConfig,
        weights: &Decoder<Linear, Vector>,
        config: &CudaConfig,
    ) -> Result<Box<dyn ModelExecutor>, CudaError> {
        Ok(Box::new(CudaExecutor::new(self.gpu, model, weights, config)?))
    }
}

/// Everything that holds addresses of device memory.
struct Awake {
    network: Network,
    /// Decode steps, the smallest first.
    graphs: Vec<(Extent, Graph)>,
    adapters: Resident,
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
        let buffers = Buffers::new(model, config, &mut memory)?;
        let store = Arc::new(Store::new(model, buffers.cache, gpu.copier()?));
        let multiprocessors = gpu.properties().multiprocessors;
        let network = Network::new(&weights.decoder_at(start), model, multiprocessors, buffers);
        let mut graphs = Vec::new();
        for rows in config.buckets().filter(|_| config.graphs) {
            // A batch with no adapter pays nothing for them.
            for has_adapters in [false].into_iter().chain(config.max_lora_rank.map(|_| true)) {
                let extent =
                    Extent::decode(rows, config.max_model_len.div_ceil(SEGMENT), has_adapters);
                graphs.push((extent, gpu.graph(&network.calls(extent))?));
            }
        }
        weights.settle(start);
        Ok(Self { network, graphs, adapters: Resident::default(), store })
    }
}

struct InFlight {
    outputs: Vec<LogitRow>,
    steps: usize,
    /// Empty unless routes are recorded.
    routed_rows: Vec<usize>,
    /// All of the result that the host knows already.
    known: StepOutput,
}

pub(crate) struct CudaExecutor {
    pub gpu: Box<dyn Gpu>,
    model: ModelConfig,
    config: CudaConfig,
    capacity: Capacity,
    pub weights: Weights,
    awake: Option<Awake>,
    drafter: Option<Drafter>,
    guides: Guides,
    /// Each slot's, to size its records.
    selections: Vec<Option<Arc<Selection>>>,
    in_flight: VecDeque<InFlight>,
}

impl CudaExecutor {
    pub fn new(
        mut gpu: Box<dyn Gpu>,
        model: &ModelConfig,
        weights: &Decoder<Linear, Vector>,
        config: &CudaConfig,
    ) -> Result<Self, CudaError> {
        Cuda::check(model)?;
        // A recurrent state cannot take back a wrong draft.
        let is_hybrid = model.delta_net_layers().next().is_some();
        let config = CudaConfig {
            min_draft_match: config.min_draft_match.filter(|_| !is_hybrid),
            ..*config
        };
        let mut packed = Weights::zeros(weights, config.threads);
        let awake = Awake::new(&mut *gpu, model, &config, &mut packed)?;
        let (cache, drafter) = (awake.network.buffers.cache, Drafter::new(&config));
        let capacity = Capacity {
            kv_blocks: cache.blocks,
            // Drafts follow from the last step's tokens.
            max_in_flight: if drafter.is_some() { 1 } else { 2 },
            decode_steps: config.decode_steps,
            drafted_samples: drafter.as_ref().map_or(0, |_| config.max_batch()),
            state_blocks: cache.state_blocks,
            routes_per_row: config.routes_per_row(model),
        };
        if capacity.max_context() == 0 {
            return Err(CudaError::Memory(format!(
                "a KV cache of {} tokens has no room beside this model's recurrent states; raise \
                 {KV_CACHE_TOKENS} to at least {}",
                cache.blocks * BLOCK_SIZE,
                (capacity.reserved_blocks() + 1) * BLOCK_SIZE
            )));
        }
        packed.write(&mut *gpu, weights)?;
        Ok(Self {
            gpu,
            model: model.clone(),
            config,
            capacity,
            weights: packed,
            awake: Some(awake),
            drafter,
            guides: Guides::default(),
            selections: vec![None; config.max_num_seqs],
            in_flight: VecDeque::new(),
        })
    }
}

impl Executor for CudaExecutor {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn numerics(&self) -> String {
        format!("{NUMERICS}-{}", self.gpu.properties().architecture)
    }

    fn describe(&self) -> String {
        self.gpu.properties().name.clone()
    }

    /// Every buffer has one copy: the stream's order keeps two plans in flight apart.
    fn submit(&mut self, plan: &StepPlan) -> Result<(), ExecutorError> {
        let (gpu, awake) = (&mut *self.gpu, self.awake.as_mut().expect("it is awake"));
        let buffers = &awake.network.buffers;
        buffers.cache.prepare(gpu, plan)?;
        buffers.slots.init(gpu, &plan.slot_inits)?;
        for init in &plan.slot_inits {
            self.selections[init.slot] = Some(init.selection.clone());
        }

        let mut drafts = self.drafter.as_mut().map_or(Vec::new(), |drafter| drafter.draft(plan));
        self.guides.prepare(plan, &mut drafts);
        let rows = plan.tokens.len() + drafts.iter().map(Vec::len).sum::<usize>();
        let decodes = plan.picks.len() == plan.tokens.len();
        let has_adapters = plan.chunks.iter().any(|chunk| chunk.adapter.is_some());
        let graph = awake.graphs.iter().find(|(extent, _)| {
            decodes && extent.rows >= rows && extent.has_adapters == has_adapters
        });
        let rows = graph.map_or(rows, |(extent, _)| extent.rows);
        let job =
            Job { plan, drafts: &drafts, rows, selections: &self.selections, guides: &self.guides };
        let inputs = Inputs::new(&job, buffers.partials, &self.model);
        let graph = graph.filter(|_| inputs.extent().prefill_tasks == 0);

        let adapters = awake.adapters.addresses(gpu, &inputs.adapters)?;
        if has_adapters {
            gpu.upload(buffers.plan.adapters, bytemuck::cast_slice(&adapters))?;
        }
        gpu.upload(buffers.plan.tables, bytemuck::cast_slice(&plan.blocks))?;
        inputs.upload(gpu, &buffers.plan)?;
        // At least a word, so that a plan with no outputs still has something to wait for.
        let record_bytes = 4 * inputs.record_words.max(1);
        gpu.zero(buffers.records, record_bytes)?;
        if let Some(&(_, graph)) = graph {
            (0..inputs.steps).try_for_each(|_| gpu.replay(graph))?;
        } else {
            let calls = awake.network.calls(inputs.extent());
            let mut all = (0..inputs.steps).flat_map(|_| &calls);
            all.try_for_each(|call| gpu.launch(&call.launch, &call.params))?;
        }
        gpu.start_download(buffers.records, record_bytes)?;
        let (routes, mut routed_rows) = (buffers.experts.routes, Vec::new());
        if routes != 0 {
            gpu.start_download(routes, 2 * inputs.steps * rows * self.capacity.routes_per_row)?;
            routed_rows = inputs.routed_rows(&job);
        }

        let (drafts, graphed) = (drafts.iter().map(Vec::len).collect(), graph.is_some());
        let (Inputs { outputs, steps, .. }, known) =
            (inputs, StepOutput { drafts, graphed, ..StepOutput::default() });
        self.in_flight.push_back(InFlight { outputs, steps, routed_rows, known });
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, ExecutorError> {
        let InFlight { outputs, steps, routed_rows, known } =
            self.in_flight.pop_front().expect("a plan is in flight");
        let StepOutput { picks, scores, .. } =
            read_records(&outputs, steps, &self.gpu.finish_download()?);
        let mut output = StepOutput { picks, scores, ..known };
        if !routed_rows.is_empty() {
            let width = self.capacity.routes_per_row;
            output.routes = read_routes(&routed_rows, width, &self.gpu.finish_download()?);
        }
        if self.in_flight.is_empty() {
            self.guides.learn(&mut output);
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.learn(&output);
        }
        Ok(output)
    }

    fn kv_store(&self) -> Arc<dyn KvStore> {
        self.awake.as_ref().expect("it is awake").store.clone()
    }
}

impl ModelExecutor for CudaExecutor {
    fn write_weights(&mut self, update: &Decoder<Linear, Vector>) -> Result<(), ExecutorError> {
        Ok(self.weights.write(&mut *self.gpu, update)?)
    }

    fn device_weights(&mut self) -> Option<Box<dyn DeviceWeights + '_>> {
        Some(Box::new(Updater { gpu: &mut *self.gpu, weights: &mut self.weights }))
    }

    fn sleep(&mut self, keep_weights: bool) -> Result<(), ExecutorError> {
        self.weights.offload(&mut *self.gpu, keep_weights)?;
        self.awake = None;
        Ok(self.gpu.free_all()?)
    }

    fn wake(&mut self) -> Result<(), ExecutorError> {
        let config = CudaConfig { kv_size: KvSize::Blocks(self.capacity.kv_blocks), ..self.config };
        match Awake::new(&mut *self.gpu, &self.model, &config, &mut self.weights) {
            Ok(awake) => self.awake = Some(awake),
            Err(error) => {
                // An update may have left the only copy of the weights on the device.
                self.sleep(true)?;
                return Err(error.into());
            }
        }
        Ok(())
    }
}
