//! HTTP on both sides of a decision: who sent the request, and what the answer says.
#![cfg_attr(feature = "tower", doc = "")]
#![cfg_attr(
    feature = "tower",
    doc = "To protect a tower service, start at [`RateLimitLayer`]; to pace a client, at [`PacingLayer`]."
)]

pub(crate) mod client;
pub(crate) mod grpc;
pub(crate) mod grpc_web;
pub(crate) mod headers;
#[cfg(feature = "tower")]
mod layer;
pub(crate) mod network;
#[cfg(feature = "tower")]
mod pacing;
pub(crate) mod rejection;
pub(crate) mod request;
pub(crate) mod retry_after;
mod tab_body;
pub(crate) mod translated;

pub use self::headers::{HeaderStyle, RateLimitHeaders};
#[cfg(feature = "tower")]
pub use self::layer::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
pub use self::network::Network;
#[cfg(feature = "tower")]
pub use self::pacing::{NoTurn, Pacing, PacingLayer};
pub use self::rejection::{Rejection, problem};
pub use self::request::HttpRequest;
pub use self::retry_after::parse_retry_after;
pub use self::tab_body::TabBody;

/// By default, a server's `Retry-After` is believed up to this.
pub(crate) const DEFAULT_MAX_PAUSE: std::time::Duration = std::time::Duration::from_secs(86_400);
