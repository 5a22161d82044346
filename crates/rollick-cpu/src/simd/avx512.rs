//! AVX-512: sixteen lanes in one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::{LANES, Lanes, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    /// Every such CPU also has what the foundation set implies: AVX2, FMA and F16C.
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }
}

macro_rules! supported {
    ($intrinsics:expr) => {
        // SAFETY: an `Avx512` exists only on a CPU with these instructions, and none of those used
        // here reads or writes through a pointer.
        unsafe { $intrinsics }
    };
}

macro_rules! direct {
    ($($name:ident($($arg:ident),+) => $result:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: __m512),+) -> __m512 {
            supported!($result)
        }
    )+};
}

impl Simd for Avx512 {
    type V = __m512;
    const NAME: &str = "AVX-512";
    const PAIRS: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,popcnt")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        supported!(enabled(kernel))
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        supported!(_mm512_set1_ps(x))
    }

    #[inline(always)]
    fn load(self, x: &Lanes) -> __m512 {
        // SAFETY: both are sixteen floats.
        unsafe { transmute::<Lanes, __m512>(*x) }
    }

    #[inline(always)]
    fn load_bf16(self, x: &[u32; LANES / 2]) -> __m512 {
        supported!({
            let twice = _mm512_broadcast_i64x4(cast(*x));
            let high = _mm512_and_si512(twice, _mm512_set1_epi32(!0xffff));
            _mm512_castsi512_ps(_mm512_mask_slli_epi32::<16>(high, 0x00ff, twice))
        })
    }

    #[inline(always)]
    fn load_f16(self, x: &[u16; LANES]) -> __m512 {
        supported!(_mm512_cvtph_ps(cast(*x)))
    }

    #[inline(always)]
    fn lanes(self, x: __m512) -> Lanes {
        // SAFETY: both are sixteen floats.
        unsafe { transmute::<__m512, Lanes>(x) }
    }

    direct! {
        add(a, b) => _mm512_add_ps(a, b);
        sub(a, b) => _mm512_sub_ps(a, b);
        mul(a, b) => _mm512_mul_ps(a, b);
        div(a, b) => _mm512_div_ps(a, b);
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c);
        max(a, b) => _mm512_max_ps(a, b);
        min(a, b) => _mm512_min_ps(a, b);
        zero_if_less(a, b, x) => _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b), x);
        low_bits_to_exponent(x) => _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x)));
    }

    #[inline(always)]
    fn at_least(self, a: __m512, b: __m512) -> u32 {
        supported!(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b)).into()
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        supported!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }
}
