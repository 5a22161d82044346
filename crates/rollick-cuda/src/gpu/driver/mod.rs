//! A real GPU, through NVIDIA's driver.

mod cache;
mod context;
mod copier;
mod device;
mod graph;
mod intake;
mod nvrtc;
mod transfer;

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};
use rollick_core::setting::GPU_MEMORY_UTILIZATION;
use rollick_model::IntakeStream;

use self::context::{Context, Resource};
use self::device::Device;
use self::graph::Chain;
use self::intake::Waiting;
use self::nvrtc::{Binary, Nvrtc};
use self::transfer::{Downloads, Uploads};
use super::{
    Call, Copier, DevicePtr, Gpu, Graph, Launch, MAX_SHARED_BYTES, Memory, Properties, source,
};
use crate::CudaError;

/// CUDA's limit on a kernel's arguments.
const MAX_PARAMS_BYTES: usize = 4096;

impl From<DriverError> for CudaError {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::Memory(format!(
                "the driver ran out; lower `{GPU_MEMORY_UTILIZATION}`, or free the GPU"
            )),
            _ => Self::Failed(describe(error)),
        }
    }
}

fn describe(error: DriverError) -> String {
    // A newer driver has codes that cudarc cannot name.
    let name = error.error_name().unwrap_or(c"unknown error").to_string_lossy();
    format!("{name} ({})", error.error_string().unwrap_or_default().to_string_lossy())
}

pub(super) struct Driver {
    /// Owns what all the handles below point to.
    context: Context,
    properties: Properties,
    kernels: HashMap<String, sys::CUfunction>,
    graphs: Vec<sys::CUgraphExec>,
    ordinal: i32,
    intake: Arc<Waiting>,
    uploads: Uploads,
    downloads: Downloads,
    /// The driver reads as many bytes as the kernel declares, whatever the caller passed.
    params: Box<[u8; MAX_PARAMS_BYTES]>,
}

impl Driver {
    pub fn open(ordinal: usize) -> Result<Self, CudaError> {
        let source = source::load()?;
        let mut device = Device::find(ordinal)?;
        device.properties.architecture += &source::suffix(&source);
        let nvrtc = Nvrtc::load()?;
        device.check_compiler(&nvrtc)?;
        let binary = cache::binary(&nvrtc, &source, device.sm)?;
        let mut context = Context::new(device.handle)?;
        let _entered = context.enter()?;
        Ok(Self {
            kernels: load_kernels(&mut context, binary)?,
            uploads: Uploads::new(&mut context)?,
            ordinal: ordinal as i32,
            intake: Arc::new(Waiting(Context::new(device.handle)?)),
            context,
            properties: device.properties,
            graphs: Vec::new(),
            downloads: Downloads::default(),
            params: Box::new([0; MAX_PARAMS_BYTES]),
        })
    }

    /// The launch's function, and its list of arguments, which holds until the next call.
    fn prepare(
        &mut self,
        launch: &Launch,
        params: &[u8],
    ) -> Result<(sys::CUfunction, [*mut c_void; 1]), CudaError> {
        let function = self.kernels.get(launch.kernel);
        let &function = function.ok_or_else(|| refused(launch, "there is no such kernel"))?;
        let room = self.params.get_mut(..params.len());
        room.ok_or_else(|| refused(launch, "its params are too large"))?.copy_from_slice(params);
        Ok((function, [self.params.as_mut_ptr().cast()]))
    }
}

fn refused(launch: &Launch, why: &str) -> CudaError {
    CudaError::Failed(format!("{launch:?}: {why}"))
}

/// Getting a function loads it, which lazy loading would otherwise do at its first launch.
fn load_kernels(
    context: &mut Context,
    binary: Binary,
) -> Result<HashMap<String, sys::CUfunction>, CudaError> {
    // SAFETY: the cubin is whole, as NVRTC wrote it, and the module is new.
    let module = unsafe {
        let module = result::module::load_data(binary.cubin.as_ptr().cast())?;
        context.own(Resource::Module(module));
        module
    };
    let load = |name: String| {
        let symbol = CString::new(&*name).map_err(|error| CudaError::Failed(error.to_string()))?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the context keeps the module alive.
        unsafe {
            let function = result::module::get_function(module, symbol)?;
            result::function::set_function_attribute(function, limit, MAX_SHARED_BYTES as i32)?;
            Ok((name, function))
        }
    };
    binary.kernels.into_iter().map(load).collect()
}

impl Gpu for Driver {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn memory(&self) -> Result<Memory, CudaError> {
        let _entered = self.context.enter()?;
        let (free, total) = result::mem_get_info()?;
        Ok(Memory { free, total })
    }

    fn alloc(&mut self, bytes: usize) -> Result<DevicePtr, CudaError> {
        let _entered = self.context.enter()?;
        // SAFETY: the host never reads through the address. The driver refuses a size of zero.
        match unsafe { result::malloc_sync(bytes.max(1)) } {
            Ok(start) => {
                // SAFETY: the memory is new.
                unsafe { self.context.own(Resource::Memory(start)) };
                Ok(start)
            }
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(CudaError::Memory(format!(
                    "{} MiB more are needed and {} are free; \
                 lower `{GPU_MEMORY_UTILIZATION}`, or free the GPU",
                    bytes.div_ceil(1 << 20),
                    self.memory()?.free >> 20
                )))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn free(&mut self, start: DevicePtr) -> Result<(), CudaError> {
        let _entered = self.context.enter()?;
        match self
            .context
            .free(|resource| matches!(resource, Resource::Memory(at) if *at == start))?
        {
            true => Ok(()),
            false => Err(CudaError::Failed(format!("no allocation begins at {start:#x}"))),
        }
    }

    fn free_all(&mut self) -> Result<(), CudaError> {
        let _entered = self.context.enter()?;
        self.graphs.clear();
        self.context
            .free(|resource| matches!(resource, Resource::Memory(_) | Resource::Graph(_)))?;
        Ok(())
    }

    fn zero(&mut self, start: DevicePtr, bytes: usize) -> Result<(), CudaError> {
        let _entered = self.context.enter()?;
        if bytes > 0 {
            // SAFETY: the stream is alive, and the driver checks the range.
            unsafe { result::memset_d8_async(start, 0, bytes, self.context.stream) }?;
        }
        Ok(())
    }

    fn upload(&mut self, to: DevicePtr, bytes: &[u8]) -> Result<(), CudaError> {
        let _entered = self.context.enter()?;
        self.uploads.push(&self.context, to, bytes)
    }

    fn start_download(&mut self, from: DevicePtr, bytes: usize) -> Result<(), CudaError> {
        let _entered = self.context.enter()?;
        self.downloads.start(&mut self.context, from, bytes)
    }

    fn finish_download(&mut self) -> Result<Vec<u8>, CudaError> {
        let _entered = self.context.enter()?;
        self.downloads.finish()
    }

    fn copier(&mut self) -> Result<Box<dyn Copier>, CudaError> {
        Ok(Box::new(copier::SideStream::new(Context::new(self.context.device)?)))
    }

    fn intake(&self) -> (i32, Arc<dyn IntakeStream>) {
        (self.ordinal, self.intake.clone())
    }

    fn launch(&mut self, launch: &Launch, params: &[u8]) -> Result<(), CudaError> {
        let (function, mut arguments) = self.prepare(launch, params)?;
        let Launch { grid: [x, y], threads, shared_bytes, .. } = *launch;
        let (grid, block, stream) = ((x, y, 1), (threads, 1, 1), self.context.stream);
        let _entered = self.context.enter()?;
        // SAFETY: every kernel has one argument, which the driver copies before it returns. The
        // addresses in it are trusted to be device memory.
        unsafe {
            result::launch_kernel(function, grid, block, shared_bytes, stream, &mut arguments)
        }
        .map_err(|error| refused(launch, &describe(error)))
    }

    fn graph(&mut self, calls: &[Call]) -> Result<Graph, CudaError> {
        let _entered = self.context.enter()?;
        let mut chain = Chain::new()?;
        for Call { launch, params } in calls {
            let (function, mut arguments) = self.prepare(launch, params)?;
            // SAFETY: as in `launch`.
            unsafe { chain.push(function, launch, &mut arguments) }
                .map_err(|error| refused(launch, &describe(error)))?;
        }
        let executable = chain.instantiate()?;
        // SAFETY: the executable graph is new, and the stream is alive.
        unsafe {
            self.context.own(Resource::Graph(executable));
            // Otherwise the first replay pays for this.
            result::graph::upload(executable, self.context.stream)?;
        }
        self.graphs.push(executable);
        Ok(Graph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Result<(), CudaError> {
        let _entered = self.context.enter()?;
        // SAFETY: the context keeps the graph, and all the memory that it uses, alive.
        Ok(unsafe { result::graph::launch(self.graphs[graph.0], self.context.stream) }?)
    }
}

/// Says that a test did not run. It writes past the harness, which hides a passing test's output.
#[cfg(test)]
fn skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or_default());
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}
