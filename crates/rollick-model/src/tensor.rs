//! A borrowed view of stored weights.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    pub fn to_f32(&self) -> Vec<f32> {
        (0..self.rows * self.columns).map(|index| self.get(index)).collect()
    }
}
