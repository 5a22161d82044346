//! Attention in 16-bit integers.
//!
//! A score is a product as in integer.rs. The softmax's weights take in the values' scales, and are
//! rounded in segments at absolute positions, each with its own scale. A segment's sum is then exact in
//! any order, and segments are added in f32 in order. An unseen slot has a weight of zero, whatever it holds.

use std::array::from_fn;
use std::ops::Range;

use rollick_core::{BLOCK_SIZE, BlockId};

use super::{Attention, Query};
use crate::integer::{TINY, accumulate, quantize, round, row_words};
use crate::pool::share;
use crate::simd::math::{exp, max, sum_lanes};
use crate::simd::{Aligned, LANES, Lanes, Simd, Words, vectorized};
use crate::tile::Ahead;

/// Part of the numerics.
const SEGMENT_BLOCKS: usize = 8;
/// What a segment's weights add up to. With their rounding, each still fits in an i16.
const SEGMENT_MASS: f32 = 32_700.0;
/// Keeps the product of a small weight and a value's scale out of the subnormals.
const BOOST: f32 = 32_768.0;
const TILE_ROWS: usize = 6;
/// The words of one block's weights.
const PAIRS: usize = BLOCK_SIZE / 2;
/// How many blocks ahead of the arithmetic KV is fetched.
const LEAD_BLOCKS: usize = 4;
const UNAIDED: Ahead<0> = Ahead { streams: [], stride: 0 };

/// Fetches these a vector at each step of a product. In one burst, the fetches would stall the arithmetic.
#[inline(always)]
fn along<const P: usize>(vectors: [&[Lanes]; P]) -> Ahead<P> {
    Ahead { streams: vectors.map(|vectors| vectors.as_ptr().cast()), stride: size_of::<Lanes>() }
}

/// Blocks of one segment that neighbouring queries all have.
struct Piece {
    queries: Range<usize>,
    blocks: Range<usize>,
}

/// A row is one head of one query.
#[derive(Default)]
pub(super) struct Scratch {
    pieces: Vec<Piece>,
    /// The blocks of the pieces, in order.
    order: Vec<BlockId>,
    heads: Vec<f32>,
    /// By row and block. Rounded weights then take the first half of each vector.
    scores: Vec<Aligned>,
    /// By row and segment.
    scales: Vec<f32>,
    totals: Vec<f32>,
    /// By row and panel: the sums of one segment, and of all so far.
    sums: Vec<Aligned>,
    outputs: Vec<Aligned>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

fn segment(index: usize) -> Range<usize> {
    index * SEGMENT_BLOCKS..(index + 1) * SEGMENT_BLOCKS
}

fn segments(blocks: &Range<usize>) -> Range<usize> {
    blocks.start / SEGMENT_BLOCKS..blocks.end.div_ceil(SEGMENT_BLOCKS)
}

/// Covers what each query sees with as few pieces as is easy.
fn plan(queries: &[Query], all: &Range<usize>, Scratch { pieces, order, .. }: &mut Scratch) {
    pieces.clear();
    for segment in segments(all).map(segment) {
        let seen = |query: &Query| overlap(&query.visible_blocks(), &segment);
        let first_id = |query: &Query| seen(query).next().map(|block| query.blocks[block]);
        let mut first = 0;
        for run in queries.chunk_by(|a, b| first_id(a) == first_id(b)) {
            let is_shared = |&block: &usize| {
                run.iter().all(|query| {
                    block < seen(query).end && query.blocks[block] == run[0].blocks[block]
                })
            };
            let start = seen(&run[0]).start;
            let end = start + seen(&run[0]).take_while(is_shared).count();
            if start < end {
                pieces.push(Piece { queries: first..first + run.len(), blocks: start..end });
                let rest =
                    |(own, query)| Piece { queries: own..own + 1, blocks: end..seen(query).end };
                pieces
                    .extend((first..).zip(run).map(rest).filter(|piece| !piece.blocks.is_empty()));
            }
            first += run.len();
        }
    }
    order.clear();
    order.extend(
        pieces.iter().flat_map(|piece| &queries[piece.queries.start].blocks[piece.blocks.clone()]),
    );
}

/// Calls `$method::<VNNI, R, P>` for tiles that cover `$rows`, with each tile's first row and number.
macro_rules! each_tile {
    ($rows:expr, $self:ident.$method:ident($($arg:expr),*)) => {{
        let rows: Range<usize> = $rows;
        let tiles = rows.len().div_ceil(TILE_ROWS);
        for tile in 0..tiles {
            let own = share(rows.len(), tiles, tile);
            let at = (rows.start + own.start, tile == 0);
            match own.len() {
                1 => $self.$method::<VNNI, 1, 2>(at, $($arg),*),
                2 => $self.$method::<VNNI, 2, 2>(at, $($arg),*),
                3 => $self.$method::<VNNI, 3, 2>(at, $($arg),*),
                4 if S::WIDE => $self.$method::<VNNI, 4, 2>(at, $($arg),*),
                5 if S::WIDE => $self.$method::<VNNI, 5, 2>(at, $($arg),*),
                _ if S::WIDE => $self.$method::<VNNI, 6, 2>(at, $($arg),*),
                4 => $self.$method::<VNNI, 4, 1>(at, $($arg),*),
                5 => $self.$method::<VNNI, 5, 1>(at, $($arg),*),
                _ => $self.$method::<VNNI, 6, 1>(at, $($arg),*),
            }
        }
    }};
}

/// A piece's blocks.
#[derive(Clone, Copy)]
struct Walk<'a> {
    /// The first one's place in a block table, and in `order`.
    first: usize,
    place: usize,
    len: usize,
    order: &'a [BlockId],
    /// The blocks in a row of scores.
    width: usize,
}

impl<S: Simd> Attention<'_, S> {
    pub(super) fn run_integers<const VNNI: bool>(
        &self,
        queries: &mut [Query],
        scratch: &mut Scratch,
    ) {
        let all = queries.iter().map(Query::visible_blocks);
        let all = all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).expect("a query");
        plan(queries, &all, scratch);
        // A few heads at a time, which bounds the scores.
        let group = queries[0].heads.len() / self.head_dim;
        let runs = group.div_ceil(TILE_ROWS);
        for run in 0..runs {
            self.integer_heads::<VNNI>(share(group, runs, run), &all, queries, scratch);
        }
    }

    fn integer_heads<const VNNI: bool>(
        &self,
        own: Range<usize>,
        all: &Range<usize>,
        queries: &mut [Query],
        Scratch { pieces, order, heads, scores, scales, totals, sums, outputs }: &mut Scratch,
    ) {
        let (s, head_dim, each) = (self.s, self.head_dim, own.len());
        let (rows, words, panels) =
            (queries.len() * each, row_words(head_dim), head_dim.div_ceil(LANES));
        // Odd, so that the rows of scores fall into different cache sets.
        let (width, segment_count) = (all.end | 1, segments(all).end);
        let head = |row: usize| {
            (own.start + row % each) * head_dim..(own.start + row % each + 1) * head_dim
        };
        let rows_of = |piece: &Piece| piece.queries.start * each..piece.queries.end * each;
        let mut place = 0;
        let walks = pieces.iter().map(move |piece| {
            let walk = Walk {
                first: piece.blocks.start,
                place,
                len: piece.blocks.len(),
                order: &[],
                width,
            };
            place += walk.len;
            (piece, walk)
        });
        let walks = walks.map(|(piece, walk)| (piece, Walk { order, ..walk }));
        heads.resize(rows * words, 0.0);
        scores.resize(scores.len().max(rows * width), Aligned::default());
        scales.resize(rows * segment_count, 0.0);
        totals.clear();
        for buffer in [&mut *sums, &mut *outputs] {
            buffer.clear();
            buffer.resize(rows * panels, Aligned::default());
        }
        let scores: &mut [Lanes] = bytemuck::cast_slice_mut(scores);
        let (sums, outputs): (&mut [Words], &mut [Lanes]) =
            (bytemuck::cast_slice_mut(sums), bytemuck::cast_slice_mut(outputs));

        vectorized!(s, {
            (0..LEAD_BLOCKS).for_each(|place| self.fetch(self.upcoming(order, place)));
            for (row, out) in heads.chunks_mut(words).enumerate() {
                quantize(s, &queries[row / each].heads[head(row)], out);
            }
        });
        for (piece, walk) in walks.clone() {
            each_tile!(rows_of(piece), self.integer_scores(walk, heads, scores));
        }
        for (row, (scores, scales)) in
            scores.chunks_mut(width).zip(scales.chunks_mut(segment_count)).enumerate()
        {
            let scale = self.scale * heads[(row + 1) * words - 1];
            totals.push(vectorized!(
                s,
                self.integer_weights(&queries[row / each], scale, scores, scales)
            ));
        }
        let mut walks = walks.peekable();
        for index in segments(all) {
            while let Some((piece, walk)) =
                walks.next_if(|(_, walk)| segment(index).contains(&walk.first))
            {
                each_tile!(rows_of(piece), self.integer_mix(walk, scores, sums));
            }
            vectorized!(s, {
                let both = sums.chunks_mut(panels).zip(outputs.chunks_mut(panels)).enumerate();
                for (row, (sums, outputs)) in both {
                    if segments(&queries[row / each].visible_blocks()).contains(&index) {
                        let scale = s.splat(scales[row * segment_count + index]);
                        for (sum, output) in sums.iter_mut().zip(outputs) {
                            let sum = s.to_floats(s.load_words(&std::mem::take(sum)));
                            *output = s.lanes(s.mul_add(sum, scale, s.load(output)));
                        }
                    }
                }
            });
        }
        vectorized!(s, {
            for (row, outputs) in outputs.chunks(panels).enumerate() {
                let (out, scale) =
                    (&mut queries[row / each].out[head(row)], (totals[row] * BOOST).recip());
                out.iter_mut()
                    .zip(outputs.as_flattened())
                    .for_each(|(out, sum)| *out = sum * scale);
            }
        });
    }

    /// The keys at that place in `order`. Past its end come the values, and then the last of those.
    #[inline(always)]
    fn upcoming(&self, order: &[BlockId], place: usize) -> &[Lanes] {
        match order.get(place) {
            Some(&block) => self.cache.keys(block),
            None => self.cache.values(order[(place - order.len()).min(order.len() - 1)]),
        }
    }

    #[inline(always)]
    fn fetch(&self, vectors: &[Lanes]) {
        for vector in vectors {
            self.s.prefetch(vector.as_ptr().cast());
        }
    }

    /// Scores `R` rows against a piece's blocks, `P` at a time. The piece's first tile fetches ahead.
    fn integer_scores<const VNNI: bool, const R: usize, const P: usize>(
        &self,
        (row, fetches): (usize, bool),
        Walk { first, place, len, order, width }: Walk,
        heads: &[f32],
        scores: &mut [Lanes],
    ) {
        let (s, words) = (self.s, row_words(self.head_dim));
        let heads: [_; R] = from_fn(|r| &heads[(row + r) * words..][..words - 1]);
        let scores = &mut scores[row * width + first..];
        vectorized!(s, {
            for start in (0..len).step_by(P) {
                // An odd block out is done twice.
                let blocks: [_; P] = from_fn(|p| (start + p).min(len - 1));
                let keys = blocks.map(|block| self.cache.keys(order[place + block]));
                let mut sums = [[s.load_words(&[0; LANES]); P]; R];
                let panels = keys.map(|keys| bytemuck::cast_slice(&keys[..words - 1]));
                if fetches {
                    let next =
                        blocks.map(|block| self.upcoming(order, place + block + LEAD_BLOCKS));
                    next.iter().for_each(|next| self.fetch(&next[next.len().min(words - 1)..]));
                    accumulate::<S, VNNI, R, P, P>(s, &mut sums, heads, panels, along(next));
                } else {
                    accumulate::<S, VNNI, R, P, 0>(s, &mut sums, heads, panels, UNAIDED);
                }
                for p in 0..P {
                    let scales = s.load(&keys[p][words - 1]);
                    for r in 0..R {
                        scores[r * width + blocks[p]] =
                            s.lanes(s.mul(s.to_floats(sums[r][p]), scales));
                    }
                }
            }
        });
    }

    /// Turns one row's scores into rounded weights, gives each segment its scale, and returns the
    /// softmax's denominator.
    #[inline(always)]
    fn integer_weights(
        &self,
        query: &Query,
        scale: f32,
        scores: &mut [Lanes],
        scales: &mut [f32],
    ) -> f32 {
        let (s, blocks) = (self.s, query.visible_blocks());
        // Overwritten, not multiplied away: an unseen slot may hold anything, NaN included.
        let mask = |scores: &mut [Lanes], with: f32| {
            let floats = scores.as_flattened_mut();
            floats[blocks.start * BLOCK_SIZE..query.visible.start].fill(with);
            floats[query.visible.end..blocks.end * BLOCK_SIZE].fill(with);
        };
        mask(scores, f32::NEG_INFINITY);
        let (best, mut total) = (s.splat(max(s, &scores[blocks.clone()])), s.splat(0.0));
        for (score, &block) in scores[blocks.clone()].iter_mut().zip(&query.blocks[blocks.clone()])
        {
            let weight = exp(s, s.mul(s.sub(s.load(score), best), s.splat(scale)));
            let value_scales = self.cache.keys(block).last().expect("a tile has scales");
            total = s.add(total, weight);
            *score = s.lanes(s.mul(weight, s.mul(s.load(value_scales), s.splat(BOOST))));
        }
        mask(scores, 0.0);
        for index in segments(&blocks) {
            let weights = &mut scores[overlap(&blocks, &segment(index))];
            let mut mass = s.splat(0.0);
            for weight in weights.iter() {
                mass = s.add(mass, s.load(weight));
            }
            let mass = sum_lanes(s.lanes(mass)) + TINY;
            let factor = SEGMENT_MASS / mass;
            for weight in weights {
                let rounded: [f32; PAIRS] = bytemuck::cast(weight.map(|x| round(x * factor)));
                weight[..PAIRS].copy_from_slice(&rounded);
            }
            scales[index] = mass / SEGMENT_MASS;
        }
        sum_lanes(s.lanes(total))
    }

    /// Adds a piece's weighted values to the sums of `R` rows, `P` panels at a time.
    fn integer_mix<const VNNI: bool, const R: usize, const P: usize>(
        &self,
        (row, fetches): (usize, bool),
        Walk { first, place, len, order, width }: Walk,
        weights: &[Lanes],
        stored: &mut [Words],
    ) {
        let (s, panels) = (self.s, self.head_dim.div_ceil(LANES));
        let weights: [_; R] = from_fn(|r| &weights[(row + r) * width + first..][..len]);
        let stored = &mut stored[row * panels..][..R * panels];
        vectorized!(s, {
            let mut values = [&[][..]; SEGMENT_BLOCKS];
            for (values, &block) in values.iter_mut().zip(&order[place..place + len]) {
                *values = bytemuck::cast_slice::<_, Words>(self.cache.values(block))
                    .as_chunks::<PAIRS>()
                    .0;
            }
            for start in (0..panels).step_by(P) {
                // An odd panel out is done twice.
                let own: [_; P] = from_fn(|p| (start + p).min(panels - 1));
                let mut sums = [[s.load_words(&[0; LANES]); P]; R];
                for r in 0..R {
                    for p in 0..P {
                        sums[r][p] = s.load_words(&stored[r * panels + own[p]]);
                    }
                }
                for (block, values) in values[..len].iter().enumerate() {
                    let (rows, values) =
                        (from_fn(|r| &weights[r][block][..]), own.map(|panel| &values[panel][..]));
                    if fetches {
                        let next = self.upcoming(order, order.len() + place + block + LEAD_BLOCKS);
                        let next = own.map(|panel| &next[panel * PAIRS..]);
                        accumulate::<S, VNNI, R, P, P>(s, &mut sums, rows, values, along(next));
                    } else {
                        accumulate::<S, VNNI, R, P, 0>(s, &mut sums, rows, values, UNAIDED);
                    }
                }
                for r in 0..R {
                    for p in 0..P {
                        stored[r * panels + own[p]] = s.words(sums[r][p]);
                    }
                }
            }
        });
    }
}
