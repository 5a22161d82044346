//! Reads the JSON files of a model's folder.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;

use crate::ModelError;

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T, ModelError> {
    let file = File::open(path).map_err(|error| ModelError::new(path, error))?;
    let text = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(file));
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_reader(text))
        .map_err(|error| ModelError::new(path, error))
}
