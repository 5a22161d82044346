//! Parquet, read a page at a time.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use anyhow::{Result, anyhow, bail, ensure};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetStatisticsPolicy};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::reader::RowIter;

use super::parquet_value::row_to_json;
use crate::cli::generate::row::{PromptKey, TOOLS};
use crate::cli::lines::Line;

/// Rows that are decoded at once. Few, since each may be megabytes.
const BATCH_ROWS: usize = 32;

pub fn rows(path: &Path, key: PromptKey) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
    let file = open(path)?;
    let options = ReadOptionsBuilder::new()
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .build();
    let reader = guarded(|| SerializedFileReader::new_with_options(file, options))?;
    check(reader.metadata())?;
    let schema = reader.metadata().file_metadata().schema_descr().root_schema_ptr();
    let columns = || schema.get_fields().iter().map(|column| column.name());
    ensure!(columns().any(|column| key.names().any(|key| key == column)), key.missing(columns()));
    let is_prompt = |column| key.names().chain([TOOLS]).any(|key| key == column);
    let in_prompt: Vec<bool> = columns().map(is_prompt).collect();

    let mut rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_ROWS);
    Ok((1..).map_while(move |number| {
        let next =
            || Ok(rows.next().transpose()?.map(|row| row_to_json(&row, &schema, &in_prompt)));
        guarded(next).transpose().map(|text| Ok(Line { number, text: text? }))
    }))
}

fn open(path: &Path) -> Result<File> {
    const NOT_A_FILE: &str =
        "Parquet is read from its end, so it cannot be piped or gzipped; give the file itself";
    ensure!(path != "-" && path.is_file(), NOT_A_FILE);
    let (mut file, mut magic) = (File::open(path)?, [0; 4]);
    file.read_exact(&mut magic)?;
    ensure!(&magic == b"PAR1", NOT_A_FILE);
    let footer_at = file.seek(SeekFrom::End(-4))?;
    file.read_exact(&mut magic)?;
    ensure!(footer_at > 0 && &magic == b"PAR1", "it is cut off: its Parquet footer is missing");
    Ok(file)
}

fn check(metadata: &ParquetMetaData) -> Result<()> {
    let groups = metadata.row_groups();
    let rows: i128 = groups.iter().map(|group| i128::from(group.num_rows())).sum();
    ensure!(
        rows == metadata.file_metadata().num_rows().into(),
        "its Parquet data is corrupt (its counts of rows disagree)"
    );
    for column in groups.iter().flat_map(|group| group.columns()) {
        let codec = match column.compression() {
            Compression::BROTLI(_) => "Brotli",
            Compression::LZ4 | Compression::LZ4_RAW => "LZ4",
            Compression::LZO => "LZO",
            _ => continue,
        };
        bail!("it is compressed with {codec}; save it with snappy, zstd or gzip");
    }
    Ok(())
}

/// The library meets some corrupt files with a panic. This makes that an error like the others.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    thread_local!(static QUIET: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !QUIET.get() {
                report(panic);
            }
        }));
    });
    QUIET.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    QUIET.set(false);
    let detail = match outcome {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => (panic.downcast_ref::<String>().cloned())
            .or_else(|| panic.downcast_ref::<&str>().map(|&message| message.into()))
            .unwrap_or_default(),
    };
    let detail = detail.replace(char::is_control, " ");
    Err(anyhow!("its Parquet data is corrupt, or of a kind that cannot be read ({detail:.200})"))
}
