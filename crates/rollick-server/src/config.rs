//! The server's settings, which are also its flags.

use clap::builder::{ArgPredicate, NonEmptyStringValueParser};
use clap::value_parser;
use rollick_core::LogprobsMode;

use crate::controls::senders::SenderConfig;
use crate::kv::KvConfig;
use crate::trainer::Trainer;

#[derive(Clone, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ServerConfig {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// Require this bearer token on every route but /health and /metrics
    #[arg(long, value_name = "KEY", env = "ROLLICK_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// The name that requests call the model by (default: MODEL)
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,
    /// Behave as this trainer assumes of its engine; implies --enable-rl-control
    #[arg(long, value_name = "NAME")]
    pub(crate) trainer: Option<Trainer>,
    /// The logprobs of requests that do not choose: raw, processed or scaled (--trainer changes
    /// the default)
    #[arg(long, value_name = "MODE", default_value = "raw", value_parser = parse_mode)]
    #[arg(default_value_if("trainer", "slime", "scaled"))]
    #[arg(default_value_if("trainer", ArgPredicate::IsPresent, "processed"))]
    pub logprobs_mode: LogprobsMode,
    /// Return the sampling mask of every token request that has one, unless it declines
    #[arg(long, default_value_if("trainer", "trl", "true"))]
    pub return_sampling_mask: bool,
    /// Return a chat reply's thinking in `reasoning`, apart from its `content`
    #[arg(long, value_name = "NAME")]
    pub(crate) reasoning_parser: Option<ReasoningParser>,
    /// The most samples in unanswered requests; past that, requests get 503
    #[arg(long, value_name = "N", default_value_t = 131_072, value_parser = value_parser!(u32).range(1..=1 << 24))]
    pub max_queued_samples: u32,
    /// The most memory for results that no client has read yet; past that, large requests get 503
    #[arg(long, value_name = "MIB", default_value_t = 16_384, value_parser = value_parser!(u32).range(1..))]
    pub max_result_mib: u32,
    /// How long requests may go on after SIGTERM, before they are aborted
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub shutdown_timeout: u32,
    /// Let clients pause the server, put it to sleep, and load weights from its file system
    #[arg(long, default_value_if("trainer", ArgPredicate::IsPresent, "true"))]
    pub enable_rl_control: bool,
    #[command(flatten)]
    pub(crate) kv: KvConfig,
    #[command(flatten)]
    pub(crate) senders: SenderConfig,
}

/// vLLM's names. All of these models think between `<think>` tags.
#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum ReasoningParser {
    Qwen3,
    DeepseekR1,
    Olmo3,
}

fn parse_mode(name: &str) -> Result<LogprobsMode, serde_json::Error> {
    serde_json::from_value(name.into())
}
