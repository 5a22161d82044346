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

/// An instruction set. A value exists only if the CPU has it.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type V: Copy;
    const NAME: &str;
    /// A vector is one of 32 registers, so tiles can be larger, and need that for enough chains.
    const WIDE: bool = false;
    /// The most rows whose sums fit in the registers beside the weights.
    const TILE_ROWS: usize = 6;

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
