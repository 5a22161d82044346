//! The product of rows of activations with a packed matrix.

use std::array::from_fn;
use std::ops::Range;

use rollick_model::DType;

use crate::matrix::Matrix;
use crate::memory::{Grid, Split};
use crate::pool::{Pool, share};
use crate::simd::math::silu;
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::tile::{Ahead, Bf16Lanes, F16Lanes, Packed, accumulate};

/// Rows are taken in blocks of about this size, which stay in L2 while the panels pass.
const ROW_BLOCK_BYTES: usize = 256 << 10;
/// With fewer rows in a block, reading the weights again would cost more than leaving L2.
const MIN_BLOCK_ROWS: usize = 72;

/// How far ahead in its own panels a tile fetches, when no other tile will read them.
const LEAD_BYTES: usize = 1024;

/// What a product does with its results.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    Store,
    Add,
    /// Panels come in pairs, which give `silu(first) * second`.
    Gate,
}

/// Multiplies the first `rows` rows of `input`.
pub(crate) fn multiply<S: Simd>(
    s: S,
    pool: &mut Pool,
    matrix: &Matrix,
    (input, rows): (&Grid, usize),
    (output, out): (Output, &mut Grid),
) {
    let tiles = (rows / S::TILE_ROWS).max(rows.div_ceil(S::MAX_TILE_ROWS));
    let product = Product {
        s,
        bias: &matrix.bias,
        depth: matrix.inputs,
        input: input.all().as_flattened(),
        input_stride: input.width() * LANES,
        rows,
        tiles,
        output,
        out: out.split(),
    };
    let block_rows = (ROW_BLOCK_BYTES / (matrix.inputs * size_of::<f32>())).max(MIN_BLOCK_ROWS);
    let (words, blocks) = (matrix.words.all(), rows.div_ceil(block_rows));
    let width = if rows == 1 { 4 } else { 2 };
    let runs = matrix.panels.div_ceil(width);
    // Neighbouring items have neighbouring weights, so each thread reads straight on.
    pool.run_in_order(blocks * runs, |item, _| {
        let (tiles, first) = (share(tiles, blocks, item / runs), item % runs * width);
        let panels = first..matrix.panels.min(first + width);
        match matrix.dtype {
            DType::F32 => product.run::<Lanes>(bytemuck::cast_slice(words), panels, tiles),
            DType::Bf16 => product.run::<Bf16Lanes>(bytemuck::cast_slice(words), panels, tiles),
            DType::F16 => product.run::<F16Lanes>(bytemuck::cast_slice(words), panels, tiles),
        }
    });
}

fn near<W, const P: usize>(weights: &[W]) -> Ahead<P> {
    let start = |p: usize| weights[p * weights.len() / P..].as_ptr().cast::<u8>();
    Ahead { streams: from_fn(|p| start(p).wrapping_add(LEAD_BYTES)), stride: size_of::<W>() }
}

struct Product<'a, S> {
    s: S,
    bias: &'a [Lanes],
    depth: usize,
    input: &'a [f32],
    input_stride: usize,
    rows: usize,
    /// The rows are spread evenly over them.
    tiles: usize,
    output: Output,
    out: Split<'a, Lanes>,
}

impl<S: Simd> Product<'_, S> {
    fn run<W: Packed>(&self, all: &[W], panels: Range<usize>, tiles: Range<usize>) {
        let (panel, weights) =
            (panels.start, &all[panels.start * self.depth..panels.end * self.depth]);
        // A few rows take several panels at a time, for enough chains and reads in flight.
        let unaided = Ahead::<0> { streams: [], stride: 0 };
        match (self.rows, panels.len()) {
            (1, 4) if S::WIDE => self.tile::<W, 1, 4, _>(0, panel, weights, near::<W, 4>(weights)),
            (1, 4) => self.tile::<W, 1, 4, _>(0, panel, weights, unaided),
            (1, _) => self.tile::<W, 1, 2, _>(0, panel, weights, unaided),
            _ if S::WIDE => self.run_tiles::<W, 2>(weights, panel, tiles),
            (2, _) => self.tile::<W, 2, 2, _>(0, panel, weights, unaided),
            _ => {
                for (panel, weights) in panels.zip(weights.chunks(self.depth)) {
                    self.run_tiles::<W, 1>(weights, panel, tiles.clone());
                }
            }
        }
    }

    /// Each tile fetches a part of the next panels, so memory is never idle or rushed.
    fn run_tiles<W: Packed, const P: usize>(
        &self,
        weights: &[W],
        panel: usize,
        tiles: Range<usize>,
    ) {
        let (next, stride) =
            (weights.as_ptr_range().end.cast::<u8>(), size_of::<W>().div_ceil(tiles.len()));
        let (panel_bytes, part) =
            (size_of_val(weights) / P, size_of_val(weights) / P / tiles.len());
        for (index, tile) in tiles.enumerate() {
            let streams = from_fn(|p| next.wrapping_add(p * panel_bytes + index * part));
            let (rows, ahead) =
                (share(self.rows, self.tiles, tile), Ahead::<P> { streams, stride });
            macro_rules! one_of {
                ($($rows:literal)*) => {
                    match rows.len() {
                        $($rows if const { $rows <= S::MAX_TILE_ROWS } => {
                            self.tile::<W, $rows, P, _>(rows.start, panel, weights, ahead)
                        })*
                        _ => unreachable!("the rows were split into tiles that fit"),
                    }
                };
            }
            one_of!(2 3 4 5 6 7 8 9 10 11 12);
        }
    }

    /// Does `R` rows of the `P` panels that `weights` starts with.
    fn tile<W: Packed, const R: usize, const P: usize, const STREAMS: usize>(
        &self,
        row: usize,
        panel: usize,
        weights: &[W],
        ahead: Ahead<STREAMS>,
    ) {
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
