//! What a trainer does between rollouts, under vLLM's names. Each call is safe to repeat.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::extract::{RawQuery, Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use rollick_engine::{PauseMode, SleepLevel, WakeTags};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::deltas::Delta;
use crate::app::App;
use crate::error::ApiError;
use crate::updates::update_from_folder;
use crate::wire::body::Body;
use crate::wire::fields::Fields;
use crate::wire::options::{NoOptions, Options, Reply};

pub(super) async fn require_flag(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if !app.config.enable_rl_control {
        let message = "this route needs a server that was started with --enable-rl-control";
        return Err(ApiError::new(StatusCode::FORBIDDEN, None, message));
    }
    Ok(next.run(request).await)
}

fn pause_mode(name: Option<String>) -> Result<PauseMode, ApiError> {
    let mode = name.map_or(Ok(PauseMode::Abort), |name| name.parse());
    mode.map_err(|problem| ApiError::bad_request("mode", &problem))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct PauseOptions {
    /// `abort` (the default), `wait` or `keep`.
    mode: Option<String>,
    /// False lets kept requests go on with their old KV after an update.
    clear_cache: Option<bool>,
}

/// Stop serving, and answer once no step runs
#[utoipa::path(post, path = "/pause", params(PauseOptions), responses(
    (status = 200, description = "`status`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn pause(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, PauseOptions { mode, clear_cache }) = options.parse(&app).await?;
    app.engine.pause(pause_mode(mode)?, clear_cache != Some(false)).done().await?;
    Ok((ignored, Json(json!({"status": "paused"}))))
}

/// End a pause
#[utoipa::path(post, path = "/resume", responses(
    (status = 200, description = "`status`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn resume(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, NoOptions {}) = options.parse(&app).await?;
    app.engine.resume().done().await?;
    Ok((ignored, Json(json!({"status": "resumed"}))))
}

/// Whether a pause holds
#[utoipa::path(get, path = "/is_paused", responses(
    (status = 200, description = "`is_paused`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn is_paused(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"is_paused": app.engine.status().paused}))
}

#[derive(Deserialize, ToSchema)]
struct UpdateRequest {
    /// A checkpoint's folder, on the server's file system.
    #[schema(value_type = String)]
    weight_dir: PathBuf,
    /// Labels the tokens that the new weights give. The default is their fingerprint.
    weight_version: Option<String>,
    /// Allows a checkpoint that has only some of the tensors.
    partial: Option<bool>,
}

enum Update {
    Folder(UpdateRequest),
    Delta(Delta),
}

/// Replace the weights, all or nothing
#[utoipa::path(post, path = "/update_weights", request_body = UpdateRequest, responses(
    (status = 200, description = "As for /weight_info", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn update_weights(
    State(app): State<Arc<App>>,
    RawQuery(query): RawQuery,
    body: Body,
) -> Reply {
    if query.is_some_and(|query| !query.is_empty()) {
        let message = "this route takes no query; put its options in the JSON body";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, None, message));
    }
    let read = |app: &App, fields: &mut Fields| match fields.raw("update_info") {
        None | Some("null") => fields.take().map(Update::Folder),
        Some(_) => Delta::take(app, fields).map(Update::Delta),
    };
    let (ignored, request) = body.parse(app.clone(), read).await?;
    // A task of its own, so that a client that leaves does not undo what it asked for.
    Ok((ignored, tokio::spawn(update(app, request)).await??))
}

async fn update(app: Arc<App>, update: Update) -> Result<Json<Value>, ApiError> {
    match update {
        Update::Folder(UpdateRequest { weight_dir, weight_version, partial }) => {
            let complete = partial != Some(true);
            update_from_folder(
                app.clone(),
                "weight_dir",
                weight_dir,
                weight_version,
                complete,
                |_| (),
            )
            .await?;
        }
        Update::Delta(delta) => delta.update(app.clone()).await?,
    }
    Ok(weight_info(State(app)).await)
}

/// The weights in use
#[utoipa::path(get, path = "/weight_info", responses(
    (status = 200, description = "`weight_version` and `fingerprint`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn weight_info(State(app): State<Arc<App>>) -> Json<Value> {
    let status = app.engine.status();
    Json(json!({"weight_version": *status.weight_version, "fingerprint": status.fingerprint}))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ResetOptions {
    /// Has the requests in progress compute their KV again.
    reset_running_requests: Option<bool>,
}

/// Forget every cached prefix
#[utoipa::path(post, path = "/reset_prefix_cache", params(ResetOptions), responses(
    (status = 200, description = "`success`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn reset_prefix_cache(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, ResetOptions { reset_running_requests }) = options.parse(&app).await?;
    match reset_running_requests {
        Some(true) => app.engine.clear_cache().done().await?,
        _ => app.engine.reset_prefix_cache()?,
    }
    Ok((ignored, Json(json!({"success": true}))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct SleepOptions {
    /// 1 (the default) keeps the weights in host memory, and 2 drops them.
    level: Option<u8>,
    /// As for /pause.
    mode: Option<String>,
}

/// Free the KV cache and the GPU
#[utoipa::path(post, path = "/sleep", params(SleepOptions), responses(
    (status = 200, description = "`status` and `level`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn sleep(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, SleepOptions { level, mode }) = options.parse(&app).await?;
    let (number, mode) = (level.unwrap_or(1), pause_mode(mode)?);
    let level =
        SleepLevel::try_from(number).map_err(|problem| ApiError::bad_request("level", &problem))?;
    app.engine.sleep(level, mode).done().await?;
    Ok((ignored, Json(json!({"status": "sleeping", "level": number}))))
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Tag {
    Weights,
    KvCache,
    Scheduling,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct WakeOptions {
    /// Memory is taken once `weights` and `kv_cache` have been named, which is the default.
    /// `scheduling` also ends a pause.
    #[param(inline)]
    tags: Option<Vec<Tag>>,
}

/// End a sleep
#[utoipa::path(post, path = "/wake_up", params(WakeOptions), responses(
    (status = 200, description = "`status`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn wake_up(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, WakeOptions { tags }) = options.parse(&app).await?;
    let tags = tags.filter(|tags| !tags.is_empty()).map_or(WakeTags::MEMORY, |tags| WakeTags {
        weights: tags.contains(&Tag::Weights),
        kv_cache: tags.contains(&Tag::KvCache),
        scheduling: tags.contains(&Tag::Scheduling),
    });
    app.engine.wake_up_tags(tags).done().await?;
    let status = if app.engine.status().sleeping { "sleeping" } else { "awake" };
    Ok((ignored, Json(json!({"status": status}))))
}

/// Whether a sleep holds
#[utoipa::path(get, path = "/is_sleeping", responses(
    (status = 200, description = "`is_sleeping`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn is_sleeping(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"is_sleeping": app.engine.status().sleeping}))
}
