//! Causal attention over paged KV, the same for prefill and decode.
//!
//! A score is one chain along the head, and an output one chain along the positions. Neighbouring
//! rows, which are tokens of one prompt or samples of one, walk their blocks in step, so that
//! blocks they share are read from memory once.

use std::array::from_fn;
use std::ops::Range;

use rollick_core::{BLOCK_SIZE, BlockId};

use crate::kv::HeadCache;
use crate::pool::share;
use crate::simd::math::{exp, max, sum_lanes};
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::tile::{Ahead, accumulate};

/// The most rows that walk together.
pub(crate) const ROWS_TOGETHER: usize = 8;
/// The most heads whose sums fit in the registers beside two panels.
const TILE_HEADS: usize = 3;
/// Blocks that all the rows use before any moves on. Their keys, or values, fit in L1.
const STRIDE_BLOCKS: usize = 4;

/// One token's query heads that share a KV head.
pub(crate) struct Query<'a> {
    pub heads: &'a [f32],
    pub out: &'a mut [f32],
    pub blocks: &'a [BlockId],
    /// The positions that it sees.
    pub visible: Range<usize>,
}

impl Query<'_> {
    #[inline(always)]
    fn visible_blocks(&self) -> Range<usize> {
        self.visible.start / BLOCK_SIZE..self.visible.end.div_ceil(BLOCK_SIZE)
    }

    #[inline(always)]
    fn blocks_in_stride(&self, start: usize) -> Range<usize> {
        let visible = self.visible_blocks();
        visible.start.max(start)..visible.end.min(start + STRIDE_BLOCKS)
    }

    /// The block to prefetch: that at `index`, or the last one.
    #[inline(always)]
    fn block_near(&self, index: usize) -> BlockId {
        self.blocks[index.min(self.visible_blocks().end - 1)]
    }
}

/// One thread's working memory. It grows to the longest context seen.
#[derive(Default)]
pub(crate) struct Scratch {
    vectors: Vec<Lanes>,
}

pub(crate) struct Attention<'a, S> {
    pub s: S,
    pub cache: HeadCache<'a>,
    pub head_dim: usize,
}

impl<S: Simd> Attention<'_, S> {
    pub fn run(&self, queries: &mut [Query], scratch: &mut Scratch) {
        let group = queries[0].heads.len() / self.head_dim;
        let tiles = group.div_ceil(TILE_HEADS);
        for heads in (0..tiles).map(|tile| share(group, tiles, tile)) {
            match heads.len() {
                1 => self.heads::<1>(heads.start, queries, scratch),
                2 => self.heads::<2>(heads.start, queries, scratch),
                _ => self.heads::<TILE_HEADS>(heads.start, queries, scratch),
            }
        }
    }

    fn heads<const R: usize>(&self, first: usize, queries: &mut [Query], scratch: &mut Scratch) {
        let (s, head_dim) = (self.s, self.head_dim);
        let (start, end) = queries
            .iter()
            .map(Query::visible_blocks)
            .fold((usize::MAX, 0), |all, own| (all.0.min(own.start), all.1.max(own.end)));
        let panels = head_dim.div_ceil(LANES);
        // For each query and head: a vector of scores for each block, and the output's panels.
        let (score_len, sum_len) = (queries.len() * R * end, queries.len() * R * panels);
        if scratch.vectors.len() < score_len + sum_len + 1 {
            scratch.vectors.resize(score_len + sum_len + 1, [0.0; LANES]);
        }
        let floats = scratch.vectors.as_flattened_mut();
        let misaligned = floats.as_ptr().align_offset(size_of::<Lanes>());
        let (scores, sums) = floats[misaligned..].as_chunks_mut().0.split_at_mut(score_len);
        let sums = &mut sums[..sum_len];
        sums.fill([0.0; LANES]);

        for stride in (start..end).step_by(STRIDE_BLOCKS) {
            for (query, scores) in queries.iter().zip(scores.chunks_exact_mut(R * end)) {
                let blocks = query.blocks_in_stride(stride);
                for block in blocks.clone().step_by(2) {
                    if block + 1 < blocks.end {
                        self.score::<R, 2>(query, first, block, scores);
                    } else {
                        self.score::<R, 1>(query, first, block, scores);
                    }
                }
            }
        }
        let mut totals = [0.0; ROWS_TOGETHER * TILE_HEADS];
        for (index, scores) in scores.chunks_exact_mut(end).enumerate() {
            totals[index] = vectorized!(s, self.weigh(&queries[index / R], scores));
        }
        for stride in (start..end).step_by(STRIDE_BLOCKS) {
            let buffers = scores.chunks_exact(R * end).zip(sums.chunks_exact_mut(R * panels));
            for (query, (weights, sums)) in queries.iter().zip(buffers) {
                let blocks = query.blocks_in_stride(stride);
                for panel in (0..panels).step_by(2).filter(|_| !blocks.is_empty()) {
                    if panel + 1 < panels {
                        self.mix::<R, 2>(query, blocks.clone(), panel, weights, sums);
                    } else {
                        self.mix::<R, 1>(query, blocks.clone(), panel, weights, sums);
                    }
                }
            }
        }
        vectorized!(s, {
            for (index, sums) in sums.chunks_exact(panels).enumerate() {
                let out = &mut queries[index / R].out[(first + index % R) * head_dim..][..head_dim];
                let scale = totals[index].recip();
                out.iter_mut().zip(sums.as_flattened()).for_each(|(out, sum)| *out = sum * scale);
            }
        });
    }

    /// Scores `R` heads against `P` blocks.
    #[inline(always)]
    fn score<const R: usize, const P: usize>(
        &self,
        query: &Query,
        first: usize,
        block: usize,
        scores: &mut [Lanes],
    ) {
        let (s, stride) = (self.s, scores.len() / R);
        let heads: [_; R] = from_fn(|r| &query.heads[(first + r) * self.head_dim..]);
        let keys: [_; P] = from_fn(|p| self.cache.keys(query.blocks[block + p]));
        let next = from_fn(|p| self.cache.keys(query.block_near(block + P + p)).as_ptr().cast());
        vectorized!(s, {
            let mut sums = [[s.splat(0.0); P]; R];
            accumulate(
                s,
                &mut sums,
                heads,
                keys,
                Ahead::<P> { streams: next, stride: size_of::<Lanes>() },
            );
            for r in 0..R {
                for p in 0..P {
                    scores[r * stride + block + p] = s.lanes(sums[r][p]);
                }
            }
        });
    }

    /// Turns one head's scores into unnormalized weights, and returns their sum.
    #[inline(always)]
    fn weigh(&self, query: &Query, scores: &mut [Lanes]) -> f32 {
        let s = self.s;
        let blocks = query.visible_blocks();
        // Overwritten, not multiplied away: an unseen slot may hold anything, NaN included.
        let floats = scores.as_flattened_mut();
        floats[blocks.start * BLOCK_SIZE..query.visible.start].fill(f32::NEG_INFINITY);
        floats[query.visible.end..blocks.end * BLOCK_SIZE].fill(f32::NEG_INFINITY);
        let scores = &mut scores[blocks];
        let (best, scale) =
            (s.splat(max(s, scores)), s.splat((self.head_dim as f32).sqrt().recip()));
        let mut total = s.splat(0.0);
        for score in scores {
            let weight = exp(s, s.mul(s.sub(s.load(score), best), scale));
            total = s.add(total, weight);
            *score = s.lanes(weight);
        }
        sum_lanes(s.lanes(total))
    }

    /// Adds the weighted values of `blocks` to `P` panels of `R` heads.
    #[inline(always)]
    fn mix<const R: usize, const P: usize>(
        &self,
        query: &Query,
        blocks: Range<usize>,
        panel: usize,
        weights: &[Lanes],
        stored: &mut [Lanes],
    ) {
        let (s, weight_stride, panels) = (self.s, weights.len() / R * LANES, stored.len() / R);
        let weights = weights.as_flattened();
        vectorized!(s, {
            let mut sums = [[s.splat(0.0); P]; R];
            for r in 0..R {
                for p in 0..P {
                    sums[r][p] = s.load(&stored[r * panels + panel + p]);
                }
            }
            for block in blocks {
                let base = block * BLOCK_SIZE;
                let from = query.visible.start.saturating_sub(base);
                let to = (query.visible.end - base).min(BLOCK_SIZE);
                let rows = from_fn(|r| &weights[r * weight_stride + base + from..]);
                let values =
                    from_fn(|p| &self.cache.values(query.blocks[block], panel + p)[from..to]);
                let next = query.block_near(block + STRIDE_BLOCKS);
                let streams = from_fn(|p| self.cache.values(next, panel + p).as_ptr().cast());
                accumulate(
                    s,
                    &mut sums,
                    rows,
                    values,
                    Ahead::<P> { streams, stride: size_of::<Lanes>() },
                );
            }
            for r in 0..R {
                for p in 0..P {
                    stored[r * panels + panel + p] = s.lanes(sums[r][p]);
                }
            }
        });
    }
}
