//! The routes, and the key that guards them.

mod abort;
mod adapters;
mod chat;
mod completions;
mod control;
mod deltas;
mod generate;
mod status;
mod tokenize;
mod trainers;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use utoipa::OpenApi;

use crate::app::App;
use crate::error::ApiError;
use crate::sglang;
use crate::wire::body::MAX_READ_BYTES;

#[derive(OpenApi)]
#[openapi(
    info(title = "Rollick"),
    paths(
        generate::generate,
        abort::abort_requests,
        abort::abort_some_or_all,
        completions::completions,
        chat::chat,
        tokenize::tokenize,
        tokenize::detokenize,
        control::pause,
        control::resume,
        control::is_paused,
        control::update_weights,
        control::weight_info,
        control::reset_prefix_cache,
        control::sleep,
        control::wake_up,
        control::is_sleeping,
        trainers::server_info,
        trainers::get_world_size,
        status::models,
        status::version,
        status::load,
        status::health,
        status::metrics,
    )
)]
struct Document;

fn document() -> utoipa::openapi::OpenApi {
    Document::openapi()
        .merge_from(adapters::Document::openapi())
        .merge_from(sglang::Document::openapi())
}

pub(crate) fn router(app: Arc<App>) -> Router {
    let refuse = |status| {
        move |method: Method, uri: Uri| async move {
            ApiError::new(status, None, format!("there is no {method} {}", uri.path()))
        }
    };
    Router::new()
        .route("/pause", post(control::pause))
        .route("/resume", post(control::resume))
        .route("/is_paused", get(control::is_paused))
        .route("/update_weights", post(control::update_weights))
        .route("/weight_info", get(control::weight_info))
        .route("/reset_prefix_cache", post(control::reset_prefix_cache))
        .route("/sleep", post(control::sleep))
        .route("/wake_up", post(control::wake_up))
        .route("/is_sleeping", get(control::is_sleeping))
        .route("/abort_requests", post(abort::abort_some_or_all))
        .route("/server_info", get(trainers::server_info))
        .route("/get_world_size", get(trainers::get_world_size))
        // SkyRL's router keeps sessions. A server has none to end.
        .route("/finish_session", post(async || ()))
        .merge(deltas::routes())
        .merge(trainers::refusals())
        .merge(sglang::control_routes())
        .route_layer(from_fn_with_state(app.clone(), control::require_flag))
        .merge(adapters::routes())
        .merge(sglang::routes())
        .route("/inference/v1/generate", post(generate::generate))
        .route("/inference/v1/abort_requests", post(abort::abort_requests))
        .route("/v1/completions", post(completions::completions))
        .route("/v1/chat/completions", post(chat::chat))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/v1/models", get(status::models))
        .route("/version", get(status::version))
        .route("/load", get(status::load))
        .route("/openapi.json", get(async || Json(document())))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        // Each guard covers all that comes before it.
        .layer(from_fn_with_state(app.clone(), require_key))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .layer(DefaultBodyLimit::max(MAX_READ_BYTES))
        .with_state(app)
}

async fn require_key(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if let Some(key) = &app.config.api_key {
        let header = request.headers().get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let (scheme, token) = header.split_at_checked("bearer ".len()).unwrap_or_default();
        // These hashes compare in constant time.
        if !scheme.eq_ignore_ascii_case(b"bearer ")
            || blake3::hash(token) != blake3::hash(key.as_bytes())
        {
            let message = "this server needs its API key, as `Authorization: Bearer KEY`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, None, message));
        }
    }
    Ok(next.run(request).await)
}
