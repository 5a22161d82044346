//! The lines of one file, or of several that count as one.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use crate::cli::console::{Progress, count};
use crate::cli::lines::Lines;
use crate::cli::rollout::MAX_LINE_BYTES;

#[derive(Clone, Copy)]
pub struct Source<'a>(pub &'a [PathBuf]);

impl Source<'_> {
    pub fn name(self) -> String {
        let first =
            if self.0[0] == *"-" { "stdin".into() } else { self.0[0].display().to_string() };
        match self.0.len() as u64 - 1 {
            0 => first,
            more => format!("{first} and {}", count(more, "more file")),
        }
    }

    /// Visits each line with its index among them all, and puts its place before any error.
    pub fn read(self, mut visit: impl FnMut(u64, &str) -> Result<ControlFlow<()>>) -> Result<()> {
        let (mut progress, mut index) = (Progress::spinner("lines read"), 0);
        for path in self.0 {
            let lines = Lines::open(path, MAX_LINE_BYTES)?;
            let name = lines.name.clone();
            for line in lines {
                let line = line?;
                let flow = (line.text.map_err(|problem| anyhow!(problem)))
                    .and_then(|text| visit(index, &text))
                    .with_context(|| format!("{name}, line {}", line.number))?;
                if flow.is_break() {
                    return Ok(());
                }
                index += 1;
                progress.advance();
            }
        }
        Ok(())
    }
}
