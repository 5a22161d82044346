//! The random bits behind each draw, and derived seeds.

/// The largest integer that every JSON tool keeps.
pub const MAX_SAFE_SEED: u64 = (1 << 53) - 1;

/// The seed of record `index` in a run seeded with `run_seed`.
///
/// It is under 2^52, so `seed + i` stays under [`MAX_SAFE_SEED`] for every sample.
pub fn derive_seed(run_seed: u64, index: u64) -> u64 {
    philox(run_seed, index, u64::MAX) >> 12
}

/// The random source of one sample: a function of its seed and of the tokens so far.
///
/// It has no state but a hash of those tokens, so it does not matter which of them were prompt and
/// which were generated. Two prompts under one seed still get independent draws.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Noise {
    pub seed: u64,
    /// The absolute position of the next token.
    pub position: u64,
    /// A rolling hash of the tokens before it.
    pub context: u64,
}

impl Noise {
    pub fn new(seed: u64, tokens: impl IntoIterator<Item = u32>) -> Self {
        let mut noise = Self { seed, position: 0, context: 0 };
        tokens.into_iter().for_each(|token| noise.advance(token));
        noise
    }

    pub fn advance(&mut self, token: u32) {
        // SplitMix64's finalizer: a bijection, so two contexts never merge on the same token.
        let mut x = self.context.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ u64::from(token);
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        self.context = x ^ (x >> 31);
        self.position += 1;
    }

    /// 64 uniform bits for the next token.
    pub fn draw(&self) -> u64 {
        philox(self.seed, self.position, self.context)
    }
}

/// The first two words of Philox4x32-10 (Salmon et al., 2011).
fn philox(key: u64, counter_low: u64, counter_high: u64) -> u64 {
    let words = |x: u64| [x as u32, (x >> 32) as u32];
    let [mut k0, mut k1] = words(key);
    let ([mut c0, mut c1], [mut c2, mut c3]) = (words(counter_low), words(counter_high));
    for _ in 0..10 {
        let [low0, high0] = words(0xd251_1f53 * u64::from(c0));
        let [low2, high2] = words(0xcd9e_8d57 * u64::from(c2));
        [c0, c1, c2, c3] = [high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0];
        k0 = k0.wrapping_add(0x9e37_79b9);
        k1 = k1.wrapping_add(0xbb67_ae85);
    }
    u64::from(c1) << 32 | u64::from(c0)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(philox(0, 0, 0), 0xe169_c58d_6627_e8d5);
        assert_eq!(philox(u64::MAX, u64::MAX, u64::MAX), 0x41c8_3b0e_408f_276d);
    }

    #[test]
    fn one_seed_on_many_prompts_draws_uniformly() {
        let mut buckets = [0f64; 16];
        for token in 0..16_000 {
            buckets[(Noise::new(42, [7, token, 9]).draw() >> 60) as usize] += 1.0;
        }
        let standard_error = (1000.0f64 * 15.0 / 16.0).sqrt();
        assert!(buckets.iter().all(|count| (count - 1000.0).abs() < 4.0 * standard_error));
    }

    #[test]
    fn derived_seeds_survive_json_and_neighbouring_runs_share_no_sample() {
        let mut seen = HashSet::new();
        for (run, index) in (0..20).flat_map(|run| (0..100).map(move |index| (run, index))) {
            let seed = derive_seed(run, index);
            assert!(seed + u64::from(u32::MAX) <= MAX_SAFE_SEED);
            assert!((0..8).all(|sample| seen.insert(seed + sample)));
        }
    }
}
