//! A GPU on the CPU, for tests. Work runs as late as a GPU could run it, so that host code which
//! counts on anything earlier fails here too.

mod copier;
mod intake;
mod machine;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rollick_model::IntakeStream;

use self::machine::{Checked, Kernel, Machine};
use super::{
    Call, Copier, DevicePtr, Gpu, Graph, Launch, Memory, Properties, ThreadOrder, Traffic, source,
};
use crate::CudaError;

/// A real queue is finite too.
const MAX_QUEUED_WORK: usize = 1 << 14;
const MAX_QUEUED_BYTES: usize = 64 << 20;

enum Work {
    Zero(DevicePtr, usize),
    Upload(DevicePtr, Vec<u8>),
    Download(DevicePtr, usize),
    Launch(Checked),
    Replay(Graph),
}

/// Bytes from and to the host, which every stream adds to.
#[derive(Default)]
struct Copied {
    up: AtomicU64,
    down: AtomicU64,
}

pub(super) struct Emulator {
    machine: Machine,
    properties: Properties,
    queue: VecDeque<Work>,
    queued_bytes: usize,
    downloaded: VecDeque<Vec<u8>>,
    copied: Arc<Copied>,
    graphs: Vec<Vec<Checked>>,
    /// As on a GPU, a kernel's fault fails every later call.
    fault: Option<String>,
}

impl Emulator {
    pub fn open(order: ThreadOrder) -> Result<Self, CudaError> {
        if source::swapped_folder().is_some() {
            return Err(CudaError::Unusable(format!(
                "{} swaps kernels only on a GPU, as the emulator's are built in; unset it",
                source::VARIABLE
            )));
        }
        Self::with_kernels(order, machine::rollick_emulator_kernels())
    }

    fn with_kernels(order: ThreadOrder, list: Option<&'static Kernel>) -> Result<Self, CudaError> {
        Ok(Self {
            machine: Machine::new(order, list)?,
            properties: Properties {
                name: "CUDA emulator".into(),
                architecture: "emulator".into(),
                multiprocessors: 8,
            },
            queue: VecDeque::new(),
            queued_bytes: 0,
            downloaded: VecDeque::new(),
            copied: Arc::default(),
            graphs: Vec::new(),
            fault: None,
        })
    }

    fn healthy(&self) -> Result<(), CudaError> {
        self.fault.clone().map_or(Ok(()), |fault| Err(CudaError::Failed(fault)))
    }

    fn enqueue(&mut self, work: Work) -> Result<(), CudaError> {
        self.healthy()?;
        if let Work::Upload(_, bytes) = &work {
            self.queued_bytes += bytes.len();
        }
        self.queue.push_back(work);
        while self.queue.len() > MAX_QUEUED_WORK || self.queued_bytes > MAX_QUEUED_BYTES {
            self.run_oldest()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), CudaError> {
        self.healthy()?;
        while !self.queue.is_empty() {
            self.run_oldest()?;
        }
        Ok(())
    }

    fn run_oldest(&mut self) -> Result<(), CudaError> {
        let Some(work) = self.queue.pop_front() else {
            return Err(CudaError::Failed("no download was started".into()));
        };
        let result = self.run(work);
        if let Err(CudaError::Failed(fault)) = &result {
            self.fault = Some(fault.clone());
        }
        result
    }

    fn run(&mut self, work: Work) -> Result<(), CudaError> {
        let machine = &mut self.machine;
        match work {
            Work::Zero(start, len) => machine.zero(start, len)?,
            Work::Upload(to, bytes) => {
                self.queued_bytes -= bytes.len();
                machine.bytes(to, bytes.len())?.copy_from_slice(&bytes);
                self.copied.up.fetch_add(bytes.len() as u64, Relaxed);
            }
            Work::Download(from, len) => {
                self.downloaded.push_back(machine.bytes(from, len)?.into());
                self.copied.down.fetch_add(len as u64, Relaxed);
            }
            Work::Launch(call) => machine.run(&call)?,
            Work::Replay(graph) => {
                self.graphs[graph.0].iter().try_for_each(|call| machine.run(call))?;
            }
        }
        Ok(())
    }
}

impl Gpu for Emulator {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn memory(&self) -> Result<Memory, CudaError> {
        self.healthy()?;
        Ok(self.machine.memory())
    }

    fn traffic(&self) -> Option<Traffic> {
        Some(Traffic {
            fetched: self.machine.fetched.clone(),
            uploaded: self.copied.up.load(Relaxed),
            downloaded: self.copied.down.load(Relaxed),
        })
    }

    fn alloc(&mut self, bytes: usize) -> Result<DevicePtr, CudaError> {
        self.healthy()?;
        self.machine.alloc(bytes)
    }

    fn free(&mut self, start: DevicePtr) -> Result<(), CudaError> {
        self.drain()?;
        self.machine.free(start)
    }

    fn free_all(&mut self) -> Result<(), CudaError> {
        self.drain()?;
        self.graphs.clear();
        self.machine.free_all();
        Ok(())
    }

    fn zero(&mut self, start: DevicePtr, bytes: usize) -> Result<(), CudaError> {
        self.machine.bytes(start, bytes)?;
        self.enqueue(Work::Zero(start, bytes))
    }

    fn upload(&mut self, to: DevicePtr, bytes: &[u8]) -> Result<(), CudaError> {
        self.machine.bytes(to, bytes.len())?;
        self.enqueue(Work::Upload(to, bytes.into()))
    }

    fn start_download(&mut self, from: DevicePtr, bytes: usize) -> Result<(), CudaError> {
        self.machine.bytes(from, bytes)?;
        self.enqueue(Work::Download(from, bytes))
    }

    fn finish_download(&mut self) -> Result<Vec<u8>, CudaError> {
        self.healthy()?;
        loop {
            match self.downloaded.pop_front() {
                Some(bytes) => return Ok(bytes),
                None => self.run_oldest()?,
            }
        }
    }

    fn copier(&mut self) -> Result<Box<dyn Copier>, CudaError> {
        let allocations = self.machine.allocations.clone();
        Ok(Box::new(copier::SideStream {
            allocations,
            staging: Vec::new(),
            copied: self.copied.clone(),
        }))
    }

    fn intake(&self) -> (i32, Arc<dyn IntakeStream>) {
        (intake::ORDINAL, Arc::new(intake::NoStream))
    }

    fn launch(&mut self, launch: &Launch, params: &[u8]) -> Result<(), CudaError> {
        let call = self.machine.prepare(launch, params)?;
        self.enqueue(Work::Launch(call))
    }

    fn graph(&mut self, calls: &[Call]) -> Result<Graph, CudaError> {
        self.healthy()?;
        let checked = calls.iter().map(|call| self.machine.prepare(&call.launch, &call.params));
        self.graphs.push(checked.collect::<Result<_, _>>()?);
        Ok(Graph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Result<(), CudaError> {
        self.enqueue(Work::Replay(graph))
    }
}
