//! The choice of an instruction set, at run time.

#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Choice);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl Isa {
    pub const PORTABLE: Self = Self(Choice::Portable);

    /// The fastest comes last.
    pub fn all() -> Vec<Self> {
        let choices = [
            Some(Choice::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Choice::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().and_then(Avx2::with_vnni).map(Choice::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Choice::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().and_then(Avx512::with_vnni).map(Choice::Avx512),
            #[cfg(target_arch = "aarch64")]
            Some(Choice::Neon(Neon)),
        ];
        choices.into_iter().flatten().map(Self).collect()
    }

    pub fn best() -> Self {
        Self::all().pop().expect("the portable one is always there")
    }

    /// Without VNNI, which no name tells apart.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|isa| isa.name() == name)
    }

    /// Whether it has a kernel of its own for 4-bit weights.
    pub(crate) fn has_nibbles(self) -> bool {
        cfg!(target_arch = "x86_64") && !matches!(self.0, Choice::Portable)
    }

    pub fn name(self) -> &'static str {
        fn of<S: super::Simd>(_: S) -> &'static str {
            S::NAME
        }
        with_simd!(self, |s| of(s))
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`](super::Simd) value of an [`Isa`].
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            $crate::simd::Choice::Portable => {
                let $simd = $crate::simd::portable::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Choice::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Choice::Avx512($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Choice::Neon($simd) => $body,
        }
    };
}
pub(crate) use with_simd;
