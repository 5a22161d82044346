//! Builds the back end, and runs each plan as it is submitted.

use std::cell::RefCell;
use std::sync::Arc;

use rollick_core::{BLOCK_SIZE, Capacity, Executor, ExecutorError, KvStore, StepOutput, StepPlan};
use rollick_model::{Decoder, Linear, ModelConfig, ModelExecutor, Norm};

use crate::NUMERICS;
use crate::kv::{KvCache, Layout};
use crate::matrix::Matrix;
use crate::memory::{Arena, CpuError, total_memory};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, with_simd};
use crate::step::Workspace;

#[derive(Clone, Copy, Debug)]
pub struct CpuConfig {
    pub isa: Isa,
    /// `None` is one for each physical core.
    pub threads: Option<usize>,
    pub max_num_seqs: usize,
    pub max_model_len: usize,
    /// The most rows in a plan.
    pub max_rows: usize,
    /// `None` is what the running samples could fill, within a quarter of the memory.
    pub kv_blocks: Option<usize>,
}

/// Packs the weights and makes the buffers.
pub fn executor(
    model: &ModelConfig,
    weights: &Decoder<Linear, Norm>,
    config: &CpuConfig,
) -> Result<Box<dyn ModelExecutor>, CpuError> {
    let memory = total_memory()?;
    let bytes = weights.products().map(Linear::stored_bytes).sum();
    if bytes > memory {
        let cause = format!("there are {} MB in all", memory / 1_000_000);
        return Err(CpuError::Memory { purpose: "the weights", bytes, cause });
    }
    let layout = Layout::new(model);
    let fillable = config.max_num_seqs.saturating_mul(config.max_model_len.div_ceil(BLOCK_SIZE));
    let affordable = (memory / 4).min(memory - bytes) / layout.block_bytes();
    let kv_blocks = config.kv_blocks.unwrap_or(fillable.min(affordable).max(1));
    if kv_blocks.saturating_mul(layout.block_bytes()) > memory - bytes {
        tracing::warn!(
            "the KV cache will not fit in memory once it fills; lower --kv-cache-tokens"
        );
    }
    let cache = KvCache::new(layout, kv_blocks)?;

    let mut pool = Pool::new(config.threads)?;
    let arena = RefCell::new(Arena::default());
    let mut decoder = weights
        .try_map(|linear| Matrix::zeros(linear, &mut arena.borrow_mut()), |_| Ok(Vec::new()))?;
    let sizes = (config.max_num_seqs, config.max_rows);
    with_simd!(config.isa, |s| {
        write(s, &mut decoder, weights, &mut pool)?;
        let space = Workspace::new(s, model, pool, cache, sizes)?;
        Ok(Box::new(CpuExecutor { decoder, space, kv_blocks, output: None }))
    })
}

fn write<S: Simd>(
    s: S,
    decoder: &mut Decoder<Matrix, Vec<f32>>,
    weights: &Decoder<Linear, Norm>,
    pool: &mut Pool,
) -> Result<(), CpuError> {
    decoder.try_zip(weights, &mut (s, pool, Arena::default()), Matrix::write, |own, norm, _| {
        norm.values.iter().for_each(|values| *own = values.to_f32());
        Ok(())
    })
}

struct CpuExecutor<S> {
    decoder: Decoder<Matrix, Vec<f32>>,
    space: Workspace<S>,
    kv_blocks: usize,
    output: Option<StepOutput>,
}

impl<S: Simd> Executor for CpuExecutor<S> {
    fn capacity(&self) -> Capacity {
        Capacity { kv_blocks: self.kv_blocks, max_in_flight: 1, decode_steps: 1 }
    }

    fn numerics(&self) -> String {
        NUMERICS.into()
    }

    fn describe(&self) -> String {
        let threads = self.space.pool.threads();
        format!("CPU ({}, {threads} thread{})", S::NAME, if threads == 1 { "" } else { "s" })
    }

    fn submit(&mut self, plan: &StepPlan) -> Result<(), ExecutorError> {
        let mut step = self.space.begin(plan);
        self.decoder.forward(&mut step);
        self.output = Some(step.output);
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
    fn write_weights(&mut self, update: &Decoder<Linear, Norm>) -> Result<(), ExecutorError> {
        Ok(write(self.space.s, &mut self.decoder, update, &mut self.space.pool)?)
    }

    fn sleep(&mut self, keep_weights: bool) -> Result<(), ExecutorError> {
        let mut arena = Arena::default();
        for matrix in self.decoder.linears_mut().filter(|_| !keep_weights) {
            matrix.words.release(&mut arena)?;
        }
        Ok(self.space.release(self.kv_blocks)?)
    }

    /// Pages come back as they are touched.
    fn wake(&mut self) -> Result<(), ExecutorError> {
        Ok(())
    }
}
