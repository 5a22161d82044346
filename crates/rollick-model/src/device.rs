//! Tensors in a GPU's memory, which only the back end can read.

use std::sync::Arc;

use rollick_core::ExecutorError;

use crate::weights::refuse;
use crate::{DType, Form, WeightError};

/// A tensor in a GPU's memory, under its name in transformers.
#[derive(Clone)]
pub struct DeviceTensor {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) gpu: i32,
    pub(crate) address: u64,
    _owner: Arc<dyn Send + Sync>,
}

impl DeviceTensor {
    /// # Safety
    /// For as long as `owner` lives, the GPU with the ordinal `gpu` has all the values at `address`,
    /// in row-major order.
    pub unsafe fn new(
        name: String,
        dtype: DType,
        shape: Vec<usize>,
        gpu: i32,
        address: u64,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { name, dtype, shape, gpu, address, _owner: owner }
    }

    /// Refuses it unless `intake` is on its GPU.
    #[doc(hidden)]
    pub fn check_gpu(&self, intake: Option<&Intake>) -> Result<(), WeightError> {
        let engine = match intake {
            Some(intake) if intake.gpu == self.gpu => return Ok(()),
            Some(intake) => format!("cuda:{}", intake.gpu),
            None => "the CPU".into(),
        };
        let problem =
            format!("is on cuda:{}, and the engine on {engine}; copy it to the host", self.gpu);
        refuse(&self.name, problem)
    }

    pub(crate) fn view(&self) -> DeviceValues {
        let (&columns, outer) = self.shape.split_last().expect("a vector or a matrix");
        let (dtype, address) = (self.dtype, self.address);
        DeviceValues { dtype, rows: outer.iter().product(), columns, address }
    }

    /// The tensor of this shape that comes after `index` others like it.
    pub(crate) fn part(&self, name: String, shape: Vec<usize>, index: usize) -> Self {
        let bytes = shape.iter().product::<usize>() * self.dtype.size();
        Self { name, shape, address: self.address + (index * bytes) as u64, ..self.clone() }
    }
}

/// Where an engine takes [`DeviceTensor`]s.
#[derive(Clone)]
pub struct Intake {
    /// The ordinal of its GPU.
    pub gpu: i32,
    pub stream: Arc<dyn IntakeStream>,
    /// What such an update takes of the GPU's memory if the engine sleeps.
    pub weight_bytes: usize,
}

/// A stream that runs nothing. Make it wait for the work that writes a tensor, as DLPack's producers
/// do, and an update will wait too, while the engine's steps go on.
pub trait IntakeStream: Send + Sync {
    /// The `CUstream`, which lives as long as this does.
    fn handle(&self) -> usize;
    fn wait(&self) -> Result<(), ExecutorError>;
}

/// A row-major matrix, aligned to its elements. A vector is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceValues {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub address: u64,
}

impl DeviceValues {
    pub fn bytes(&self) -> usize {
        self.rows * self.columns * self.dtype.size()
    }
}

/// What an update has on the device for one [`Linear`](crate::Linear).
pub struct DeviceLinear {
    pub(crate) parts: Vec<DevicePart>,
    pub(crate) gated: bool,
}

/// A run of the rows of one stored matrix.
#[derive(Clone, Copy)]
pub struct DevicePart {
    pub rows: usize,
    /// Both hold only those rows. The bias is a column.
    pub weight: Option<DeviceValues>,
    pub bias: Option<DeviceValues>,
}

/// Row `r` of a part is output `first + r / run * stride + r % run`.
#[derive(Clone, Copy)]
pub struct Spread {
    pub first: usize,
    pub run: usize,
    pub stride: usize,
}

impl DeviceLinear {
    /// Each part, and its places among those of [`Linear::outputs`](crate::Linear::outputs).
    pub fn parts(&self, run: usize) -> impl Iterator<Item = (DevicePart, Spread)> {
        let stride = if self.gated { self.parts.len() * run } else { run };
        self.parts.iter().scan(0, move |next, &part| {
            let first = *next;
            *next += if self.gated { run } else { part.rows };
            Some((part, Spread { first, run, stride }))
        })
    }
}

/// What an update has on the device for one [`Vector`](crate::Vector).
pub struct DeviceVector {
    pub stored: Option<DeviceValues>,
    pub form: Form,
}
