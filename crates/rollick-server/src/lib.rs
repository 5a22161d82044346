//! vLLM's token API, the OpenAI API and SGLang's API over HTTP.
//!
//! A route parses its body into engine requests, and `job` runs them. A whole reply and a stream
//! are built from the same pieces by the same code, so the two cannot disagree.

mod app;
mod config;
mod controls;
mod error;
mod job;
mod kv;
mod metrics;
mod queue;
mod routes;
mod server;
mod sglang;
mod shutdown;
mod stats_log;
mod trainer;
mod unsupported;
mod updates;
mod wire;

pub use config::ServerConfig;
pub use controls::collective;
pub use server::Server;
