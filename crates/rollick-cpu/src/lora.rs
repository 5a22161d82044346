//! What an adapter adds to a product: `B (A x)`, in f32.
//!
//! `A x` is a small product of its own. Its product with B then starts each output's chain, which goes
//! on with the base's weights. A row without an adapter starts from zero, as it does in any batch.

use std::any::Any;
use std::array::from_fn;
use std::ops::Range;

use rollick_model::{Decoder, LowRank, LowRanks};

use crate::memory::{Grid, Split};
use crate::pool::{Pool, share};
use crate::simd::{Aligned, LANES, Lanes, Simd, vectorized};
use crate::tile::{Ahead, accumulate};

const REDUCED_ROWS: usize = 6;
const LEAD_BYTES: usize = 2048;

pub(crate) type Adapter = Decoder<Option<Factors>, ()>;

/// A [`LowRank`] in panels.
pub(crate) struct Factors {
    inputs: usize,
    /// Panels of sixteen reduced values.
    a: Vec<Aligned>,
    b: Vec<Aligned>,
    /// For each panel of outputs, the first reduced value that it takes, and its part of `b`.
    panels: Vec<(usize, Range<usize>)>,
}

/// An adapter in the form that the CPU's executor takes.
pub fn pack_adapter(adapter: &LowRanks) -> Box<dyn Any + Send + Sync> {
    let packed: Adapter = adapter.map(|term| term.as_ref().map(Factors::new), |_| ());
    Box::new(packed)
}

impl Factors {
    fn new(term: &LowRank) -> Self {
        let column = |rows: &[&[f32]], input: usize| {
            Aligned(from_fn(|lane| rows.get(lane).map_or(0.0, |row| row[input])))
        };
        let runs = term.reducers.chunks(LANES);
        let a =
            runs.flat_map(|rows| (0..term.inputs).map(move |input| column(rows, input))).collect();
        let (mut b, mut panels) = (Vec::new(), Vec::new());
        for outputs in term.outputs(LANES).chunks(LANES) {
            // Where a panel spans two matrices, each lane has zeros for the other's values.
            let spans = || outputs.iter().flatten().map(|(first, row)| *first..first + row.len());
            let first = spans().map(|span| span.start).min().unwrap_or(0);
            let weight = |value: usize, lane: usize| {
                let (first, row) = (*outputs.get(lane)?)?;
                row.get(value.checked_sub(first)?).copied()
            };
            let (values, start) = (first..spans().map(|span| span.end).max().unwrap_or(0), b.len());
            b.extend(
                values.map(|value| Aligned(from_fn(|lane| weight(value, lane).unwrap_or(0.0)))),
            );
            panels.push((first, start..b.len()));
        }
        Self { inputs: term.inputs, a, b, panels }
    }

    fn a(&self) -> impl ExactSizeIterator<Item = &[Lanes]> {
        bytemuck::cast_slice(&self.a).chunks_exact(self.inputs)
    }
}

fn same(a: Option<&Factors>, b: Option<&Factors>) -> bool {
    a.map(std::ptr::from_ref) == b.map(std::ptr::from_ref)
}

#[inline(always)]
fn ahead(weights: &[Lanes]) -> Ahead<1> {
    let start = weights.as_ptr().cast::<u8>();
    Ahead { streams: [start.wrapping_add(LEAD_BYTES)], stride: size_of::<Lanes>() }
}

/// The adapters' part in one product.
pub(crate) struct Terms<'a> {
    /// For each row of the output.
    factors: Vec<Option<&'a Factors>>,
    /// Each row's `A x`, `width` vectors at a time.
    reduced: Vec<Aligned>,
    width: usize,
}

impl<'a> Terms<'a> {
    /// `None` if no row has factors. The input is as for the product.
    pub fn reduce<S: Simd>(
        s: S,
        pool: &mut Pool,
        factors: Vec<Option<&'a Factors>>,
        (input, sources): (&Grid, Option<&[usize]>),
    ) -> Option<Self> {
        let (mut tiles, mut start) = (Vec::new(), 0);
        for run in factors.chunk_by(|&a, &b| same(a, b)) {
            let count = run.len().div_ceil(REDUCED_ROWS);
            for rows in (0..count).map(|tile| share(run.len(), count, tile)) {
                tiles.extend(run[0].map(|factors| (factors, start + rows.start, rows.len())));
            }
            start += run.len();
        }
        let width = tiles.iter().map(|(factors, ..)| factors.a().len()).max()?;
        let mut reduced = vec![Aligned::default(); factors.len() * width];
        let out = Split::rows_of(&mut reduced, width);
        let input = |row: usize| input.row(sources.map_or(row, |rows| rows[row])).as_flattened();
        pool.run_in_order(tiles.len(), |tile, _| {
            let (factors, row, height) = tiles[tile];
            macro_rules! one_of {
                ($($rows:literal)*) => {
                    match height {
                        $($rows => reduce::<S, $rows>(s, factors, from_fn(|r| input(row + r)), (out, row)),)*
                        _ => unreachable!("the rows were split into tiles that fit"),
                    }
                };
            }
            one_of!(1 2 3 4 5 6);
        });
        Some(Self { factors, reduced, width })
    }

    /// Where the chains of one panel of `R` rows start.
    #[inline(never)]
    pub fn starts<S: Simd, const R: usize>(&self, s: S, row: usize, panel: usize) -> [Lanes; R] {
        let factors = &self.factors[row..row + R];
        if factors.iter().all(|&other| same(factors[0], other)) {
            return vectorized!(s, self.expand(s, row, panel));
        }
        from_fn(|r| self.starts::<S, 1>(s, row + r, panel)[0])
    }

    /// The rows have the same factors.
    #[inline(always)]
    fn expand<S: Simd, const R: usize>(&self, s: S, row: usize, panel: usize) -> [Lanes; R] {
        let mut sums = [[s.splat(0.0)]; R];
        if let Some(factors) = self.factors[row]
            && let Some((first, weights)) = factors.panels.get(panel)
        {
            let reduced: &[f32] = bytemuck::cast_slice(&self.reduced);
            let inputs = from_fn(|r| &reduced[(row + r) * self.width * LANES + first..]);
            let weights: &[Lanes] = bytemuck::cast_slice(&factors.b[weights.clone()]);
            accumulate(s, &mut sums, inputs, [weights], ahead(weights));
        }
        let mut starts = [[0.0; LANES]; R];
        for (start, [sum]) in starts.iter_mut().zip(sums) {
            *start = s.lanes(sum);
        }
        starts
    }
}

fn reduce<S: Simd, const R: usize>(
    s: S,
    factors: &Factors,
    inputs: [&[f32]; R],
    (out, row): (Split<Aligned>, usize),
) {
    vectorized!(s, {
        for (panel, weights) in factors.a().enumerate() {
            let mut sums = [[s.splat(0.0)]; R];
            accumulate(s, &mut sums, inputs, [weights], ahead(weights));
            // SAFETY: each task has its own rows.
            for (out, [sum]) in unsafe { out.column::<R>(row, panel) }.into_iter().zip(sums) {
                *out = Aligned(s.lanes(sum));
            }
        }
    });
}
