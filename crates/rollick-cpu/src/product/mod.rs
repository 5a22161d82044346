//! The product of rows of activations with a packed matrix.

mod input;
mod row_pairs;
pub(crate) mod strassen;
#[cfg(test)]
mod tests;

use std::array::from_fn;
use std::ops::Range;

use rollick_model::{Activation, DType};

pub(crate) use self::input::Room;
use self::input::{Prepared, row_words};
use self::strassen::{Shape, Sums};
use crate::integer::Pairs;
use crate::lora::Terms;
use crate::matrix::{Format, Matrix};
use crate::memory::{Grid, Split};
use crate::nibbles::Nibbles;
use crate::pool::{Pool, share};
use crate::simd::math::{gelu_tanh, silu};
use crate::simd::{Lanes, Simd, vectorized};
use crate::tile::{Ahead, Bf16Lanes, Chain, F16Lanes};

/// Rows are taken in blocks of about this size, which stay in L2 while the panels pass.
const ROW_BLOCK_BYTES: usize = 256 << 10;
/// With fewer rows in a block, reading the weights again would cost more than leaving L2.
const MIN_BLOCK_ROWS: usize = 72;

/// How far ahead in its own panels a tile fetches, when no other tile will read them.
const LEAD_BYTES: usize = 1024;

/// What a product does with its results.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue {
    Store,
    /// Stores them divided by this.
    Divide(f32),
    /// Adds them times this.
    Add(f32),
    /// Panels come in pairs, which give `activation(first) * second`.
    Gate(Activation),
}

/// Consecutive rows of a product's output, and the matrix that gives them.
pub(crate) struct RowGroup<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
}

/// Many products in one fork. Row `i` of the output takes row `sources[i]` of `input`, or else row `i`.
/// No two groups share a row, and all take one form of input.
pub(crate) fn multiply<S: Simd>(
    s: S,
    pool: &mut Pool,
    groups: &[RowGroup],
    (input, sources): (&Grid, Option<&[usize]>),
    room: &mut Room,
    terms: Option<&Terms>,
    (epilogue, out): (Epilogue, &mut Grid),
) {
    let Some(Prepared { input, input_stride, strassen }) =
        room.prepare(s, pool, groups, (input, sources))
    else {
        return;
    };
    let (out, mut items) = (out.split(), 0);
    let mut products = Vec::with_capacity(groups.len());
    for &RowGroup { matrix, ref rows } in groups {
        let (first_row, rows) = (rows.start, rows.len());
        let block_rows =
            (ROW_BLOCK_BYTES / row_words(matrix) / size_of::<f32>()).max(MIN_BLOCK_ROWS);
        let blocks = match strassen {
            Some((shape, _)) => {
                shape.bytes().div_ceil(ROW_BLOCK_BYTES).min((rows / MIN_BLOCK_ROWS).max(1))
            }
            None => rows.div_ceil(block_rows),
        };
        let product = Product {
            s,
            matrix,
            input,
            input_stride,
            sources,
            terms,
            first_row,
            rows,
            tiles: rows.div_ceil(S::TILE_ROWS),
            blocks,
            strassen,
            first_item: items,
            epilogue,
            out,
        };
        items += product.blocks * product.runs();
        products.push(product);
    }
    // Neighbouring items have neighbouring weights, so each thread reads straight on.
    pool.run_in_order(items, |item, thread| {
        let product = &products[products.partition_point(|next| next.first_item <= item) - 1];
        product.run_item(item - product.first_item, thread);
    });
}

fn near<W, const P: usize>(weights: &[W]) -> Ahead<P> {
    let start = |p: usize| weights[p * weights.len() / P..].as_ptr().cast::<u8>();
    Ahead { streams: from_fn(|p| start(p).wrapping_add(LEAD_BYTES)), stride: size_of::<W>() }
}

struct Product<'a, S> {
    s: S,
    matrix: &'a Matrix,
    input: &'a [f32],
    input_stride: usize,
    sources: Option<&'a [usize]>,
    terms: Option<&'a Terms<'a>>,
    first_row: usize,
    rows: usize,
    /// The rows are spread evenly over the tiles, and those over the blocks.
    tiles: usize,
    blocks: usize,
    /// With this, the blocks are of its tiles.
    strassen: Option<(Shape, &'a Sums)>,
    /// An item is one block of rows times one run of panels.
    first_item: usize,
    epilogue: Epilogue,
    out: Split<'a, Lanes>,
}

impl<S: Simd> Product<'_, S> {
    fn run_panels(&self) -> usize {
        if self.rows == 1 { 4 } else { 2 }
    }

    fn runs(&self) -> usize {
        self.matrix.panels.div_ceil(self.run_panels())
    }

    fn run_item(&self, item: usize, thread: usize) {
        let (matrix, runs, width) = (self.matrix, self.runs(), self.run_panels());
        let (tiles, first) = (share(self.tiles, self.blocks, item / runs), item % runs * width);
        let panels = first..matrix.panels.min(first + width);
        if S::STRASSEN
            && let Some(strassen) = self.strassen
        {
            return self.run_strassen(strassen, item / runs, first, thread);
        }
        match matrix.format {
            Format::Float(DType::F32) => self.run::<Lanes>(panels, tiles),
            Format::Float(DType::Bf16) => self.run::<Bf16Lanes>(panels, tiles),
            Format::Float(DType::F16) => self.run::<F16Lanes>(panels, tiles),
            Format::Pairs if self.s.has_vnni() => self.run::<Pairs<true>>(panels, tiles),
            Format::Pairs => self.run::<Pairs<false>>(panels, tiles),
            Format::Nibbles => self.run::<Nibbles>(panels, tiles),
        }
    }

    /// The units of `W` in one panel.
    #[inline(always)]
    fn depth<W>(&self) -> usize {
        self.matrix.words.width() * size_of::<u32>() / size_of::<W>()
    }

    fn run<W: Chain>(&self, panels: Range<usize>, tiles: Range<usize>) {
        let (panel, depth) = (panels.start, self.depth::<W>());
        let all: &[W] = bytemuck::cast_slice(self.matrix.words.all());
        let weights = &all[panel * depth..panels.end * depth];
        // A few rows take several panels at a time, for enough chains and reads in flight.
        let unaided = Ahead::<0> { streams: [], stride: 0 };
        match (self.rows, panels.len()) {
            (1, 4) if S::WIDE => {
                self.tiles::<W, 1, 4, _>(0..1, panel, weights, near::<W, 4>(weights))
            }
            (1, 4) => self.tiles::<W, 1, 4, _>(0..1, panel, weights, unaided),
            (1, _) => self.tiles::<W, 1, 2, _>(0..1, panel, weights, unaided),
            _ if S::WIDE => self.run_tiles::<W, 2>(weights, panel, tiles),
            (2, _) => self.tiles::<W, 2, 2, _>(0..2, panel, weights, near::<W, 2>(weights)),
            (3, _) if W::HAS_SPARE_REGISTERS => {
                self.tiles::<W, 3, 2, _>(0..3, panel, weights, near::<W, 2>(weights))
            }
            (4, _) if W::HAS_SPARE_REGISTERS => self.one_tile::<W, 4>(weights, panel),
            (5, _) if W::HAS_SPARE_REGISTERS => self.one_tile::<W, 5>(weights, panel),
            _ => {
                for (panel, weights) in panels.zip(weights.chunks(depth)) {
                    self.run_tiles::<W, 1>(weights, panel, tiles.clone());
                }
            }
        }
    }

    /// Does two panels in turn, and fetches the next two side by side: one stream cannot fill the bus.
    fn one_tile<W: Chain, const R: usize>(&self, weights: &[W], panel: usize) {
        let (next, size) = (weights.as_ptr_range().end.cast::<u8>(), size_of_val(weights) / 2);
        for (half, weights) in weights.chunks(self.depth::<W>()).enumerate() {
            let streams = from_fn(|p| next.wrapping_add(p * size + half * size / 2));
            let ahead = Ahead::<2> { streams, stride: size_of::<W>() / 2 };
            self.tiles::<W, R, 1, _>(0..R, panel + half, weights, ahead);
        }
    }

    /// Each tile fetches a part of the next panels, so memory is never idle or rushed.
    fn run_tiles<W: Chain, const P: usize>(
        &self,
        weights: &[W],
        panel: usize,
        tiles: Range<usize>,
    ) {
        let (next, stride) =
            (weights.as_ptr_range().end.cast::<u8>(), size_of::<W>().div_ceil(tiles.len()));
        // The first tiles take a row more than the rest.
        let (height, taller) = (self.rows / self.tiles, self.rows % self.tiles);
        let first_row = |tile: usize| tile * height + tile.min(taller);
        let middle = taller.clamp(tiles.start, tiles.end);
        for (run, height) in [(tiles.start..middle, height + 1), (middle..tiles.end, height)] {
            let fetched = (run.start - tiles.start) * stride * self.depth::<W>();
            let streams = from_fn(|p| next.wrapping_add(p * size_of_val(weights) / P + fetched));
            let (rows, ahead) =
                (first_row(run.start)..first_row(run.end), Ahead::<P> { streams, stride });
            macro_rules! one_of {
                ($($rows:literal)*) => {
                    match height {
                        _ if rows.is_empty() => {}
                        $($rows if const { $rows <= S::TILE_ROWS } => {
                            self.tiles::<W, $rows, P, _>(rows, panel, weights, ahead)
                        })*
                        _ => unreachable!("the rows were split into tiles that fit"),
                    }
                };
            }
            one_of!(2 3 4 5 6 7 8 9 10 11 12);
        }
    }

    /// Does `rows`, `R` at a time, of the `P` panels that `weights` starts with.
    fn tiles<W: Chain, const R: usize, const P: usize, const STREAMS: usize>(
        &self,
        rows: Range<usize>,
        panel: usize,
        weights: &[W],
        ahead: Ahead<STREAMS>,
    ) {
        let (s, depth) = (self.s, self.depth::<W>());
        let scales = self.matrix.scales.get(panel..).unwrap_or_default();
        let source = |row: usize| self.sources.map_or(row, |sources| sources[row]);
        // The loop is inside the kernel, since a call for each tile would drain the pipeline.
        vectorized!(s, {
            let (panels, mut ahead) = (from_fn(|p| &weights[p * depth..][..depth]), ahead);
            for row in rows.step_by(R).map(|row| self.first_row + row) {
                let mut inputs = [&[][..]; R];
                for (r, input) in inputs.iter_mut().enumerate() {
                    *input = &self.input[source(row + r) * self.input_stride..];
                }
                // The results' lines were last used by another core, or long ago.
                for (r, p) in (0..R).flat_map(|r| (0..P).map(move |p| (r, p))) {
                    s.prefetch(self.out.address(row + r, self.column(panel + p)));
                }
                let sums = W::run::<S, R, P, STREAMS>(
                    s,
                    #[inline(always)]
                    || self.starts(row, panel),
                    inputs,
                    (panels, scales),
                    ahead,
                );
                #[expect(clippy::needless_range_loop, reason = "it is the inner index")]
                for p in 0..P {
                    self.finish::<R>(row, panel + p, from_fn(|r| sums[r][p]));
                }
                ahead.streams =
                    ahead.streams.map(|stream| stream.wrapping_add(depth * ahead.stride));
            }
        });
    }

    /// What the adapters add to a tile.
    #[inline(always)]
    fn starts<const R: usize, const P: usize>(&self, row: usize, panel: usize) -> [[S::V; P]; R] {
        let (s, mut sums) = (self.s, [[self.s.splat(0.0); P]; R]);
        if let Some(terms) = self.terms {
            let starts: [_; P] = from_fn(|p| terms.starts::<S, R>(s, row, panel + p));
            for (r, sums) in sums.iter_mut().enumerate() {
                for (sum, starts) in sums.iter_mut().zip(&starts) {
                    *sum = s.load(&starts[r]);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn column(&self, panel: usize) -> usize {
        if let Epilogue::Gate(_) = self.epilogue { panel / 2 } else { panel }
    }

    /// Writes one panel of `R` rows.
    #[inline(always)]
    fn finish<const R: usize>(&self, row: usize, panel: usize, mut sums: [S::V; R]) {
        let s = self.s;
        if let Some(bias) = self.matrix.bias.get(panel) {
            for sum in &mut sums {
                *sum = s.add(*sum, s.load(bias));
            }
        }
        // SAFETY: tasks own whole pairs of panels, and so the columns that those give.
        let outs = unsafe { self.out.column::<R>(row, self.column(panel)) };
        macro_rules! each {
            (|$out:ident, $sum:ident| $value:expr) => {
                for ($out, $sum) in outs.into_iter().zip(sums) {
                    *$out = s.lanes($value);
                }
            };
        }
        match self.epilogue {
            Epilogue::Store => each!(|out, sum| sum),
            Epilogue::Divide(divisor) => each!(|out, sum| s.div(sum, s.splat(divisor))),
            Epilogue::Add(scale) => {
                each!(|out, sum| s.add(s.load(out), s.mul(sum, s.splat(scale))))
            }
            Epilogue::Gate(_) if panel % 2 == 1 => each!(|out, sum| s.mul(s.load(out), sum)),
            Epilogue::Gate(Activation::Silu) => each!(|out, sum| silu(s, sum)),
            Epilogue::Gate(Activation::GeluTanh) => each!(|out, sum| gelu_tanh(s, sum)),
        }
    }
}
