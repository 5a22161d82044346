//! One pass over each tensor, for its hash and its finiteness.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use twox_hash::XxHash3_128;

use crate::{DType, ModelConfig, NamedTensor};

/// Small enough to be in the cache when it is read the second time.
const CHUNK_BYTES: usize = 16 << 10;
/// More would only wait for memory.
const MAX_THREADS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest {
    pub dtype: DType,
    hash: u128,
    pub(crate) finite: bool,
}

impl Digest {
    /// `hash` is the XXH3-128 of the tensor's bytes, with no seed.
    pub fn new(dtype: DType, hash: u128, finite: bool) -> Self {
        Self { dtype, hash, finite }
    }

    pub fn of(dtype: DType, bytes: &[u8]) -> Self {
        let (mut hasher, mut finite) = (XxHash3_128::new(), true);
        for chunk in bytes.chunks(CHUNK_BYTES) {
            hasher.write(chunk);
            finite &= dtype.all_finite(chunk);
        }
        Self::new(dtype, hasher.finish_128(), finite)
    }
}

/// By the tensor's name.
pub type Digests = BTreeMap<String, Digest>;

pub(crate) fn all(tensors: &BTreeMap<String, NamedTensor>) -> Digests {
    let mut queue: Vec<_> = tensors.iter().collect();
    queue.sort_by_key(|(_, tensor)| Reverse(tensor.bytes().len()));
    let queue = Mutex::new(queue.into_iter());
    let work = || -> Vec<_> {
        let next = || queue.lock().expect("no holder panics").next();
        std::iter::from_fn(next).map(|(name, tensor)| (name.clone(), digest(tensor))).collect()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        let helped = helpers.into_iter().flat_map(|helper| helper.join().expect("it cannot panic"));
        work().into_iter().chain(helped).collect()
    })
}

pub(crate) fn digest(tensor: &NamedTensor) -> Digest {
    Digest::of(tensor.dtype, tensor.bytes())
}

/// Rollout files store this value: what goes into it must never change.
pub(crate) fn fingerprint<'a>(
    config: &ModelConfig,
    digests: impl Iterator<Item = (&'a String, &'a Digest)>,
) -> String {
    let mut hasher = XxHash3_128::new();
    config.identity().iter().for_each(|facet| hasher.write(&facet.bytes));
    for (name, digest) in digests {
        hasher.write(format!("{name} {} ", digest.dtype.name()).as_bytes());
        hasher.write(&digest.hash.to_le_bytes());
    }
    format!("{:032x}", hasher.finish_128())
}
