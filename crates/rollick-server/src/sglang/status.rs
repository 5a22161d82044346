//! What slime and SGLang's router ask about a server.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use rollick_engine::{DType, EngineError};
use serde_json::{Value, json};

use crate::app::App;
use crate::error::ApiError;

/// Under the names of SGLang's flags, which slime compares with its own.
pub(crate) fn settings(app: &App) -> Value {
    let info = app.engine.info();
    json!({
        "model_path": info.model,
        "served_model_name": app.model_name,
        "version": env!("CARGO_PKG_VERSION"),
        "weight_version": *app.engine.status().weight_version,
        "dtype": match info.dtype {
            DType::F32 => "float32",
            DType::Bf16 => "bfloat16",
            DType::F16 => "float16",
        },
        "context_length": info.limits.max_model_len,
        "max_running_requests": info.max_num_seqs,
        "max_total_num_tokens": info.kv_cache_tokens,
        "tp_size": 1, "pp_size": 1, "dp_size": 1, "ep_size": 1,
        "disaggregation_mode": "null",
        // It must equal slime's --offload-rollout, and slime never offloads an external server.
        "enable_memory_saver": false,
        "enable_return_routed_experts": info.routing.is_some(),
    })
}

/// The server's settings, in SGLang's form
#[utoipa::path(get, path = "/get_server_info", responses((status = 200, description = "`tp_size`, `context_length` and others", body = Object)))]
pub(super) async fn get_server_info(State(app): State<Arc<App>>) -> Json<Value> {
    Json(settings(&app))
}

/// The served model, in SGLang's form
#[utoipa::path(get, path = "/model_info", responses((status = 200, description = "`model_path`, `weight_version` and others", body = Object)))]
pub(super) async fn model_info(State(app): State<Arc<App>>) -> Json<Value> {
    let model = &app.engine.info().model;
    Json(json!({
        "model_path": model, "tokenizer_path": model, "is_generation": true,
        "weight_version": *app.engine.status().weight_version,
        "has_image_understanding": false, "has_audio_understanding": false,
    }))
}

/// The label of the weights in use
#[utoipa::path(get, path = "/get_weight_version", responses((status = 200, description = "`weight_version`", body = Object)))]
pub(super) async fn get_weight_version(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"weight_version": *app.engine.status().weight_version}))
}

/// As /health: it generates nothing, so it also answers during a pause
#[utoipa::path(get, path = "/health_generate", responses(
    (status = 200, description = "The engine runs"),
    (status = 503, description = "It has failed", body = ApiError),
))]
pub(super) async fn health_generate(State(app): State<Arc<App>>) -> Result<(), ApiError> {
    if app.engine.is_alive() { Ok(()) } else { Err(EngineError::Stopped.into()) }
}

/// Running and waiting samples, and KV use
#[utoipa::path(get, path = "/v1/loads", responses((status = 200, description = "`loads`, a list of one", body = Object)))]
pub(super) async fn loads(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"loads": [load(&app)]}))
}

/// The `loads` of /v1/loads, where the router looks for them
#[utoipa::path(get, path = "/get_load", responses((status = 200, description = "A list of one", body = Vec<Object>)))]
pub(super) async fn get_load(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!([load(&app)]))
}

fn load(app: &App) -> Value {
    let (stats, info) = (app.engine.stats(), app.engine.info());
    let tokens = stats.kv_tokens_in_use();
    json!({
        "dp_rank": 0,
        "num_reqs": stats.running + stats.waiting,
        "num_running_reqs": stats.running,
        "num_waiting_reqs": stats.waiting,
        "max_running_requests": info.max_num_seqs,
        "num_tokens": tokens,
        "num_used_tokens": tokens,
        "max_total_num_tokens": info.kv_cache_tokens,
        "token_usage": tokens as f64 / info.kv_cache_tokens as f64,
    })
}
