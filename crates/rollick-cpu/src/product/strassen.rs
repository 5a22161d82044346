//! Products of many rows of integers, with seven eighths of the multiplications.
//!
//! This is one level of Strassen's method. Two neighbouring rows and two neighbouring panels are each
//! cut in the middle, which gives four quarters of inputs and four of weights. Seven products of sums of
//! quarters then add up to the four results. Integers are exact, so those have the bits of integer.rs.
//!
//! A sum of two quarters may not fit in an i16. Inputs saturate, and what is left over is multiplied
//! apart. Weights do that so rarely that their panels take the plain product.

use std::array::from_fn;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use bytemuck::{cast, cast_slice, cast_slice_mut};

use crate::memory::Split;
use crate::pool::share;
use crate::simd::{Aligned, LANES, RUN, RUN_FETCHES, Run, RunWeights, Simd, Words, vectorized};

const TERMS: usize = 7;
/// The pairs of rows in a tile.
const TILE_PAIRS: usize = 6;

/// `(a, sign, b)` is quarter `a` plus `sign` times quarter `b`. Quarters 0 and 1 are the halves of the
/// first row or panel, and 2 and 3 those of the second.
type Sum = (usize, i16, usize);
const INPUTS: [Sum; TERMS] =
    [(2, 1, 3), (0, 1, 1), (0, 1, 3), (0, 0, 0), (3, 0, 0), (2, -1, 0), (1, -1, 3)];
const WEIGHTS: [Sum; TERMS] =
    [(0, 0, 0), (3, 0, 0), (0, 1, 3), (2, -1, 3), (1, -1, 0), (0, 1, 2), (1, 1, 3)];

/// One product for each term.
pub(crate) type Products = [Words; TERMS];

/// The dot products of the first or second row of a pair with both panels.
#[inline(always)]
pub(crate) fn combine(products: &Products, is_second: bool) -> [Words; 2] {
    let mut sums = [[0; LANES]; 2];
    for lane in 0..LANES {
        let [a, b, c, d, e, f, g] = from_fn(|term| std::num::Wrapping(products[term][lane]));
        let [left, right] = if is_second { [a + e, c - a + d + f] } else { [c + e - b + g, d + b] };
        (sums[0][lane], sums[1][lane]) = (left.0, right.0);
    }
    sums
}

/// Whether rows of this length can be cut into halves of whole runs.
pub(crate) fn can_halve(inputs: usize) -> bool {
    inputs.is_multiple_of(4 * RUN)
}

/// Whether every sum of the quarters of two panels fits.
#[inline(always)]
pub(crate) fn sums_fit(panels: &[Words]) -> bool {
    let (values, mut lost): (&[i16], _) = (cast_slice(panels), 0);
    let quarter = |index| &values[share(values.len(), 4, index)];
    for (a, sign, b) in WEIGHTS {
        for (&a, &b) in quarter(a).iter().zip(quarter(b)) {
            lost |= a.saturating_add(b.wrapping_mul(sign)) ^ a.wrapping_add(b.wrapping_mul(sign));
        }
    }
    lost == 0
}

/// What saturation took from one word of a sum of inputs.
struct Excess {
    pair: usize,
    place: usize,
    word: i32,
}

/// How the pairs of rows are spread over tiles.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pairs: usize,
    pub tiles: usize,
    /// The first `taller` tiles take a pair more than this.
    height: usize,
    taller: usize,
    /// The runs in half of a row.
    runs: usize,
}

impl Shape {
    pub fn new(rows: usize, inputs: usize) -> Self {
        let pairs = rows.div_ceil(2);
        let tiles = pairs.div_ceil(TILE_PAIRS);
        Self {
            pairs,
            tiles,
            height: pairs / tiles,
            taller: pairs % tiles,
            runs: inputs / (4 * RUN),
        }
    }

    /// The size of the sums of all inputs.
    pub fn bytes(&self) -> usize {
        TERMS * self.pairs * self.runs * size_of::<Run>()
    }

    #[inline(always)]
    pub fn pairs_of(&self, tiles: Range<usize>) -> Range<usize> {
        let start = |tile: usize| tile * self.height + tile.min(self.taller);
        start(tiles.start)..start(tiles.end)
    }
}

/// One thread's working memory.
#[derive(Default)]
#[repr(align(128))]
struct Scratch {
    /// The sum of weights of the current term.
    weights: Vec<Aligned>,
    products: Vec<Aligned>,
}

/// The sums of a product's inputs.
#[derive(Default)]
pub(crate) struct Sums {
    /// By term, tile, run and pair.
    runs: Vec<Aligned>,
    /// By tile and term.
    excess: Vec<OnceLock<[Vec<Excess>; TERMS]>>,
    scratch: Vec<Mutex<Scratch>>,
}

/// Lends [`Sums`] to the tasks that fill it.
pub(crate) struct Writer<'a> {
    shape: Shape,
    runs: Split<'a, Run>,
    excess: &'a [OnceLock<[Vec<Excess>; TERMS]>],
}

impl Writer<'_> {
    /// Forms the sums of one tile from the words of its rows.
    ///
    /// # Safety
    /// No other task writes this tile.
    #[inline(always)]
    pub unsafe fn write<'r>(&self, tile: usize, row: impl Fn(usize) -> &'r [f32]) {
        let (pairs, runs) = (self.shape.pairs_of(tile..tile + 1), self.shape.runs);
        let mut excess: [Vec<_>; TERMS] = Default::default();
        for (term, (a, sign, b)) in INPUTS.into_iter().enumerate() {
            // SAFETY: the caller has the tile alone.
            let out = unsafe { self.runs.part(term, pairs.start * runs, pairs.len() * runs) };
            for pair in pairs.clone() {
                let quarter = |index: usize| -> &[[i16; 2 * RUN]] {
                    cast_slice(&row(2 * pair + index / 2)[index % 2 * runs * RUN..][..runs * RUN])
                };
                let (a, b, mut lost) = (quarter(a), quarter(b), [0; 2 * RUN]);
                for (run, (a, b)) in a.iter().zip(b).enumerate() {
                    let mut sum = [0; 2 * RUN];
                    for i in 0..2 * RUN {
                        sum[i] = a[i].saturating_add(b[i].wrapping_mul(sign));
                        lost[i] |= sum[i] ^ a[i].wrapping_add(b[i].wrapping_mul(sign));
                    }
                    out[run * pairs.len() + pair - pairs.start] = cast(sum);
                }
                if lost != [0; 2 * RUN] {
                    list_excess(pair, (a, sign, b), &mut excess[term]);
                }
            }
        }
        assert!(self.excess[tile].set(excess).is_ok(), "a tile is written once");
    }
}

/// No value is -32,768, so what is left of a sum fits in an i16 too.
#[inline(always)]
fn list_excess(
    pair: usize,
    (a, sign, b): (&[[i16; 2 * RUN]], i16, &[[i16; 2 * RUN]]),
    excess: &mut Vec<Excess>,
) {
    for (run, (a, b)) in a.iter().zip(b).enumerate() {
        let mut left = [0; 2 * RUN];
        for i in 0..2 * RUN {
            let b = b[i].wrapping_mul(sign);
            left[i] = a[i].wrapping_add(b).wrapping_sub(a[i].saturating_add(b));
        }
        if left != [0; 2 * RUN] {
            let words = (run * RUN..).zip(cast::<_, Run>(left)).filter(|(_, word)| *word != 0);
            excess.extend(words.map(|(place, word)| Excess { pair, place, word }));
        }
    }
}

impl Sums {
    pub fn writer(&mut self, shape: Shape, threads: usize) -> Writer<'_> {
        let len = shape.bytes().div_ceil(size_of::<Aligned>());
        self.runs.resize(self.runs.len().max(len), Aligned::default());
        self.excess.clear();
        self.excess.resize_with(shape.tiles, OnceLock::new);
        self.scratch.resize_with(threads, Mutex::default);
        let runs = Split::rows_of(cast_slice_mut(&mut self.runs), shape.pairs * shape.runs);
        Writer { shape, runs, excess: &self.excess }
    }

    /// Multiplies some tiles with two panels whose sums fit, and fetches the two after them. `finish`
    /// gets the products of each pair. `soon` hears of each tile's pairs a little before that.
    pub fn multiply<S: Simd>(
        &self,
        (s, thread): (S, usize),
        (shape, tiles): (Shape, Range<usize>),
        panels: &[Words],
        soon: impl Fn(Range<usize>),
        finish: impl FnOnce(&[Products]),
    ) {
        let (pairs, runs) = (shape.pairs_of(tiles.clone()), shape.runs);
        let Scratch { weights, products } =
            &mut *self.scratch[thread].lock().expect("no task panicked");
        weights.resize(weights.len().max(runs * RUN), Aligned::default());
        products.resize(products.len().max(pairs.len() * TERMS), Aligned::default());
        let summed: &mut [[Words; RUN]] = cast_slice_mut(&mut weights[..runs * RUN]);
        let products: &mut [Products] = cast_slice_mut(&mut products[..pairs.len() * TERMS]);
        let quarter = |index: usize| &panels.as_chunks().0[index * runs..][..runs];
        let stride = size_of_val(panels).div_ceil(RUN_FETCHES * TERMS * tiles.len() * runs);
        let mut next = panels.as_ptr_range().end.cast::<u8>();
        vectorized!(s, {
            for (term, (a, sign, b)) in WEIGHTS.into_iter().enumerate() {
                let (first, second) = (quarter(a), quarter(b));
                let mut inputs =
                    &cast_slice(&self.runs)[(term * shape.pairs + pairs.start) * runs..];
                for tile in tiles.clone() {
                    let own = shape.pairs_of(tile..tile + 1);
                    if term == TERMS - 1 {
                        soon(own.clone());
                    }
                    let job = Tile {
                        s,
                        inputs: inputs.split_off(..own.len() * runs).expect("it was written"),
                        ahead: (next, stride),
                        out: &mut products[own.start - pairs.start..own.end - pairs.start],
                        term,
                    };
                    // The first tile forms the sum of weights as it goes, and leaves it for the others.
                    match (sign, tile == tiles.start) {
                        (1, true) => job.run::<1>(RunWeights { first, second, summed }),
                        (-1, true) => job.run::<-1>(RunWeights { first, second, summed }),
                        _ => {
                            let first = if sign == 0 { first } else { &*summed };
                            job.run::<0>(RunWeights { first, second: &[], summed: &mut [] })
                        }
                    }
                    next = next.wrapping_add(RUN_FETCHES * runs * stride);
                }
                let weights = if sign == 0 { first } else { &*summed }.as_flattened();
                for excess in self.excess[tiles.clone()].iter().filter_map(OnceLock::get) {
                    for &Excess { pair, place, word } in &excess[term] {
                        let sum = &mut products[pair - pairs.start][term];
                        *sum =
                            s.words(s.dot_pairs::<false>(s.load_words(sum), word, &weights[place]));
                    }
                }
            }
        });
        finish(products);
    }
}

/// One term of one tile.
struct Tile<'a, S> {
    s: S,
    inputs: &'a [Run],
    ahead: (*const u8, usize),
    out: &'a mut [Products],
    term: usize,
}

impl<S: Simd> Tile<'_, S> {
    #[inline(always)]
    fn run<const SIGN: i16>(self, weights: RunWeights) {
        match self.out.len() {
            4 => self.rows::<4, SIGN>(weights),
            5 => self.rows::<5, SIGN>(weights),
            6 => self.rows::<6, SIGN>(weights),
            _ => unreachable!("there are enough rows for tiles of these heights"),
        }
    }

    #[inline(always)]
    fn rows<const R: usize, const SIGN: i16>(self, weights: RunWeights) {
        let Self { s, inputs, ahead, out, term } = self;
        let sums = s.dot_runs::<R, SIGN>(inputs.as_chunks().0, weights, ahead);
        for (out, sums) in out.iter_mut().zip(sums) {
            out[term] = s.words(sums);
        }
    }
}
