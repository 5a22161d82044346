//! The engine, through the public API, on tiny models.
//!
//! Every test runs on the device that `ROLLICK_TEST_DEVICE` names, or on the CPU.

mod control;
mod graphs;
mod handoff;
mod lifecycle;
mod ops;
mod panic;
mod plain;
mod replay;
mod sampling;
mod stopping;
mod support;
mod weights;
