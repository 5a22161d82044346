//! Weights packed into panels, and their product with rows of activations.

use std::array::from_fn;
use std::ops::Range;

use rollick_model::{DType, Linear, Tensor};

use crate::memory::{CpuError, Grid, Split};
use crate::pool::{Pool, share};
use crate::simd::math::silu;
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::tile::{Ahead, Bf16Lanes, F16Lanes, Packed, accumulate};

/// The most rows whose sums fit in the registers beside one panel's weights.
const TILE_ROWS: usize = 6;
/// Rows are taken in blocks of about this size, which stay in L2 while the panels pass.
const ROW_BLOCK_BYTES: usize = 256 << 10;

/// A linear map in its stored type: an even number of panels, each of sixteen outputs.
pub(crate) struct Matrix {
    dtype: DType,
    inputs: usize,
    panels: usize,
    /// A row for each panel.
    words: Grid<u32>,
    /// Empty, or one for each panel.
    bias: Vec<Lanes>,
}

/// What a product does with its results.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    Store,
    Add,
    /// Panels come in pairs, which give `silu(first) * second`.
    Gate,
}

macro_rules! with_packed {
    ($dtype:expr, $W:ident, $body:expr) => {
        match $dtype {
            DType::F32 => {
                type $W = Lanes;
                $body
            }
            DType::Bf16 => {
                type $W = Bf16Lanes;
                $body
            }
            DType::F16 => {
                type $W = F16Lanes;
                $body
            }
        }
    };
}

impl Matrix {
    pub fn pack(linear: &Linear, pool: &mut Pool) -> Result<Self, CpuError> {
        let (dtype, inputs) = (linear.dtype(), linear.inputs());
        let mut outputs = linear.outputs(LANES);
        outputs.resize(outputs.len().next_multiple_of(2 * LANES), None);
        let (outputs, _) = outputs.as_chunks::<LANES>();
        let panel_words = inputs * LANES * dtype.size() / size_of::<u32>();
        let mut words = Grid::new("the weights", outputs.len(), panel_words)?;
        let split = words.split();
        pool.run(outputs.len(), |panel, _| {
            // SAFETY: each task has its own panel.
            let words = unsafe { split.row(panel) };
            for (lane, output) in outputs[panel].iter().enumerate() {
                output.iter().for_each(|(weights, _)| pack_lane(dtype, weights, lane, words));
            }
        });
        let biased = if linear.has_bias() { outputs } else { &[] };
        let bias =
            biased.iter().map(|panel| panel.map(|output| output.map_or(0.0, |(_, bias)| bias)));
        Ok(Self { dtype, inputs, panels: outputs.len(), words, bias: bias.collect() })
    }

    /// Copies the weights of one output: an embedding lookup.
    pub fn read_output(&self, output: usize, out: &mut [f32]) {
        let (words, lane) = (self.words.row(output / LANES), output % LANES);
        let stored =
            Tensor { dtype: self.dtype, rows: 1, columns: 0, bytes: bytemuck::cast_slice(words) };
        for (input, out) in out[..self.inputs].iter_mut().enumerate() {
            *out = stored.get(input * LANES + place(self.dtype, lane));
        }
    }

    /// Multiplies the first `rows` rows of `input`.
    pub fn apply<S: Simd>(
        &self,
        s: S,
        pool: &mut Pool,
        (input, rows): (&Grid, usize),
        (output, out): (Output, &mut Grid),
    ) {
        let pairs = self.panels / 2;
        // A few rows are bound by memory, which likes long streams. More gain from finer balance.
        let tasks = pairs.min(pool.threads() * if rows <= TILE_ROWS { 1 } else { 3 });
        let out = out.split();
        with_packed!(self.dtype, W, {
            let product = Product::<S, W> {
                s,
                weights: bytemuck::cast_slice(self.words.all()),
                depth: self.inputs,
                bias: &self.bias,
                input: input.all().as_flattened(),
                input_stride: input.width() * LANES,
                output,
                out,
            };
            pool.run(tasks, |task, _| {
                let pairs = share(pairs, tasks, task);
                product.run(rows, 2 * pairs.start..2 * pairs.end);
            });
        });
    }
}

/// Where a lane lies among one input's sixteen stored values. See [`Simd::load_bf16`].
fn place(dtype: DType, lane: usize) -> usize {
    if dtype == DType::Bf16 { lane % 8 * 2 + lane / 8 } else { lane }
}

fn pack_lane(dtype: DType, weights: &Tensor, lane: usize, panel: &mut [u32]) {
    let place = place(dtype, lane);
    if dtype == DType::F32 {
        for (input, packed) in panel.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            packed[place] = weights.get(input).to_bits();
        }
    } else {
        let panel: &mut [F16Lanes] = bytemuck::cast_slice_mut(panel);
        for (packed, &bytes) in panel.iter_mut().zip(weights.bytes.as_chunks().0) {
            packed[place] = u16::from_le_bytes(bytes);
        }
    }
}

struct Product<'a, S, W> {
    s: S,
    weights: &'a [W],
    depth: usize,
    bias: &'a [Lanes],
    input: &'a [f32],
    input_stride: usize,
    output: Output,
    out: Split<'a, Lanes>,
}

impl<S: Simd, W: Packed> Product<'_, S, W> {
    fn run(&self, rows: usize, panels: Range<usize>) {
        if rows <= 2 {
            // One panel would leave too few chains in flight.
            for panel in panels.step_by(2) {
                let ahead = self.ahead(panel + 2, 0, 1);
                if rows == 1 {
                    self.tile::<1, 2>(0, panel, ahead)
                } else {
                    self.tile::<2, 2>(0, panel, ahead)
                }
            }
            return;
        }
        let tiles = rows.div_ceil(TILE_ROWS);
        let tile_bytes = TILE_ROWS * self.depth * size_of::<f32>();
        let blocks = tiles.div_ceil((ROW_BLOCK_BYTES / tile_bytes).max(8));
        for block in (0..blocks).map(|block| share(tiles, blocks, block)) {
            for panel in panels.clone() {
                for tile in block.clone() {
                    let ahead = self.ahead(panel + 1, tile - block.start, block.len());
                    let rows = share(rows, tiles, tile);
                    match rows.len() {
                        3 => self.tile::<3, 1>(rows.start, panel, ahead),
                        4 => self.tile::<4, 1>(rows.start, panel, ahead),
                        5 => self.tile::<5, 1>(rows.start, panel, ahead),
                        6 => self.tile::<6, 1>(rows.start, panel, ahead),
                        _ => unreachable!("three rows or more split into tiles of three to six"),
                    }
                }
            }
        }
    }

    /// The tiles of one panel each fetch a part of the next, so memory is never idle or rushed.
    fn ahead<const P: usize>(&self, panel: usize, part: usize, parts: usize) -> Ahead<P> {
        let stride = size_of::<W>().div_ceil(parts);
        let offset = (part * stride).min(size_of::<W>() - stride) * self.depth;
        let start = |p| self.weights.as_ptr().wrapping_add((panel + p) * self.depth).cast::<u8>();
        Ahead { streams: from_fn(|p| start(p).wrapping_add(offset)), stride }
    }

    fn tile<const R: usize, const P: usize>(&self, row: usize, panel: usize, ahead: Ahead<P>) {
        let s = self.s;
        let rows = from_fn(|r| &self.input[(row + r) * self.input_stride..]);
        let panels = from_fn(|p| &self.weights[(panel + p) * self.depth..][..self.depth]);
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
