//! Five requests against a limit of three: `cargo run -p spillgate --example basic`.

use spillgate::{Error, Limit, Limiter};

fn main() -> Result<(), Error> {
    let limiter = Limiter::new(Limit::sliding_counter("3/min".parse()?));
    for _ in 0..5 {
        let decision = limiter.check("alice");
        match decision.retry_after() {
            _ if decision.is_allowed() => println!("admitted, {} left", decision.remaining()),
            Some(wait) => println!("rejected, retry in {wait:.0?}"),
            None => println!("rejected for good"),
        }
    }
    Ok(())
}
