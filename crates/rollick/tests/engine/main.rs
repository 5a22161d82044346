//! The engine, through the public API, on tiny models.
//!
//! Every test runs on the device that `ROLLICK_TEST_DEVICE` names, or on the CPU, and with
//! `ROLLICK_TEST_PRECISION` and `ROLLICK_TEST_SPECULATION` if they are set. Those of control,
//! handoff and weights run on the kind of model that `ROLLICK_TEST_MODEL` names, or on a dense one.
//!
//! If that device is of the wrong kind, the tests in `needs_cpu` take the CPU and those in
//! `needs_gpu` the emulator. The Makefile leaves them out where they would only repeat another run.

mod adapters;
mod control;
mod details;
mod guides;
mod handoff;
mod lifecycle;
mod long;
mod needs_cpu;
mod needs_gpu;
mod ops;
mod panic;
mod plain;
mod replay;
mod sampling;
mod speculation;
mod states;
mod stopping;
mod support;
mod weights;
