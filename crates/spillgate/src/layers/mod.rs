//! The tower layers: one for servers, and one that paces clients.

mod pacing;
mod server;

pub use self::pacing::{NoTurn, Pacing, PacingLayer};
pub use self::server::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
