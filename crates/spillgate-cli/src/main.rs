//! The `spillgate` command.

mod listener;
mod problem;
mod serve;
mod settings;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use settings::Settings;

/// An exact, fast rate limiter
#[derive(Parser)]
#[command(name = "spillgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one per process")]
enum Command {
    /// Enforce limits: the decision API, forward-auth and the reverse proxy
    Serve(Settings),
}

fn main() -> ExitCode {
    let matches = Cli::command()
        .mut_subcommand("serve", settings::with_variables)
        .get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let outcome = match cli.command {
        Command::Serve(settings) => serve::run(settings),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
