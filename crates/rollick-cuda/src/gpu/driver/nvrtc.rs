//! Compiles the kernels for one architecture. This needs NVRTC, but no driver.

use std::ffi::{CString, c_char};

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys::{self, nvrtcResult};

use crate::CudaError;

pub(super) const INSTALL_CUDA_12: &str = "run `pip install nvidia-cuda-nvrtc-cu12` and put \
    site-packages/nvidia/cuda_nvrtc/lib on LD_LIBRARY_PATH";
const INSTALL_CUDA_13: &str = "run `pip install nvidia-cuda-nvrtc` and put \
    site-packages/nvidia/cu13/lib on LD_LIBRARY_PATH";

fn unusable(problem: &str) -> CudaError {
    CudaError::Unusable(format!(
        "{problem}; {INSTALL_CUDA_13}, or with a CUDA 12 driver {INSTALL_CUDA_12}"
    ))
}

impl From<NvrtcError> for CudaError {
    fn from(error: NvrtcError) -> Self {
        Self::Failed(format!("NVRTC returned {:?}", error.0))
    }
}

/// Machine code, and the names of its kernels.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Binary {
    pub kernels: Vec<String>,
    pub cubin: Vec<u8>,
}

/// Proof that the library is there: cudarc panics at a call without it.
pub(super) struct Nvrtc {
    pub version: (i32, i32),
}

impl Nvrtc {
    pub fn load() -> Result<Self, CudaError> {
        // SAFETY: this runs the initializers of NVIDIA's library, which have no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Err(unusable("NVRTC (libnvrtc), which compiles the kernels, was not found"));
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are valid for writes.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
        if major < 12 {
            return Err(unusable(&format!("NVRTC {major}.{minor} is older than 12.0")));
        }
        Ok(Self { version: (major, minor) })
    }

    pub fn options(&self, sm: i32) -> Vec<String> {
        let fixed = ["--std=c++17", "--fmad=false", "-default-device", "--ptxas-options=-v"];
        let mut options = Vec::from(fixed.map(String::from));
        options.push(format!("--gpu-architecture=sm_{sm}"));
        if self.version >= (12, 9) {
            // We keep our own cache, and a hit in NVRTC's would leave the log empty.
            options.push("--no-cache".into());
        }
        options
    }

    pub fn compile(&self, source: &str, sm: i32) -> Result<Program, CudaError> {
        let source = CString::new(source).map_err(|error| CudaError::Failed(error.to_string()))?;
        let program = Program(result::create_program(&source, Some(c"kernels/prelude.cuh"))?);
        // SAFETY: the program is alive, and so is its source.
        let Err(error) = (unsafe { result::compile_program(program.0, &self.options(sm)) }) else {
            return Ok(program);
        };
        let (log, (major, minor)) = (program.log()?, self.version);
        let problem = format!("NVRTC {major}.{minor} cannot compile for sm_{sm}: {}", log.trim());
        Err(match error.0 {
            // It is older than the GPU, or its builtins library is missing.
            nvrtcResult::NVRTC_ERROR_INVALID_OPTION
            | nvrtcResult::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE => unusable(&problem),
            _ => CudaError::Failed(problem),
        })
    }
}

pub(super) struct Program(sys::nvrtcProgram);

impl Program {
    pub fn log(&self) -> Result<String, CudaError> {
        // SAFETY: the program is alive.
        Ok(text(&unsafe { result::get_program_log(self.0) }?))
    }

    pub fn ptx(&self) -> Result<String, CudaError> {
        // SAFETY: the program is alive.
        Ok(text(&unsafe { result::get_ptx(self.0) }?))
    }

    pub fn binary(&self) -> Result<Binary, CudaError> {
        let mut size = 0;
        // SAFETY: the program is alive.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &mut size) }.result()?;
        let mut cubin = vec![0u8; size];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) }.result()?;
        // Drivers before CUDA 12.4 cannot list a module's kernels.
        let name = |entry: &str| Some(entry.split_once('(')?.0.trim().to_owned());
        let kernels = self.ptx()?.split(".entry ").skip(1).filter_map(name).collect();
        Ok(Binary { kernels, cubin })
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

fn text(chars: &[c_char]) -> String {
    String::from_utf8_lossy(bytemuck::cast_slice(chars)).trim_end_matches('\0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::driver::skip;
    use crate::gpu::source::BUILT_IN;

    /// `ROLLICK_NVRTC_VERSION`, such as `13.0`, names the one that the library path should give.
    fn nvrtc() -> Option<Nvrtc> {
        let meant = std::env::var("ROLLICK_NVRTC_VERSION").ok();
        let required = meant.is_some() || std::env::var_os("ROLLICK_REQUIRE_NVRTC").is_some();
        let report = |error: &CudaError| {
            assert!(!required, "{error}");
            skip(&error.to_string());
        };
        let nvrtc = Nvrtc::load().inspect_err(report).ok()?;
        let (major, minor) = nvrtc.version;
        if let Some(meant) = meant {
            assert_eq!(format!("{major}.{minor}"), meant, "another NVRTC was loaded");
        }
        Some(nvrtc)
    }

    fn assert_compiles_well(source: &str, sm: i32) {
        let Some(nvrtc) = nvrtc() else { return };
        let program = nvrtc.compile(source, sm).unwrap_or_else(|error| panic!("{error}"));
        let (binary, log, ptx) =
            (program.binary().unwrap(), program.log().unwrap(), program.ptx().unwrap());
        assert!(binary.cubin.starts_with(b"\x7fELF"));
        assert!(ptx.contains("mma.sync") && ptx.contains("cp.async"));

        let mut spilling = Vec::new();
        for kernel in &binary.kernels {
            let (_, report) = log.split_once(&format!("properties for {kernel}\n")).expect(&log);
            let mut lines = report.lines().map(|line| line.rsplit("  ").next().unwrap());
            let (frame, used) = (lines.next().unwrap(), lines.next().unwrap());
            println!("sm_{sm} {kernel}{used}");
            if frame.trim() != "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" {
                spilling.push(format!("{kernel}: {frame}"));
            }
        }
        assert!(!binary.kernels.is_empty());
        assert!(spilling.is_empty(), "{spilling:#?}");
    }

    #[test]
    fn kernels_compile_for_sm_80_without_spills() {
        assert_compiles_well(BUILT_IN, 80);
    }

    #[test]
    fn kernels_compile_for_sm_90_without_spills() {
        assert_compiles_well(BUILT_IN, 90);
    }

    #[test]
    fn the_two_preludes_accept_the_same_code() {
        let source = concat!(
            include_str!("../../../kernels/prelude.cuh"),
            include_str!("../../../emulator/probes.cu")
        );
        assert_compiles_well(source, 80);
    }

    #[test]
    fn an_unknown_architecture_gets_a_remedy() {
        let Some(nvrtc) = nvrtc() else { return };
        let error = nvrtc.compile("", 990).err().unwrap();
        assert!(matches!(&error, CudaError::Unusable(why) if why.contains("pip")), "{error}");
    }
}
