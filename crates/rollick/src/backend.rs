//! Chooses a back end and builds its executor.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use rollick_core::BLOCK_SIZE;
use rollick_core::setting::{
    DECODE_STEPS, DEVICE, ENABLE_LORA, ENABLE_RETURN_ROUTED_EXPERTS, GPU_MEMORY_UTILIZATION,
    KV_CACHE_TOKENS, MAX_LORA_RANK, MAX_LORAS, MAX_MODEL_LEN, MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS,
    NO_GRAPHS, PRECISION, SPECULATION, Setting, THREADS,
};
use rollick_cpu::{CpuConfig, CpuError, Isa};
use rollick_cuda::{Cuda, CudaConfig, CudaError, KvSize, Target, ThreadOrder};
use rollick_engine::Adapters;
use rollick_model::{Model, ModelConfig, ModelExecutor};

use crate::{Device, EngineConfig, LoadError, Speculation};

pub(crate) const MOST_LORA_RANK: usize = 1024;
const DEFAULT_LORA_RANK: usize = 128;
pub(crate) const MOST_LORAS: usize = 4096;

/// A device that is ready for a model.
pub(crate) enum Backend {
    Cpu(Isa),
    Cuda(Cuda),
}

/// The settings, checked and with their defaults.
pub(crate) struct Sizes {
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    pub max_rows: usize,
    threads: Option<usize>,
    kv_blocks: Option<usize>,
    decode_steps: usize,
}

impl Backend {
    pub fn open(config: &EngineConfig, model: &ModelConfig) -> Result<Self, LoadError> {
        let cuda = |target| {
            Cuda::open(target).and_then(|cuda| Cuda::check(model).map(|()| Self::Cuda(cuda)))
        };
        Ok(match config.device {
            Device::Cpu => Self::Cpu(Isa::best()),
            Device::CpuPortable => Self::Cpu(Isa::PORTABLE),
            Device::CpuAvx2 => {
                let absent = || LoadError::Device("this CPU has no AVX2".into());
                Self::Cpu(Isa::named("AVX2").ok_or_else(absent)?)
            }
            Device::Cuda(ordinal) => cuda(Target::Device(ordinal))?,
            Device::CudaEmulator { reverse: false } => {
                cuda(Target::Emulator(ThreadOrder::Forward))?
            }
            Device::CudaEmulator { reverse: true } => cuda(Target::Emulator(ThreadOrder::Reverse))?,
            Device::Auto => match cuda(Target::Device(0)) {
                Err(CudaError::Absent(_)) => Self::Cpu(Isa::best()),
                Err(CudaError::Unusable(cause)) => {
                    tracing::warn!("running on the CPU, because the GPU cannot be used: {cause}");
                    Self::Cpu(Isa::best())
                }
                result => result?,
            },
        })
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::Cuda(_))
    }

    #[cfg(feature = "cli")]
    pub fn measure_ceilings(
        self,
        config: &EngineConfig,
    ) -> Result<rollick_core::Ceilings, LoadError> {
        Ok(match self {
            // The machine's best, whichever instruction set the engine was told to use.
            Self::Cpu(_) => rollick_cpu::measure_ceilings(
                Isa::best(),
                config.precision.unwrap_or_default(),
                threads(config)?,
            )?,
            Self::Cuda(cuda) => cuda.measure_ceilings()?,
        })
    }

    pub(crate) fn sizes(
        &self,
        config: &EngineConfig,
        model: &ModelConfig,
    ) -> Result<Sizes, LoadError> {
        let refuse = |problem: String| Err(LoadError::Config(problem));
        match config.gpu_memory_utilization {
            Some(share) if !(share > 0.0 && share <= 1.0) => {
                return refuse(format!("{GPU_MEMORY_UTILIZATION} must be in (0, 1], got {share}"));
            }
            Some(_) if config.kv_cache_tokens.is_some() => {
                return refuse(format!(
                    "{GPU_MEMORY_UTILIZATION} and {KV_CACHE_TOKENS} both size the KV cache; give one"
                ));
            }
            _ => {}
        }
        if config.enable_return_routed_experts && model.routed_layers().next().is_none() {
            return refuse(format!(
                "{ENABLE_RETURN_ROUTED_EXPERTS} needs a mixture of experts, and this {} model has none",
                model.family()
            ));
        }
        if self.is_gpu() && config.precision.is_some() {
            return refuse(format!(
                "{PRECISION} is for the CPU, and a GPU has only bf16; leave it out, or use {DEVICE} cpu"
            ));
        }
        if self.is_gpu() && config.speculation == Speculation::AlwaysWrong {
            return refuse(format!("{SPECULATION} always-wrong is for the CPU's tests"));
        }
        let mut drafts = self.is_gpu() && min_draft_match(config.speculation).is_some();
        if drafts && model.delta_net_layers().next().is_some() {
            tracing::warn!(
                "{SPECULATION} has no effect on a hybrid, which cannot take back a draft"
            );
            drafts = false;
        }
        if drafts && config.decode_steps.is_some_and(|steps| steps.get() == 1) {
            return refuse(format!(
                "on a GPU, {SPECULATION} drafts up to one token less than {DECODE_STEPS}, which must then be at least 2"
            ));
        }
        let for_a_gpu = [
            (GPU_MEMORY_UTILIZATION, config.gpu_memory_utilization.is_some()),
            (DECODE_STEPS, config.decode_steps.is_some()),
            (NO_GRAPHS, config.no_graphs),
        ];
        for (name, _) in for_a_gpu.iter().filter(|(_, given)| *given && !self.is_gpu()) {
            tracing::warn!("{name} has no effect on the CPU");
        }
        let context = model.max_position_embeddings;
        let rows = setting(MAX_NUM_BATCHED_TOKENS, config.max_num_batched_tokens, 1..=262_144)?;
        let kv_tokens = setting(KV_CACHE_TOKENS, config.kv_cache_tokens, BLOCK_SIZE..=1 << 30)?;
        Ok(Sizes {
            max_model_len: setting(MAX_MODEL_LEN, config.max_model_len, 1..=context)?
                .unwrap_or(context),
            max_num_seqs: setting(MAX_NUM_SEQS, config.max_num_seqs, 1..=65_536)?.unwrap_or(256),
            max_rows: rows.unwrap_or(if self.is_gpu() { 4096 } else { 512 }),
            threads: threads(config)?,
            kv_blocks: kv_tokens.map(|tokens| tokens / BLOCK_SIZE),
            decode_steps: setting(DECODE_STEPS, config.decode_steps, 1..=64)?
                .unwrap_or(if drafts { 8 } else { 4 }),
        })
    }

    pub(crate) fn adapters(&self, config: &EngineConfig) -> Result<Option<Adapters>, LoadError> {
        let rank = setting(MAX_LORA_RANK, config.max_lora_rank, 1..=MOST_LORA_RANK)?;
        let count = setting(MAX_LORAS, config.max_loras, 1..=MOST_LORAS)?;
        match config.enable_lora {
            false if rank.or(count).is_some() => Err(LoadError::Config(format!(
                "{MAX_LORA_RANK} and {MAX_LORAS} need {ENABLE_LORA}"
            ))),
            false => Ok(None),
            true => {
                let pack = if self.is_gpu() {
                    rollick_cuda::pack_adapter
                } else {
                    rollick_cpu::pack_adapter
                };
                Ok(Some(Adapters::new(
                    rank.unwrap_or(DEFAULT_LORA_RANK),
                    count.unwrap_or(16),
                    pack,
                )))
            }
        }
    }

    pub(crate) fn executor(
        self,
        Model { schema, weights }: &Model,
        config: &EngineConfig,
        sizes: &Sizes,
    ) -> Result<Box<dyn ModelExecutor>, LoadError> {
        let &Sizes { max_model_len, max_num_seqs, max_rows, threads, kv_blocks, decode_steps } =
            sizes;
        let (model, decoder) = (&schema.config, schema.decoder(weights));
        let record_routes = config.enable_return_routed_experts;
        Ok(match self {
            Self::Cpu(isa) => {
                let cpu = CpuConfig {
                    isa,
                    precision: config.precision.unwrap_or_default(),
                    speculation: config.speculation,
                    threads,
                    max_num_seqs,
                    max_model_len,
                    max_rows,
                    kv_blocks,
                    record_routes,
                };
                rollick_cpu::executor(model, &decoder, &cpu)?
            }
            Self::Cuda(cuda) => {
                let by_share = config.gpu_memory_utilization.map(KvSize::Utilization);
                let config = CudaConfig {
                    max_num_seqs,
                    max_model_len,
                    max_rows,
                    kv_size: kv_blocks.map(KvSize::Blocks).or(by_share).unwrap_or(KvSize::Default),
                    decode_steps,
                    graphs: !config.no_graphs,
                    threads: threads
                        .unwrap_or(std::thread::available_parallelism().map_or(1, usize::from)),
                    record_routes,
                    max_lora_rank: config
                        .enable_lora
                        .then(|| config.max_lora_rank.map_or(DEFAULT_LORA_RANK, usize::from)),
                    min_draft_match: min_draft_match(config.speculation),
                };
                cuda.executor(model, &decoder, &config)?
            }
        })
    }
}

/// How many tokens must match for a GPU to draft. Drafting keeps it from queuing a second launch, so
/// it drafts only when asked to.
fn min_draft_match(speculation: Speculation) -> Option<usize> {
    match speculation {
        Speculation::Lookup => Some(3),
        Speculation::Always => Some(1),
        _ => None,
    }
}

fn threads(config: &EngineConfig) -> Result<Option<usize>, LoadError> {
    setting(THREADS, config.threads, 1..=1024)
}

fn setting(
    name: Setting,
    value: Option<NonZeroUsize>,
    range: RangeInclusive<usize>,
) -> Result<Option<usize>, LoadError> {
    match value.map(NonZeroUsize::get) {
        Some(value) if !range.contains(&value) => {
            let (least, most) = range.into_inner();
            Err(LoadError::Config(format!("{name} must be {least} to {most}, got {value}")))
        }
        value => Ok(value),
    }
}

impl From<CpuError> for LoadError {
    fn from(error: CpuError) -> Self {
        Self::Device(error.to_string())
    }
}

impl From<CudaError> for LoadError {
    fn from(error: CudaError) -> Self {
        Self::Device(error.to_string())
    }
}
