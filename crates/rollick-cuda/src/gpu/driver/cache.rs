//! Keeps compiled kernels on disk. A cache that fails costs only the time to compile.

use std::io::Write;
use std::path::Path;
use std::{fs, io};

use super::nvrtc::{Binary, Nvrtc};
use crate::CudaError;

pub(super) fn binary(nvrtc: &Nvrtc, source: &str, sm: i32) -> Result<Binary, CudaError> {
    let compile = || {
        tracing::info!("compiling the CUDA kernels for sm_{sm}");
        nvrtc.compile(source, sm)?.binary()
    };
    let Some(folder) = dirs::cache_dir() else { return compile() };
    let key =
        blake3::hash(format!("{:?}{:?}{source}", nvrtc.version, nvrtc.options(sm)).as_bytes());
    cached(&folder.join("rollick/kernels").join(key.to_string()), compile)
}

fn cached(
    path: &Path,
    compile: impl FnOnce() -> Result<Binary, CudaError>,
) -> Result<Binary, CudaError> {
    if let Some(binary) = read(path) {
        return Ok(binary);
    }
    let binary = compile()?;
    if let Err(error) = write(path, &binary) {
        tracing::warn!("cannot cache the CUDA kernels in {}: {error}", path.display());
    }
    Ok(binary)
}

/// A file is a checksum, a line of kernel names and the cubin. The driver takes a cubin without its
/// length, so it must never see a damaged one.
fn read(path: &Path) -> Option<Binary> {
    let file = fs::read(path).ok()?;
    let (checksum, body) = file.split_first_chunk()?;
    if blake3::hash(body).as_bytes() != checksum {
        return None;
    }
    let (names, cubin) = body.split_at(body.iter().position(|&byte| byte == b'\n')? + 1);
    let kernels = str::from_utf8(names).ok()?.split_whitespace().map(String::from).collect();
    Some(Binary { kernels, cubin: cubin.into() })
}

fn write(path: &Path, binary: &Binary) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let body = [binary.kernels.join(" ").as_bytes(), b"\n", &binary.cubin].concat();
    // Many workers start at once, and each must see a whole file or none.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(blake3::hash(&body).as_bytes())?;
    file.write_all(&body)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(cubin: &[u8]) -> Binary {
        Binary { kernels: vec!["one".into(), "two".into()], cubin: cubin.into() }
    }

    #[test]
    fn a_file_is_reused_until_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/key");
        let get = |cubin| cached(&path, || Ok(sample(cubin))).unwrap();
        assert_eq!(get(b"first\n"), sample(b"first\n"));
        assert_eq!(get(b"second"), sample(b"first\n"));
        let file = fs::read(&path).unwrap();
        fs::write(&path, &file[..file.len() - 1]).unwrap();
        assert_eq!(get(b"third."), sample(b"third."));
        assert_eq!(get(b"fourth"), sample(b"third."));
    }

    #[test]
    fn an_unwritable_cache_is_not_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(cached(&file.path().join("key"), || Ok(sample(b""))).is_ok());
    }
}
