//! What a running server needs, whatever its ports speak: connections, certificates, reloads and the state file.

pub mod listener;
pub mod problem;
pub mod reload;
pub mod state;
pub mod tls;
