//! What this machine can do at best, for the benchmark to compare with.

use std::hint::black_box;
use std::time::Instant;

use rollick_core::Ceilings;

use crate::Precision;
use crate::integer::accumulate;
use crate::memory::{Arena, CpuError, Grid};
use crate::pool::{Pool, share};
use crate::simd::{Isa, LANES, Lanes, Simd, vectorized, with_simd};
use crate::tile::Ahead;

/// Far larger than the caches.
const BUFFER_BYTES: usize = 512 << 20;
const ROUNDS: usize = 12;

/// The best of several rounds, on all threads. In `Fast`, products are of integers.
pub fn measure_ceilings(
    isa: Isa,
    precision: Precision,
    threads: Option<usize>,
) -> Result<Ceilings, CpuError> {
    const STEPS: usize = 4_000_000;
    let mut pool = Pool::new(threads)?;
    let threads = pool.threads();
    let mut buffer: Grid =
        Arena::default().grid("the bandwidth test", 1, BUFFER_BYTES / size_of::<Lanes>())?;
    buffer.all_mut().fill([1.0; LANES]);
    let buffer = buffer.all();
    let mut best_time = |task: &(dyn Fn(usize) + Sync)| {
        let round = |_| {
            let start = Instant::now();
            pool.run(threads, |index, _| task(index));
            start.elapsed().as_secs_f64()
        };
        (0..ROUNDS).map(round).fold(f64::INFINITY, f64::min)
    };
    // Enough chains hide the latency of a multiply-add, and too many spill.
    let compute = match precision {
        Precision::Exact => best_time(&|_| with_simd!(isa, |s| multiply_add::<_, 6>(s, 2 * STEPS)))
            .min(best_time(&|_| with_simd!(isa, |s| multiply_add::<_, 12>(s, STEPS)))),
        // Each step does two products a lane.
        Precision::Fast => best_time(&|_| {
            with_simd!(isa, |s| match s.has_vnni() {
                true => integer_tile::<_, true>(s, STEPS / 2),
                false => integer_tile::<_, false>(s, STEPS / 2),
            })
        }),
    };
    let part = |index| &buffer[share(buffer.len(), threads, index)];
    // Which number of streams reads fastest depends on the machine.
    let reading = [1, 2, 4, 8]
        .map(|streams| best_time(&|index| with_simd!(isa, |s| read(s, part(index), streams))));
    Ok(Ceilings {
        flops: (threads * STEPS * 12 * LANES * 2) as f64 / compute,
        bandwidth: BUFFER_BYTES as f64 / reading.into_iter().fold(f64::INFINITY, f64::min),
    })
}

fn multiply_add<S: Simd, const CHAINS: usize>(s: S, steps: usize) {
    vectorized!(s, {
        let half = s.splat(black_box(0.5));
        let mut chains = black_box([half; CHAINS]);
        for _ in 0..steps {
            for chain in &mut chains {
                *chain = s.mul_add(*chain, half, half);
            }
        }
        let mut total = half;
        for chain in chains {
            total = s.add(total, chain);
        }
        black_box(total);
    });
}

/// The products' own inner loop, on data that stays in L1: from registers it would be folded away.
fn integer_tile<S: Simd, const VNNI: bool>(s: S, steps: usize) {
    const DEPTH: usize = 125;
    let (rows, weights) = ([[1.0; DEPTH]; 6], [[[1; LANES]; DEPTH]; 2]);
    let ahead = Ahead { streams: [], stride: 0 };
    vectorized!(s, {
        for _ in 0..steps / DEPTH {
            let rows = black_box(&rows).each_ref().map(|row| &row[..]);
            let [first, second] = black_box(&weights).each_ref().map(|panel| &panel[..]);
            let zero = s.load_words(&[0; LANES]);
            if S::WIDE {
                let mut sums = [[zero; 2]; 6];
                accumulate::<S, VNNI, 6, 2, 0>(s, &mut sums, rows, [first, second], ahead);
                black_box(sums);
                continue;
            }
            for panel in [first, second] {
                let mut sums = [[zero; 1]; 6];
                accumulate::<S, VNNI, 6, 1, 0>(s, &mut sums, rows, [panel], ahead);
                black_box(sums);
            }
        }
    });
}

fn read<S: Simd>(s: S, buffer: &[Lanes], streams: usize) {
    const AHEAD: usize = 32;
    let len = buffer.len() / streams;
    vectorized!(s, {
        let mut best = s.splat(0.0);
        for index in 0..len {
            for stream in 0..streams {
                let vector = &buffer[stream * len + index];
                s.prefetch(std::ptr::from_ref(vector).wrapping_add(AHEAD).cast());
                best = s.max(best, s.load(vector));
            }
        }
        black_box(best);
    });
}
