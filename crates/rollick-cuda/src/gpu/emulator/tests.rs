//! The emulator computes what a GPU would, and catches what a GPU might let pass.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use half::bf16;

use super::*;
use crate::gpu::Span;
use crate::gpu::ThreadOrder::{Forward, Reverse};

const POISON: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Probe {
    data: DevicePtr,
    flaw: u32,
    count: u32,
}

fn open(order: ThreadOrder) -> Emulator {
    Emulator::with_kernels(order, machine::rollick_emulator_probes()).unwrap()
}

fn one_block(kernel: &'static str) -> Launch {
    let threads = if kernel == "hand_over" { 64 } else { 32 };
    Launch { kernel, grid: [1, 1], threads, shared_bytes: 1024 }
}

fn read(gpu: &mut Emulator, from: DevicePtr, words: usize) -> Result<Vec<u32>, CudaError> {
    gpu.start_download(from, 4 * words)?;
    Ok(gpu.finish_download()?.chunks(4).map(bytemuck::pod_read_unaligned).collect())
}

/// What one block of the kernel leaves in a buffer that held `words`.
fn probe(
    order: ThreadOrder,
    kernel: &'static str,
    [flaw, count]: [u32; 2],
    words: &[u32],
) -> Result<Vec<u32>, CudaError> {
    let mut gpu = open(order);
    let data = gpu.alloc(size_of_val(words))?;
    gpu.upload(data, cast_slice(words))?;
    gpu.launch(&one_block(kernel), bytes_of(&Probe { data, flaw, count }))?;
    read(&mut gpu, data, words.len())
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, CudaError>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_missing_barrier_shows_in_one_order() {
    let run = |order, flaw| probe(order, "hand_over", [flaw, 0], &[0; 32]).unwrap();
    let expected: Vec<u32> = (32..64).collect();
    assert_eq!(run(Forward, 0), expected);
    assert_eq!(run(Reverse, 0), expected);
    assert_eq!(run(Reverse, 1), expected);
    assert_eq!(run(Forward, 1), [POISON; 32]);
}

#[test]
fn a_barrier_that_some_warps_or_lanes_skip_is_an_error() {
    for order in [Forward, Reverse] {
        for flaw in [2, 3] {
            assert_fails(probe(order, "hand_over", [flaw, 0], &[0; 32]), "a barrier on line");
        }
    }
}

#[test]
fn a_copy_lands_only_at_the_wait_that_covers_it() {
    let words: Vec<u32> = (0..128).collect();
    assert_eq!(probe(Forward, "stage", [0, 0], &words).unwrap()[4..6], [7, 0]);
    assert_eq!(probe(Forward, "stage", [1, 0], &words).unwrap()[4..6], [7, POISON]);
}

/// The data of the `multiply` probe.
fn tiles(a: &[f32], b: &[f32], c: &[f32]) -> Vec<u32> {
    let bits = |value: f32| u32::from(bf16::from_f32(value).to_bits());
    let pairs = a.chunks(2).chain(b.chunks(2)).map(|pair| bits(pair[0]) | bits(pair[1]) << 16);
    pairs.chain(c.iter().map(|value| value.to_bits())).collect()
}

#[test]
fn ldmatrix_and_mma_multiply_matrices() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |len| (0..len).map(|_| rng.i8(..) as f32).collect::<Vec<_>>();
    let (a, b, c) = (random(256), random(128), random(128));
    let words = tiles(&a, &b, &c);
    let dot = |i: usize| (0..16).map(|k| a[i / 8 * 16 + k] * b[i % 8 * 16 + k]).sum::<f32>();
    let expected: Vec<f32> = (0..128).map(|i| c[i] + 2.0 * dot(i)).collect();
    for order in [Forward, Reverse] {
        let result = probe(order, "multiply", [0, 2], &words).unwrap();
        assert_eq!(cast_slice::<u32, f32>(&result[192..]), expected);
    }
    assert_fails(probe(Forward, "multiply", [1, 1], &words), "misaligned");
}

#[test]
fn mma_gives_the_bits_of_a_chain_along_k_even_for_rows_of_zeros() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut random = || bf16::from_f32(rng.f32() - 0.5).to_f32();
    let c = Vec::from_iter((0..128).map(|i| [-0.0, random(), 0.0][i / 8 % 3]));
    let dense = Vec::from_iter((0..256).map(|_| random()));
    let first_rows = |rows: usize| [&dense[..16 * rows], &vec![0.0; 16 * (16 - rows)]].concat();
    // Zero times the first column is -0 throughout, and times the next two a NaN.
    let mut b = Vec::from_iter((0..128).map(|i| if i < 16 { -1.0 } else { random() }));
    (b[20], b[47]) = (f32::INFINITY, f32::NAN);
    for rows in [0, 1, 7, 16] {
        for (a, b) in [(first_rows(rows), &b[..]), (first_rows(rows), &[0.0; 128])] {
            let result = probe(Forward, "multiply", [0, 1], &tiles(&a, b, &c)).unwrap();
            for (i, &got) in cast_slice::<u32, f32>(&result[192..]).iter().enumerate() {
                let step = |sum, k: usize| a[i / 8 * 16 + k].mul_add(b[i % 8 * 16 + k], sum);
                let expected = (0..16).fold(c[i], step);
                assert_eq!(format!("{got:?}"), format!("{expected:?}"), "{rows} rows, sum {i}");
            }
        }
    }
}

#[test]
fn intrinsics_follow_the_instruction_set() {
    for order in [Forward, Reverse] {
        let result = probe(order, "intrinsics", [0, 0], &[0; 256]).unwrap();
        for (lane, result) in (0u32..).zip(result.chunks(8)) {
            let expected = [
                lane ^ 5,
                lane.checked_sub(3).unwrap_or(lane),
                0x1111_1111,
                0x3f82_3f80,
                if lane % 2 == 0 { 8f32.to_bits() } else { 0 },
                lane.leading_zeros() + 100,
                2f32.to_bits(),
                lane.clamp(2, 5),
            ];
            assert_eq!(result, expected);
        }
    }
}

#[test]
fn stray_and_misaligned_accesses_are_errors() {
    let poke = |flaw, word| probe(Forward, "poke", [flaw, word], &[0; 10]);
    assert!(poke(0, 9).is_ok() && poke(1, 255).is_ok() && poke(2, 4).is_ok());
    assert_fails(poke(0, 10), "wrote outside the allocation of 40 bytes");
    assert_fails(poke(0, 64), "illegal access");
    assert_fails(poke(1, 256), "illegal access");
    assert_fails(poke(2, 2), "thread 0: misaligned");
    assert_fails(probe(Reverse, "poke", [0, 64], &[0; 10]), "thread 31: illegal access");
}

#[test]
fn memory_starts_as_poison_and_runs_out() {
    let mut gpu = open(Forward);
    let bytes = gpu.memory().unwrap().free - 100;
    let start = gpu.alloc(bytes).unwrap();
    assert_eq!(start % 256, 0);
    assert!(matches!(gpu.alloc(101), Err(CudaError::Memory(_))));
    gpu.zero(start + 4, bytes - 8).unwrap();
    assert_eq!(read(&mut gpu, start, 2).unwrap(), [POISON, 0]);
    assert_eq!(read(&mut gpu, start + bytes as u64 - 8, 2).unwrap(), [0, POISON]);
    assert_fails(gpu.upload(start + bytes as u64 - 1, &[0; 2]), "no allocation holds");
}

#[test]
fn a_launch_that_a_gpu_would_refuse_is_refused() {
    let mut gpu = open(Forward);
    let good = one_block("poke");
    assert_fails(gpu.launch(&good, &[0; 12]), "params are 16 bytes");
    assert_fails(gpu.launch(&Launch { threads: 64, ..good }, &[0; 16]), "at most 32 threads");
    assert_fails(gpu.launch(&Launch { grid: [0, 1], ..good }, &[0; 16]), "grid");
    assert_fails(gpu.launch(&Launch { shared_bytes: 100 << 10, ..good }, &[0; 16]), "shared");
    assert_fails(gpu.launch(&Launch { kernel: "other", ..good }, &[0; 16]), "no such kernel");
}

#[test]
fn a_download_does_not_wait_for_later_work_and_a_fault_stays() {
    let mut gpu = open(Forward);
    let data = gpu.alloc(4).unwrap();
    gpu.start_download(data, 4).unwrap();
    gpu.launch(&one_block("poke"), bytes_of(&Probe { data, flaw: 0, count: 64 })).unwrap();
    assert!(gpu.finish_download().is_ok());
    assert_fails(read(&mut gpu, data, 1), "kernel poke");
    assert_fails(gpu.alloc(4), "kernel poke");
}

#[test]
fn a_graph_runs_only_when_replayed() {
    let mut gpu = open(Reverse);
    let data = gpu.alloc(4).unwrap();
    gpu.zero(data, 4).unwrap();
    let launch = Launch { kernel: "count_threads", grid: [3, 2], threads: 1024, shared_bytes: 0 };
    let params = bytes_of(&Probe { data, flaw: 0, count: 1 }).to_vec();
    let graph = gpu.graph(&vec![Call { launch, params }; 2]).unwrap();
    assert_fails(gpu.graph(&[Call { launch, params: vec![0; 12] }]), "params are 16 bytes");
    for replays in 0..3 {
        assert_eq!(read(&mut gpu, data, 1).unwrap(), [replays * 2 * 6 * 1024]);
        gpu.replay(graph).unwrap();
    }
}

#[test]
fn a_free_waits_for_the_stream_and_leaves_other_memory() {
    let mut gpu = open(Forward);
    let [first, second] = [40, 4].map(|bytes| gpu.alloc(bytes).unwrap());
    gpu.launch(&one_block("poke"), bytes_of(&Probe { data: first, flaw: 0, count: 9 })).unwrap();
    gpu.zero(second, 4).unwrap();
    gpu.free(first).unwrap();
    let Memory { free, total } = gpu.memory().unwrap();
    assert_eq!(total - free, 4);
    assert_eq!(read(&mut gpu, second, 1).unwrap(), [0]);
    assert_fails(gpu.free(first), "no allocation begins");
    assert_fails(gpu.zero(first, 4), "no allocation holds");
}

#[test]
fn traffic_counts_the_work_that_has_run() {
    let mut gpu = open(Forward);
    let data = gpu.alloc(512).unwrap();
    gpu.upload(data, &[0; 512]).unwrap();
    let params = bytes_of(&Probe { data, flaw: 0, count: 0 }).to_vec();
    gpu.launch(&one_block("stage"), &params).unwrap();
    let graph = gpu.graph(&[Call { launch: one_block("stage"), params }]).unwrap();
    gpu.replay(graph).unwrap();
    assert_eq!(gpu.traffic(), Some(Traffic::default()));
    read(&mut gpu, data, 2).unwrap();
    let mut copier = gpu.copier().unwrap();
    // SAFETY: the span is allocated.
    unsafe { copier.download(&[Span { start: data, bytes: 16 }]) }.unwrap();
    let fetched = [("stage", 2 * 32 * 16)].into();
    assert_eq!(gpu.traffic(), Some(Traffic { fetched, uploaded: 512, downloaded: 8 + 16 }));
}
