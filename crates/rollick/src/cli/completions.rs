//! `rollick completions`

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Command, console};

const EXAMPLES: &str = "\
Examples:
  source <(rollick completions bash)
  rollick completions fish > ~/.config/fish/completions/rollick.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> anyhow::Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "rollick", &mut script);
    console::print(String::from_utf8(script)?.trim_end())?;
    Ok(0)
}
