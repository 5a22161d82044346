//! The `rollick` binary, run on tiny random models.

mod bench;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod cuda;
mod datasets;
mod faults;
mod flags;
mod help;
#[cfg(target_os = "linux")]
mod limits;
mod models;
mod prompt;
mod prompt_files;
mod released;
mod replay;
mod report;
mod resume;
mod rollouts;
mod routed_experts;
mod summary;
mod workspace;
