//! Plain Rust, which the compiler vectorizes for the build's baseline.

use std::array::from_fn;

use half::f16;

use super::{LANES, Lanes, Simd, Words};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

macro_rules! lanewise {
    ($($name:ident($($arg:ident),+) => $lane:expr;)+) => {$(
        #[inline]
        fn $name(self, $($arg: Lanes),+) -> Lanes {
            from_fn(|lane| {
                $(let $arg = $arg[lane];)+
                $lane
            })
        }
    )+};
}

impl Simd for Portable {
    type V = Lanes;
    type I = Words;
    const NAME: &str = "portable";
    // So that the tests reach these tiles on every machine.
    const WIDE: bool = true;
    const TILE_ROWS: usize = 12;

    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline]
    fn splat(self, x: f32) -> Lanes {
        [x; LANES]
    }

    #[inline]
    fn load(self, x: &Lanes) -> Lanes {
        *x
    }

    #[inline]
    fn load_bf16(self, x: &[u32; LANES / 2]) -> Lanes {
        from_fn(|i| f32::from_bits(if i < 8 { x[i] << 16 } else { x[i - 8] & 0xffff_0000 }))
    }

    #[inline]
    fn load_f16(self, x: &[u16; LANES]) -> Lanes {
        x.map(|bits| f16::from_bits(bits).to_f32())
    }

    #[inline]
    fn lanes(self, x: Lanes) -> Lanes {
        x
    }

    lanewise! {
        add(a, b) => a + b;
        sub(a, b) => a - b;
        mul(a, b) => a * b;
        div(a, b) => a / b;
        mul_add(a, b, c) => a.mul_add(b, c);
        max(a, b) => if a > b { a } else { b };
        min(a, b) => if a < b { a } else { b };
        zero_if_less(a, b, x) => if a < b { 0.0 } else { x };
        low_bits_to_exponent(x) => f32::from_bits(x.to_bits() << 23);
    }

    #[inline]
    fn load_words(self, x: &Words) -> Words {
        *x
    }

    #[inline]
    fn words(self, x: Words) -> Words {
        x
    }

    #[inline]
    fn to_floats(self, x: Words) -> Lanes {
        x.map(|word| word as f32)
    }

    #[inline]
    fn dot_pairs<const VNNI: bool>(self, sums: Words, input: i32, weights: &Words) -> Words {
        let low = |word: i32| i32::from(word as i16);
        let dot = |word| (low(word) * low(input)).wrapping_add((word >> 16) * (input >> 16));
        from_fn(|lane| sums[lane].wrapping_add(dot(weights[lane])))
    }

    #[inline]
    fn at_least(self, a: Lanes, b: Lanes) -> u32 {
        (0..LANES).fold(0, |bits, lane| bits | u32::from(a[lane] >= b[lane]) << lane)
    }
}
