//! Large zeroed buffers, whose pages are touched only as they are used.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use rollick_core::setting::{KV_CACHE_TOKENS, MAX_NUM_BATCHED_TOKENS, THREADS};

use crate::simd::{LANES, Lanes};

/// Why the CPU back end did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CpuError {
    #[error("too little memory for {purpose} ({} MB): {cause}", bytes / 1_000_000)]
    Memory { purpose: String, bytes: usize, cause: String },
    #[error(
        "a KV cache of {tokens} tokens has no room beside this model's recurrent states; set {KV_CACHE_TOKENS} to at least {least}"
    )]
    SmallCache { tokens: usize, least: usize },
    #[error("cannot start the CPU threads ({0}); lower {THREADS}")]
    Threads(#[from] std::io::Error),
    #[error("cannot read the size of the memory: {0}")]
    System(String),
}

/// Bytes in all, and those that no program uses now: of the machine, or of the container if less.
pub(crate) fn total_and_available() -> Result<(usize, usize), CpuError> {
    let mut system = sysinfo::System::new().map_err(|error| CpuError::System(error.to_string()))?;
    system.refresh_memory();
    let (limit, used) =
        system.cgroup_limits().map_or((u64::MAX, 0), |limits| (limits.total_memory, limits.rss));
    let available = system.available_memory().min(limit.saturating_sub(used));
    Ok((system.total_memory().min(limit) as usize, available as usize))
}

const HUGE_PAGE: usize = 2 << 20;
const MIN_MAPPING: usize = 32 * HUGE_PAGE;

/// Lays grids end to end, so that small ones share huge pages. A mapping lasts as long as its grids.
#[derive(Default)]
pub(crate) struct Arena(Option<(Arc<MmapRaw>, Range<usize>)>);

impl Arena {
    pub fn grid<T: Pod>(
        &mut self,
        purpose: impl ToString,
        rows: usize,
        width: usize,
    ) -> Result<Grid<T>, CpuError> {
        let bytes = rows.saturating_mul(width * size_of::<T>());
        let (map, free) = match self.0.take() {
            Some((map, free)) if free.len() >= bytes => (map, free),
            _ => map(bytes.max(MIN_MAPPING)).map_err(|error| CpuError::Memory {
                purpose: purpose.to_string(),
                bytes,
                cause: error.to_string(),
            })?,
        };
        let start = map.as_mut_ptr().wrapping_add(free.start).cast();
        let next = (free.start + bytes).next_multiple_of(size_of::<Lanes>());
        self.0 = Some((map.clone(), next..free.end));
        Ok(Grid { _map: map, all: Split { start, len: rows * width, width, borrow: PhantomData } })
    }

    /// Rows of activations. They hold whole pairs of vectors, as the outputs of a product are, and
    /// one vector more, which keeps a column out of a single cache set.
    pub fn activations(&mut self, rows: usize, floats: usize) -> Result<Grid, CpuError> {
        let purpose = format!("activations; lower {MAX_NUM_BATCHED_TOKENS}");
        self.grid(purpose, rows, floats.div_ceil(2 * LANES) * 2 + 1)
    }
}

/// A mapping, and at least `bytes` of it that start on a huge page.
fn map(bytes: usize) -> std::io::Result<(Arc<MmapRaw>, Range<usize>)> {
    let map =
        MmapOptions::new().len(bytes.saturating_add(2 * HUGE_PAGE)).no_reserve_swap().map_anon()?;
    let (start, len) = (map.as_ptr().align_offset(HUGE_PAGE), bytes.next_multiple_of(HUGE_PAGE));
    // Huge pages spare TLB misses and page faults, and a refusal costs only speed.
    #[cfg(target_os = "linux")]
    let _ = map.advise_range(memmap2::Advice::HugePage, start, len);
    Ok((Arc::new(map.into()), start..start + len))
}

/// Equally long rows of `T`.
pub(crate) struct Grid<T: 'static = Lanes> {
    _map: Arc<MmapRaw>,
    all: Split<'static, T>,
}

impl<T: Pod> Grid<T> {
    #[inline(always)]
    pub fn all(&self) -> &[T] {
        // SAFETY: the range is this grid's alone, and writing it takes a mutable borrow.
        unsafe { self.all.view(0, 0, self.all.len) }
    }

    pub fn all_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.all.start, self.all.len) }
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.all.width
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[T] {
        &self.all()[row * self.width()..][..self.width()]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        let width = self.width();
        &mut self.all_mut()[row * width..][..width]
    }

    pub fn copy_row(&mut self, from: usize, to: usize) {
        let width = self.width();
        self.all_mut().copy_within(from * width..(from + 1) * width, to * width);
    }

    /// Trades its memory for untouched zeros.
    pub fn release(&mut self, arena: &mut Arena) -> Result<(), CpuError> {
        *self = arena.grid("a buffer", self.all.len / self.width(), self.width())?;
        Ok(())
    }

    /// Lends the grid to tasks that write different parts of it, seen as elements of type `U`.
    pub fn split<U: Pod>(&mut self) -> Split<'_, U> {
        let width = self.width() * size_of::<T>() / size_of::<U>();
        Split::rows_of(bytemuck::cast_slice_mut(self.all_mut()), width)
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
    /// Lends a slice to tasks, as rows of `width`.
    pub fn rows_of(all: &'a mut [T], width: usize) -> Self {
        Self { start: all.as_mut_ptr(), len: all.len(), width, borrow: PhantomData }
    }

    /// The same memory, as elements that are no larger.
    pub fn cast<U: Pod>(self) -> Split<'a, U>
    where
        T: Pod,
    {
        const {
            assert!(
                size_of::<T>().is_multiple_of(size_of::<U>()) && align_of::<U>() <= align_of::<T>()
            )
        };
        let parts = size_of::<T>() / size_of::<U>();
        let (len, width) = (self.len * parts, self.width * parts);
        Split { start: self.start.cast(), len, width, borrow: PhantomData }
    }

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

    /// One element of each of `R` rows, with one check of the bounds.
    ///
    /// # Safety
    /// No other reference to these elements may be alive.
    #[inline(always)]
    pub unsafe fn column<const R: usize>(self, row: usize, column: usize) -> [&'a mut T; R] {
        assert!(column < self.width && (row + R) * self.width <= self.len);
        // SAFETY: they are in bounds and in different rows, and the caller has them alone.
        std::array::from_fn(|r| unsafe { &mut *self.start.add((row + r) * self.width + column) })
    }

    /// For a prefetch, which needs no valid address.
    #[inline(always)]
    pub fn address(self, row: usize, column: usize) -> *const u8 {
        self.start.wrapping_add(row * self.width + column).cast()
    }

    /// # Safety
    /// No other reference into this row may be alive.
    #[inline(always)]
    pub unsafe fn row(self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller has the row alone.
        unsafe { self.part(row, 0, self.width) }
    }
}
