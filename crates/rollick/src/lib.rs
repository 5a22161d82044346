//! Rollick samples completions from a language model for reinforcement learning: fast, from the
//! exact distribution, and with the same bits whenever a sample is replayed.
//!
//! ```no_run
//! use rollick::{EngineConfig, Request, SamplingParams};
//!
//! let engine = rollick::load("HuggingFaceTB/SmolLM2-135M-Instruct", &EngineConfig::default())?;
//! let prompt = engine.tokenizer().expect("a tokenizer").encode("The sky is", true)?;
//! let params = SamplingParams { n: 8, max_tokens: Some(32), ..Default::default() };
//! let output = engine.generate(Request::new(prompt, params))?;
//! for completion in &output.completions {
//!     println!("{:?} {:?}", output.text(completion)?, completion.logprobs());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
#[doc(hidden)]
pub mod cli;
mod config;
mod hub;
mod load;

pub use config::{Device, EngineConfig};
pub use hub::model_dir;
pub use load::{LoadError, load, load_with_weights};
pub use rollick_core::{
    Finish, FinishReason, Limits, Logprob, LogprobsMode, Request, RequestError, SamplingParams,
    Stats, StopReason, Token, derive_seed,
};
pub use rollick_engine::{
    AbortHandle, Completion, Control, Delta, Engine, EngineError, EngineInfo, Event, Observer,
    PauseMode, Pending, RequestOutput, SampleReport, SleepLevel, Status, Streaming, WeightSpan,
    WeightUpdate, random_seed,
};
pub use rollick_model::{DType, ModelError, NamedTensor, WeightError};
pub use rollick_text::{ChatOptions, TextError, Tokenizer, ToolFormat};
