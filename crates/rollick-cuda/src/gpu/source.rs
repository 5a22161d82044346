//! The kernels' source: the build's own, or a folder that is swapped in to try a change on a GPU.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use super::joined;
use crate::CudaError;

pub(super) const VARIABLE: &str = "ROLLICK_KERNELS";

pub(super) const BUILT_IN: &str = concat!(
    include_str!("../../kernels/prelude.cuh"),
    include_str!(concat!(env!("OUT_DIR"), "/kernels.cu"))
);

pub(super) fn swapped_folder() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(super) fn load() -> Result<Cow<'static, str>, CudaError> {
    let Some(folder) = swapped_folder() else { return Ok(BUILT_IN.into()) };
    let source = read(&folder)?;
    tracing::warn!("the CUDA kernels come from {}, as {VARIABLE} says", folder.display());
    Ok(source.into())
}

/// What the `numerics` id gains, since other kernels may give other bits.
pub(super) fn suffix(source: &str) -> String {
    if source == BUILT_IN {
        return String::new();
    }
    format!("-{}", &blake3::hash(source.as_bytes()).to_hex()[..8])
}

fn read(folder: &Path) -> Result<String, CudaError> {
    let prelude = joined::read(folder, "prelude.cuh");
    prelude.and_then(|prelude| Ok(prelude + &joined::after_prelude(folder)?)).map_err(|error| {
        CudaError::Failed(format!(
            "{VARIABLE} must name a folder like crates/rollick-cuda/kernels, and is {} ({error})",
            folder.display()
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_copy_of_the_kernels_is_marked_once_it_differs() {
        let copy = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
            let entry = entry.unwrap();
            fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
        let mark = || suffix(&read(copy.path()).unwrap());
        assert_eq!(mark(), "");
        fs::write(copy.path().join("new.cu"), "// one").unwrap();
        let first = mark();
        fs::write(copy.path().join("prelude.cuh"), "// two").unwrap();
        assert!(first.len() == 9 && mark().len() == 9 && mark() != first);

        fs::remove_file(copy.path().join("common.cuh")).unwrap();
        let message = read(copy.path()).unwrap_err().to_string();
        assert!(message.contains(VARIABLE) && message.contains("common.cuh"), "{message}");
    }
}
