//! An exact, fast rate limiter, with five algorithms.
//!
//! ```
//! use spillgate::{Limit, Limiter};
//!
//! let limiter = Limiter::new(Limit::token_bucket("100/min".parse()?));
//! let decision = limiter.check("alice");
//! if !decision.is_allowed() {
//!     println!("try again in {:?}", decision.retry_after());
//! }
//! # Ok::<(), spillgate::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Limit within one process | [`Limiter`] |
//! | Write code that runs on any store | [`Store`] and [`AsyncLimiter`] |
//! | Choose an algorithm and its options | [`Algorithm`] and [`Limit`] |
//! | Pace your own calls instead of rejecting them | [`Limiter::wait`] |
//! | Give a request a cost or a deadline | [`Request`] |
//! | Apply several limits, all or nothing | [`Limiter::check_all`] |
//! | Charge an estimate, or count only failures | [`Reservation`] |
//! | Block a key that goes over its limit | [`Limiter::with_ban`] |
//! | Limit requests in flight | [`Concurrency`] |
//! | Have a limit that differs by key | [`Limiter::with_limit`] |
//! | Cap memory, or share the cap between limiters | [`MemoryStore`] |
//! | Keep usage across restarts | [`StateFile`] |
//! | Test without sleeping | [`ManualClock`] |
//!
//! # Features
//!
//! None is on by default, and without them no async runtime is needed.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis`, `hazelcast` | Stores that many processes share, on tokio: `Store::connect` and `StoreBuilder` |
//! | `calendar` | `Limit::calendar`: quotas by the day, week, month or year of a time zone |
//! | `policy` | The modules `policy` and `http`: rules from a file, and deciding HTTP requests by them |
//! | `tower` | `http::RateLimitLayer`, for axum and hyper, and `http::PacingLayer`, for clients |
//! | `tonic` | The same layer in a tonic server |

mod algorithm;
#[cfg(feature = "calendar")]
mod calendar;
mod clock;
mod decision;
mod error;
#[cfg(feature = "policy")]
pub mod http;
pub mod key;
#[cfg(feature = "tower")]
mod layers;
mod limit;
pub mod limiter;
#[cfg(feature = "redis")]
#[doc(hidden)]
pub mod pem;
#[cfg(feature = "policy")]
pub mod policy;
mod rate;
pub mod store;
#[cfg(feature = "policy")]
#[doc(hidden)]
pub mod throttle;
#[cfg(feature = "policy")]
mod web;

pub use clock::ManualClock;
pub use decision::Decision;
pub use error::Error;
pub use limit::{Algorithm, Limit, Refill};
pub use rate::{Rate, parse_duration};
#[doc(inline)]
pub use {
    key::Key,
    limiter::{AsyncLimiter, Concurrency, Limiter},
    store::Store,
};

// Programs import these from the root too. The reference shows each in its module only.
#[cfg(feature = "_shared")]
#[doc(hidden)]
pub use store::{OnStoreError, SharedStats, StoreBuilder};
#[doc(hidden)]
pub use {
    key::{KeySink, Parts},
    limiter::{Decisions, Receipt, Request, Reservation, Slot},
    store::{Found, MemoryStats, MemoryStore, MemoryStoreBuilder, Restored, StateFile},
};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
