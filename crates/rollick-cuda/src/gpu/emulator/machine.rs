//! The C++ half of the emulator: memory, and kernels that run at once.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

use crate::CudaError;
use crate::gpu::{DevicePtr, Launch, MAX_SHARED_BYTES, Memory, ThreadOrder};

const MEMORY_BYTES: usize = 1 << 30;

/// `emulator::Kernel`. Each is a C++ static that never changes once `main` has begun.
#[repr(C)]
pub(super) struct Kernel {
    name: *const c_char,
    run: *const c_void,
    params_bytes: u32,
    max_threads: u32,
    next: Option<&'static Kernel>,
}

unsafe extern "C" {
    pub(super) safe fn rollick_emulator_kernels() -> Option<&'static Kernel>;
    #[cfg(test)]
    pub(super) safe fn rollick_emulator_probes() -> Option<&'static Kernel>;
    safe fn rollick_emulator_new(reverse: bool, max_shared: usize) -> Option<NonNull<c_void>>;
    fn rollick_emulator_delete(machine: NonNull<c_void>);
    fn rollick_emulator_alloc(machine: NonNull<c_void>, bytes: usize) -> DevicePtr;
    fn rollick_emulator_free(machine: NonNull<c_void>, start: DevicePtr);
    fn rollick_emulator_free_all(machine: NonNull<c_void>);
    fn rollick_emulator_zero(start: *mut u8, bytes: usize);
    fn rollick_emulator_fetched(machine: NonNull<c_void>) -> u64;
    fn rollick_emulator_run(
        machine: NonNull<c_void>,
        kernel: *const c_void,
        params: *const u8,
        grid_x: u32,
        grid_y: u32,
        threads: u32,
        shared_bytes: u32,
    ) -> *const c_char;
}

/// A launch that a GPU would accept.
#[derive(Clone)]
pub(super) struct Checked {
    kernel: &'static Kernel,
    launch: Launch,
    params: Box<[u8]>,
}

pub(super) struct Machine {
    raw: NonNull<c_void>,
    kernels: HashMap<&'static [u8], &'static Kernel>,
    /// Sizes by start.
    pub allocations: BTreeMap<DevicePtr, usize>,
    /// Bytes by kernel.
    pub fetched: BTreeMap<&'static str, u64>,
}

impl Machine {
    pub fn new(order: ThreadOrder, list: Option<&'static Kernel>) -> Result<Self, CudaError> {
        if !(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")) {
            return Err(CudaError::Unusable("the CUDA emulator needs AVX2 and FMA".into()));
        }
        let kernels = std::iter::successors(list, |kernel| kernel.next)
            // SAFETY: the name is a string literal.
            .map(|kernel| (unsafe { CStr::from_ptr(kernel.name) }.to_bytes(), kernel))
            .collect();
        let raw = rollick_emulator_new(order == ThreadOrder::Reverse, MAX_SHARED_BYTES as usize)
            .ok_or_else(|| CudaError::Unusable("the CUDA emulator cannot map memory".into()))?;
        Ok(Self { raw, kernels, allocations: BTreeMap::new(), fetched: BTreeMap::new() })
    }

    pub fn memory(&self) -> Memory {
        let used: usize = self.allocations.values().sum();
        Memory { free: MEMORY_BYTES - used, total: MEMORY_BYTES }
    }

    pub fn alloc(&mut self, bytes: usize) -> Result<DevicePtr, CudaError> {
        let free = self.memory().free;
        if bytes > free {
            return Err(CudaError::Memory(format!("{bytes} bytes are needed and {free} are free")));
        }
        // SAFETY: the machine is alive.
        let start = unsafe { rollick_emulator_alloc(self.raw, bytes) };
        if start == 0 {
            return Err(CudaError::Memory(format!("the emulator cannot map {bytes} bytes")));
        }
        self.allocations.insert(start, bytes);
        Ok(start)
    }

    pub fn free(&mut self, start: DevicePtr) -> Result<(), CudaError> {
        if self.allocations.remove(&start).is_none() {
            return Err(CudaError::Failed(format!("no allocation begins at {start:#x}")));
        }
        // SAFETY: the machine is alive, and no range of its memory is borrowed.
        unsafe { rollick_emulator_free(self.raw, start) };
        Ok(())
    }

    pub fn free_all(&mut self) {
        self.allocations.clear();
        // SAFETY: the machine is alive, and no range of its memory is borrowed.
        unsafe { rollick_emulator_free_all(self.raw) }
    }

    /// The range, which must lie inside one allocation.
    pub fn bytes(&mut self, start: DevicePtr, len: usize) -> Result<&mut [u8], CudaError> {
        match self.allocations.range(..=start).next_back() {
            Some((base, &size)) if ((start - base) as usize).saturating_add(len) <= size => {
                // SAFETY: the range is mapped and filled, and no kernel runs while it is borrowed.
                Ok(unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len) })
            }
            _ if len == 0 => Ok(&mut []),
            _ => Err(unallocated(start, len)),
        }
    }

    pub fn zero(&mut self, start: DevicePtr, len: usize) -> Result<(), CudaError> {
        let bytes = self.bytes(start, len)?;
        // SAFETY: the range is inside a mapping that the machine owns.
        unsafe { rollick_emulator_zero(bytes.as_mut_ptr(), len) };
        Ok(())
    }

    pub fn prepare(&self, launch: &Launch, params: &[u8]) -> Result<Checked, CudaError> {
        let Launch { kernel: name, grid: [x, y], threads, shared_bytes } = *launch;
        let refuse = |why: String| Err(CudaError::Failed(format!("{launch:?}: {why}")));
        let Some(&kernel) = self.kernels.get(name.as_bytes()) else {
            return refuse("there is no such kernel".into());
        };
        let max_threads = kernel.max_threads.min(1024);
        if params.len() != kernel.params_bytes as usize {
            refuse(format!("its params are {} bytes, not {}", kernel.params_bytes, params.len()))
        } else if !(1..=max_threads).contains(&threads) || !threads.is_multiple_of(32) {
            refuse(format!("a block is whole warps, and at most {max_threads} threads"))
        } else if !(1..1 << 31).contains(&x) || !(1..1 << 16).contains(&y) {
            refuse("the grid is empty or too large".into())
        } else if shared_bytes > MAX_SHARED_BYTES {
            refuse(format!("a block has at most {MAX_SHARED_BYTES} bytes of shared memory"))
        } else {
            Ok(Checked { kernel, launch: *launch, params: params.into() })
        }
    }

    /// After an error, run nothing more.
    pub fn run(&mut self, call: &Checked) -> Result<(), CudaError> {
        let Launch { kernel: name, grid: [x, y], threads, shared_bytes } = call.launch;
        let (kernel, params) = (std::ptr::from_ref(call.kernel).cast(), call.params.as_ptr());
        // SAFETY: `prepare` checked the sizes. The addresses in the params are trusted to be device
        // memory, and guard pages surround that.
        let error =
            unsafe { rollick_emulator_run(self.raw, kernel, params, x, y, threads, shared_bytes) };
        if error.is_null() {
            // SAFETY: the machine is alive.
            let fetched = unsafe { rollick_emulator_fetched(self.raw) };
            if fetched > 0 {
                *self.fetched.entry(name).or_default() += fetched;
            }
            return Ok(());
        }
        // SAFETY: the message ends in a NUL, and is valid until the next call.
        let error = unsafe { CStr::from_ptr(error) }.to_string_lossy();
        Err(CudaError::Failed(format!("kernel {name}: {error}")))
    }
}

pub(super) fn unallocated(start: DevicePtr, len: usize) -> CudaError {
    CudaError::Failed(format!("no allocation holds {len} bytes at {start:#x}"))
}

impl Drop for Machine {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { rollick_emulator_delete(self.raw) }
    }
}
