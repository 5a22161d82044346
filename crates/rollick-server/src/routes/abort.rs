//! Aborting requests by id.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{chat, completions, generate};
use crate::app::App;
use crate::error::ApiError;
use crate::wire::body::Body;
use crate::wire::common::Strings;

const PREFIXES: [&str; 4] = ["", generate::ID_PREFIX, completions::ID_PREFIX, chat::ID_PREFIX];

#[derive(Deserialize, ToSchema)]
struct AbortRequest {
    /// The ids that the requests gave, or those of their replies, on any route.
    request_ids: Strings,
}

#[derive(Deserialize, ToSchema)]
struct AbortSomeOrAll {
    /// As for /inference/v1/abort_requests, but no ids means all.
    request_ids: Option<Strings>,
}

fn abort(app: &App, ids: &[String]) -> usize {
    let spellings = ids.iter().flat_map(|id| PREFIXES.map(|prefix| format!("{prefix}{id}")));
    spellings.map(|id| app.queue.abort(&id)).sum::<usize>() + app.queue.abort_prompts(ids)
}

/// Abort requests by id
#[utoipa::path(post, path = "/inference/v1/abort_requests", request_body = AbortRequest, responses(
    (status = 200, description = "Done, also for ids that are unknown"),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn abort_requests(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<(HeaderMap, ()), ApiError> {
    let (ignored, AbortRequest { request_ids }) =
        body.parse(app.clone(), |_, fields| fields.take()).await?;
    abort(&app, &Vec::from(request_ids));
    Ok((ignored, ()))
}

/// Abort some requests or all, without a pause
#[utoipa::path(post, path = "/abort_requests", request_body = AbortSomeOrAll, responses(
    (status = 200, description = "`status`, and how many were `aborted`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn abort_some_or_all(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<(HeaderMap, Json<Value>), ApiError> {
    let (ignored, AbortSomeOrAll { request_ids }) =
        body.parse(app.clone(), |_, fields| fields.take()).await?;
    let ids = request_ids.map_or(Vec::new(), Vec::from);
    // A misspelt field must not abort everything.
    if ids.is_empty() && !ignored.is_empty() {
        return Err(ApiError::bad_request(
            "request_ids",
            "is missing, and the body has unknown fields",
        ));
    }
    let aborted = if ids.is_empty() { app.queue.abort_all() } else { abort(&app, &ids) };
    Ok((ignored, Json(json!({"status": "aborted", "aborted": aborted}))))
}
