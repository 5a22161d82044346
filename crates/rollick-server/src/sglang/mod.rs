//! SGLang's API, which slime speaks: other wire types over the same jobs and engine calls.

mod bucket;
mod control;
mod reply;
mod request;
mod sampling;
mod status;
mod weights;

use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn;
use axum::routing::{get, post};
use utoipa::OpenApi;

pub(crate) use self::status::settings;
use crate::app::App;
use crate::wire::options::no_pages;

#[derive(OpenApi)]
#[openapi(paths(
    request::sglang_generate,
    control::pause_generation,
    control::continue_generation,
    control::flush_cache,
    control::abort_request,
    control::release_memory_occupation,
    control::resume_memory_occupation,
    weights::update_weights_from_disk,
    weights::init_weights_update_group,
    weights::update_weights_from_distributed,
    weights::destroy_weights_update_group,
    status::get_server_info,
    status::model_info,
    status::get_weight_version,
    status::health_generate,
    status::loads,
    status::get_load,
))]
pub(crate) struct Document;

pub(crate) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/generate", post(request::sglang_generate))
        .route("/get_server_info", get(status::get_server_info))
        .route("/model_info", get(status::model_info))
        .route("/get_model_info", get(status::model_info))
        .route("/get_weight_version", get(status::get_weight_version))
        .route("/health_generate", get(status::health_generate))
        .route("/v1/loads", get(status::loads))
        .route("/get_load", get(status::get_load))
}

/// The caller puts these behind the control flag.
pub(crate) fn control_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/pause_generation", post(control::pause_generation))
        .route("/continue_generation", post(control::continue_generation))
        .route("/flush_cache", get(control::flush_cache).post(control::flush_cache))
        .route("/abort_request", post(control::abort_request))
        .route("/release_memory_occupation", post(control::release_memory_occupation))
        .route("/resume_memory_occupation", post(control::resume_memory_occupation))
        .route("/update_weights_from_disk", post(weights::update_weights_from_disk))
        .route("/init_weights_update_group", post(weights::init_weights_update_group))
        .route("/update_weights_from_distributed", post(weights::update_weights_from_distributed))
        .route("/destroy_weights_update_group", post(weights::destroy_weights_update_group))
        .merge(weights::refusals())
        .route_layer(from_fn(no_pages))
}
