//! A GPU with an H100's sizes that runs nothing, and keeps a list of its launches.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rollick_model::IntakeStream;

use crate::CudaError;
use crate::gpu::{Call, Copier, DevicePtr, Gpu, Graph, Launch, Memory, Properties, Span};

pub(super) const MULTIPROCESSORS: usize = 132;
const MEMORY_BYTES: usize = 80 << 30;

type Done = Result<(), CudaError>;

pub(super) struct DryRun {
    pub launches: Rc<RefCell<Vec<Launch>>>,
    properties: Properties,
    used: usize,
    graphs: Vec<Vec<Launch>>,
}

impl DryRun {
    pub fn new() -> Self {
        let (name, architecture) = ("dry run".into(), "none".into());
        let properties = Properties { name, architecture, multiprocessors: MULTIPROCESSORS };
        Self { launches: Rc::default(), properties, used: 0, graphs: Vec::new() }
    }
}

fn no_data<T>() -> Result<T, CudaError> {
    Err(CudaError::Failed("a dry run has no data".into()))
}

impl Gpu for DryRun {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn memory(&self) -> Result<Memory, CudaError> {
        Ok(Memory { free: MEMORY_BYTES - self.used, total: MEMORY_BYTES })
    }

    fn alloc(&mut self, bytes: usize) -> Result<DevicePtr, CudaError> {
        self.used += bytes;
        Ok(self.used as DevicePtr)
    }

    fn free(&mut self, _: DevicePtr) -> Done {
        Ok(())
    }

    fn free_all(&mut self) -> Done {
        Ok(())
    }

    fn zero(&mut self, _: DevicePtr, _: usize) -> Done {
        Ok(())
    }

    fn upload(&mut self, _: DevicePtr, _: &[u8]) -> Done {
        Ok(())
    }

    fn start_download(&mut self, _: DevicePtr, _: usize) -> Done {
        Ok(())
    }

    fn finish_download(&mut self) -> Result<Vec<u8>, CudaError> {
        no_data()
    }

    fn copier(&mut self) -> Result<Box<dyn Copier>, CudaError> {
        Ok(Box::new(NoCopier))
    }

    fn intake(&self) -> (i32, Arc<dyn IntakeStream>) {
        unreachable!("a dry run takes no updates")
    }

    fn launch(&mut self, launch: &Launch, _: &[u8]) -> Done {
        self.launches.borrow_mut().push(*launch);
        Ok(())
    }

    fn graph(&mut self, calls: &[Call]) -> Result<Graph, CudaError> {
        self.graphs.push(calls.iter().map(|call| call.launch).collect());
        Ok(Graph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Done {
        self.launches.borrow_mut().extend(&self.graphs[graph.0]);
        Ok(())
    }
}

struct NoCopier;

impl Copier for NoCopier {
    unsafe fn download(&mut self, _: &[Span]) -> Result<&[u8], CudaError> {
        no_data()
    }

    unsafe fn upload(&mut self, _: &[Span], _: &mut dyn FnMut(&mut [u8])) -> Done {
        no_data()
    }
}
