//! Why the CUDA back end cannot start or go on.

/// Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// There is no driver or no GPU at all, so `auto` may take the CPU.
    #[error("{0}")]
    Absent(String),
    /// There is a GPU, but it, its libraries or the model cannot be used.
    #[error("{0}")]
    Unusable(String),
    #[error("too little GPU memory: {0}")]
    Memory(String),
    /// A call or a kernel failed.
    #[error("CUDA failed: {0}")]
    Failed(String),
}
