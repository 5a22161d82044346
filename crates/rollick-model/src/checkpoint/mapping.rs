//! A mapped file that another process may cut short, as `cp` does.
//!
//! Reading past the new end raises SIGBUS. A copy in memory would be safe, but would double what a
//! load takes. So while a file is mapped, a handler puts zeros in its place, and the load goes on
//! to the check that refuses it.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, mem, ptr};

use memmap2::Mmap;

use crate::tensor::Bytes;

struct Mapping(Mmap);

struct Guarded {
    /// Each with the flag that a fault in it sets.
    ranges: Vec<(Range<usize>, Arc<AtomicBool>)>,
    /// What SIGBUS did before, while there are ranges.
    before: Option<libc::sigaction>,
}

/// No holder reads a mapping, so the handler never waits for its own thread.
fn guarded() -> MutexGuard<'static, Guarded> {
    static GUARDED: Mutex<Guarded> = Mutex::new(Guarded { ranges: Vec::new(), before: None });
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `faulted` is set if the bytes have become zeros, which a failing disk can cause too.
pub(super) fn map(path: &Path, faulted: Arc<AtomicBool>) -> io::Result<Bytes> {
    // SAFETY: a writer can change these bytes. Tensors are only plain numbers, and whatever was
    // made of them is dropped unless the file proves unchanged.
    let map = unsafe { Mmap::map(&File::open(path)?) }?;
    let (start, mut guarded) = (map.as_ptr() as usize, guarded());
    guarded.ranges.push((start..start + map.len(), faulted));
    guarded.before.get_or_insert_with(|| {
        // SAFETY: zeros are a valid `sigaction`.
        let mut action: libc::sigaction = unsafe { mem::zeroed() };
        (action.sa_sigaction, action.sa_flags) = (handler(), libc::SA_SIGINFO | libc::SA_ONSTACK);
        swap_action(&action)
    });
    Ok(Arc::new(Mapping(map)))
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Guarded { ranges, before } = &mut *guarded();
        ranges.retain(|(range, _)| range.start != self.0.as_ptr() as usize);
        if let Some(before) = before.take_if(|_| ranges.is_empty()) {
            let meanwhile = swap_action(&before);
            if meanwhile.sa_sigaction != handler() {
                swap_action(&meanwhile);
            }
        }
    }
}

fn swap_action(action: &libc::sigaction) -> libc::sigaction {
    // SAFETY: the action is ours or one that the system gave, and both pointers are valid.
    unsafe {
        let mut before = mem::zeroed();
        libc::sigaction(libc::SIGBUS, action, &mut before);
        before
    }
}

fn handler() -> libc::sighandler_t {
    on_bus_error as *const () as libc::sighandler_t
}

extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: with SA_SIGINFO the system passes a valid one.
    let (address, guarded) = (unsafe { (*info).si_addr() } as usize, guarded());
    if let Some((range, faulted)) =
        guarded.ranges.iter().find(|(range, _)| range.contains(&address))
    {
        faulted.store(true, Ordering::SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start = ptr::without_provenance_mut(range.start);
        // SAFETY: the range is a whole mapping of ours, which cannot be dropped under the lock.
        if unsafe { libc::mmap(start, range.len(), libc::PROT_READ, flags, -1, 0) } == start {
            return;
        }
    }
    // The fault is not ours. It happens again on return, and then gets what it would have got.
    // SAFETY: zeros are the default action.
    swap_action(&guarded.before.unwrap_or(unsafe { mem::zeroed() }));
}
