//! `--html`: one page that needs nothing else.

mod cards;
mod overview;
mod selection;
mod speller;
mod tokens;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, context};

use self::cards::Cards;
use self::overview::Overview;
pub use self::selection::Selection;
use self::speller::Speller;
use super::source::Source;
use super::study::Study;
use crate::cli::console::count;

/// Its name ends in .html, which turns escaping on.
const TEMPLATE: (&str, &str) = ("page.html", include_str!("page.html"));

/// How every page of ours starts.
const OPENING: &str = "<!doctype html>";

pub struct Page<'a> {
    path: &'a Path,
    speller: Speller,
    pub selection: Selection,
}

impl<'a> Page<'a> {
    /// Refuses what it can before the files are read.
    pub fn new(path: &'a Path, sources: &[Source], tokenizer: Option<&str>) -> Result<Self> {
        ensure!(sources.len() <= 2, "--html shows one file or two; --merge takes more as one");
        for input in sources.iter().flat_map(|source| source.0) {
            let is_stream = input == "-" || input.metadata().is_ok_and(|found| !found.is_file());
            ensure!(
                !is_stream,
                "--html reads its input twice, and {} is not a file",
                input.display()
            );
        }
        let folder = path.parent().filter(|&folder| folder != "").unwrap_or(Path::new("."));
        ensure!(
            path != "-" && folder.is_dir() && !path.is_dir(),
            "--html must be a file in a folder that exists, and {} is not",
            path.display()
        );
        if path.is_file() {
            let mut start = Vec::new();
            (File::open(path)
                .and_then(|file| file.take(OPENING.len() as u64).read_to_end(&mut start)))
            .with_context(|| format!("cannot open {}", path.display()))?;
            ensure!(
                OPENING.as_bytes().starts_with(&start),
                "--html would overwrite {}, which is not a page",
                path.display()
            );
        }
        Ok(Self { path, speller: Speller::new(tokenizer)?, selection: Selection::default() })
    }

    pub fn write(self, study: &Study, sources: &[Source]) -> Result<()> {
        let reward = study.files[0].reward.as_ref();
        let mut cards = Cards {
            speller: self.speller,
            spellings: Default::default(),
            threshold: reward.map_or(0.0, |reward| reward.pass_threshold),
            alternatives: 0,
        };
        let all_groups = self.selection.offered;
        let groups = cards.read(&self.selection.finish(), sources)?;
        let mut tags = BTreeMap::<_, usize>::new();
        groups
            .iter()
            .flat_map(|group| &group.tags)
            .for_each(|&tag| *tags.entry(tag).or_default() += 1);
        let files: Vec<_> =
            study.files.iter().map(|file| Overview::new(file, &study.files)).collect();
        let values = context! {
            files => Serde(&files),
            comparison => Serde(study.comparison.as_ref().map(|comparison| comparison.rows())),
            groups => Serde(&groups),
            all_groups,
            rewarded => reward.is_some(),
            tags => Serde(&tags),
            warnings => Serde(&cards.speller.warnings),
            alternatives => cards.alternatives,
            max_alternatives => tokens::MAX_ALTERNATIVES,
            spellings => cards.spellings.to_json()?,
            style => include_str!("page.css"),
            script => include_str!("page.js"),
        };
        let page = Environment::new().render_named_str(TEMPLATE.0, TEMPLATE.1, values)?;
        let name = self.path.display();
        fs::write(self.path, page).with_context(|| format!("cannot write {name}"))?;
        cards.speller.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!("wrote {name}, with {} of {}", groups.len(), count(all_groups, "group"));
        Ok(())
    }
}
