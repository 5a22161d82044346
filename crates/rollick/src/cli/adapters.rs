//! The flags that name LoRA adapters.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::backend::{MOST_LORA_RANK, MOST_LORAS};
use crate::{Adapter, Engine, EngineConfig};

#[derive(clap::Args)]
#[command(next_help_heading = "Adapters")]
pub struct ServeFlags {
    /// Let clients load LoRA adapters from the server's file system, and name one as their model
    #[arg(long)]
    enable_lora: bool,
    /// The largest rank of an adapter (default: 128)
    #[arg(long, value_name = "R")]
    max_lora_rank: Option<NonZeroUsize>,
    /// The most adapters that are loaded at a time (default: 16)
    #[arg(long, value_name = "N")]
    max_loras: Option<NonZeroUsize>,
    /// Load this adapter at the start; repeat the flag for more
    #[arg(long, value_name = "NAME=FOLDER", value_parser = parse_module, requires = "enable_lora")]
    lora_modules: Vec<(String, PathBuf)>,
}

fn parse_module(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, folder) = text.split_once('=').ok_or("expected NAME=FOLDER")?;
    Ok((name.into(), folder.into()))
}

impl ServeFlags {
    /// `served_name` is that of the base.
    pub fn start(self, model: &str, served_name: &str, config: EngineConfig) -> Result<Engine> {
        let Self { enable_lora, max_lora_rank, max_loras, lora_modules } = self;
        let config = EngineConfig { enable_lora, max_lora_rank, max_loras, ..config };
        let engine = crate::load(model, &config)?;
        for (name, folder) in lora_modules {
            let taken = name == served_name || engine.adapter(&name).is_ok();
            ensure!(!taken, "--lora-modules: the name {name:?} is taken");
            load_as(&engine, &name, &folder)?;
        }
        Ok(engine)
    }
}

/// The settings for a command with these `--adapter` folders, which it takes at any size.
pub fn enable(folders: &[PathBuf], config: &EngineConfig) -> Result<EngineConfig> {
    if folders.is_empty() {
        return Ok(config.clone());
    }
    // A typing error should not cost the wait for a model.
    for folder in folders {
        ensure!(folder.is_dir(), "--adapter {}: there is no such folder", folder.display());
    }
    let [max_lora_rank, max_loras] = [MOST_LORA_RANK, MOST_LORAS].map(NonZeroUsize::new);
    Ok(EngineConfig { enable_lora: true, max_lora_rank, max_loras, ..config.clone() })
}

pub fn load(engine: &Engine, folders: &[PathBuf]) -> Result<Vec<Adapter>> {
    folders
        .iter()
        .enumerate()
        .map(|(name, folder)| load_as(engine, &name.to_string(), folder))
        .collect()
}

fn load_as(engine: &Engine, name: &str, folder: &Path) -> Result<Adapter> {
    let files = engine.read_adapter(folder)?;
    engine.load_adapter(name, files).with_context(|| format!("the adapter in {}", folder.display()))
}
