//! Arrays as vLLM returns them: a `.npy` file in base64.

use std::iter::repeat;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use rollick_engine::RoutedExperts;

/// With the format's version, 1.0.
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// The values start at a multiple of this.
const ALIGNMENT: usize = 64;

pub(crate) fn of_experts(experts: &RoutedExperts) -> String {
    encode(if experts.is_narrow() { "|u1" } else { "<u2" }, &experts.shape(), experts.to_bytes())
}

/// Short rows are padded with negative infinity.
pub(crate) fn of_logprobs(rows: &[&[f32]]) -> String {
    let width = rows.iter().map(|row| row.len()).max().unwrap_or(0);
    let padded =
        rows.iter().flat_map(|row| row.iter().chain(repeat(&f32::NEG_INFINITY)).take(width));
    encode("<f4", &[rows.len(), width], padded.flat_map(|own| own.to_le_bytes()).collect())
}

fn encode(dtype: &str, shape: &[usize], values: Vec<u8>) -> String {
    let shape = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let dict = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}");
    let before = MAGIC.len() + size_of::<u16>();
    let len = (before + dict.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let padded = format!("{dict:width$}\n", width = len - 1);
    BASE64_STANDARD
        .encode([MAGIC, &(len as u16).to_le_bytes(), padded.as_bytes(), &values].concat())
}
