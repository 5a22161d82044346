//! A stream in a GPU's primary context, and everything that must be freed with it.

use std::ptr;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys;

pub(super) enum Resource {
    Memory(sys::CUdeviceptr),
    Pinned(*mut u8),
    Event(sys::CUevent),
    Module(sys::CUmodule),
    Graph(sys::CUgraphExec),
}

impl Resource {
    /// # Safety
    /// Its context is entered, and no work uses it.
    unsafe fn free(self) -> Result<(), DriverError> {
        // SAFETY: it is consumed here, so it is freed once.
        unsafe {
            match self {
                Self::Memory(start) => result::free_sync(start),
                Self::Pinned(start) => result::free_host(start.cast()),
                Self::Event(event) => result::event::destroy(event),
                Self::Module(module) => result::module::unload(module),
                Self::Graph(graph) => result::graph::exec_destroy(graph),
            }
        }
    }
}

/// The primary context is the one that torch uses, so the two can share a process.
pub(super) struct Context {
    pub device: sys::CUdevice,
    handle: sys::CUcontext,
    pub stream: sys::CUstream,
    resources: Vec<Resource>,
}

/// Gives the thread its previous context back, since that is how torch knows its current device,
/// and its previous capture mode.
#[must_use]
pub(super) struct Entered(sys::CUstreamCaptureMode);

impl Drop for Entered {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: these undo the two calls in `enter`.
        unsafe {
            let _ = sys::cuThreadExchangeStreamCaptureMode(&mut self.0);
            let _ = sys::cuCtxPopCurrent_v2(&mut popped);
        }
    }
}

impl Context {
    pub fn new(device: sys::CUdevice) -> Result<Self, DriverError> {
        // SAFETY: the device came from the driver.
        let handle = unsafe { result::primary_ctx::retain(device) }?;
        let mut context = Self { device, handle, stream: ptr::null_mut(), resources: Vec::new() };
        let _entered = context.enter()?;
        // A blocking stream would wait for torch's default one.
        context.stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        Ok(context)
    }

    /// Every other call to the driver needs this first.
    pub fn enter(&self) -> Result<Entered, DriverError> {
        // In the default mode, our allocations and waits would spoil a trainer's stream capture.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained, and `mode` is valid for a write.
        unsafe {
            sys::cuCtxPushCurrent_v2(self.handle).result()?;
            if let Err(error) = sys::cuThreadExchangeStreamCaptureMode(&mut mode).result() {
                let _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
                return Err(error);
            }
        }
        Ok(Entered(mode))
    }

    /// # Safety
    /// The resource is of this context, and nothing else frees it.
    pub unsafe fn own(&mut self, resource: Resource) {
        self.resources.push(resource);
    }

    /// Host memory that copies can use while the host goes on. It is cached, and so fast to read.
    pub fn pinned(&mut self, bytes: usize) -> Result<*mut u8, DriverError> {
        // SAFETY: the memory is new, and is zeroed within its size so that it can form slices.
        unsafe {
            let start = result::malloc_host(bytes, 0)?.cast::<u8>();
            start.write_bytes(0, bytes);
            self.own(Resource::Pinned(start));
            Ok(start)
        }
    }

    pub fn event(&mut self) -> Result<sys::CUevent, DriverError> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        // SAFETY: the event is new.
        unsafe { self.own(Resource::Event(event)) };
        Ok(event)
    }

    /// Waits for the stream, and frees what is chosen. Returns whether there was any.
    pub fn free(&mut self, chosen: impl Fn(&Resource) -> bool) -> Result<bool, DriverError> {
        // SAFETY: each handle is ours and is freed once, after the work that uses it has ended.
        unsafe {
            result::stream::synchronize(self.stream)?;
            let mut chosen = self.resources.extract_if(.., |resource| chosen(resource));
            chosen.try_fold(false, |_, resource| resource.free().map(|()| true))
        }
    }

    /// Goes on past errors: after a kernel's fault, every call fails.
    fn free_all(&mut self) {
        let Ok(_entered) = self.enter() else { return };
        if self.stream.is_null() {
            return;
        }
        // SAFETY: each handle is ours and is freed once, after the work that uses it has ended.
        unsafe {
            let _ = result::stream::synchronize(self.stream);
            for resource in self.resources.drain(..).rev() {
                let _ = resource.free();
            }
            let _ = result::stream::destroy(self.stream);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.free_all();
        // SAFETY: this undoes the retain in `new`.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}
