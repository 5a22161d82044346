//! Attention in f32. A score is one chain along the head, and an output one chain along the positions.

use std::array::from_fn;
use std::ops::Range;

use rollick_core::BLOCK_SIZE;

use super::fetch::Fetcher;
use super::{Attention, Query, ROWS_TOGETHER};
use crate::kv::HeadCache;
use crate::pool::share;
use crate::simd::math::{exp, max, sum_lanes};
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::tile::accumulate;

/// The most heads whose sums fit in the registers beside two panels.
const TILE_HEADS: usize = 3;
/// Blocks that all the rows use before any moves on. Their keys, or values, fit in L1.
const STRIDE_BLOCKS: usize = 4;

/// One query's blocks of one stride.
struct Visit {
    query: usize,
    blocks: Range<usize>,
    /// The query before has other blocks here, so these come from memory.
    first: bool,
}

#[derive(Default)]
pub(super) struct Scratch {
    vectors: Vec<Lanes>,
    visits: Vec<Visit>,
    fetcher: Fetcher,
}

impl<S: Simd> Attention<'_, S> {
    pub(super) fn run_floats(&self, queries: &mut [Query], scratch: &mut Scratch) {
        self.plan(queries, scratch);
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

    fn plan(&self, queries: &[Query], Scratch { visits, fetcher, .. }: &mut Scratch) {
        let all = queries.iter().map(Query::visible_blocks);
        let all = all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).expect("a query");
        visits.clear();
        for stride in all.step_by(STRIDE_BLOCKS) {
            let mut previous = &[][..];
            for (index, query) in queries.iter().enumerate() {
                let visible = query.visible_blocks();
                let blocks = visible.start.max(stride)..visible.end.min(stride + STRIDE_BLOCKS);
                if let Some(ids) = query.blocks.get(blocks.clone()).filter(|ids| !ids.is_empty()) {
                    visits.push(Visit { query: index, blocks, first: !ids.iter().eq(previous) });
                    previous = ids;
                }
            }
        }
        fetcher.clear();
        for half in [HeadCache::keys, HeadCache::values] {
            for visit in visits.iter().filter(|visit| visit.first) {
                let blocks = queries[visit.query].blocks[visit.blocks.clone()].iter();
                fetcher.push(blocks.map(|&block| half(&self.cache, block)));
            }
        }
    }

    fn heads<const R: usize>(&self, first: usize, queries: &mut [Query], scratch: &mut Scratch) {
        let (s, head_dim, Scratch { vectors, visits, fetcher }) = (self.s, self.head_dim, scratch);
        // Odd, so that the rows of scores fall into different cache sets.
        let end = queries.iter().map(|query| query.visible_blocks().end).fold(0, usize::max) | 1;
        let panels = head_dim.div_ceil(LANES);
        // For each query and head: a vector of scores for each block, and the output's panels.
        let (score_len, sum_len) = (queries.len() * R * end, queries.len() * R * panels);
        if vectors.len() < score_len + sum_len + 1 {
            vectors.resize(score_len + sum_len + 1, [0.0; LANES]);
        }
        let floats = vectors.as_flattened_mut();
        let misaligned = floats.as_ptr().align_offset(size_of::<Lanes>());
        let (scores, sums) = floats[misaligned..].as_chunks_mut().0.split_at_mut(score_len);
        let sums = &mut sums[..sum_len];
        sums.fill([0.0; LANES]);

        for &Visit { query, ref blocks, first: fresh } in visits.iter() {
            fetcher.advance(usize::from(fresh) * blocks.len() * panels);
            let (scores, query) = (&mut scores[query * R * end..][..R * end], &queries[query]);
            if S::WIDE && blocks.len() == 4 {
                self.score::<R, 4>(query, first, blocks.clone(), scores, fetcher);
                continue;
            }
            let pairs = blocks.start..blocks.end - blocks.len() % 2;
            self.score::<R, 2>(query, first, pairs.clone(), scores, fetcher);
            if pairs.end < blocks.end {
                self.score::<R, 1>(query, first, pairs.end..blocks.end, scores, fetcher);
            }
        }
        let mut totals = [0.0; ROWS_TOGETHER * TILE_HEADS];
        for (index, scores) in scores.chunks_exact_mut(end).enumerate() {
            totals[index] = vectorized!(s, self.weigh(&queries[index / R], scores));
        }
        for &Visit { query, ref blocks, first: fresh } in visits.iter() {
            fetcher.advance(usize::from(fresh) * blocks.len() * panels);
            let weights = &scores[query * R * end..][..R * end];
            let (sums, query) = (&mut sums[query * R * panels..][..R * panels], &queries[query]);
            let fours = if S::WIDE { panels / 4 * 4 } else { 0 };
            for panel in (0..fours).step_by(4) {
                self.mix::<R, 4>(query, blocks.clone(), panel, (weights, sums), fetcher);
            }
            for panel in (fours..panels).step_by(2) {
                if panel + 1 < panels {
                    self.mix::<R, 2>(query, blocks.clone(), panel, (weights, sums), fetcher);
                } else {
                    self.mix::<R, 1>(query, blocks.clone(), panel, (weights, sums), fetcher);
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

    /// Scores `R` heads against `blocks`, `P` at a time.
    #[inline(always)]
    fn score<const R: usize, const P: usize>(
        &self,
        query: &Query,
        first: usize,
        blocks: Range<usize>,
        scores: &mut [Lanes],
        fetcher: &mut Fetcher,
    ) {
        let (s, head_dim, stride) = (self.s, self.head_dim, scores.len() / R);
        let heads: [_; R] =
            from_fn(|r| query.heads[(first + r) * head_dim..][..head_dim].as_chunks::<LANES>());
        vectorized!(s, {
            for block in blocks.step_by(P) {
                let keys: [_; P] =
                    from_fn(|p| self.cache.keys(query.blocks[block + p]).as_chunks::<LANES>());
                let mut sums = [[s.splat(0.0); P]; R];
                for run in 0..head_dim / LANES {
                    let (heads, keys) =
                        (from_fn(|r| &heads[r].0[run][..]), from_fn(|p| &keys[p].0[run][..]));
                    accumulate(s, &mut sums, heads, keys, fetcher.ahead());
                }
                if !head_dim.is_multiple_of(LANES) {
                    accumulate(
                        s,
                        &mut sums,
                        from_fn(|r| heads[r].1),
                        from_fn(|p| keys[p].1),
                        fetcher.ahead(),
                    );
                }
                for r in 0..R {
                    for p in 0..P {
                        scores[r * stride + block + p] = s.lanes(sums[r][p]);
                    }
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
        let (best, scale) = (s.splat(max(s, scores)), s.splat(self.scale));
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
        (weights, stored): (&[Lanes], &mut [Lanes]),
        fetcher: &mut Fetcher,
    ) {
        let (s, weight_stride, panels) = (self.s, weights.len() / R, stored.len() / R);
        let weights: [_; R] = from_fn(|r| &weights[r * weight_stride..][..weight_stride]);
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
                let values =
                    &self.cache.values(query.blocks[block])[panel * BLOCK_SIZE..][..P * BLOCK_SIZE];
                let (rows, ahead): ([_; R], _) = (from_fn(|r| &weights[r][block]), fetcher.ahead());
                // The same call twice, so that the usual one has a constant length.
                if (from, to) == (0, BLOCK_SIZE) {
                    let values = from_fn(|p| &values[p * BLOCK_SIZE..][..BLOCK_SIZE]);
                    accumulate(s, &mut sums, from_fn(|r| &rows[r][..]), values, ahead);
                } else {
                    let values = from_fn(|p| &values[p * BLOCK_SIZE..][from..to]);
                    accumulate(s, &mut sums, from_fn(|r| &rows[r][from..]), values, ahead);
                }
            }
            for r in 0..R {
                for p in 0..P {
                    stored[r * panels + panel + p] = s.lanes(sums[r][p]);
                }
            }
        });
    }
}
