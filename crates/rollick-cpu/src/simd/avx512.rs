//! AVX-512: sixteen lanes in one register.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::{LANES, Lanes, Simd, Words};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512 {
    vnni: bool,
}

impl Avx512 {
    /// A CPU with the byte instructions also has the foundation set, AVX2, FMA and F16C.
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512bw").then_some(Self { vnni: false })
    }

    pub fn with_vnni(self) -> Option<Self> {
        is_x86_feature_detected!("avx512vnni").then_some(Self { vnni: true })
    }
}

/// As assembly, so that the kernels around it are compiled once for CPUs with and without it.
///
/// # Safety
/// The CPU has AVX-512 VNNI.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dpwssd(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sums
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
    type I = __m512i;
    const NAME: &str = "AVX-512";
    const WIDE: bool = true;
    const TILE_ROWS: usize = 12;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512bw,popcnt")]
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
        // One shuffle of bytes takes the low halves in the first copy, and the high in the second.
        const LOW: [u32; 4] = [0x0100_8080, 0x0504_8080, 0x0908_8080, 0x0d0c_8080];
        const HIGH: [u32; 4] = [0x0302_8080, 0x0706_8080, 0x0b0a_8080, 0x0f0e_8080];
        supported!({
            let twice = _mm512_broadcast_i64x4(cast(*x));
            let order = transmute::<[[u32; 4]; 4], __m512i>([LOW, LOW, HIGH, HIGH]);
            _mm512_castsi512_ps(_mm512_shuffle_epi8(twice, order))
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
    fn load_words(self, x: &Words) -> __m512i {
        // SAFETY: both are sixteen i32.
        unsafe { transmute::<Words, __m512i>(*x) }
    }

    #[inline(always)]
    fn words(self, x: __m512i) -> Words {
        // SAFETY: both are sixteen i32.
        unsafe { transmute::<__m512i, Words>(x) }
    }

    #[inline(always)]
    fn to_floats(self, x: __m512i) -> __m512 {
        supported!(_mm512_cvtepi32_ps(x))
    }

    fn has_vnni(self) -> bool {
        self.vnni
    }

    #[inline(always)]
    fn dot_pairs<const VNNI: bool>(self, sums: __m512i, input: i32, weights: &Words) -> __m512i {
        debug_assert!(self.vnni || !VNNI);
        let (input, weights) = (supported!(_mm512_set1_epi32(input)), self.load_words(weights));
        supported!(match VNNI {
            true => dpwssd(sums, input, weights),
            false => _mm512_add_epi32(sums, _mm512_madd_epi16(input, weights)),
        })
    }

    #[inline(always)]
    fn dot_nibbles(self, inputs: &[i32; 8], weights: &[Words; 4]) -> __m512i {
        supported!({
            // Sixteen products of 15 and 127 fit in an i16.
            let (mut sum, mask) = (_mm512_setzero_si512(), _mm512_set1_epi8(15));
            for (index, weights) in weights.iter().enumerate() {
                let both = self.load_words(weights);
                for (nibbles, input) in
                    [both, _mm512_srli_epi16::<4>(both)].into_iter().zip(&inputs[2 * index..])
                {
                    let (nibbles, input) =
                        (_mm512_and_si512(nibbles, mask), _mm512_set1_epi32(*input));
                    sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16(nibbles, input));
                }
            }
            _mm512_madd_epi16(sum, _mm512_set1_epi16(1))
        })
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        supported!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }
}
