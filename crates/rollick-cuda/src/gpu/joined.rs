//! Joins a folder of kernels into one source. build.rs uses this file too.

use std::path::Path;
use std::{fs, io};

/// Everything that follows the prelude, marked so that messages name the original lines.
pub fn after_prelude(folder: &Path) -> io::Result<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.retain(|name| name.ends_with(".cu"));
    names.sort();
    let section = |name: &str| Ok(format!("#line 1 \"kernels/{name}\"\n{}\n", read(folder, name)?));
    ["common.cuh"].into_iter().chain(names.iter().map(String::as_str)).map(section).collect()
}

/// Its error names the file.
pub fn read(folder: &Path, name: &str) -> io::Result<String> {
    fs::read_to_string(folder.join(name))
        .map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
}
