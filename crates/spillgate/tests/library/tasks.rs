//! Reservations and waits that move into a spawned task, and outlive their limiter.

use std::time::Duration;

use futures_lite::future::poll_once;
use spillgate::Algorithm::*;
use spillgate::{AsyncLimiter, Limiter, ManualClock};

use crate::limit;

#[tokio::test]
async fn a_reservation_is_settled_in_another_task() {
    let limiter = Limiter::with_clock(limit(SlidingLog, "1000/min"), &ManualClock::new());
    let owned = limiter.clone().reserve("a", 600).unwrap().into_owned();
    let rejected = limiter.clone().reserve("a", 600).unwrap().into_owned();
    let settled = tokio::spawn(async move { [rejected.settle(1), owned.settle(100)] });
    assert_eq!(settled.await.unwrap(), [400, 900]);

    let on_any_store = AsyncLimiter::from(limiter.clone());
    let owned = on_any_store.reserve("a", 50).await.unwrap().into_owned();
    drop(on_any_store);
    assert_eq!(tokio::spawn(owned.settle(200)).await.unwrap().unwrap(), 700);
    assert_eq!(limiter.peek("a").remaining(), 700);
}

#[tokio::test]
async fn a_wait_keeps_its_key_cost_and_deadline_in_another_task() {
    let (clock, seconds) = (ManualClock::new(), Duration::from_secs);
    let limiter = Limiter::with_clock(limit(TokenBucket, "10/10s"), &clock);
    assert!(limiter.check_cost("a", 10).is_allowed());
    let hasty = limiter.request("a").cost(3).max_wait(seconds(2));
    assert!(!tokio::spawn(hasty.wait_owned()).await.unwrap().is_allowed());

    let mut first = Box::pin(limiter.request("a").cost(3).wait_owned());
    let second = AsyncLimiter::from(limiter).request("a").wait_owned();
    let mut second = Box::pin(second);
    assert!(poll_once(&mut first).await.is_none() && poll_once(&mut second).await.is_none());
    let (first, second) = (tokio::spawn(first), tokio::spawn(second));
    clock.advance(seconds(3));
    assert_eq!(first.await.unwrap().delay(), seconds(3));
    assert!(!second.is_finished());
    clock.advance(seconds(1));
    assert_eq!(second.await.unwrap().unwrap().delay(), seconds(4));
}
