//! What the GPU bundle asks of the back end: which kernels ran, and how long each takes.

mod launch_log;
mod timing;
mod variant;
mod watched;

use cudarc::nvrtc::sys;

pub(crate) use self::launch_log::log_launches;
pub use self::timing::{KernelTime, TimedStep};
pub use self::variant::{Product, Variant};
use crate::Cuda;

impl Cuda {
    pub fn device_name(&self) -> &str {
        &self.gpu.properties().name
    }
}

/// That of the library which the loader finds, and which therefore compiles the kernels.
pub fn nvrtc_version() -> Option<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library's initializers have no preconditions, and both pointers are valid.
    let found = unsafe {
        sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok()
    };
    found.then(|| format!("{major}.{minor}"))
}
