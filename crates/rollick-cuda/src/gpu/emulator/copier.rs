//! A second stream. Its copies run at once, ahead of whatever the first has queued.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Copied;
use crate::CudaError;
use crate::gpu::{Copier, DevicePtr, Span};

pub(super) struct SideStream {
    /// Sizes by start, as they were when it was made.
    pub allocations: BTreeMap<DevicePtr, usize>,
    pub staging: Vec<u8>,
    pub copied: Arc<Copied>,
}

impl SideStream {
    fn reserve(&mut self, spans: &[Span]) -> Result<(), CudaError> {
        for &Span { start, bytes } in spans {
            let holder = self.allocations.range(..=start).next_back();
            if holder.is_none_or(|(base, &size)| (start - base) as usize + bytes > size) {
                return Err(super::machine::unallocated(start, bytes));
            }
        }
        self.staging.resize(spans.iter().map(|span| span.bytes).sum(), 0);
        Ok(())
    }

    fn each(&mut self, spans: &[Span], copy: impl Fn(*mut u8, *mut u8, usize)) {
        spans.iter().fold(0, |offset, &Span { start, bytes }| {
            copy(start as *mut u8, self.staging[offset..].as_mut_ptr(), bytes);
            offset + bytes
        });
    }
}

impl Copier for SideStream {
    unsafe fn download(&mut self, spans: &[Span]) -> Result<&[u8], CudaError> {
        self.reserve(spans)?;
        // SAFETY: both ranges were checked, and the caller knows the memory not to be freed.
        self.each(spans, |device, host, bytes| unsafe { ptr::copy(device, host, bytes) });
        self.copied.down.fetch_add(self.staging.len() as u64, Relaxed);
        Ok(&self.staging)
    }

    unsafe fn upload(
        &mut self,
        spans: &[Span],
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), CudaError> {
        self.reserve(spans)?;
        fill(&mut self.staging);
        // SAFETY: as above.
        self.each(spans, |device, host, bytes| unsafe { ptr::copy(host, device, bytes) });
        self.copied.up.fetch_add(self.staging.len() as u64, Relaxed);
        Ok(())
    }
}
