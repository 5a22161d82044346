//! Builds the back end, and runs each plan as it is submitted.

use std::sync::Arc;

use rollick_core::setting::KV_CACHE_TOKENS;
use rollick_core::{
    BLOCK_SIZE, Capacity, Executor, ExecutorError, KvStore, MAX_DRAFTS, StepOutput, StepPlan,
};
use rollick_model::{Decoder, Linear, ModelConfig, ModelExecutor, Vector};

use crate::kv::{KvCache, Layout};
use crate::matrix::Matrix;
use crate::memory::{Arena, CpuError, total_and_available};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, with_simd};
use crate::speculation::Speculator;
use crate::step::{self, Weights, Workspace};
use crate::{Precision, Speculation};

#[derive(Clone, Copy, Debug)]
pub struct CpuConfig {
    pub isa: Isa,
    pub precision: Precision,
    pub speculation: Speculation,
    /// `None` is one for each physical core.
    pub threads: Option<usize>,
    pub max_num_seqs: usize,
    pub max_model_len: usize,
    /// The most rows in a plan.
    pub max_rows: usize,
    /// `None` is what the running samples could fill, within a quarter of the memory.
    pub kv_blocks: Option<usize>,
    /// Has each step return the experts that its rows were routed to.
    pub record_routes: bool,
}

/// Packs the weights and makes the buffers.
pub fn executor(
    model: &ModelConfig,
    weights: &Decoder<Linear, Vector>,
    config: &CpuConfig,
) -> Result<Box<dyn ModelExecutor>, CpuError> {
    let (memory, _) = total_and_available()?;
    let bytes = weights.products().map(Linear::stored_bytes).sum();
    if bytes > memory {
        let cause = format!("there are {} MB in all", memory / 1_000_000);
        return Err(CpuError::Memory { purpose: "the weights".into(), bytes, cause });
    }
    let layout = Layout::new(model, config.precision);
    let mut capacity = Capacity { state_blocks: layout.state_blocks(), ..Capacity::plain(0) };
    let longest = config.max_model_len.div_ceil(BLOCK_SIZE) + capacity.reserved_blocks();
    let fillable = config.max_num_seqs.saturating_mul(longest);
    let affordable = (memory / 4).min(memory - bytes) / layout.block_bytes();
    let kv_blocks = config.kv_blocks.unwrap_or(fillable.min(affordable).max(1));
    capacity.kv_blocks = kv_blocks;
    if capacity.max_context() == 0 {
        let least = (capacity.reserved_blocks() + 1) * BLOCK_SIZE;
        return Err(CpuError::SmallCache { tokens: kv_blocks * BLOCK_SIZE, least });
    }
    if kv_blocks.saturating_mul(layout.block_bytes()) > memory - bytes {
        tracing::warn!(
            "the KV cache will not fit in memory once it fills; lower {KV_CACHE_TOKENS}"
        );
    }
    let cache = KvCache::new(layout, kv_blocks)?;

    let mut pool = Pool::new(config.threads)?;
    let arena = &mut Arena::default();
    let mut decoder = weights
        .try_map(|linear| Matrix::zeros(linear, config.precision, arena), |_| Ok(Vec::new()))?;
    with_simd!(config.isa, |s| {
        write(s, &mut decoder, weights, &mut pool)?;
        let space = Workspace::new(s, model, config, pool, cache)?;
        capacity.routes_per_row = space.routes_per_row;
        let spare = memory.saturating_sub(bytes + kv_blocks.saturating_mul(layout.block_bytes()));
        let speculator = Speculator::new(model, &decoder, config, space.pool.threads(), spare);
        if let Some(speculator) = &speculator {
            (capacity.decode_steps, capacity.drafted_samples) =
                (1 + MAX_DRAFTS, speculator.max_samples());
        }
        Ok(Box::new(CpuExecutor { decoder, space, speculator, capacity, output: None }))
    })
}

fn write<S: Simd>(
    s: S,
    decoder: &mut Weights,
    weights: &Decoder<Linear, Vector>,
    pool: &mut Pool,
) -> Result<(), CpuError> {
    decoder.try_zip(weights, &mut (s, pool, Arena::default()), Matrix::write, |own, vector, _| {
        vector.values().into_iter().for_each(|values| *own = values);
        Ok(())
    })
}

struct CpuExecutor<S> {
    decoder: Weights,
    space: Workspace<S>,
    speculator: Option<Speculator>,
    capacity: Capacity,
    output: Option<StepOutput>,
}

impl<S: Simd> Executor for CpuExecutor<S> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn numerics(&self) -> String {
        self.space.cache.layout.precision.numerics().into()
    }

    fn describe(&self) -> String {
        let threads = self.space.pool.threads();
        format!("CPU ({}, {threads} thread{})", S::NAME, if threads == 1 { "" } else { "s" })
    }

    fn submit(&mut self, plan: &StepPlan) -> Result<(), ExecutorError> {
        self.space.begin(plan);
        self.output = Some(match &mut self.speculator {
            Some(speculator) => speculator.run(&mut self.space, &self.decoder, plan),
            None => step::run(&mut self.space, &self.decoder, None, plan),
        });
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, ExecutorError> {
        Ok(self.output.take().expect("a plan was submitted"))
    }

    fn kv_store(&self) -> Arc<dyn KvStore> {
        self.space.cache.clone()
    }
}

impl<S: Simd> ModelExecutor for CpuExecutor<S> {
    fn write_weights(&mut self, update: &Decoder<Linear, Vector>) -> Result<(), ExecutorError> {
        self.speculator.iter_mut().for_each(Speculator::drop_copy);
        Ok(write(self.space.s, &mut self.decoder, update, &mut self.space.pool)?)
    }

    fn sleep(&mut self, keep_weights: bool) -> Result<(), ExecutorError> {
        self.speculator.iter_mut().for_each(Speculator::drop_copy);
        let mut arena = Arena::default();
        for matrix in self.decoder.linears_mut().filter(|_| !keep_weights) {
            matrix.words.release(&mut arena)?;
        }
        Ok(self.space.release(self.capacity.kv_blocks)?)
    }

    /// Pages come back as they are touched.
    fn wake(&mut self) -> Result<(), ExecutorError> {
        Ok(())
    }
}
