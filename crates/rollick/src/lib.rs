//! Rollick samples completions from a language model for reinforcement learning: fast, from the
//! exact distribution, and with the same bits whenever a sample is replayed.
//!
//! Here `model` is a folder, or a name such as `"HuggingFaceTB/SmolLM2-135M-Instruct"`:
//!
//! ```
//! use rollick::{EngineConfig, Request, SamplingParams};
//!
//! # let dir = tempfile::tempdir()?;
//! # rollick_model::testing::TinyModel::with_tokenizer(dir.path(), 0, serde_json::json!({}));
//! # let model = dir.path().to_str().unwrap();
//! let engine = rollick::load(model, &EngineConfig::default())?;
//! let prompt = engine.tokenizer().expect("a tokenizer").encode("The sky is", true)?;
//! let params = SamplingParams { n: 4, max_tokens: Some(8), ..Default::default() };
//! let output = engine.generate(Request::new(prompt.clone(), params.clone()))?;
//! for completion in &output.completions {
//!     println!("{:?} {:?}", output.text(completion)?, completion.logprobs());
//! }
//!
//! // A sample's own seed gives it again, alone.
//! let last = &output.completions[3];
//! let params = SamplingParams { n: 1, seed: Some(last.seed), ..params };
//! assert_eq!(engine.generate(Request::new(prompt, params))?.completions[0], *last);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Engine::submit`] queues a request without waiting, so that many run as one batch, and
//! [`Engine::stream`] gives tokens as they are made. A training loop sends its new weights with
//! [`Engine::update_weights`]:
//!
//! ```
//! use std::sync::Arc;
//!
//! use rollick::{DType, EngineConfig, NamedTensor, Request, SamplingParams, WeightUpdate};
//!
//! # let dir = tempfile::tempdir()?;
//! # rollick_model::testing::TinyModel::with_tokenizer(dir.path(), 0, serde_json::json!({}));
//! # let model = dir.path().to_str().unwrap();
//! let engine = rollick::load(model, &EngineConfig::default())?;
//! let request = Request::new(vec![1], SamplingParams { max_tokens: Some(2), ..Default::default() });
//! let before = engine.submit(request.clone())?;
//!
//! let hidden_size = 48;
//! let norm = NamedTensor {
//!     name: "model.norm.weight".into(),
//!     dtype: DType::F32,
//!     shape: vec![hidden_size],
//!     data: Arc::new(1f32.to_le_bytes().repeat(hidden_size)),
//! };
//! let version = Some("step-1".into());
//! engine.update_weights(WeightUpdate { tensors: vec![norm], version, ..Default::default() })?.wait()?;
//!
//! let after = engine.submit(request)?;
//! for (pending, version) in [(before, "default"), (after, "step-1")] {
//!     assert_eq!(&*pending.wait()?.completions[0].weight_versions[0].version, version);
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
    Adapter, Finish, FinishReason, Limits, Logprob, LogprobsMode, Request, RequestError,
    SamplingParams, Stats, StopReason, StructuredOutputs, Token, TokenDetails, derive_seed,
};
pub use rollick_cpu::{Precision, Speculation};
pub use rollick_engine::{
    AbortHandle, AdapterError, Completion, Control, Delta, Engine, EngineError, EngineInfo, Event,
    LoraLimits, Observer, PauseMode, PauseRules, Pending, RequestOutput, RoutedExperts, Routing,
    SampleReport, SleepLevel, Status, Streaming, WakeTags, WeightSpan, WeightUpdate, random_seed,
};
pub use rollick_engine::{SampleTotals, TimeSpent};
pub use rollick_model::{
    DType, DeviceTensor, Intake, IntakeStream, LoraError, LoraFiles, ModelError, NamedTensor,
    WeightError,
};
pub use rollick_text::{ChatOptions, Messages, TextError, Tokenizer, ToolFormat};
