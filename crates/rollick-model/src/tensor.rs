//! Stored weights.

use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    Bf16,
    F16,
}

impl DType {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }

    /// The type that holds the values of both.
    pub fn holding(self, other: Self) -> Self {
        if self == other { self } else { Self::F32 }
    }

    pub fn all_finite(self, bytes: &[u8]) -> bool {
        // Adding one to an exponent of all ones carries into the sign's place.
        let (exponents, ones, signs): (u32, u32, u32) = match self {
            Self::F32 => (0x7f80_0000, 0x0080_0000, 0x8000_0000),
            Self::Bf16 => (0x7f80_7f80, 0x0080_0080, 0x8000_8000),
            Self::F16 => (0x7c00_7c00, 0x0400_0400, 0x8000_8000),
        };
        let carry = |word: &[u8; 4]| (u32::from_le_bytes(*word) & exponents).wrapping_add(ones);
        let (words, rest) = bytes.as_chunks();
        let mut last = [0; 4];
        last[..rest.len()].copy_from_slice(rest);
        words.iter().fold(carry(&last), |all, word| all | carry(word)) & signs == 0
    }
}

pub(crate) type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A part of shared bytes, which keeps them all alive.
pub(crate) struct Slice(pub Bytes, pub Range<usize>);

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        &(*self.0).as_ref()[self.1.clone()]
    }
}

/// A tensor in host memory, under its name in transformers.
#[derive(Clone)]
pub struct NamedTensor {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Row-major and little-endian.
    pub data: Arc<dyn AsRef<[u8]> + Send + Sync>,
}

impl NamedTensor {
    pub(crate) fn bytes(&self) -> &[u8] {
        (*self.data).as_ref()
    }

    pub(crate) fn same_values(&self, other: &Self) -> bool {
        let (own, others) = (self.bytes(), other.bytes());
        self.dtype == other.dtype && (std::ptr::eq(own, others) || own == others)
    }

    pub(crate) fn view(&self) -> Tensor<'_> {
        let (&columns, outer) = self.shape.split_last().expect("a vector or a matrix");
        Tensor { dtype: self.dtype, rows: outer.iter().product(), columns, bytes: self.bytes() }
    }
}

/// A row-major matrix. A vector is one row.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// Little-endian, and maybe unaligned.
    pub bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    pub fn row(&self, row: usize) -> Tensor<'a> {
        let size = self.columns * self.dtype.size();
        Tensor { rows: 1, bytes: &self.bytes[row * size..][..size], ..*self }
    }

    /// The element at a flat index. Widening is exact.
    pub fn get(&self, index: usize) -> f32 {
        let short = || u16::from_le_bytes(self.bytes.as_chunks().0[index]);
        match self.dtype {
            DType::F32 => f32::from_le_bytes(self.bytes.as_chunks().0[index]),
            DType::Bf16 => bf16::from_bits(short()).to_f32(),
            DType::F16 => f16::from_bits(short()).to_f32(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_pattern_is_judged_finite_or_not_in_every_place() {
        for (bits, place) in (0..=u16::MAX).flat_map(|bits| [(bits, 0), (bits, 1), (bits, 2)]) {
            let mut shorts = [0xfb7f; 3];
            shorts[place] = bits;
            let bytes = shorts.map(u16::to_le_bytes).concat();
            assert_eq!(DType::Bf16.all_finite(&bytes), bf16::from_bits(bits).is_finite());
            assert_eq!(DType::F16.all_finite(&bytes), f16::from_bits(bits).is_finite());
            let float = f32::from_bits(u32::from(bits) << 16 | 0xffff);
            assert_eq!(DType::F32.all_finite(&float.to_le_bytes()), float.is_finite());
        }
    }
}
