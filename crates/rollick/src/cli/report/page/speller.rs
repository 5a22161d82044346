//! Finds the tokenizer for a line, since a rollout file has only ids.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::{Context, Result};

use crate::{Tokenizer, hub};

/// Each takes up to a second and some hundred MB.
const MAX_TOKENIZERS: usize = 4;

pub struct Speller {
    given: Option<Rc<Tokenizer>>,
    by_model: HashMap<String, Option<Rc<Tokenizer>>>,
    /// For both the page and the log.
    pub warnings: BTreeSet<String>,
}

fn load(model: &str, cached_only: bool) -> Result<Rc<Tokenizer>> {
    let tokenizer = Tokenizer::load(&hub::tokenizer_dir(model, cached_only)?)?;
    tokenizer.map(Rc::new).with_context(|| format!("{model:?} has no tokenizer.json"))
}

impl Speller {
    pub fn new(given: Option<&str>) -> Result<Self> {
        let given = given.map(|model| load(model, false)).transpose().context("--tokenizer")?;
        Ok(Self { given, by_model: HashMap::new(), warnings: BTreeSet::new() })
    }

    /// A name in a file causes no download.
    pub fn of(&mut self, model: &str) -> Option<Rc<Tokenizer>> {
        if self.given.is_some() {
            return self.given.clone();
        }
        if let Some(known) = self.by_model.get(model) {
            return known.clone();
        }
        let found = match self.by_model.len() < MAX_TOKENIZERS {
            true => load(model, true).map_err(|error| format!("{error:#}")),
            false => Err(format!("the lines name over {MAX_TOKENIZERS} models")),
        };
        let found = found.map_err(|why| {
            self.warnings.insert(format!("tokens are shown as ids ({why:.300}); give --tokenizer"))
        });
        self.by_model.entry(model.into()).or_insert(found.ok()).clone()
    }

    /// Warns if the tokens do not spell the text that was stored with them.
    pub fn check(&mut self, tokenizer: &Tokenizer, ids: &[u32], text: &str) {
        let spells = |skip| tokenizer.decode(ids, skip).is_ok_and(|own| own.contains(text.trim()));
        if !spells(true) && !spells(false) {
            let warning = "the tokens of some lines do not spell their `text`; if the lines were not \
                           edited, give the right --tokenizer";
            self.warnings.insert(warning.into());
        }
    }
}
