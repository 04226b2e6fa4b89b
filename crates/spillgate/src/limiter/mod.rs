//! The handles that users hold. They build requests and hand them to a store.

mod admission;
mod async_request;
mod asynchronous;
mod blocks;
mod concurrency;
#[cfg(feature = "_shared")]
mod in_flight;
mod in_process;
mod queue;
mod request;
mod reservation;
mod set;
mod unclaimed;
mod wait;

#[cfg(feature = "policy")]
pub(crate) use admission::{Admission, Manner, admit};
pub use asynchronous::AsyncLimiter;
pub use concurrency::{Concurrency, Slot};
pub use in_process::Limiter;
pub(crate) use queue::Queues;
pub use request::Request;
pub use reservation::Reservation;
#[cfg(feature = "policy")]
pub(crate) use set::MAX_REQUESTS;
#[cfg(feature = "policy")]
pub(crate) use unclaimed::Unclaimed;
