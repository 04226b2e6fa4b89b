//! Three threads share someone else's limit of 10 calls a second, evenly spaced:
//! `cargo run -p spillgate --example pacing`.

use std::thread;
use std::time::Instant;

use spillgate::{Error, Limit, Limiter};

fn main() -> Result<(), Error> {
    let limiter = Limiter::new(Limit::leaky_bucket("10/s".parse()?));
    let start = Instant::now();
    thread::scope(|scope| {
        for worker in 1..=3 {
            let limiter = &limiter;
            scope.spawn(move || {
                for _ in 0..3 {
                    if limiter.wait_blocking("api.example.com").is_allowed() {
                        println!(
                            "worker {worker} calls at {:.1} s",
                            start.elapsed().as_secs_f64()
                        );
                    }
                }
            });
        }
    });
    Ok(())
}
