//! Keeping a memory store's usage across restarts. docs/state.md describes the format.

mod envelope;
mod file;
mod format;
mod load;
mod save;
mod sieve;

pub use file::{Found, StateFile};
pub use load::Restored;

fn damaged(cause: &str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, cause)
}
