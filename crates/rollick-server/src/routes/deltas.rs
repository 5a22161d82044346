//! vLLM's weight transfer routes. Of their back ends, Rollick has only SkyRL's `delta`, which goes
//! through a folder.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use rollick_engine::{PatchedCheckpoint, WeightUpdate};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::app::App;
use crate::error::ApiError;
use crate::unsupported::{FROM_A_FOLDER, unsupported};
use crate::updates::replace_weights;
use crate::wire::body::Body;
use crate::wire::fields::Fields;
use crate::wire::options::{NoOptions, Options, Reply};

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/init_weight_transfer_engine", post(init))
        .route("/fetch_weights", post(fetch))
        .route("/start_weight_update", post(bracket))
        .route("/finish_weight_update", post(bracket))
}

fn ok() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

/// The last four tune SkyRL's own receiver, which keeps its copy on disk.
#[derive(Deserialize)]
#[expect(dead_code, reason = "taking them is all that they need")]
struct InitInfo {
    /// It marks the back end. The base is the served checkpoint, which each delta's checksums test.
    base_model_path: Option<String>,
    local_checkpoint_dir: Option<String>,
    cloud_download_workers: Option<u64>,
    checkpoint_load_format: Option<String>,
    multi_thread_safetensors_max_workers: Option<u64>,
}

/// A trainer that starts again counts its versions from the base again.
async fn init(State(app): State<Arc<App>>, body: Body) -> Reply {
    let read = |_: &App, fields: &mut Fields| fields.nested("init_info", Fields::take::<InitInfo>);
    let (ignored, info) = body.parse(app.clone(), read).await?;
    if info.base_model_path.is_none() {
        return Err(unsupported("a transfer over NCCL or CUDA IPC", FROM_A_FOLDER));
    }
    let start = move || {
        let mut checkpoint = app.controls.deltas.lock();
        app.engine.read_base().map(|base| *checkpoint = Some(base))
    };
    let failed = |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, None, error);
    spawn_blocking(start).await?.map_err(failed)?;
    Ok((ignored, ok()))
}

#[derive(Deserialize)]
pub(super) struct Delta {
    target_version: u64,
    sync_dir: PathBuf,
    /// These two repeat the first two.
    version: Option<u64>,
    uri: Option<PathBuf>,
}

impl Delta {
    fn advance(&self, checkpoint: &mut PatchedCheckpoint) -> Result<(), ApiError> {
        if !self.sync_dir.is_dir() {
            return Err(ApiError::bad_request(
                "sync_dir",
                "is no folder that this server can read",
            ));
        }
        if self.version.is_some_and(|version| version != self.target_version) {
            return Err(ApiError::bad_request("version", "differs from target_version"));
        }
        let folder = PatchedCheckpoint::folder(&self.sync_dir, self.target_version);
        if self.uri.as_ref().is_some_and(|uri| *uri != folder) {
            return Err(ApiError::bad_request("uri", "is not that version's folder in sync_dir"));
        }
        (checkpoint.advance(&self.sync_dir, self.target_version))
            .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, Some("sync_dir"), error))
    }

    /// From the body of /update_weights.
    pub fn take(app: &App, fields: &mut Fields) -> Result<Self, ApiError> {
        let refusal =
            || ApiError::bad_request("update_info", &format!("is not supported; {FROM_A_FOLDER}"));
        app.controls.deltas.lock().as_ref().ok_or_else(refusal)?;
        fields.nested("update_info", Fields::take)
    }

    pub async fn update(self, app: Arc<App>) -> Result<(), ApiError> {
        let queue = move |app: &App| {
            let tensors = app
                .controls
                .deltas
                .with(|checkpoint| self.advance(checkpoint).map(|()| checkpoint.tensors()))?;
            let version = Some(self.target_version.to_string());
            (app.engine.update_weights(WeightUpdate { tensors, version, complete: true }))
                .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, Some("update_info"), error))
        };
        replace_weights(app, queue).await
    }
}

/// Does an update's reading while the old weights still serve.
async fn fetch(State(app): State<Arc<App>>, body: Body) -> Reply {
    let (ignored, delta) = body.parse(app.clone(), |_, fields| fields.take::<Delta>()).await?;
    spawn_blocking(move || app.controls.deltas.with(|checkpoint| delta.advance(checkpoint)))
        .await??;
    Ok((ignored, ok()))
}

/// An update is one call and all or nothing, so there is nothing to start or finish.
async fn bracket(State(app): State<Arc<App>>, options: Options) -> Reply {
    let (ignored, NoOptions {}) = options.parse(&app).await?;
    spawn_blocking(move || app.controls.deltas.with(|_| Ok(()))).await??;
    Ok((ignored, ok()))
}
