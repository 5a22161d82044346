//! All the weights in one run of bytes, which can move between the device and the host.

use std::cell::Cell;

use rollick_model::{Decoder, Linear, Vector};

use crate::CudaError;
use crate::allocator::Allocator;
use crate::gpu::{DevicePtr, Gpu};
use crate::layout::padded;
use crate::matrix::Matrix;

/// Weights are packed and copied in pieces of about this size.
pub(crate) const PIECE_BYTES: usize = 16 << 20;
const ALIGNMENT: usize = 256;

pub(crate) struct Weights {
    /// Its addresses count from the start of the run.
    offsets: Decoder<Matrix, DevicePtr>,
    bytes: usize,
    place: Place,
    /// For packing.
    threads: usize,
}

enum Place {
    Device(DevicePtr),
    Host(Vec<u8>),
    /// All zeros.
    Nowhere,
}

/// The run of bytes, wherever it is.
pub(crate) enum Storage<'a> {
    Device(&'a mut dyn Gpu, DevicePtr),
    Host(&'a mut [u8]),
}

impl Storage<'_> {
    pub fn read(&mut self, offset: DevicePtr, out: &mut [u8]) -> Result<(), CudaError> {
        match self {
            Self::Device(gpu, start) => out.copy_from_slice(&gpu.read(*start + offset, out.len())?),
            Self::Host(all) => out.copy_from_slice(&all[offset as usize..][..out.len()]),
        }
        Ok(())
    }

    pub fn write(&mut self, offset: DevicePtr, bytes: &[u8]) -> Result<(), CudaError> {
        match self {
            Self::Device(gpu, start) => gpu.upload(*start + offset, bytes)?,
            Self::Host(all) => all[offset as usize..][..bytes.len()].copy_from_slice(bytes),
        }
        Ok(())
    }
}

impl Weights {
    pub fn zeros(shapes: &Decoder<Linear, Vector>, threads: usize) -> Self {
        // No offset is zero, which stands for an absent bias.
        let end = Cell::new(ALIGNMENT);
        let take = |bytes: usize| end.replace(end.get() + bytes.next_multiple_of(ALIGNMENT)) as u64;
        let offsets =
            shapes.map(|linear| Matrix::new(linear, take), |norm| take(4 * padded(norm.size)));
        Self { offsets, bytes: end.get(), place: Place::Nowhere, threads }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where they are on the device, if they are.
    pub fn start(&self) -> Option<DevicePtr> {
        if let Place::Device(start) = self.place { Some(start) } else { None }
    }

    /// Moves them to the device ahead of a wake. Without `keep` they are zeros there.
    pub fn reserve(&mut self, gpu: &mut dyn Gpu, keep: bool) -> Result<(), CudaError> {
        if self.start().is_some() {
            return Ok(());
        }
        let start = match gpu.alloc(self.bytes) {
            Err(CudaError::Memory(_)) => Err(CudaError::Memory(format!(
                "the engine sleeps, and its weights need {} MB where {} MB are free; free the GPU, \
                 or give the tensors in host memory",
                self.bytes.div_ceil(1_000_000),
                gpu.memory()?.free / 1_000_000,
            ))),
            result => result,
        }?;
        match &self.place {
            Place::Host(bytes) if keep => gpu.upload(start, bytes)?,
            _ => gpu.zero(start, self.bytes)?,
        }
        self.settle(start);
        Ok(())
    }

    /// Copies the weights to the device, and returns where they start. Their present place holds
    /// until [`Weights::settle`], so that nothing is lost if a later allocation fails.
    pub fn upload(&self, memory: &mut Allocator) -> Result<DevicePtr, CudaError> {
        match &self.place {
            Place::Host(bytes) => memory.filled("the weights", bytes),
            Place::Nowhere => memory.zeroed("the weights", self.bytes),
            // An update has brought them back already.
            Place::Device(start) => Ok(*start),
        }
    }

    pub fn settle(&mut self, start: DevicePtr) {
        self.place = Place::Device(start);
    }

    pub fn decoder_at(&self, start: DevicePtr) -> Decoder<Matrix, DevicePtr> {
        self.offsets.map(|matrix| matrix.moved_by(start), |norm| start + norm)
    }

    /// Leaves the device, whose memory the caller may then free.
    pub fn offload(&mut self, gpu: &mut dyn Gpu, keep: bool) -> Result<(), CudaError> {
        match self.place {
            _ if !keep => self.place = Place::Nowhere,
            Place::Device(start) => {
                let (mut all, mut device) = (vec![0; self.bytes], Storage::Device(gpu, start));
                for (offset, piece) in (0..).step_by(PIECE_BYTES).zip(all.chunks_mut(PIECE_BYTES)) {
                    device.read(offset, piece)?;
                }
                self.place = Place::Host(all);
            }
            Place::Host(_) | Place::Nowhere => {}
        }
        Ok(())
    }

    /// Writes in place, so graphs stay valid.
    pub fn write(
        &mut self,
        gpu: &mut dyn Gpu,
        update: &Decoder<Linear, Vector>,
    ) -> Result<(), CudaError> {
        if let Place::Nowhere = self.place {
            self.place = Place::Host(vec![0; self.bytes]);
        }
        let mut storage = match &mut self.place {
            Place::Device(start) => Storage::Device(gpu, *start),
            Place::Host(all) => Storage::Host(all),
            Place::Nowhere => unreachable!("they were just given a place"),
        };
        self.offsets.try_zip(
            update,
            &mut storage,
            |matrix, linear, storage| matrix.write(linear, self.threads, storage),
            |offset, norm, storage| match norm.values() {
                Some(values) => storage.write(*offset, bytemuck::cast_slice(&values)),
                None => Ok(()),
            },
        )
    }
}
