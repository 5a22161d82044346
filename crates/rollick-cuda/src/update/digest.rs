//! The launch of kernels/digest.cu.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use bytemuck::{Pod, Zeroable, cast_slice, pod_read_unaligned};
use rollick_model::{DType, DeviceValues, Digest};

use crate::CudaError;
use crate::gpu::{DevicePtr, Gpu, Launch};

const THREADS: usize = 256;
/// Four threads give eight sums.
const SHARED_BYTES: usize = THREADS / 4 * 8 * 8;

/// XXH3's default secret.
#[rustfmt::skip]
const SECRET: [u64; 24] = [
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    data: DevicePtr,
    bytes: u64,
    exponents: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Found {
    low: u64,
    high: u64,
    not_finite: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    secret: DevicePtr,
    jobs: DevicePtr,
    results: DevicePtr,
}

/// Waits for them. It takes the secret's memory meanwhile, and a job's and a result's for each.
pub(super) fn digests(
    gpu: &mut dyn Gpu,
    tensors: &[DeviceValues],
) -> Result<Vec<Digest>, CudaError> {
    // A tied head is mostly the embedding itself.
    let mut distinct = Vec::from_iter(HashSet::<_>::from_iter(tensors.iter().copied()));
    // The longest sets the time, so it must not start last.
    distinct.sort_by_key(|tensor| Reverse(tensor.bytes()));
    let each = size_of::<Job>() + size_of::<Found>();
    let scratch = gpu.alloc(size_of_val(&SECRET) + distinct.len() * each)?;
    let found = run(gpu, scratch, &distinct);
    let freed = gpu.free(scratch);
    let found = found?;
    freed?;
    let digest = |(tensor, bytes): (DeviceValues, &[u8])| {
        let Found { low, high, not_finite } = pod_read_unaligned(bytes);
        let hash = u128::from(high) << 64 | u128::from(low);
        (tensor, Digest::new(tensor.dtype, hash, not_finite == 0))
    };
    let digests: HashMap<_, _> =
        distinct.into_iter().zip(found.chunks(size_of::<Found>())).map(digest).collect();
    Ok(tensors.iter().map(|tensor| digests[tensor]).collect())
}

fn run(
    gpu: &mut dyn Gpu,
    secret: DevicePtr,
    tensors: &[DeviceValues],
) -> Result<Vec<u8>, CudaError> {
    let job = |tensor: &DeviceValues| Job {
        data: tensor.address,
        bytes: tensor.bytes() as u64,
        exponents: match tensor.dtype {
            DType::F32 => 0x7f80_0000_7f80_0000,
            DType::Bf16 => 0x7f80_7f80_7f80_7f80,
            DType::F16 => 0x7c00_7c00_7c00_7c00,
        },
    };
    let jobs = secret + size_of_val(&SECRET) as u64;
    let results = jobs + (tensors.len() * size_of::<Job>()) as u64;
    let result_bytes = tensors.len() * size_of::<Found>();
    gpu.upload(secret, cast_slice(&SECRET))?;
    gpu.upload(jobs, cast_slice(&Vec::from_iter(tensors.iter().map(job))))?;
    gpu.zero(results, result_bytes)?;
    Launch::new("digest_tensors", [tensors.len(), 1], THREADS, SHARED_BYTES)
        .run(gpu, Params { secret, jobs, results })?;
    gpu.read(results, result_bytes)
}
