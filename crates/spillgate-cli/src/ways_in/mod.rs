//! The ports. Each translates a request for the policy and its verdict back, and limits nothing itself.

pub mod access;
pub mod api;
pub mod envoy;
pub mod proxy;
