//! Copies on a second stream, from any thread.

use std::{ptr, slice};

use cudarc::driver::{result, sys};

use super::context::Context;
use crate::CudaError;
use crate::gpu::{Copier, Span};

pub(super) struct SideStream {
    context: Context,
    /// Pinned, and owned by the context.
    staging: *mut u8,
    capacity: usize,
}

// SAFETY: the driver's handles work on any thread that has entered their context.
unsafe impl Send for SideStream {}

impl SideStream {
    pub fn new(context: Context) -> Self {
        Self { context, staging: ptr::dangling_mut(), capacity: 0 }
    }

    /// Makes room for the spans, and returns their size.
    fn reserve(&mut self, spans: &[Span]) -> Result<usize, CudaError> {
        let bytes: usize = spans.iter().map(|span| span.bytes).sum();
        if bytes > self.capacity {
            self.staging = self.context.pinned(bytes.next_power_of_two())?;
            self.capacity = bytes.next_power_of_two();
        }
        Ok(bytes)
    }

    /// Queues `copy` for each span and its part of the staging memory, and waits even if one fails.
    fn run(
        &mut self,
        spans: &[Span],
        copy: impl Fn(&Span, *mut u8, sys::CUstream) -> sys::CUresult,
    ) -> Result<(), CudaError> {
        let mut host = self.staging;
        let queued = spans.iter().try_for_each(|span| {
            let result = copy(span, host, self.context.stream).result();
            host = host.wrapping_add(span.bytes);
            result
        });
        // SAFETY: the context keeps the stream alive.
        Ok(queued.and(unsafe { result::stream::synchronize(self.context.stream) })?)
    }
}

impl Copier for SideStream {
    unsafe fn download(&mut self, spans: &[Span]) -> Result<&[u8], CudaError> {
        let _entered = self.context.enter()?;
        let bytes = self.reserve(spans)?;
        // SAFETY: the staging memory holds all the spans, and is read only after the copies.
        unsafe {
            self.run(spans, |span, host, stream| {
                sys::cuMemcpyDtoHAsync_v2(host.cast(), span.start, span.bytes, stream)
            })?;
            Ok(slice::from_raw_parts(self.staging, bytes))
        }
    }

    unsafe fn upload(
        &mut self,
        spans: &[Span],
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), CudaError> {
        let _entered = self.context.enter()?;
        let bytes = self.reserve(spans)?;
        // SAFETY: the staging memory holds all the spans, and no copy is using it.
        unsafe {
            fill(slice::from_raw_parts_mut(self.staging, bytes));
            self.run(spans, |span, host, stream| {
                sys::cuMemcpyHtoDAsync_v2(span.start, host.cast(), span.bytes, stream)
            })
        }
    }
}
