//! vLLM's token API over HTTP.

mod error;
mod generate;
mod logprobs;
mod metrics;
mod sampling;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use rollick_engine::Engine;

/// Room for a prompt of several million token ids.
const MAX_BODY_BYTES: usize = 32 << 20;

pub fn router(engine: Arc<Engine>) -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics::handle))
        .route("/inference/v1/generate", post(generate::handle))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(engine)
}

async fn health(State(engine): State<Arc<Engine>>) -> StatusCode {
    if engine.is_alive() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}
