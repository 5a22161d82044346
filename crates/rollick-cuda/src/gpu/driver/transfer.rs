//! Copies between host and device that leave the host free. The caller has entered the context,
//! and passes the same one to every call.

use std::collections::VecDeque;
use std::slice;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys;

use super::context::Context;
use crate::CudaError;
use crate::gpu::DevicePtr;

const RING_SEGMENTS: usize = 8;
const SEGMENT_BYTES: usize = 4 << 20;
const MIN_DOWNLOAD_BYTES: usize = 1 << 20;

/// Pinned memory that the context owns, and the event after which no copy uses it.
struct Staging {
    start: *mut u8,
    capacity: usize,
    done: sys::CUevent,
}

impl Staging {
    fn new(context: &mut Context, capacity: usize) -> Result<Self, DriverError> {
        Ok(Self { start: context.pinned(capacity)?, capacity, done: context.event()? })
    }

    fn record(&self, context: &Context) -> Result<(), DriverError> {
        // SAFETY: the context keeps the event and the stream alive.
        unsafe { result::event::record(self.done, context.stream) }
    }

    /// Returns at once if nothing was recorded.
    fn wait(&self) -> Result<(), DriverError> {
        // SAFETY: the context keeps the event alive.
        unsafe { result::event::synchronize(self.done) }
    }
}

/// A ring of segments, filled in turn. It waits only for a segment's copies from the previous lap.
pub(super) struct Uploads {
    segments: Vec<Staging>,
    current: usize,
    used: usize,
}

impl Uploads {
    pub fn new(context: &mut Context) -> Result<Self, DriverError> {
        let segments = (0..RING_SEGMENTS).map(|_| Staging::new(context, SEGMENT_BYTES));
        Ok(Self { segments: segments.collect::<Result<_, _>>()?, current: 0, used: 0 })
    }

    pub fn push(
        &mut self,
        context: &Context,
        to: DevicePtr,
        bytes: &[u8],
    ) -> Result<(), CudaError> {
        for (to, part) in (to..).step_by(SEGMENT_BYTES).zip(bytes.chunks(SEGMENT_BYTES)) {
            if self.used + part.len() > SEGMENT_BYTES {
                let next = (self.current + 1) % RING_SEGMENTS;
                self.segments[self.current].record(context)?;
                self.segments[next].wait()?;
                (self.current, self.used) = (next, 0);
            }
            // SAFETY: the range is inside the segment. Its last copy has ended, and it is not
            // written again until this one has. The driver checks the device's side.
            unsafe {
                let start = self.segments[self.current].start.add(self.used);
                let staged = slice::from_raw_parts_mut(start, part.len());
                staged.copy_from_slice(part);
                result::memcpy_htod_async(to, staged, context.stream)?;
            }
            self.used += part.len().next_multiple_of(256);
        }
        Ok(())
    }
}

/// Buffers are kept, since pinning and freeing one both stall the GPU.
#[derive(Default)]
pub(super) struct Downloads {
    idle: Vec<Staging>,
    pending: VecDeque<(Staging, usize)>,
}

impl Downloads {
    pub fn start(
        &mut self,
        context: &mut Context,
        from: DevicePtr,
        bytes: usize,
    ) -> Result<(), CudaError> {
        let capacity = bytes.max(MIN_DOWNLOAD_BYTES).next_power_of_two();
        let staging = match self.idle.iter().position(|staging| staging.capacity == capacity) {
            Some(index) => self.idle.swap_remove(index),
            None => Staging::new(context, capacity)?,
        };
        if bytes > 0 {
            // SAFETY: the buffer is large enough, and is not touched until its event has passed.
            unsafe { sys::cuMemcpyDtoHAsync_v2(staging.start.cast(), from, bytes, context.stream) }
                .result()?;
        }
        staging.record(context)?;
        self.pending.push_back((staging, bytes));
        Ok(())
    }

    pub fn finish(&mut self) -> Result<Vec<u8>, CudaError> {
        let Some((staging, bytes)) = self.pending.pop_front() else {
            return Err(CudaError::Failed("no download was started".into()));
        };
        staging.wait()?;
        // SAFETY: the copy into these bytes has ended.
        let copy = unsafe { slice::from_raw_parts(staging.start, bytes) }.to_vec();
        self.idle.push(staging);
        Ok(copy)
    }
}
