//! AVX2, FMA and F16C: sixteen lanes in two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Lanes, RUN, RUN_FETCHES, Run, RunWeights, Simd, Words};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2 {
    vnni: bool,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self { vnni: false })
    }

    pub fn with_vnni(self) -> Option<Self> {
        is_x86_feature_detected!("avxvnni").then_some(Self { vnni: true })
    }
}

/// As assembly, so that the kernels around it are compiled once for CPUs with and without it.
///
/// # Safety
/// The CPU has AVX-VNNI.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn dpwssd(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sums
}

/// [`Simd::dot_runs`], as assembly for the sake of its order. Zen 3 spreads two multiplications and then
/// two additions over its pipes better than the compiler's alternation, and no register is to spare.
#[inline]
#[target_feature(enable = "avx2")]
fn dot_runs<const R: usize, const SIGN: i16>(
    rows: &[[Run; R]],
    RunWeights { first, second, summed }: RunWeights,
    (next, stride): (*const u8, usize),
) -> [[__m256i; 2]; R] {
    const { assert!(R <= 6 && RUN == 8 && SIGN.abs() <= 1) };
    let runs = rows.len();
    assert!((1..=first.len()).contains(&runs));
    assert!(SIGN == 0 || second.len().min(summed.len()) >= runs);
    let mut sums = [[_mm256_setzero_si256(); 2]; 6];
    // SAFETY: it reads `runs` elements of `rows` and `first`. Only with a sign does it read as many of
    // `second` and write as many of `summed`. A prefetch needs no valid address.
    unsafe {
        asm!(
            ".p2align 5",
            "2:",
            ".rept {fetches}",
            "    prefetcht0 [{next}]",
            "    add {next}, {stride}",
            ".endr",
            ".irp step, 0, 1, 2, 3, 4, 5, 6, 7",
            r"   vmovdqu ymm6, [{first} + 64 * \step]",
            r"   vmovdqu ymm7, [{first} + 64 * \step + 32]",
            "    .if {sign} > 0",
            r"       vpaddw ymm6, ymm6, [{second} + 64 * \step]",
            r"       vpaddw ymm7, ymm7, [{second} + 64 * \step + 32]",
            "    .elseif {sign} < 0",
            r"       vpsubw ymm6, ymm6, [{second} + 64 * \step]",
            r"       vpsubw ymm7, ymm7, [{second} + 64 * \step + 32]",
            "    .endif",
            "    .if {sign} != 0",
            r"       vmovdqu [{summed} + 64 * \step], ymm6",
            r"       vmovdqu [{summed} + 64 * \step + 32], ymm7",
            "    .endif",
            "    .irp row, 0, 1, 2, 3, 4, 5",
            r"       .if \row < {height}",
            r"           vpbroadcastd ymm9, dword ptr [{rows} + 32 * \row + 4 * \step]",
            "            vpmaddwd ymm8, ymm9, ymm6",
            "            vpmaddwd ymm9, ymm9, ymm7",
            r"           vpaddd ymm\row, ymm\row, ymm8",
            r"           vpaddd ymm1\row, ymm1\row, ymm9",
            "        .endif",
            "    .endr",
            ".endr",
            "add {rows}, 32 * {height}",
            "add {first}, 512",
            "add {second}, 512",
            "add {summed}, 512",
            "dec {runs}",
            "jnz 2b",
            height = const R,
            sign = const SIGN,
            fetches = const RUN_FETCHES,
            runs = inout(reg) runs => _,
            rows = inout(reg) rows.as_ptr() => _,
            first = inout(reg) first.as_ptr() => _,
            second = inout(reg) second.as_ptr() => _,
            summed = inout(reg) summed.as_mut_ptr() => _,
            next = inout(reg) next => _,
            stride = in(reg) stride,
            inout("ymm0") sums[0][0], inout("ymm10") sums[0][1],
            inout("ymm1") sums[1][0], inout("ymm11") sums[1][1],
            inout("ymm2") sums[2][0], inout("ymm12") sums[2][1],
            inout("ymm3") sums[3][0], inout("ymm13") sums[3][1],
            inout("ymm4") sums[4][0], inout("ymm14") sums[4][1],
            inout("ymm5") sums[5][0], inout("ymm15") sums[5][1],
            out("ymm6") _, out("ymm7") _, out("ymm8") _, out("ymm9") _,
            options(nostack)
        );
    }
    *sums.first_chunk().expect("there are at most six rows")
}

macro_rules! supported {
    ($intrinsics:expr) => {
        // SAFETY: an `Avx2` exists only on a CPU with these instructions, and none of those used
        // here reads or writes through a pointer.
        unsafe { $intrinsics }
    };
}

macro_rules! halfwise {
    ($($name:ident($($arg:ident),+) => $half:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Self::V),+) -> Self::V {
            supported!([{ $(let $arg = $arg[0];)+ $half }, { $(let $arg = $arg[1];)+ $half }])
        }
    )+};
}

impl Simd for Avx2 {
    type V = [__m256; 2];
    type I = [__m256i; 2];
    const NAME: &str = "AVX2";
    const STRASSEN: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        // Never inlined, so that each kernel has the registers to itself.
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,popcnt")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        supported!(enabled(kernel))
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::V {
        [supported!(_mm256_set1_ps(x)); 2]
    }

    #[inline(always)]
    fn load(self, x: &Lanes) -> Self::V {
        cast(*x)
    }

    #[inline(always)]
    fn load_bf16(self, x: &[u32; LANES / 2]) -> Self::V {
        let (words, mut high_half) = (cast(*x), !0xffff);
        // If the compiler sees the mask, it emits a blend, with which a product is a tenth slower on Zen 3.
        // SAFETY: there is no instruction in it.
        unsafe {
            asm!("/* {:e} */", inout(reg) high_half, options(pure, nomem, nostack, preserves_flags))
        };
        supported!([
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)),
            _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(high_half))),
        ])
    }

    #[inline(always)]
    fn load_f16(self, x: &[u16; LANES]) -> Self::V {
        let [low, high]: [__m128i; 2] = cast(*x);
        supported!([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
    }

    #[inline(always)]
    fn lanes(self, x: Self::V) -> Lanes {
        cast(x)
    }

    halfwise! {
        add(a, b) => _mm256_add_ps(a, b);
        sub(a, b) => _mm256_sub_ps(a, b);
        mul(a, b) => _mm256_mul_ps(a, b);
        div(a, b) => _mm256_div_ps(a, b);
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c);
        max(a, b) => _mm256_max_ps(a, b);
        min(a, b) => _mm256_min_ps(a, b);
        zero_if_less(a, b, x) => _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, b), x);
        low_bits_to_exponent(x) => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x)));
    }

    #[inline(always)]
    fn at_least(self, a: Self::V, b: Self::V) -> u32 {
        let low = supported!(_mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(a[0], b[0])));
        let high = supported!(_mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(a[1], b[1])));
        (low | high << 8) as u32
    }

    #[inline(always)]
    fn mul_add_column<const R: usize, const P: usize>(
        self,
        inputs: &[f32; R],
        weights: Self::V,
        sums: &mut [[Self::V; P]; R],
        column: usize,
    ) {
        // Twelve sums leave four registers: both halves of one panel and an input, or, across two
        // panels, three inputs and one half.
        for step in 0..2 * R {
            let (r, half) = if P == 1 { (step / 2, step % 2) } else { (step % R, step / R) };
            let sum = &mut sums[r][column][half];
            *sum = supported!(_mm256_fmadd_ps(_mm256_set1_ps(inputs[r]), weights[half], *sum));
        }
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
        supported!([_mm256_cvtepi32_ps(x[0]), _mm256_cvtepi32_ps(x[1])])
    }

    fn has_vnni(self) -> bool {
        self.vnni
    }

    #[inline(always)]
    fn dot_pairs<const VNNI: bool>(
        self,
        mut sums: Self::I,
        input: i32,
        weights: &Words,
    ) -> Self::I {
        debug_assert!(self.vnni || !VNNI);
        let input = supported!(_mm256_set1_epi32(input));
        for (sum, weights) in sums.iter_mut().zip(self.load_words(weights)) {
            *sum = supported!(match VNNI {
                true => dpwssd(*sum, input, weights),
                false => _mm256_add_epi32(*sum, _mm256_madd_epi16(input, weights)),
            });
        }
        sums
    }

    #[inline(always)]
    fn dot_runs<const R: usize, const SIGN: i16>(
        self,
        rows: &[[Run; R]],
        weights: RunWeights,
        ahead: (*const u8, usize),
    ) -> [Self::I; R] {
        // SAFETY: an `Avx2` exists only on a CPU with AVX2.
        unsafe { dot_runs::<R, SIGN>(rows, weights, ahead) }
    }

    #[inline(always)]
    fn dot_nibbles(self, inputs: &[i32; 8], weights: &[Words; 4]) -> Self::I {
        supported!({
            // Sixteen products of 15 and 127 fit in an i16.
            let (mut sums, mask) = ([_mm256_setzero_si256(); 2], _mm256_set1_epi8(15));
            for (index, weights) in weights.iter().enumerate() {
                let first = _mm256_set1_epi32(inputs[2 * index]);
                let second = _mm256_set1_epi32(inputs[2 * index + 1]);
                for (sum, both) in sums.iter_mut().zip(self.load_words(weights)) {
                    let low = _mm256_maddubs_epi16(_mm256_and_si256(both, mask), first);
                    let high = _mm256_and_si256(_mm256_srli_epi16::<4>(both), mask);
                    *sum = _mm256_add_epi16(
                        _mm256_add_epi16(*sum, low),
                        _mm256_maddubs_epi16(high, second),
                    );
                }
            }
            let ones = _mm256_set1_epi16(1);
            [_mm256_madd_epi16(sums[0], ones), _mm256_madd_epi16(sums[1], ones)]
        })
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        supported!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }
}
