//! The engine, through the public API, on tiny models.

mod lifecycle;
mod replay;
mod sampling;
mod stopping;
mod support;
