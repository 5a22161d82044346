//! What trainers ask of vLLM before they start, and their ways to send weights that Rollick lacks.

use std::sync::Arc;

use axum::extract::State;
use axum::{Json, Router};
use rollick_engine::DType;
use serde_json::{Value, json};

use crate::app::App;
use crate::error::ApiError;
use crate::unsupported::{FROM_A_FOLDER, refusing};

/// The settings that trainers check, in vLLM's form and in SGLang's
#[utoipa::path(get, path = "/server_info", responses(
    (status = 200, description = "`vllm_config`, beside all of /get_server_info", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn server_info(State(app): State<Arc<App>>) -> Json<Value> {
    let (info, mode) = (app.engine.info(), json!(app.config.logprobs_mode));
    let model_config = json!({
        "model": info.model,
        "served_model_name": app.model_name,
        "max_model_len": info.limits.max_model_len,
        "dtype": match info.dtype {
            DType::F32 => "torch.float32",
            DType::Bf16 => "torch.bfloat16",
            DType::F16 => "torch.float16",
        },
        "logprobs_mode": mode.as_str().map(|mode| format!("{mode}_logprobs")),
        "return_sampling_mask": app.config.return_sampling_mask,
        "enable_return_routed_experts": info.routing.is_some(),
    });
    // SGLang's settings are flat, so one reply serves both.
    let mut reply = crate::sglang::settings(&app);
    reply["vllm_config"] = json!({
        "model_config": model_config,
        "parallel_config":
            {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "data_parallel_size": 1},
        "lora_config": super::adapters::lora_config(&app),
        // Null would have TRL advise a flag of vLLM's, and never reach our own refusal.
        "weight_transfer_config": {"backend": "filesystem"},
    });
    Json(reply)
}

/// How many devices the model is on
#[utoipa::path(get, path = "/get_world_size", responses(
    (status = 200, description = "`world_size`, which is 1", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn get_world_size() -> Json<Value> {
    Json(json!({"world_size": 1}))
}

pub(super) fn refusals() -> Router<Arc<App>> {
    refusing(&[
        ("/collective_rpc", FROM_A_FOLDER),
        ("/init_broadcaster", "set prime-rl's weight_broadcast.type to filesystem"),
        ("/skyrl/v1/generate", "turn off SkyRL's routed experts and sample support"),
    ])
}
