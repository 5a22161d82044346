//! The `rollick` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(rollick::cli::run(std::env::args_os()))
}
