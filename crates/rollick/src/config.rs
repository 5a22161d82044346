//! Engine settings. None of them changes a sample's bits, except the revision, the back end and the
//! precision.

use std::num::NonZeroUsize;
use std::str::FromStr;

use crate::{Precision, Speculation};

/// Where the model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The fastest back end present.
    #[default]
    Auto,
    /// The CPU, with its best instruction set.
    Cpu,
    /// The CPU, without vector instructions of our choosing. The bits are those of [`Device::Cpu`].
    CpuPortable,
    /// The CPU with AVX2, even if it has AVX-512. The bits are the same again.
    CpuAvx2,
    /// The NVIDIA GPU with this ordinal.
    Cuda(usize),
    /// The CUDA kernels on the CPU, for tests. It needs the cargo feature `cuda-emulator`.
    CudaEmulator {
        /// Runs a block's threads last to first.
        reverse: bool,
    },
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cpu:portable" => Ok(Self::CpuPortable),
            "cpu:avx2" => Ok(Self::CpuAvx2),
            "cuda" => Ok(Self::Cuda(0)),
            "cuda-emulator" => Ok(Self::CudaEmulator { reverse: false }),
            "cuda-emulator:reverse" => Ok(Self::CudaEmulator { reverse: true }),
            _ => (name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()))
                .map(Self::Cuda)
                .ok_or(format!(
                    "no device {name:?}; these exist: auto, cpu, cpu:avx2, cpu:portable, cuda, cuda:N"
                )),
        }
    }
}

/// The engine's settings, which are also its command-line flags.
///
/// Build it with `..Default::default()`: later releases may add fields.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(feature = "cli", command(next_help_heading = "Engine", about = None, long_about = None))]
pub struct EngineConfig {
    /// The branch, tag or commit of a model on the Hub (default: main, or the commit that a rollout
    /// file records)
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub revision: Option<String>,
    /// Where the model runs: auto, cpu, cpu:avx2, cpu:portable, cuda or cuda:N
    #[cfg_attr(feature = "cli", arg(long, default_value = "auto"))]
    pub device: Device,
    /// The CPU's arithmetic: exact (the default) is f32, and fast is 16-bit integers, for anyone who
    /// trains in bf16
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub precision: Option<Precision>,
    /// Drafts that speed up small batches and change no bit: auto, lookup or off
    #[cfg_attr(feature = "cli", arg(long, value_name = "MODE", default_value = "auto"))]
    pub speculation: Speculation,
    /// CPU threads (default: one for each physical core that the process may use)
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub threads: Option<NonZeroUsize>,
    /// The most samples that run at a time (default: 256)
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub max_num_seqs: Option<NonZeroUsize>,
    /// The most tokens in one step; a longer prompt is split (default: 512, or 4096 on a GPU)
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub max_num_batched_tokens: Option<NonZeroUsize>,
    /// The most tokens of prompt and output together (default: the model's context)
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub max_model_len: Option<NonZeroUsize>,
    /// The size of the KV cache, which also holds a hybrid's states (default: what running samples
    /// could fill, within a quarter of the machine's memory or nine tenths of a GPU's)
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub kv_cache_tokens: Option<NonZeroUsize>,
    /// The share of the GPU's total memory to take, which sizes the KV cache
    #[cfg_attr(feature = "cli", arg(long, value_name = "SHARE"))]
    pub gpu_memory_utilization: Option<f64>,
    /// Decode steps that the GPU runs for each launch (default: 4, or 8 with --speculation lookup)
    #[cfg_attr(feature = "cli", arg(long, value_name = "K"))]
    pub decode_steps: Option<NonZeroUsize>,
    /// Launch the GPU's kernels one by one, without graphs
    #[cfg_attr(feature = "cli", arg(long))]
    pub no_graphs: bool,
    /// Return the experts that a mixture routed each token to, for a trainer to replay
    #[cfg_attr(feature = "cli", arg(long))]
    pub enable_return_routed_experts: bool,
    /// Lets the engine load LoRA adapters
    #[cfg_attr(feature = "cli", arg(skip))]
    pub enable_lora: bool,
    /// The largest rank of an adapter (default: 128)
    #[cfg_attr(feature = "cli", arg(skip))]
    pub max_lora_rank: Option<NonZeroUsize>,
    /// The most adapters that are loaded at a time (default: 16)
    #[cfg_attr(feature = "cli", arg(skip))]
    pub max_loras: Option<NonZeroUsize>,
    /// How many tokens of finished requests are worth more memory, to serve later ones with the same
    /// prefix (default: as many as the KV cache holds)
    #[cfg_attr(feature = "cli", arg(skip))]
    pub idle_cache_tokens: Option<usize>,
    /// Labels the tokens that the loaded weights give (default: "default")
    #[cfg_attr(feature = "cli", arg(skip))]
    pub weight_version: Option<String>,
}
