//! NEON, which every 64-bit Arm CPU has: sixteen lanes in four registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::array::from_fn;

use bytemuck::cast;

use super::{LANES, Lanes, Simd, Words};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon;

macro_rules! supported {
    ($intrinsics:expr) => {
        // SAFETY: the target has these instructions, and none of them accesses memory.
        unsafe { $intrinsics }
    };
}

macro_rules! quarterwise {
    ($($name:ident($($arg:ident),+) => $quarter:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Self::V),+) -> Self::V {
            from_fn(|quarter| {
                $(let $arg = $arg[quarter];)+
                supported!($quarter)
            })
        }
    )+};
}

impl Simd for Neon {
    type V = [float32x4_t; 4];
    type I = [int32x4_t; 4];
    const NAME: &str = "NEON";

    #[inline(never)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::V {
        [supported!(vdupq_n_f32(x)); 4]
    }

    #[inline(always)]
    fn load(self, x: &Lanes) -> Self::V {
        cast(*x)
    }

    #[inline(always)]
    fn load_bf16(self, x: &[u32; LANES / 2]) -> Self::V {
        let [a, b]: [uint32x4_t; 2] = cast(*x);
        let low = |words| supported!(vshlq_n_u32::<16>(words));
        let high = |words| supported!(vandq_u32(words, vdupq_n_u32(!0xffff)));
        cast([low(a), low(b), high(a), high(b)])
    }

    #[inline(always)]
    fn load_f16(self, x: &[u16; LANES]) -> Self::V {
        cast::<_, [uint16x4_t; 4]>(*x).map(|x| supported!(vcvt_f32_f16(vreinterpret_f16_u16(x))))
    }

    #[inline(always)]
    fn lanes(self, x: Self::V) -> Lanes {
        cast(x)
    }

    // NEON's own maximum and minimum treat NaN and the zeros in another way.
    quarterwise! {
        add(a, b) => vaddq_f32(a, b);
        sub(a, b) => vsubq_f32(a, b);
        mul(a, b) => vmulq_f32(a, b);
        div(a, b) => vdivq_f32(a, b);
        mul_add(a, b, c) => vfmaq_f32(c, a, b);
        max(a, b) => vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) => vbslq_f32(vcltq_f32(a, b), a, b);
        zero_if_less(a, b, x) => vbslq_f32(vcltq_f32(a, b), vdupq_n_f32(0.0), x);
        low_bits_to_exponent(x) => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(x)));
    }

    #[inline(always)]
    fn at_least(self, a: Self::V, b: Self::V) -> u32 {
        let bits: [uint32x4_t; 4] = cast(from_fn::<u32, LANES, _>(|lane| 1 << lane));
        let [p, q, r, t] = from_fn(|i| supported!(vandq_u32(vcgeq_f32(a[i], b[i]), bits[i])));
        supported!(vaddvq_u32(vorrq_u32(vorrq_u32(p, q), vorrq_u32(r, t))))
    }

    #[inline(always)]
    fn load_words(self, x: &Words) -> Self::I {
        cast(*x)
    }

    #[inline(always)]
    fn words(self, x: Self::I) -> Words {
        cast(x)
    }

    #[inline(always)]
    fn to_floats(self, x: Self::I) -> Self::V {
        x.map(|words| supported!(vcvtq_f32_s32(words)))
    }

    #[inline(always)]
    fn dot_pairs<const VNNI: bool>(self, sums: Self::I, input: i32, weights: &Words) -> Self::I {
        let weights = self.load_words(weights);
        from_fn(|quarter| {
            supported!({
                let (low, high) =
                    (vmovn_s32(weights[quarter]), vshrn_n_s32::<16>(weights[quarter]));
                vmlal_n_s16(
                    vmlal_n_s16(sums[quarter], low, input as i16),
                    high,
                    (input >> 16) as i16,
                )
            })
        })
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        supported!(
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        );
    }
}
