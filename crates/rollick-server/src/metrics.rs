//! `GET /metrics`, in Prometheus' format.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;
use rollick_engine::Engine;

pub(crate) async fn handle(State(engine): State<Arc<Engine>>) -> impl IntoResponse {
    let stats = engine.stats();
    let mut registry = Registry::default();
    for (name, help, count) in [
        ("rollick:graph_steps", "Model steps that replayed a CUDA graph", stats.graph_steps),
        ("rollick:eager_steps", "Model steps that did not", stats.eager_steps),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
