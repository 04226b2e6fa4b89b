//! One limit shared between processes. Start Redis, and run this twice within a minute:
//!
//! `cargo run --example redis --features redis -- redis://127.0.0.1:6379`

use spillgate::{Limit, Store};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).ok_or("give the URL of a Redis")?;
    let store = Store::builder().namespace("example").connect(&url).await?;
    let limiter = store.limiter("api", Limit::sliding_counter("5/min".parse()?));

    for _ in 0..3 {
        let decision = limiter.check("alice").await?;
        let judge = if decision.is_degraded() {
            "this process alone"
        } else {
            "Redis"
        };
        match decision.is_allowed() {
            true => println!("admitted by {judge}, {} left", decision.remaining()),
            false => println!("rejected by {judge}"),
        }
    }
    Ok(())
}
