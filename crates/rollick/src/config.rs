//! Engine settings. None of them changes a sample's bits, except the choice of back end.

use std::num::NonZeroUsize;
use std::str::FromStr;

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
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cpu:portable" => Ok(Self::CpuPortable),
            _ => Err(format!("no device {name:?}; these exist: auto, cpu, cpu:portable")),
        }
    }
}

/// The engine's settings, which are also its command-line flags.
///
/// Build it with `..Default::default()`: later releases may add fields.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Engine", about = None, long_about = None)]
pub struct EngineConfig {
    /// Where the model runs: auto, cpu or cpu:portable
    #[arg(long, default_value = "auto")]
    pub device: Device,
    /// CPU threads (default: one for each physical core that the process may use)
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// The most samples that run at a time (default: 256)
    #[arg(long, value_name = "N")]
    pub max_num_seqs: Option<NonZeroUsize>,
    /// The most tokens in one step; a longer prompt is split (default: 512)
    #[arg(long, value_name = "N")]
    pub max_num_batched_tokens: Option<NonZeroUsize>,
    /// The most tokens of prompt and output together (default: the model's context)
    #[arg(long, value_name = "N")]
    pub max_model_len: Option<NonZeroUsize>,
    /// The size of the KV cache, whose memory is touched only as it is used (default: a quarter of
    /// the machine's memory)
    #[arg(long, value_name = "N")]
    pub kv_cache_tokens: Option<NonZeroUsize>,
    /// How many tokens of finished requests are worth more memory, to serve later ones with the same
    /// prefix (default: as many as the KV cache holds)
    #[arg(skip)]
    pub idle_cache_tokens: Option<usize>,
}
