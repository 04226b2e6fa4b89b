//! The settings of `serve`. Each is declared once, as a field: `max_connections` is the flag
//! `--max-connections`, the variable `SPILLGATE_MAX_CONNECTIONS` and the file's `max_connections`.

use std::net::SocketAddr;
use std::num::NonZeroUsize;

use clap::{Args, Command};

/// Everything that `serve` can be told.
#[derive(Args)]
pub struct Settings {
    /// Address of the decision API and forward-auth; keep it private
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,

    /// Threads that serve requests [default: the cores available]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

/// Gives every flag its variable.
pub fn with_variables(command: Command) -> Command {
    command.mut_args(|arg| {
        let variable = format!("SPILLGATE_{}", arg.get_id().as_str().to_uppercase());
        arg.env(variable).hide_env_values(true)
    })
}
