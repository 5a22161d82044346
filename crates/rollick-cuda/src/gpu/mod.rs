//! One stream of one GPU, behind a trait whose two sides are the driver and the emulator.

mod driver;
#[cfg(feature = "emulator")]
mod emulator;

use std::collections::BTreeMap;

use crate::CudaError;

/// Where the kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The GPU with this ordinal.
    Device(usize),
    /// The CPU, for tests. It needs the cargo feature `emulator`.
    Emulator(ThreadOrder),
}

/// The order in which the emulator runs lanes, warps and blocks. A race shows in one or the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadOrder {
    Forward,
    Reverse,
}

pub(crate) fn open(target: Target) -> Result<Box<dyn Gpu>, CudaError> {
    match target {
        Target::Device(ordinal) => Ok(Box::new(driver::Driver::open(ordinal)?)),
        #[cfg(feature = "emulator")]
        Target::Emulator(order) => Ok(Box::new(emulator::Emulator::open(order)?)),
        #[cfg(not(feature = "emulator"))]
        Target::Emulator(_) => Err(CudaError::Unusable(
            "this build has no CUDA emulator; build with `--features cuda-emulator`".into(),
        )),
    }
}

/// An address in device memory.
pub(crate) type DevicePtr = u64;

#[derive(Clone, Debug)]
pub(crate) struct Properties {
    pub name: String,
    /// Names the hardware's arithmetic: `sm90`, say, or `emulator`.
    pub architecture: String,
    pub multiprocessors: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    pub free: usize,
    pub total: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    pub kernel: &'static str,
    pub grid: [u32; 2],
    pub threads: u32,
    /// Up to [`MAX_SHARED_BYTES`].
    pub shared_bytes: u32,
}

/// A launch with its kernel's one argument.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub launch: Launch,
    pub params: Vec<u8>,
}

/// What a block may have on every supported GPU.
pub(crate) const MAX_SHARED_BYTES: u32 = 99 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Graph(pub usize);

/// Bytes moved by the work that has run since the GPU was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// From device memory by `cp.async`, for each kernel that fetched any.
    pub fetched: BTreeMap<&'static str, u64>,
    /// From the host, on any stream.
    pub uploaded: u64,
    /// To the host, on any stream.
    pub downloaded: u64,
}

/// Work runs in the order of these calls. Only `finish_download` and the frees must wait for it.
pub(crate) trait Gpu {
    fn properties(&self) -> &Properties;
    fn memory(&self) -> Result<Memory, CudaError>;
    /// Only the emulator counts.
    #[cfg_attr(not(test), allow(dead_code))]
    fn traffic(&self) -> Option<Traffic> {
        None
    }

    /// Uninitialized memory, aligned to 256 bytes, that lives until it is freed.
    fn alloc(&mut self, bytes: usize) -> Result<DevicePtr, CudaError>;
    /// Waits for all work, then frees the allocation that begins at `start`.
    fn free(&mut self, start: DevicePtr) -> Result<(), CudaError>;
    /// Waits for all work, then frees all memory and graphs.
    fn free_all(&mut self) -> Result<(), CudaError>;
    fn zero(&mut self, start: DevicePtr, bytes: usize) -> Result<(), CudaError>;
    /// Takes its own copy of `bytes`, of any size.
    fn upload(&mut self, to: DevicePtr, bytes: &[u8]) -> Result<(), CudaError>;
    /// Queues a copy to the host, of what the memory holds at this point of the stream.
    fn start_download(&mut self, from: DevicePtr, bytes: usize) -> Result<(), CudaError>;
    /// Waits for the oldest download, and not for work queued after it.
    fn finish_download(&mut self) -> Result<Vec<u8>, CudaError>;

    /// Waits for all work, and copies to the host. No other download may be pending.
    fn read(&mut self, from: DevicePtr, bytes: usize) -> Result<Vec<u8>, CudaError> {
        self.start_download(from, bytes)?;
        self.finish_download()
    }
    /// A second stream, for the memory allocated so far. It does not wait for this one.
    fn copier(&mut self) -> Result<Box<dyn Copier>, CudaError>;

    /// `params` is the kernel's one argument, a struct.
    fn launch(&mut self, launch: &Launch, params: &[u8]) -> Result<(), CudaError>;
    /// Records the calls, each to run after the one before it. Nothing runs until a `replay`.
    fn graph(&mut self, calls: &[Call]) -> Result<Graph, CudaError>;
    fn replay(&mut self, graph: Graph) -> Result<(), CudaError>;
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: DevicePtr,
    pub bytes: usize,
}

/// Copies between spans of device memory and their bytes, end to end. Each call waits for its own.
pub(crate) trait Copier: Send {
    /// # Safety
    /// The spans have not been freed.
    unsafe fn download(&mut self, spans: &[Span]) -> Result<&[u8], CudaError>;

    /// # Safety
    /// The spans have not been freed, and no other work uses them.
    unsafe fn upload(
        &mut self,
        spans: &[Span],
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), CudaError>;
}
