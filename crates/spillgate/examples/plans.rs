//! A limit on calls and one on tokens, all or nothing, with a larger allowance for a paid plan:
//! `cargo run -p spillgate --example plans`.

use spillgate::{Error, Limit, Limiter, MemoryStore};

fn main() -> Result<(), Error> {
    let store = MemoryStore::new();
    let calls = store.limiter("calls", Limit::sliding_counter("60/min".parse()?));
    let free = store.limiter("tokens", Limit::token_bucket("10_000/h".parse()?));
    let paid = free.with_limit(Limit::token_bucket("100_000/h".parse()?));

    for (plan, tokens, cost) in [
        ("free", &free, 9000),
        ("free", &free, 2000),
        ("paid", &paid, 2000),
    ] {
        let set =
            Limiter::check_all(&[calls.request("alice"), tokens.request("alice").cost(cost)])?;
        println!(
            "{cost} tokens on the {plan} plan: {}; {} calls and {} tokens left",
            if set.is_allowed() {
                "admitted"
            } else {
                "rejected"
            },
            set.each()[0].remaining(),
            set.each()[1].remaining(),
        );
    }
    Ok(())
}
