//! A GPU whose kernels pass by a watcher.

use std::collections::HashMap;
use std::sync::Arc;

use rollick_model::IntakeStream;

use crate::CudaError;
use crate::gpu::{Call, Copier, DevicePtr, Gpu, Graph, Launch, Memory, Properties};

type Done = Result<(), CudaError>;

pub(super) struct Watched<W> {
    gpu: Box<dyn Gpu>,
    graphs: HashMap<usize, Vec<Call>>,
    watcher: W,
}

impl<W: FnMut(&[Call]) -> Result<bool, CudaError>> Watched<W> {
    /// `watcher` sees the calls of each launch or replay, and says whether they run.
    pub fn new(gpu: Box<dyn Gpu>, watcher: W) -> Self {
        Self { gpu, graphs: HashMap::new(), watcher }
    }
}

impl<W: FnMut(&[Call]) -> Result<bool, CudaError>> Gpu for Watched<W> {
    fn launch(&mut self, launch: &Launch, params: &[u8]) -> Done {
        let call = Call { launch: *launch, params: params.into() };
        if (self.watcher)(&[call])? { self.gpu.launch(launch, params) } else { Ok(()) }
    }

    fn graph(&mut self, calls: &[Call]) -> Result<Graph, CudaError> {
        let graph = self.gpu.graph(calls)?;
        self.graphs.insert(graph.0, calls.into());
        Ok(graph)
    }

    fn replay(&mut self, graph: Graph) -> Done {
        if (self.watcher)(&self.graphs[&graph.0])? { self.gpu.replay(graph) } else { Ok(()) }
    }

    fn properties(&self) -> &Properties {
        self.gpu.properties()
    }

    fn memory(&self) -> Result<Memory, CudaError> {
        self.gpu.memory()
    }

    fn alloc(&mut self, bytes: usize) -> Result<DevicePtr, CudaError> {
        self.gpu.alloc(bytes)
    }

    fn free(&mut self, start: DevicePtr) -> Done {
        self.gpu.free(start)
    }

    fn free_all(&mut self) -> Done {
        self.gpu.free_all()
    }

    fn zero(&mut self, start: DevicePtr, bytes: usize) -> Done {
        self.gpu.zero(start, bytes)
    }

    fn upload(&mut self, to: DevicePtr, bytes: &[u8]) -> Done {
        self.gpu.upload(to, bytes)
    }

    fn start_download(&mut self, from: DevicePtr, bytes: usize) -> Done {
        self.gpu.start_download(from, bytes)
    }

    fn finish_download(&mut self) -> Result<Vec<u8>, CudaError> {
        self.gpu.finish_download()
    }

    fn copier(&mut self) -> Result<Box<dyn Copier>, CudaError> {
        self.gpu.copier()
    }

    fn intake(&self) -> (i32, Arc<dyn IntakeStream>) {
        self.gpu.intake()
    }
}
