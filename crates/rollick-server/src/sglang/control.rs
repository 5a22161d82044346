//! Pauses, aborts and sleeps, under SGLang's names.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use rollick_engine::{PauseMode, SleepLevel};
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::app::App;
use crate::controls::MemoryTag;
use crate::error::ApiError;
use crate::updates::update_from_buckets;
use crate::wire::body::Body;
use crate::wire::options::{NoOptions, Options, Reply};

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum SglangPauseMode {
    #[default]
    Abort,
    Retract,
    InPlace,
}

#[derive(Deserialize, ToSchema)]
struct PauseGeneration {
    /// `abort` (the default) ends samples. `retract` keeps them, and `in_place` their KV too.
    mode: Option<SglangPauseMode>,
}

/// Stop serving, and answer once no step runs
#[utoipa::path(post, path = "/pause_generation", request_body = PauseGeneration, responses(
    (status = 200, description = "`status`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn pause_generation(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, PauseGeneration { mode }) = options.parse(&app).await?;
    if !app.engine.status().paused {
        // Any buckets are from a pause that some other route ended.
        app.controls.staging.discard();
    }
    let (mode, clear_cache) = match mode.unwrap_or_default() {
        SglangPauseMode::Abort => (PauseMode::Abort, true),
        SglangPauseMode::Retract => (PauseMode::Keep, true),
        SglangPauseMode::InPlace => (PauseMode::Keep, false),
    };
    app.engine.pause(mode, clear_cache).done().await?;
    Ok((ignored, Json(json!({"status": "ok", "message": "paused"}))))
}

/// Apply the buckets that came during the pause, and end it
#[utoipa::path(post, path = "/continue_generation", responses(
    (status = 200, description = "`status`", body = Object),
    (status = "default", description = "A refusal. The pause goes on.", body = ApiError),
))]
pub(super) async fn continue_generation(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, NoOptions {}) = options.parse(&app).await?;
    // A task of its own, so that a client that leaves does not undo what it asked for.
    let apply_and_resume = async move {
        let _turn = app.controls.continuing.lock().await;
        if let Some(update) = app.controls.staging.take() {
            if !app.engine.status().paused {
                let message =
                    "another call ended the pause, so the buckets of its update were dropped";
                return Err(ApiError::new(StatusCode::CONFLICT, None, message));
            }
            let advice = "the server is still paused, and another call resumes on the old weights";
            update_from_buckets(app.clone(), update, advice).await?;
        }
        Ok::<_, ApiError>(app.engine.resume().done().await?)
    };
    tokio::spawn(apply_and_resume).await??;
    Ok((ignored, Json(json!({"status": "ok", "message": "resumed"}))))
}

/// Forget every cached prefix, also while requests run
#[utoipa::path(get, path = "/flush_cache", responses(
    (status = 200, description = "`success`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn flush_cache(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, NoOptions {}) = options.parse(&app).await?;
    app.engine.reset_prefix_cache()?;
    Ok((ignored, Json(json!({"success": true}))))
}

#[derive(Deserialize, ToSchema)]
struct SglangAbort {
    /// The `id` of a result, or the `rid` that a batch was given.
    rid: Option<String>,
    abort_all: Option<bool>,
}

/// Abort one request or all
#[utoipa::path(post, path = "/abort_request", request_body = SglangAbort, responses(
    (status = 200, description = "`success`, also for an id that is unknown", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn abort_request(State(app): State<Arc<App>>, body: Body) -> Reply {
    let (ignored, request) = body.parse(app.clone(), |_, fields| fields.take()).await?;
    match request {
        SglangAbort { abort_all: Some(true), .. } => _ = app.queue.abort_all(),
        SglangAbort { rid: Some(id), .. } => {
            app.queue.abort(&id);
            app.queue.abort_prompts(&[id]);
        }
        _ => return Err(ApiError::bad_request("rid", "is missing, and abort_all is not true")),
    }
    Ok((ignored, Json(json!({"success": true}))))
}

#[derive(Deserialize, ToSchema)]
struct MemoryTags {
    /// The default is all.
    tags: Option<Vec<MemoryTag>>,
}

impl MemoryTags {
    /// Graphs come and go with the rest, so their tag changes nothing.
    fn named(self) -> Vec<MemoryTag> {
        let tags = self.tags.unwrap_or_default();
        let named = |tag: &MemoryTag| tags.is_empty() || tags.contains(tag);
        [MemoryTag::Weights, MemoryTag::KvCache].into_iter().filter(named).collect()
    }
}

/// Free the KV cache and the GPU, and keep the weights in host memory
#[utoipa::path(post, path = "/release_memory_occupation", request_body = MemoryTags, responses(
    (status = 200, description = "`is_sleeping`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn release_memory_occupation(
    State(app): State<Arc<App>>,
    options: Options,
) -> Reply {
    let (ignored, tags) = options.parse::<MemoryTags>(&app).await?;
    let named = tags.named();
    if !named.is_empty() {
        {
            let mut released = app.controls.released.lock().expect("no holder panics");
            // Some other route may have ended the last sleep.
            let asleep = app.engine.status().sleeping;
            released.retain(|tag| asleep && !named.contains(tag));
            released.extend(named);
        }
        app.engine.sleep(SleepLevel::Offload, PauseMode::Keep).done().await?;
    }
    Ok((ignored, Json(json!({"is_sleeping": app.engine.status().sleeping}))))
}

/// Take the memory back, once every released tag has been named
#[utoipa::path(post, path = "/resume_memory_occupation", request_body = MemoryTags, responses(
    (status = 200, description = "`is_sleeping`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn resume_memory_occupation(
    State(app): State<Arc<App>>,
    options: Options,
) -> Reply {
    let (ignored, tags) = options.parse::<MemoryTags>(&app).await?;
    let named = tags.named();
    let all_named = {
        let mut released = app.controls.released.lock().expect("no holder panics");
        released.retain(|tag| !named.contains(tag));
        released.is_empty()
    };
    if all_named && !named.is_empty() {
        app.engine.wake_up().done().await?;
    }
    Ok((ignored, Json(json!({"is_sleeping": app.engine.status().sleeping}))))
}
