//! Sixteen f32 lanes on every instruction set.
//!
//! Each operation is exactly specified by IEEE 754 and the width is fixed, so one kernel body
//! gives the same bits everywhere. Kernels must be `#[inline(always)]` into [`Simd::vectorize`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod portable;

pub use self::isa::Isa;
pub(crate) use self::isa::{Choice, with_simd};

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];
pub(crate) type Words = [i32; LANES];

/// The rows of [`Simd::dot_runs`] take turns in memory by this many words, so they are a single stream.
pub(crate) const RUN: usize = 8;
pub(crate) type Run = [i32; RUN];
/// How many cache lines it fetches with each run.
pub(crate) const RUN_FETCHES: usize = 2;

/// The weights of [`Simd::dot_runs`]. With a sign of zero, the last two may be empty.
pub(crate) struct RunWeights<'a> {
    pub first: &'a [[Words; RUN]],
    pub second: &'a [[Words; RUN]],
    pub summed: &'a mut [[Words; RUN]],
}

/// A vector that is one cache line.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Aligned(pub Lanes);

/// An instruction set. A value exists only if the CPU has it.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type V: Copy;
    /// Sixteen i32. Their sums wrap.
    type I: Copy;
    const NAME: &str;
    /// A vector is one of 32 registers, so tiles can be larger, and need that for enough chains.
    const WIDE: bool = false;
    /// The most rows whose sums fit in the registers beside the weights.
    const TILE_ROWS: usize = 6;
    /// Without VNNI, strassen.rs is faster than the plain product.
    const STRASSEN: bool = false;

    /// Runs `kernel` with this instruction set enabled.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::V;
    fn load(self, x: &Lanes) -> Self::V;
    /// Word `i` holds lane `i` in its low half and lane `i + 8` in its high half.
    fn load_bf16(self, x: &[u32; LANES / 2]) -> Self::V;
    fn load_f16(self, x: &[u16; LANES]) -> Self::V;
    fn lanes(self, x: Self::V) -> Lanes;

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `if a > b { a } else { b }`
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// `if a < b { a } else { b }`
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `if a < b { 0 } else { x }`
    fn zero_if_less(self, a: Self::V, b: Self::V, x: Self::V) -> Self::V;
    /// Bit `i` is `a[i] >= b[i]`.
    fn at_least(self, a: Self::V, b: Self::V) -> u32;
    /// Shifts the low bits of each lane up into its exponent.
    fn low_bits_to_exponent(self, x: Self::V) -> Self::V;

    /// `sums[r][column] += inputs[r] * weights`, in the order that needs the fewest registers.
    #[inline(always)]
    fn mul_add_column<const R: usize, const P: usize>(
        self,
        inputs: &[f32; R],
        weights: Self::V,
        sums: &mut [[Self::V; P]; R],
        column: usize,
    ) {
        for (&input, sums) in inputs.iter().zip(sums) {
            sums[column] = self.mul_add(self.splat(input), weights, sums[column]);
        }
    }

    fn load_words(self, x: &Words) -> Self::I;
    fn words(self, x: Self::I) -> Words;
    /// Rounds to the nearest.
    fn to_floats(self, x: Self::I) -> Self::V;

    /// Whether `dot_pairs` may be asked for `VNNI`.
    fn has_vnni(self) -> bool {
        false
    }

    /// Each word is two i16. Adds, to each lane, the dot product of its weights with `input`.
    fn dot_pairs<const VNNI: bool>(self, sums: Self::I, input: i32, weights: &Words) -> Self::I;

    /// The dot products of `R` rows with the weights `first + SIGN * second`, which wrap as i16 and are
    /// left in `summed` unless `SIGN` is zero. Meanwhile it fetches from `next` on, `stride` bytes apart.
    #[inline(always)]
    fn dot_runs<const R: usize, const SIGN: i16>(
        self,
        rows: &[[Run; R]],
        RunWeights { first, second, summed }: RunWeights,
        (next, stride): (*const u8, usize),
    ) -> [Self::I; R] {
        let mut sums = [self.load_words(&[0; LANES]); R];
        for (run, rows) in rows.iter().enumerate() {
            for line in run * RUN_FETCHES..(run + 1) * RUN_FETCHES {
                self.prefetch(next.wrapping_add(line * stride));
            }
            for (step, mut weights) in first[run].into_iter().enumerate() {
                if SIGN != 0 {
                    let values = bytemuck::cast_slice_mut::<_, i16>(&mut weights).iter_mut();
                    for (a, b) in values.zip(bytemuck::cast_slice(&second[run][step])) {
                        *a = a.wrapping_add(SIGN.wrapping_mul(*b));
                    }
                    summed[run][step] = weights;
                }
                for (sum, row) in sums.iter_mut().zip(rows) {
                    *sum = self.dot_pairs::<false>(*sum, row[step], &weights);
                }
            }
        }
        sums
    }

    /// The dot product of each lane's 32 unsigned nibbles with 32 i8. The low nibbles of word `i` take
    /// input word `2 i`, and the high ones the next.
    #[inline(always)]
    fn dot_nibbles(self, inputs: &[i32; 8], weights: &[Words; 4]) -> Self::I {
        let mut sums = [0; LANES];
        for (index, input) in inputs.iter().enumerate() {
            for (byte, input) in input.to_le_bytes().into_iter().enumerate() {
                for (sum, word) in sums.iter_mut().zip(&weights[index / 2]) {
                    *sum += (word >> (8 * byte + 4 * (index % 2)) & 15) * i32::from(input as i8);
                }
            }
        }
        self.load_words(&sums)
    }

    /// Asks for a cache line. The address need not be valid.
    fn prefetch(self, _address: *const u8) {}
}

/// Evaluates `$body` with the instruction set of `$simd` enabled.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;
