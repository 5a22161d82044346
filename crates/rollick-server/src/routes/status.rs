//! Routes that describe the server.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use rollick_engine::EngineError;
use serde_json::{Value, json};

use crate::app::App;
use crate::error::ApiError;
use crate::trainer::Trainer;
use crate::wire::common::unix_time;

/// Whether the engine runs
#[utoipa::path(get, path = "/health", responses(
    (status = 200, description = "It does"),
    (status = 503, description = "It has failed", body = ApiError),
))]
pub(super) async fn health(State(app): State<Arc<App>>) -> Result<(), ApiError> {
    if app.engine.is_alive() { Ok(()) } else { Err(EngineError::Stopped.into()) }
}

/// Metrics under vLLM's names
#[utoipa::path(get, path = "/metrics", responses(
    (status = 200, description = "OpenMetrics text", body = String, content_type = "application/openmetrics-text"),
))]
pub(super) async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    let text = app.metrics.render(&app.engine, &app.model_name, |registry| {
        app.transport.iter().for_each(|transport| transport.stats.register(registry));
    });
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

/// The served model and its adapters
#[utoipa::path(get, path = "/v1/models", responses((status = 200, description = "A list, with the model first", body = Object)))]
pub(super) async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let info = app.engine.info();
    let model = json!({
        "id": app.model_name, "object": "model", "created": unix_time(), "owned_by": "rollick",
        "root": info.model, "parent": null, "max_model_len": info.limits.max_model_len,
        "permission": [], "fingerprint": app.engine.status().fingerprint, "numerics": info.numerics,
    });
    let adapters = super::adapters::models(&app, &model);
    Json(json!({"object": "list", "data": ([vec![model], adapters].concat())}))
}

/// Rollick's version, or that of vLLM which the trainer needs to see
#[utoipa::path(get, path = "/version", responses((status = 200, description = "`version`", body = Object)))]
pub(super) async fn version(State(app): State<Arc<App>>) -> Json<Value> {
    let own = env!("CARGO_PKG_VERSION");
    Json(match app.config.trainer.and_then(Trainer::vllm_version) {
        Some(version) => json!({"version": version, "rollick_version": own}),
        None => json!({"version": own}),
    })
}

/// How many requests are in progress
#[utoipa::path(get, path = "/load", responses((status = 200, description = "`server_load`", body = Object)))]
pub(super) async fn load(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"server_load": app.queue.jobs()}))
}
