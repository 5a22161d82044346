//! A GPU on the CPU, for tests. Work runs as late as a GPU could run it, so that host code which
//! counts on anything earlier fails here too.

mod copier;
mod machine;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::collections::VecDeque;

use self::machine::{Call, Kernel, Machine};
use super::{Copier, DevicePtr, Gpu, Graph, Launch, Memory, Properties, ThreadOrder};
use crate::CudaError;

/// A real queue is finite too.
const MAX_QUEUED_WORK: usize = 1 << 14;
const MAX_QUEUED_BYTES: usize = 64 << 20;

enum Work {
    Zero(DevicePtr, usize),
    Upload(DevicePtr, Vec<u8>),
    Download(DevicePtr, usize),
    Launch(Call),
    Replay(Graph),
}

#[derive(Default)]
struct Capture {
    calls: Vec<Call>,
    /// As with the driver, a refused call spoils the capture.
    spoiled: Cell<bool>,
}

pub(super) struct Emulator {
    machine: Machine,
    properties: Properties,
    queue: VecDeque<Work>,
    queued_bytes: usize,
    downloaded: VecDeque<Vec<u8>>,
    capture: Option<Capture>,
    graphs: Vec<Vec<Call>>,
    /// As on a GPU, a kernel's fault fails every later call.
    fault: Option<String>,
}

impl Emulator {
    pub fn open(order: ThreadOrder) -> Result<Self, CudaError> {
        Self::with_kernels(order, machine::rollick_emulator_kernels())
    }

    fn with_kernels(order: ThreadOrder, list: Option<&'static Kernel>) -> Result<Self, CudaError> {
        Ok(Self {
            machine: Machine::new(order, list)?,
            properties: Properties {
                name: "CUDA emulator".into(),
                architecture: "emulator".into(),
                multiprocessors: 2,
            },
            queue: VecDeque::new(),
            queued_bytes: 0,
            downloaded: VecDeque::new(),
            capture: None,
            graphs: Vec::new(),
            fault: None,
        })
    }

    fn allow(&self, call: &str) -> Result<(), CudaError> {
        if let Some(capture) = &self.capture {
            capture.spoiled.set(true);
            return Err(CudaError::Failed(format!("{call} is not allowed during capture")));
        }
        self.fault.clone().map_or(Ok(()), |fault| Err(CudaError::Failed(fault)))
    }

    fn enqueue(&mut self, call: &str, work: Work) -> Result<(), CudaError> {
        self.allow(call)?;
        if let Work::Upload(_, bytes) = &work {
            self.queued_bytes += bytes.len();
        }
        self.queue.push_back(work);
        while self.queue.len() > MAX_QUEUED_WORK || self.queued_bytes > MAX_QUEUED_BYTES {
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
            }
            Work::Download(from, len) => {
                self.downloaded.push_back(machine.bytes(from, len)?.into())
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
        self.allow("memory")?;
        Ok(self.machine.memory())
    }

    fn alloc(&mut self, bytes: usize) -> Result<DevicePtr, CudaError> {
        self.allow("alloc")?;
        self.machine.alloc(bytes)
    }

    fn free_all(&mut self) -> Result<(), CudaError> {
        self.allow("free_all")?;
        while !self.queue.is_empty() {
            self.run_oldest()?;
        }
        self.graphs.clear();
        self.machine.free_all();
        Ok(())
    }

    fn zero(&mut self, start: DevicePtr, bytes: usize) -> Result<(), CudaError> {
        self.machine.bytes(start, bytes)?;
        self.enqueue("zero", Work::Zero(start, bytes))
    }

    fn upload(&mut self, to: DevicePtr, bytes: &[u8]) -> Result<(), CudaError> {
        self.machine.bytes(to, bytes.len())?;
        self.enqueue("upload", Work::Upload(to, bytes.into()))
    }

    fn start_download(&mut self, from: DevicePtr, bytes: usize) -> Result<(), CudaError> {
        self.machine.bytes(from, bytes)?;
        self.enqueue("start_download", Work::Download(from, bytes))
    }

    fn finish_download(&mut self) -> Result<Vec<u8>, CudaError> {
        self.allow("finish_download")?;
        loop {
            match self.downloaded.pop_front() {
                Some(bytes) => return Ok(bytes),
                None => self.run_oldest()?,
            }
        }
    }

    fn copier(&mut self) -> Result<Box<dyn Copier>, CudaError> {
        let allocations = self.machine.allocations.clone();
        Ok(Box::new(copier::SideStream { allocations, staging: Vec::new() }))
    }

    fn launch(&mut self, launch: &Launch, params: &[u8]) -> Result<(), CudaError> {
        let call = self.machine.prepare(launch, params)?;
        match &mut self.capture {
            Some(capture) => capture.calls.push(call),
            None => self.enqueue("launch", Work::Launch(call))?,
        }
        Ok(())
    }

    fn begin_capture(&mut self) -> Result<(), CudaError> {
        self.allow("begin_capture")?;
        self.capture = Some(Capture::default());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Graph, CudaError> {
        match self.capture.take() {
            None => Err(CudaError::Failed("no capture was begun".into())),
            Some(capture) if capture.spoiled.get() => {
                Err(CudaError::Failed("an earlier error spoiled the capture".into()))
            }
            Some(capture) => {
                self.graphs.push(capture.calls);
                Ok(Graph(self.graphs.len() - 1))
            }
        }
    }

    fn replay(&mut self, graph: Graph) -> Result<(), CudaError> {
        self.enqueue("replay", Work::Replay(graph))
    }
}
