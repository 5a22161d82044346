//! Loading and unloading LoRA adapters.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use rollick_core::Adapter;
use rollick_engine::{AdapterError, LoraLimits};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use utoipa::{OpenApi, ToSchema};

use crate::app::App;
use crate::error::ApiError;
use crate::wire::body::Body;

type Reply = Result<(HeaderMap, Json<Value>), ApiError>;

#[derive(OpenApi)]
#[openapi(paths(load, unload))]
pub(super) struct Document;

pub(super) fn routes() -> Router<Arc<App>> {
    // prime-rl and SkyRL each have a route of their own, which always replaces.
    let replace = async |State(app), body| load_or_replace(app, body, true).await;
    Router::new()
        .route("/v1/load_lora_adapter", post(load))
        .route("/v1/unload_lora_adapter", post(unload))
        .route("/load_lora_adapter", post(replace))
        .route("/skyrl/v1/load_lora_adapter", post(replace))
}

#[derive(Deserialize, ToSchema)]
struct LoadRequest {
    /// What requests give as their `model`.
    lora_name: String,
    /// A folder that PEFT saved, on the server's file system.
    #[schema(value_type = String)]
    lora_path: PathBuf,
    /// Replaces an adapter of that name. Requests in progress keep the old one.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadRequest {
    lora_name: String,
}

/// Load a LoRA adapter
#[utoipa::path(post, path = "/v1/load_lora_adapter", operation_id = "load_lora_adapter", request_body = LoadRequest, responses(
    (status = 200, description = "`status` and the adapter's `digest`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
async fn load(State(app): State<Arc<App>>, body: Body) -> Reply {
    load_or_replace(app, body, false).await
}

async fn load_or_replace(app: Arc<App>, body: Body, replace: bool) -> Reply {
    app.engine.info().lora.ok_or(AdapterError::Disabled)?;
    let (ignored, request): (_, LoadRequest) =
        body.parse(app.clone(), |_, fields| fields.take()).await?;
    let LoadRequest { lora_name: name, lora_path: path, load_inplace } = request;
    if name == app.model_name {
        return Err(ApiError::bad_request("lora_name", "is the name of the base model"));
    }
    let turn = app.loading.clone().lock_owned().await;
    let load = move || {
        let _turn = turn;
        if !replace && load_inplace != Some(true) && app.engine.adapter(&name).is_ok() {
            return Err(ApiError::bad_request(
                "lora_name",
                "is taken; set load_inplace to replace it",
            ));
        }
        let files = app.engine.read_adapter(&path).map_err(|error| match path.exists() {
            true => error.into(),
            // As in vLLM. prime-rl then tries again, since a shared file system may lag.
            false => ApiError::new(StatusCode::NOT_FOUND, Some("lora_path"), error),
        })?;
        let adapter = app.engine.load_adapter(&name, files)?;
        tracing::info!("the adapter {name:?} is now {}", adapter.digest());
        Ok(Json(json!({"status": "ok", "digest": adapter.digest()})))
    };
    Ok((ignored, spawn_blocking(load).await??))
}

/// Unload a LoRA adapter. Requests in progress keep it
#[utoipa::path(post, path = "/v1/unload_lora_adapter", request_body = UnloadRequest, responses(
    (status = 200, description = "`status`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
async fn unload(State(app): State<Arc<App>>, body: Body) -> Reply {
    app.engine.info().lora.ok_or(AdapterError::Disabled)?;
    let (ignored, UnloadRequest { lora_name }) =
        body.parse(app.clone(), |_, fields| fields.take()).await?;
    app.engine.unload_adapter(&lora_name)?;
    Ok((ignored, Json(json!({"status": "ok"}))))
}

/// For /server_info.
pub(super) fn lora_config(app: &App) -> Value {
    let config = |LoraLimits { max_lora_rank, max_loras, .. }| json!({"max_lora_rank": max_lora_rank, "max_loras": max_loras});
    json!(app.engine.info().lora.map(config))
}

/// For /v1/models, beside the entry of the base.
pub(super) fn models(app: &App, base: &Value) -> Vec<Value> {
    let entry = |(name, adapter): (String, Adapter)| {
        let mut entry = base.clone();
        (entry["id"], entry["parent"]) = (name.into(), base["id"].clone());
        entry["digest"] = adapter.digest().into();
        entry
    };
    app.engine.adapters().into_iter().map(entry).collect()
}

impl From<AdapterError> for ApiError {
    fn from(error: AdapterError) -> Self {
        let (status, param) = match error {
            AdapterError::Disabled => (StatusCode::FORBIDDEN, None),
            AdapterError::Unknown(_) => (StatusCode::NOT_FOUND, Some("lora_name")),
            AdapterError::Name | AdapterError::Full(_) => {
                (StatusCode::BAD_REQUEST, Some("lora_name"))
            }
            _ => (StatusCode::BAD_REQUEST, Some("lora_path")),
        };
        Self::new(status, param, error)
    }
}
