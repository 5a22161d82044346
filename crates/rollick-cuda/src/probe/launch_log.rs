//! Appends each variant that runs, once and as a line of JSON, to the file that a variable names.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};

use super::Variant;
use super::watched::Watched;
use crate::CudaError;
use crate::gpu::{Call, Gpu};

const VARIABLE: &str = "ROLLICK_LAUNCH_LOG";

pub(crate) fn log_launches(gpu: Box<dyn Gpu>) -> Result<Box<dyn Gpu>, CudaError> {
    let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()) else {
        return Ok(gpu);
    };
    let file = File::options().create(true).append(true).open(&path);
    let unwritable = move |error: io::Error| {
        CudaError::Failed(format!(
            "cannot write {}, which {VARIABLE} names: {error}",
            path.display()
        ))
    };
    let (mut file, mut seen) = (file.map_err(&unwritable)?, HashSet::new());
    Ok(Box::new(Watched::new(gpu, move |calls: &[Call]| {
        for variant in calls.iter().map(Variant::of).filter(|&variant| seen.insert(variant)) {
            let line = serde_json::to_string(&variant).expect("it is plain data") + "\n";
            file.write_all(line.as_bytes()).map_err(&unwritable)?;
        }
        Ok(true)
    })))
}
