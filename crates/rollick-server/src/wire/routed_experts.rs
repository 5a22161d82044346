//! Routed experts as vLLM returns them: a `.npy` file in base64.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use rollick_engine::RoutedExperts;

/// With the format's version, 1.0.
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// The values start at a multiple of this.
const ALIGNMENT: usize = 64;

pub(crate) fn encode(experts: &RoutedExperts) -> String {
    let mut file = header(if experts.is_narrow() { "|u1" } else { "<u2" }, experts.shape());
    file.extend(experts.to_bytes());
    BASE64_STANDARD.encode(file)
}

fn header(dtype: &str, [tokens, layers, top_k]: [usize; 3]) -> Vec<u8> {
    let dict = format!(
        "{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({tokens}, {layers}, {top_k}), }}"
    );
    let before = MAGIC.len() + size_of::<u16>();
    let len = (before + dict.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let padded = format!("{dict:width$}\n", width = len - 1);
    [MAGIC, &(len as u16).to_le_bytes(), padded.as_bytes()].concat()
}
