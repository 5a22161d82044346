//! The inner loop of every product in f32, attention's included.

use bytemuck::Pod;

use crate::simd::{LANES, Lanes, Simd};

/// A unit of a panel, and the arithmetic of products with it.
pub(crate) trait Chain: Pod + Send + Sync {
    /// Its weights need no widening, so tiles of a few rows can read more streams without a spill.
    const HAS_SPARE_REGISTERS: bool = false;

    /// `start() + rows * panels`. Rows are in the form that this unit takes, and a unit of integers has a
    /// vector of scales for each panel.
    fn run<S: Simd, const R: usize, const P: usize, const STREAMS: usize>(
        s: S,
        start: impl FnOnce() -> [[S::V; P]; R],
        rows: [&[f32]; R],
        panels: ([&[Self]; P], &[Lanes]),
        ahead: Ahead<STREAMS>,
    ) -> [[S::V; P]; R];
}

impl<W: Packed> Chain for W {
    #[inline(always)]
    fn run<S: Simd, const R: usize, const P: usize, const STREAMS: usize>(
        s: S,
        start: impl FnOnce() -> [[S::V; P]; R],
        rows: [&[f32]; R],
        (panels, _): ([&[Self]; P], &[Lanes]),
        ahead: Ahead<STREAMS>,
    ) -> [[S::V; P]; R] {
        let mut sums = start();
        accumulate(s, &mut sums, rows, panels, ahead);
        sums
    }
}

/// One input's weights for sixteen outputs, as stored. A run of them is a panel.
pub(crate) trait Packed: Pod + Send + Sync {
    fn widen<S: Simd>(&self, s: S) -> S::V;
}

pub(crate) type Bf16Lanes = [u32; LANES / 2];
pub(crate) type F16Lanes = [u16; LANES];

impl Packed for Lanes {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::V {
        s.load(self)
    }
}

impl Packed for Bf16Lanes {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::V {
        s.load_bf16(self)
    }
}

impl Packed for F16Lanes {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::V {
        s.load_f16(self)
    }
}

/// Memory to fetch while a tile computes: for each input, `stride` more bytes of each
/// stream. With no streams, the hardware's own prefetching is left to it.
#[derive(Clone, Copy)]
pub(crate) struct Ahead<const STREAMS: usize> {
    pub streams: [*const u8; STREAMS],
    pub stride: usize,
}

/// `sums[r][p] += rows[r][k] * panels[p][k]`, one fused step for each `k` in order.
///
/// `R` and `P` only choose how many of these chains run side by side.
#[inline(always)]
pub(crate) fn accumulate<
    S: Simd,
    W: Packed,
    const R: usize,
    const P: usize,
    const STREAMS: usize,
>(
    s: S,
    sums: &mut [[S::V; P]; R],
    rows: [&[f32]; R],
    panels: [&[W]; P],
    ahead: Ahead<STREAMS>,
) {
    let depth = panels[0].len();
    assert!(rows.iter().all(|row| row.len() >= depth) && panels.iter().all(|p| p.len() >= depth));
    for k in 0..depth {
        for stream in ahead.streams {
            s.prefetch(stream.wrapping_add(k.wrapping_mul(ahead.stride)));
        }
        let mut inputs = [0.0; R];
        for (input, row) in inputs.iter_mut().zip(&rows) {
            // SAFETY: no row is shorter than `depth`.
            *input = *unsafe { row.get_unchecked(k) };
        }
        let mut weights = [s.splat(0.0); P];
        for (p, panel) in panels.iter().enumerate() {
            // SAFETY: nor is any panel.
            weights[p] = unsafe { panel.get_unchecked(k) }.widen(s);
            if !S::WIDE {
                s.mul_add_column(&inputs, weights[p], sums, p);
            }
        }
        // Row by row, only one input is in a register at a time.
        if S::WIDE {
            for r in 0..R {
                for p in 0..P {
                    sums[r][p] = s.mul_add(s.splat(inputs[r]), weights[p], sums[r][p]);
                }
            }
        }
    }
}
