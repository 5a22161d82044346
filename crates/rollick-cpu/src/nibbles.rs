//! Weights of four bits, times activations of eight. They only draft, so no result depends on them.

use std::array::from_fn;

use crate::integer::{TINY, round};
use crate::simd::math::{load_some, max, sum_lanes};
use crate::simd::{LANES, Lanes, Simd, Words};
use crate::tile::{Ahead, Bf16Lanes, Chain};

/// The inputs that share a scale.
pub(crate) const GROUP: usize = 32;
/// A group of activations is their bytes, their scale, and what undoes the weights' offset.
const INPUT_WORDS: usize = GROUP / 4 + 2;
const OFFSET: f32 = 8.0;

/// One group's weights for sixteen outputs. See [`Simd::dot_nibbles`].
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Nibbles {
    words: [Words; 4],
    scales: Bf16Lanes,
}

impl Nibbles {
    #[inline(always)]
    pub fn new<S: Simd>(s: S, weights: &[Lanes; GROUP]) -> Self {
        let (mut high, mut low) = (s.splat(0.0), s.splat(0.0));
        for weight in weights {
            (high, low) = (s.max(high, s.load(weight)), s.min(low, s.load(weight)));
        }
        // The largest weight goes to the end that reaches 8, and the scale takes its sign.
        let (high, low) = (s.lanes(high), s.lanes(low));
        let peak: Lanes =
            from_fn(
                |lane| if high[lane] > -low[lane] { high[lane] + TINY } else { low[lane] - TINY },
            );
        let factor = s.div(s.splat(-OFFSET), s.load(&peak));
        let (mut words, mut products, mut squares) = ([[0; LANES]; 4], s.splat(0.0), s.splat(TINY));
        for (input, weight) in weights.iter().enumerate() {
            let shift = s.splat((3 << 22) as f32 + OFFSET);
            let shifted = s.add(s.min(s.mul(s.load(weight), factor), s.splat(OFFSET - 1.0)), shift);
            for (word, level) in words[input / 8].iter_mut().zip(s.lanes(shifted)) {
                *word |= (level.to_bits() as i32 & 15) << (input % 4 * 8 + input / 4 % 2 * 4);
            }
            let level = s.sub(shifted, shift);
            (products, squares) =
                (s.mul_add(level, s.load(weight), products), s.mul_add(level, level, squares));
        }
        // The scale that fits these levels best.
        let scales =
            s.lanes(s.div(products, squares)).map(|scale| scale.to_bits().wrapping_add(0x8000));
        Self {
            words,
            scales: from_fn(|lane| scales[lane] >> 16 | scales[lane + LANES / 2] & !0xffff),
        }
    }
}

/// The words that [`quantize`] writes for `len` values.
pub(crate) fn row_words(len: usize) -> usize {
    len.div_ceil(GROUP) * INPUT_WORDS
}

#[inline(always)]
pub(crate) fn quantize<S: Simd>(s: S, x: &[f32], out: &mut [f32]) {
    for (x, out) in x.chunks(GROUP).zip(out.as_chunks_mut::<INPUT_WORDS>().0) {
        let [first, second] = [load_some(s, x), load_some(s, x.get(LANES..).unwrap_or_default())];
        let (high, low) = (s.max(first, second), s.min(first, second));
        let scale = max(s, &[s.lanes(s.max(high, s.sub(s.splat(0.0), low)))]).max(TINY) / 127.0;
        let factor = s.splat(scale.recip());
        let scaled = [s.lanes(s.mul(first, factor)), s.lanes(s.mul(second, factor))];
        let levels: [i16; GROUP] = from_fn(|input| round(scaled.as_flattened()[input]));
        let bytes: [f32; GROUP / 4] = bytemuck::cast(levels.map(|level| level as i8));
        out[..GROUP / 4].copy_from_slice(&bytes);
        let total =
            sum_lanes(from_fn(|lane| f32::from(levels[lane].wrapping_add(levels[lane + LANES]))));
        (out[GROUP / 4], out[GROUP / 4 + 1]) = (scale, -OFFSET * total * scale);
    }
}

impl Chain for Nibbles {
    #[inline(always)]
    fn run<S: Simd, const R: usize, const P: usize, const STREAMS: usize>(
        s: S,
        start: impl FnOnce() -> [[S::V; P]; R],
        rows: [&[f32]; R],
        (panels, _): ([&[Self]; P], &[Lanes]),
        _: Ahead<STREAMS>,
    ) -> [[S::V; P]; R] {
        const LEAD_BYTES: usize = 2048;
        let mut sums = start();
        // One panel after another, so that memory is read straight on.
        for (p, panel) in panels.into_iter().enumerate() {
            let rows = rows.map(|row| &row.as_chunks::<INPUT_WORDS>().0[..panel.len()]);
            for (group, weights) in panel.iter().enumerate() {
                for offset in (0..size_of::<Self>()).step_by(size_of::<Lanes>()) {
                    s.prefetch(
                        std::ptr::from_ref(weights).cast::<u8>().wrapping_add(LEAD_BYTES + offset),
                    );
                }
                for r in 0..R {
                    let [bytes @ .., scale, offset] = &rows[r][group];
                    let dot = s.to_floats(s.dot_nibbles(bytemuck::cast_ref(bytes), &weights.words));
                    let term = s.mul_add(dot, s.splat(*scale), s.splat(*offset));
                    sums[r][p] = s.mul_add(term, s.load_bf16(&weights.scales), sums[r][p]);
                }
            }
        }
        sums
    }
}
