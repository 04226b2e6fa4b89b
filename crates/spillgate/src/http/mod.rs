//! HTTP on both sides of a decision: who sent the request, and what the answer says.
#![cfg_attr(feature = "tower", doc = "")]
#![cfg_attr(
    feature = "tower",
    doc = "To protect a tower service, start at [`RateLimitLayer`]."
)]

pub(crate) mod client;
mod grpc;
pub(crate) mod headers;
#[cfg(feature = "tower")]
mod layer;
pub(crate) mod network;
pub(crate) mod rejection;
pub(crate) mod request;

pub use self::headers::{HeaderStyle, RateLimitHeaders};
#[cfg(feature = "tower")]
pub use self::layer::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
pub use self::network::Network;
pub use self::rejection::{Rejection, problem};
pub use self::request::HttpRequest;
