//! Finds a GPU that can run the kernels, or says what is missing.

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use rollick_core::setting::DEVICE;

use super::nvrtc::{INSTALL_CUDA_12, Nvrtc};
use crate::CudaError;
use crate::gpu::Properties;

pub(super) struct Device {
    pub handle: sys::CUdevice,
    /// The compute capability, as in `sm_90`.
    pub sm: i32,
    pub properties: Properties,
    /// The CUDA version that the driver supports.
    cuda: (i32, i32),
}

impl Device {
    pub fn find(ordinal: usize) -> Result<Self, CudaError> {
        let count = start_driver()?;
        let mut version = 0;
        // SAFETY: the pointer is valid for a write.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        // This also ensures every function that we call: cudarc panics at a missing one.
        if major < 12 {
            return Err(CudaError::Unusable(format!(
                "the NVIDIA driver supports only CUDA {major}.{minor}; install driver 525 or later"
            )));
        }
        if ordinal >= count {
            return Err(CudaError::Unusable(format!(
                "there is no cuda:{ordinal}, as the last visible GPU is cuda:{}; \
                 choose another, or check CUDA_VISIBLE_DEVICES",
                count - 1
            )));
        }

        let handle = result::device::get(ordinal as i32)?;
        // SAFETY: the handle came from the driver.
        let attribute = |which| unsafe { result::device::get_attribute(handle, which) };
        let sm = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let name = result::device::get_name(handle)?;
        if sm < 80 {
            return Err(CudaError::Unusable(format!(
                "{name} is sm_{sm}, and bf16 tensor cores need sm_80 (Ampere) or later; \
                 use another GPU or `{DEVICE} cpu`"
            )));
        }
        let multiprocessors =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let properties = Properties { name, architecture: format!("sm{sm}"), multiprocessors };
        Ok(Self { handle, sm, properties, cuda: (major, minor) })
    }

    /// A driver loads cubins from any compiler of its own major version, or an earlier one.
    pub fn check_compiler(&self, nvrtc: &Nvrtc) -> Result<(), CudaError> {
        let ((major, minor), (needed, _)) = (self.cuda, nvrtc.version);
        if needed > major {
            return Err(CudaError::Unusable(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, too old for NVRTC {needed}; \
                 update the driver, or take NVRTC {needed} off the library path, {INSTALL_CUDA_12}"
            )));
        }
        Ok(())
    }
}

/// Returns the number of GPUs, which is not zero.
fn start_driver() -> Result<usize, CudaError> {
    // SAFETY: this runs the initializers of NVIDIA's library, which have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(CudaError::Absent(format!(
            "no NVIDIA driver (libcuda) was found; install it, give the container a GPU, \
             or use `{DEVICE} cpu`"
        )));
    }
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            Err(CudaError::Absent(format!(
                "the NVIDIA driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, \
             or use `{DEVICE} cpu`"
            )))
        }
        Ok(count) => Ok(count as usize),
        // The stub may hide a real driver, so `auto` must not pass over it in silence.
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => Err(CudaError::Unusable(format!(
            "the libcuda.so that was found is the CUDA toolkit's stub, not a driver; take its \
             `stubs` folder off the library path, install the driver, or use `{DEVICE} cpu`"
        ))),
        Err(DriverError(code)) => Err(CudaError::Unusable(format!(
            "the NVIDIA driver did not start ({code:?}); check that `nvidia-smi` works, \
             or use `{DEVICE} cpu`"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::driver::skip;
    use crate::gpu::{Target, open};

    #[test]
    fn a_missing_driver_or_gpu_is_named_with_a_remedy() {
        // SAFETY: as in `start_driver`.
        let cause = if !unsafe { sys::is_culib_present() } {
            "no NVIDIA driver"
        } else if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|gpus| gpus.is_empty()) {
            "sees no GPU"
        } else {
            return skip("this machine has a driver, and CUDA_VISIBLE_DEVICES is not empty");
        };
        let Err(CudaError::Absent(message)) = open(Target::Device(0)) else {
            panic!("the GPU should be absent");
        };
        assert!(message.contains(cause) && message.contains("--device cpu"), "{message}");
    }
}
