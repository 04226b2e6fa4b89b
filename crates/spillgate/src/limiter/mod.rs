//! The handles that users hold. They build requests and hand them to a store.

mod asynchronous;
mod in_process;
mod request;
mod set;
mod wait;

pub use asynchronous::AsyncLimiter;
pub use in_process::Limiter;
pub use request::Request;
#[cfg(feature = "policy")]
pub(crate) use set::MAX_REQUESTS;
