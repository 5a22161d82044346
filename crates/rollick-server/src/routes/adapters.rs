//! Loading and unloading LoRA adapters.

use std::sync::Arc;

use axum::Router;
use serde_json::Value;
use utoipa::OpenApi;

use crate::app::App;

#[derive(OpenApi)]
pub(super) struct Document;

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new()
}

/// For /server_info.
pub(super) fn lora_config(_: &App) -> Value {
    Value::Null
}

/// For /v1/models, beside the entry of the base.
pub(super) fn models(_: &App, _: &Value) -> Vec<Value> {
    Vec::new()
}
