//! Refusals of the ways to send weights that Rollick lacks.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::post;

use crate::error::ApiError;

pub(crate) const FROM_A_FOLDER: &str = "POST a checkpoint's folder to /update_weights as weight_dir, \
    train an adapter under --enable-lora, or in SkyRL set weight_sync_backend=delta";

/// A refusal that names a way that works.
pub(crate) fn unsupported(what: &str, advice: &str) -> ApiError {
    let message = format!("{what} is not supported; {advice}");
    // Some trainers swallow the reply.
    tracing::warn!("{message}");
    ApiError::new(StatusCode::BAD_REQUEST, None, message)
}

/// Routes that only refuse, each with its advice.
pub(crate) fn refusing<S: Clone + Send + Sync + 'static>(
    routes: &[(&'static str, &'static str)],
) -> Router<S> {
    routes.iter().fold(Router::new(), |router, &(path, advice)| {
        router.route(path, post(async move || unsupported(path, advice)))
    })
}
