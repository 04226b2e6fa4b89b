//! `spillgate completions`: a shell's completion script, made from the declared flags.

use std::io::Write;

use anyhow::Context;
use clap::{Args, Command};
use clap_complete::Shell;

#[derive(Args)]
#[command(after_help = "To try it in bash: source <(spillgate completions bash)")]
pub struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(wanted: Completions, mut command: Command) -> anyhow::Result<()> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(wanted.shell, &mut command, "spillgate", &mut script);
    (std::io::stdout().write_all(&script)).context("cannot write the script")
}
