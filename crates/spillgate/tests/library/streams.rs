//! Throttled streams.

use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use futures_lite::{Stream, StreamExt, stream};
use spillgate::Algorithm::*;
use spillgate::{AsyncLimiter, Limiter, ManualClock};

use crate::limit;

/// Each item that comes within so many seconds, with the second at which it came.
fn arrivals(
    stream: &mut (impl Stream<Item = char> + Unpin + Send + 'static),
    clock: &ManualClock,
    seconds: u32,
) -> String {
    let mut seen = Vec::new();
    for _ in 0..seconds {
        while let Some(Some(item)) = block_on(poll_once(stream.next())) {
            seen.push(format!("{item}@{}", clock.now().as_secs()));
        }
        clock.advance(Duration::from_secs(1));
    }
    seen.join(" ")
}

#[test]
fn items_come_at_the_rate_and_the_end_costs_nothing() {
    let clock = ManualClock::new();
    let limiter = Limiter::with_clock(limit(TokenBucket, "4/4s"), &clock);
    let request = limiter.request("a").cost(2);
    let mut items = request.throttle(stream::iter("abcd".chars()));
    assert_eq!(arrivals(&mut items, &clock, 5), "a@0 b@0 c@2 d@4");
    assert_eq!(block_on(poll_once(items.next())), Some(None));
    assert_eq!(limiter.peek("a").remaining(), 1);
}

#[test]
fn a_rejected_item_waits_and_is_not_lost() {
    let clock = ManualClock::new();
    let limiter = AsyncLimiter::from(Limiter::with_clock(limit(SlidingLog, "0/2s"), &clock));
    let mut items = limiter.request("a").throttle(stream::iter("ab".chars()));
    assert_eq!(arrivals(&mut items, &clock, 3), "");
    limiter.set_limit(limit(SlidingLog, "1/2s"));
    assert_eq!(arrivals(&mut items, &clock, 9), "a@3 b@5");
}
