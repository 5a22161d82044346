//! Sixteen f32 lanes on every instruction set.
//!
//! Each operation is exactly specified by IEEE 754 and the width is fixed, so one kernel body
//! gives the same bits everywhere. Kernels must be `#[inline(always)]` into [`Simd::vectorize`].

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
pub(crate) mod math;
pub(crate) mod portable;

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];

/// An instruction set. A value exists only if the CPU has it.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type V: Copy;
    const NAME: &str;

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

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Choice);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
}

impl Isa {
    pub const PORTABLE: Self = Self(Choice::Portable);

    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = avx2::Avx2::detect() {
            return Self(Choice::Avx2(avx2));
        }
        Self::PORTABLE
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] value of an [`Isa`].
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            $crate::simd::Choice::Portable => {
                let $simd = $crate::simd::portable::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Choice::Avx2($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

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
