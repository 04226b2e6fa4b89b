//! What does not depend on the store, and what only the memory store does.

mod budgets;
mod keys;
mod limits;
mod memory;
mod model;
mod state;
#[cfg(feature = "stream")]
mod streams;
mod tasks;
mod threads;
mod timeouts;
mod turns;

use spillgate::{Algorithm, Limit};

fn limit(algorithm: Algorithm, rate: &str) -> Limit {
    Limit::new(algorithm, rate.parse().unwrap())
}
