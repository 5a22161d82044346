//! The selector: logits in, a token and its logprobs out.
//!
//! Truncation only ever raises one floor under the logits, so ties at the boundary stay and nothing
//! is sorted. The draw takes 64 random bits. In the exact precision it inverts the cumulative mass, in id
//! order, and in the fast one it is a race.

mod cursor;
mod mass;
mod race;
#[cfg(test)]
mod tests;
mod threshold;

use rollick_core::{Allowed, Logprob, Report, SampleError, Score, Selected, Selection, Token};

pub(crate) use self::cursor::Cursor;
use self::mass::{ONE, Weights};
use self::race::Race;
use self::threshold::{Search, for_each_at_least};
use crate::Precision;
use crate::simd::math::max;
use crate::simd::{LANES, Lanes, Simd, vectorized};

/// A floor that only masked logits, which are negative infinity, fall under.
const NO_FLOOR: f32 = f32::MIN;

/// `softmax(logits * scale)` over the logits at or above `floor`.
#[derive(Clone, Copy)]
struct Distribution<'a> {
    logits: &'a [Lanes],
    max: f32,
    scale: f32,
    floor: f32,
}

impl<'a> Distribution<'a> {
    fn whole(logits: &'a [Lanes], max: f32) -> Self {
        Self { logits, max, scale: 1.0, floor: NO_FLOOR }
    }

    fn logit(&self, id: u32) -> f32 {
        self.logits.as_flattened()[id as usize]
    }
}

/// One thread's working memory.
pub(crate) struct Sampler<S> {
    s: S,
    vocab_size: usize,
    precision: Precision,
    race: Race,
    processed: Vec<Lanes>,
    weights: Weights,
    search: Search,
}

impl<S: Simd> Sampler<S> {
    pub fn new(s: S, vocab_size: usize, precision: Precision) -> Self {
        let (race, processed, weights, search) = Default::default();
        Self { s, vocab_size, precision, race, processed, weights, search }
    }

    /// Picks the cursor's next token and advances it. `logits` may be padded with anything.
    pub fn pick(
        &mut self,
        logits: &mut [Lanes],
        cursor: &mut Cursor,
    ) -> Result<Selected, SampleError> {
        let allowed = cursor.allowed()?;
        let mut selected = self.select(logits, cursor, &allowed, cursor.noise.draw())?;
        selected.details.forced = allowed.forced;
        cursor.advance(selected.token.id);
        Ok(selected)
    }

    /// By the same arithmetic as a pick's logprob.
    pub fn score(&mut self, logits: &mut [Lanes], score: &Score) -> Result<Selected, SampleError> {
        let of = Distribution { scale: score.scale, ..self.check(logits)? };
        self.weights.fill(self.s, &of);
        Ok(self.describe(&of, self.weights.total(self.s, &of), score.target, &score.report))
    }

    fn select(
        &mut self,
        logits: &mut [Lanes],
        cursor: &Cursor,
        allowed: &Allowed,
        random: u64,
    ) -> Result<Selected, SampleError> {
        let (s, selection) = (self.s, &*cursor.selection);
        let raw = self.check(logits)?;
        let mut processed = std::mem::take(&mut self.processed);
        let edited = cursor.edit(raw.logits, allowed, &mut processed);
        let mut drawn = if edited {
            Distribution::whole(&processed, vectorized!(s, max(s, &processed)))
        } else {
            raw
        };

        let greedy = selection.temperature == 0.0;
        if !greedy {
            drawn.scale = selection.scale();
        }
        self.weights.fill(s, &drawn);
        let (total, whole) = if greedy { (0, None) } else { self.truncate(&mut drawn, selection) };
        let id = if greedy {
            let mut best = usize::MAX;
            for_each_at_least(s, drawn.logits, drawn.max, |id| best = best.min(id));
            best as u32
        } else if self.precision == Precision::Fast {
            self.race.run(s, &drawn, &self.weights, random)
        } else {
            self.weights.find(s, &drawn, ((u128::from(random) * u128::from(total)) >> 64) as u64)
        };

        let (of, total) = match selection.logprobs_scale() {
            None => (drawn, (!greedy).then_some(total)),
            Some(scale) if edited || drawn.scale != scale => {
                let raw = Distribution { scale, ..raw };
                self.weights.fill(s, &raw);
                (raw, None)
            }
            Some(scale) => (Distribution { scale, ..raw }, whole),
        };
        let total = total.unwrap_or_else(|| self.weights.total(s, &of));
        let mut selected = self.describe(&of, total, id, &selection.report);
        if selection.return_mask {
            let mask = &mut selected.token.mask;
            for_each_at_least(s, drawn.logits, drawn.floor, |id| mask.push(id as u32));
        }
        self.processed = processed;
        Ok(selected)
    }

    /// Masks the padding, and refuses NaN and infinities.
    fn check<'a>(&self, logits: &'a mut [Lanes]) -> Result<Distribution<'a>, SampleError> {
        let s = self.s;
        let logits = &mut logits[..self.vocab_size.div_ceil(LANES)];
        // With the padding a copy of a real logit, one pass finds both the largest and any NaN.
        let (real, padding) = logits.as_flattened_mut().split_at_mut(self.vocab_size);
        padding.fill(real[0]);
        let (best, zeros) = vectorized!(s, {
            let (mut best, mut zeros) = (s.load(&logits[0]), s.splat(0.0));
            for x in logits.iter() {
                best = s.max(best, s.load(x));
                zeros = s.add(zeros, s.sub(s.load(x), s.load(x)));
            }
            (max(s, &[s.lanes(best)]), s.lanes(zeros))
        });
        logits.as_flattened_mut()[self.vocab_size..].fill(f32::NEG_INFINITY);
        if zeros == [0.0; LANES] {
            Ok(Distribution::whole(logits, best))
        } else {
            Err(SampleError::NonFinite)
        }
    }

    /// Top-k, then top-p of what is left, then min-p. Returns the mass that is left, and that of the
    /// whole vocabulary if it came up on the way.
    fn truncate(&mut self, drawn: &mut Distribution, selection: &Selection) -> (u64, Option<u64>) {
        let s = self.s;
        if selection.top_k > 0 {
            drawn.floor =
                self.search.kth_largest(s, drawn.logits, selection.top_k as usize).max(NO_FLOOR);
        }
        let mut total = self.weights.total(s, drawn);
        let whole = (selection.top_k == 0).then_some(total);
        if selection.top_p < 1.0 {
            (drawn.floor, total) =
                self.search.nucleus(s, drawn, &self.weights, (selection.top_p.into(), total));
        }
        let least = (f64::from(drawn.max) + selection.min_p_reach()) as f32;
        if least > drawn.floor {
            drawn.floor = least;
            total = self.weights.total(s, drawn);
        }
        (total, whole)
    }

    /// The weights must be those of `of`.
    fn describe(&mut self, of: &Distribution, total: u64, id: u32, report: &Report) -> Selected {
        let (s, top) = (self.s, report.top_logprobs);
        let log_total = libm::log(total as f64 / ONE);
        let logprob = |id| {
            let scaled = (f64::from(of.logit(id)) - f64::from(of.max)) * f64::from(of.scale);
            ((scaled - log_total) as f32).max(f32::MIN)
        };
        let (all, own) = (of.logits.as_flattened(), of.logit(id));
        let rank =
            vectorized!(s, all.iter().fold(0u32, |n, &x| n.wrapping_add(u32::from(x >= own))));
        let mut best = Vec::new();
        if top > 0 {
            let count = self.vocab_size.min(top as usize);
            let floor = self.search.kth_largest(s, of.logits, count).max(of.floor);
            for_each_at_least(s, of.logits, floor, |id| best.push(id as u32));
            best.sort_by(|&a, &b| of.logit(b).partial_cmp(&of.logit(a)).expect("no logit is NaN"));
            best.truncate(count);
        }
        let top = best.iter().map(|&id| Logprob { id, logprob: logprob(id) }).collect();
        let token = Token { id, logprob: logprob(id), rank, top, mask: Vec::new() };
        let entropy = (report.entropy)
            .then(|| (log_total + self.weights.shortfall(s, of) / (total as f64 / ONE)) as f32);
        let chosen = report.token_ids.iter().map(|&id| match all.get(id as usize) {
            Some(&logit) if logit >= of.floor => logprob(id),
            _ => f32::NEG_INFINITY,
        });
        Selected::new(token, entropy, chosen.collect())
    }
}
