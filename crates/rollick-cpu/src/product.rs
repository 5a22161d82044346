//! The product of rows of activations with a packed matrix.

use std::array::from_fn;
use std::ops::Range;

use rollick_model::DType;

use crate::matrix::Matrix;
use crate::memory::{CpuError, Grid, Split};
use crate::pool::{Pool, share};
use crate::simd::math::silu;
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::tile::{Ahead, Bf16Lanes, F16Lanes, Packed, accumulate};

/// The most rows whose sums fit in the registers beside one panel's weights.
const TILE_ROWS: usize = 6;
/// Rows are taken in blocks of about this size, which stay in L2 while the panels pass.
const ROW_BLOCK_BYTES: usize = 256 << 10;
/// From this many tiles on, widening a panel once beats widening it in each.
const WIDEN_FROM_TILES: usize = 6;

/// What a product does with its results.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    Store,
    Add,
    /// Panels come in pairs, which give `silu(first) * second`.
    Gate,
}

/// Runs products on the pool.
pub(crate) struct Multiplier<S> {
    s: S,
    /// A panel in f32 for each thread.
    widened: Grid,
}

impl<S: Simd> Multiplier<S> {
    pub fn new(s: S, pool: &Pool, max_inputs: usize) -> Result<Self, CpuError> {
        Ok(Self { s, widened: Grid::new("activations", pool.threads(), max_inputs)? })
    }

    /// Multiplies the first `rows` rows of `input`.
    pub fn apply(
        &mut self,
        pool: &mut Pool,
        matrix: &Matrix,
        (input, rows): (&Grid, usize),
        (output, out): (Output, &mut Grid),
    ) {
        let product = Product {
            s: self.s,
            bias: &matrix.bias,
            depth: matrix.inputs,
            input: input.all().as_flattened(),
            input_stride: input.width() * LANES,
            rows,
            output,
            out: out.split(),
        };
        let (words, pairs, widened) = (matrix.words.all(), matrix.panels / 2, self.widened.split());
        // A few rows are bound by memory, which likes long streams. More gain from finer balance.
        let tasks = pairs.min(pool.threads() * if rows <= TILE_ROWS { 1 } else { 3 });
        pool.run(tasks, |task, thread| {
            let pairs = share(pairs, tasks, task);
            let panels = 2 * pairs.start..2 * pairs.end;
            // SAFETY: each thread has its own row.
            let widened = unsafe { widened.part(thread, 0, matrix.inputs) };
            match matrix.dtype {
                DType::F32 => product.run::<Lanes>(bytemuck::cast_slice(words), panels, widened),
                DType::Bf16 => {
                    product.run::<Bf16Lanes>(bytemuck::cast_slice(words), panels, widened)
                }
                DType::F16 => product.run::<F16Lanes>(bytemuck::cast_slice(words), panels, widened),
            }
        });
    }
}

struct Product<'a, S> {
    s: S,
    bias: &'a [Lanes],
    depth: usize,
    input: &'a [f32],
    input_stride: usize,
    rows: usize,
    output: Output,
    out: Split<'a, Lanes>,
}

impl<S: Simd> Product<'_, S> {
    fn run<W: Packed>(&self, weights: &[W], panels: Range<usize>, widened: &mut [Lanes]) {
        if self.rows <= 2 {
            return self.run_few_rows(weights, panels);
        }
        let (s, tiles) = (self.s, self.rows.div_ceil(TILE_ROWS));
        let tile_bytes = TILE_ROWS * self.depth * size_of::<f32>();
        let blocks = tiles.div_ceil((ROW_BLOCK_BYTES / tile_bytes).max(2 * WIDEN_FROM_TILES));
        for block in (0..blocks).map(|block| share(tiles, blocks, block)) {
            for panel in panels.clone() {
                let stored = &weights[panel * self.depth..][..self.depth];
                if block.len() < WIDEN_FROM_TILES {
                    self.run_panel::<W, W, 1>(stored, stored, panel, block.clone());
                } else {
                    vectorized!(s, {
                        for (wide, stored) in widened.iter_mut().zip(stored) {
                            *wide = s.lanes(stored.widen(s));
                        }
                    });
                    self.run_panel::<W, Lanes, 4>(stored, widened, panel, block.clone());
                }
            }
        }
    }

    /// Takes several panels at a time, since one would leave too few chains and reads in flight.
    fn run_few_rows<W: Packed>(&self, weights: &[W], mut panels: Range<usize>) {
        let unaided = Ahead::<0> { streams: [], stride: 0 };
        while !panels.is_empty() {
            let (panel, weights) = (panels.start, &weights[panels.start * self.depth..]);
            panels.start += match self.rows {
                1 if panels.len() >= 4 => self.tile::<W, 1, 4, _, _>(0, panel, weights, unaided),
                1 => self.tile::<W, 1, 2, _, _>(0, panel, weights, unaided),
                _ => self.tile::<W, 2, 2, _, _>(0, panel, weights, unaided),
            };
        }
    }

    /// Each tile fetches a part of the next stored panel, so memory is never idle or rushed.
    fn run_panel<W, X: Packed, const EVERY: usize>(
        &self,
        stored: &[W],
        weights: &[X],
        panel: usize,
        block: Range<usize>,
    ) {
        let stride = (EVERY * size_of::<W>()).div_ceil(block.len());
        let (next, part) =
            (stored.as_ptr_range().end.cast::<u8>(), size_of_val(stored) / block.len());
        for (index, tile) in block.enumerate() {
            let ahead = Ahead::<1, EVERY> { streams: [next.wrapping_add(index * part)], stride };
            let rows = share(self.rows, self.rows.div_ceil(TILE_ROWS), tile);
            match rows.len() {
                3 => self.tile::<X, 3, 1, _, _>(rows.start, panel, weights, ahead),
                4 => self.tile::<X, 4, 1, _, _>(rows.start, panel, weights, ahead),
                5 => self.tile::<X, 5, 1, _, _>(rows.start, panel, weights, ahead),
                6 => self.tile::<X, 6, 1, _, _>(rows.start, panel, weights, ahead),
                _ => unreachable!("three rows or more split into tiles of three to six"),
            };
        }
    }

    /// Does `R` rows of the `P` panels that `weights` starts with, and returns `P`.
    fn tile<W: Packed, const R: usize, const P: usize, const STREAMS: usize, const EVERY: usize>(
        &self,
        row: usize,
        panel: usize,
        weights: &[W],
        ahead: Ahead<STREAMS, EVERY>,
    ) -> usize {
        let s = self.s;
        let rows = from_fn(|r| &self.input[(row + r) * self.input_stride..]);
        let panels = from_fn(|p| &weights[p * self.depth..][..self.depth]);
        vectorized!(s, {
            let mut sums = [[s.splat(0.0); P]; R];
            accumulate(s, &mut sums, rows, panels, ahead);
            for (r, sums) in sums.into_iter().enumerate() {
                for (p, sum) in sums.into_iter().enumerate() {
                    self.finish(row + r, panel + p, sum);
                }
            }
        });
        P
    }

    #[inline(always)]
    fn finish(&self, row: usize, panel: usize, mut sum: S::V) {
        let s = self.s;
        if let Some(bias) = self.bias.get(panel) {
            sum = s.add(sum, s.load(bias));
        }
        let column = if let Output::Gate = self.output { panel / 2 } else { panel };
        // SAFETY: tasks own whole pairs of panels, and so the columns that those give.
        let out = &mut unsafe { self.out.part(row, column, 1) }[0];
        *out = s.lanes(match self.output {
            Output::Store => sum,
            Output::Add => s.add(s.load(out), sum),
            Output::Gate if panel.is_multiple_of(2) => silu(s, sum),
            Output::Gate => s.mul(s.load(out), sum),
        });
    }
}
