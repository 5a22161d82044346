//! Builds a graph node by node. A stream capture would break whenever a trainer's thread
//! synchronized the context that it shares with us.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys;

use crate::gpu::Launch;

/// Kernels that each wait for the one before. The context must stay entered while it lives.
pub(super) struct Chain {
    graph: sys::CUgraph,
    last: Option<sys::CUgraphNode>,
}

impl Chain {
    pub fn new() -> Result<Self, DriverError> {
        let mut graph = ptr::null_mut();
        // SAFETY: the pointer is valid for a write.
        unsafe { sys::cuGraphCreate(&mut graph, 0) }.result()?;
        Ok(Self { graph, last: None })
    }

    /// # Safety
    /// `arguments` are valid for `function`. The driver copies them before it returns.
    pub unsafe fn push(
        &mut self,
        function: sys::CUfunction,
        launch: &Launch,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DriverError> {
        // This form of the node came with CUDA 12.0. `kern` and `ctx` matter only without `func`.
        let params = sys::CUDA_KERNEL_NODE_PARAMS {
            func: function,
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            kernelParams: arguments.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        };
        let (after, count) =
            self.last.as_ref().map_or((ptr::null(), 0), |last| (ptr::from_ref(last), 1));
        let mut node = ptr::null_mut();
        // SAFETY: the graph is alive, and `after` lists `count` of its nodes.
        unsafe { sys::cuGraphAddKernelNode_v2(&mut node, self.graph, after, count, &params) }
            .result()?;
        self.last = Some(node);
        Ok(())
    }

    /// The caller owns the result, which does not need the chain.
    pub fn instantiate(self) -> Result<sys::CUgraphExec, DriverError> {
        let mut executable = ptr::null_mut();
        // SAFETY: the graph is alive, and the pointer is valid for a write.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, self.graph, 0) }.result()?;
        Ok(executable)
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        let _ = unsafe { result::graph::destroy(self.graph) };
    }
}
