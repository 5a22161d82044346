//! Replaces the weights, whichever route they came by.

use std::path::PathBuf;
use std::sync::Arc;

use axum::http::StatusCode;
use rollick_engine::{Control, EngineError, WeightUpdate};
use tokio::task::spawn_blocking;

use crate::app::App;
use crate::error::ApiError;

/// `param` is the field that names the folder. `accepted` runs once the checkpoint has passed its checks.
pub(crate) async fn update_from_folder(
    app: Arc<App>,
    param: &'static str,
    folder: PathBuf,
    version: Option<String>,
    complete: bool,
    accepted: impl FnOnce(&App) + Send + 'static,
) -> Result<(), ApiError> {
    let queue = move |app: &App| {
        let refuse = |cause: String| ApiError::new(StatusCode::BAD_REQUEST, Some(param), cause);
        let tensors = app
            .engine
            .read_weights(&folder, complete)
            .map_err(|error| refuse(error.to_string()))?;
        let update = WeightUpdate { tensors, version, complete };
        let control = app.engine.update_weights(update).inspect(|_| accepted(app));
        control.map_err(|error| match error {
            EngineError::Weights(error) => refuse(error.to_string()),
            error => ApiError::renamed(error, &[("the update", param)]),
        })
    };
    replace_weights(app, queue).await
}

/// `advice` ends the message of a refusal.
pub(crate) async fn update_from_buckets(
    app: Arc<App>,
    update: WeightUpdate,
    advice: &'static str,
) -> Result<(), ApiError> {
    let queue = move |app: &App| {
        app.engine.update_weights(update).map_err(|error| {
            let message = format!("the update was dropped, since {error}; {advice}");
            tracing::warn!("{message}");
            ApiError::new(StatusCode::BAD_REQUEST, None, message)
        })
    };
    replace_weights(app, queue).await
}

/// Runs `queue` in its turn, where it may block, and waits for the update that it queues.
pub(crate) async fn replace_weights(
    app: Arc<App>,
    queue: impl FnOnce(&App) -> Result<Control, ApiError> + Send + 'static,
) -> Result<(), ApiError> {
    let (_turn, owner) = (app.controls.updating.lock().await, app.clone());
    spawn_blocking(move || queue(&owner)).await??.done().await?;
    // Buckets of an older update must not overwrite this one.
    app.controls.staging.discard();
    tracing::info!("the weights are now version {:?}", app.engine.status().weight_version);
    Ok(())
}
