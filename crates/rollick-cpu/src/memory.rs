//! Large zeroed buffers, whose pages are touched only as they are used.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};

use crate::simd::{LANES, Lanes};

/// Why the CPU back end did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CpuError {
    #[error("too little memory for {purpose} ({} MB): {cause}", bytes / 1_000_000)]
    Memory { purpose: &'static str, bytes: usize, cause: String },
    #[error("cannot start the CPU threads ({0}); lower --threads")]
    Threads(#[from] std::io::Error),
    #[error("cannot read the size of the memory: {0}")]
    System(String),
}

/// The memory of the machine, or of the container if that is less.
pub(crate) fn total_memory() -> Result<usize, CpuError> {
    let mut system = sysinfo::System::new().map_err(|error| CpuError::System(error.to_string()))?;
    system.refresh_memory();
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    Ok(system.total_memory().min(container) as usize)
}

const HUGE_PAGE: usize = 2 << 20;

/// Equally long rows of `T`.
pub(crate) struct Grid<T = Lanes> {
    map: MmapMut,
    bytes: Range<usize>,
    width: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Grid<T> {
    pub fn new(purpose: &'static str, rows: usize, width: usize) -> Result<Self, CpuError> {
        let bytes = rows.saturating_mul(width * size_of::<T>());
        let map = MmapOptions::new()
            .len(bytes.saturating_add(HUGE_PAGE))
            .no_reserve_swap()
            .map_anon()
            .map_err(|error| CpuError::Memory { purpose, bytes, cause: error.to_string() })?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // Huge pages spare TLB misses and page faults, and a refusal costs only speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes);
        Ok(Self { map, bytes: start..start + bytes, width, element: PhantomData })
    }

    #[inline(always)]
    pub fn all(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[self.bytes.clone()])
    }

    pub fn all_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[self.bytes.clone()])
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[T] {
        &self.all()[row * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        let width = self.width;
        &mut self.all_mut()[row * width..][..width]
    }

    /// Gives the memory back to the system, and leaves zeros.
    pub fn release(&mut self) -> Result<(), CpuError> {
        let rows = self.bytes.len() / (self.width * size_of::<T>());
        *self = Self::new("a buffer", rows, self.width)?;
        Ok(())
    }

    /// Lends the grid to tasks that write different parts of it, seen as elements of type `U`.
    pub fn split<U: Pod>(&mut self) -> Split<'_, U> {
        let width = self.width * size_of::<T>() / size_of::<U>();
        let all: &mut [U] = bytemuck::cast_slice_mut(self.all_mut());
        Split { start: all.as_mut_ptr(), len: all.len(), width, borrow: PhantomData }
    }
}

impl Grid {
    /// Rows of activations, padded to whole pairs of vectors as the outputs of a product are.
    pub fn activations(rows: usize, floats: usize) -> Result<Self, CpuError> {
        Self::new(
            "activations; lower --max-num-batched-tokens",
            rows,
            floats.div_ceil(2 * LANES) * 2,
        )
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Split<'a, T> {
    start: *mut T,
    len: usize,
    width: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is a `&mut [T]` whose users promise to take disjoint parts.
unsafe impl<T: Send> Sync for Split<'_, T> {}

// SAFETY: as above.
unsafe impl<T: Send> Send for Split<'_, T> {}

impl<'a, T: Copy> Split<'a, T> {
    /// # Safety
    /// The grid must outlive the result, and not be used meanwhile.
    pub unsafe fn detach(self) -> Split<'static, T> {
        Split { start: self.start, len: self.len, width: self.width, borrow: PhantomData }
    }

    /// # Safety
    /// No mutable reference to these elements may be alive.
    #[inline(always)]
    pub unsafe fn view(self, row: usize, start: usize, len: usize) -> &'a [T] {
        let offset = row * self.width + start;
        assert!(offset + len <= self.len);
        // SAFETY: the range is in bounds, and nothing writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }
    }

    /// # Safety
    /// No other reference to these elements may be alive.
    #[inline(always)]
    pub unsafe fn part(self, row: usize, start: usize, len: usize) -> &'a mut [T] {
        let offset = row * self.width + start;
        assert!(start + len <= self.width && offset + len <= self.len);
        // SAFETY: the range is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }

    /// # Safety
    /// No other reference into this row may be alive.
    #[inline(always)]
    pub unsafe fn row(self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller has the row alone.
        unsafe { self.part(row, 0, self.width) }
    }
}
