//! Envoy's rate limit service, through the real binary.
//!
//! It runs on the real clock, so fixed windows here are a year long.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "a caller uses a part")]
#[path = "../../src/ways_in/envoy/messages.rs"]
mod messages;

mod charging;
mod files;
mod grpc;
mod json;
mod matching;
mod real_envoy;
mod reload;
mod rules;
mod settings;
mod stores;
mod support;
