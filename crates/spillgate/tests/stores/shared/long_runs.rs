//! As the generated timelines, for what only a long history reaches: a bucket's marks, and a
//! ledger's folds.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use spillgate::Algorithm::{FixedWindow, SlidingCounter, SlidingLog, TokenBucket};
use spillgate::{AsyncLimiter, Decision, Receipt, Refill, Reservation};

use crate::bed::{Bed, START, Waiter, limit, secs};

/// `SPILLGATE_TIMELINES=100000` makes a longer search.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..usual * super::timelines::timeline_count().div_ceil(2000)
}

fn assert_same(expected: &[Decision], actual: &[Decision], seed: u64) {
    let difference = expected
        .iter()
        .zip(actual)
        .position(|(one, other)| one != other);
    let pair = difference.map(|at| (at, expected[at], actual[at]));
    assert!(
        pair.is_none() && expected.len() == actual.len(),
        "seed {seed}: {pair:#?}"
    );
}

pub async fn open_estimates_agree_with_memory(url: &str) {
    for seed in seeds(24) {
        let expected = estimates(Bed::memory(), seed).await;
        assert_same(
            &expected,
            &estimates(Bed::shared(url).await, seed).await,
            seed,
        );
    }
}

pub async fn estimates(bed: Bed, seed: u64) -> Vec<Decision> {
    let random = &mut Rng::with_seed(seed);
    let (rate, unit) = [
        ("40/s", 1),
        ("999999937/31days", 20),
        ("1000000000000/s", 1 << 34),
    ][seed as usize % 3];
    let refill = [Refill::Continuous, Refill::Interval][random.usize(..2)];
    let tokens = bed.limiter(limit(TokenBucket, rate).with_refill(refill).unwrap());
    let gate = bed.store.limiter("gate", limit(FixedWindow, "1/300ms"));
    let (mut open, mut receipts) = (Vec::<Reservation<'_, _>>::new(), Vec::<Receipt>::new());
    let (mut now, mut decisions) = (START, Vec::new());
    // One run has more estimates than a key has marks.
    for _ in 0..if seed == 1 { 1100 } else { 0 } {
        now += Duration::from_micros(random.u64(1..1000));
        bed.clock.set(now);
        open.push(tokens.reserve("a", random.u64(1..50)).await.unwrap());
    }
    for _ in 0..150 {
        now += Duration::from_micros(random.u64(..2) * random.u64(..300_000));
        bed.clock
            .set(now - Duration::from_micros(random.u64(..20) / 19 * 100_000));
        let cost = random.u64(..15 * unit);
        let request = tokens.request("a").cost(cost);
        let (waiting, turn) = (
            request.max_wait(secs(2.0)),
            gate.request("a").max_wait(secs(2.0)),
        );
        match random.u8(..20) {
            0..4 => open.push(tokens.reserve("a", cost).await.unwrap()),
            4 => open.extend(AsyncLimiter::reserve_all([request, waiting]).await.unwrap()),
            5..8 => {
                let [_, held] = AsyncLimiter::reserve_all([turn, waiting]).await.unwrap();
                open.push(held);
            }
            8 => receipts.extend(
                AsyncLimiter::check_all(&[turn, request])
                    .await
                    .unwrap()
                    .each()[1]
                    .receipt(),
            ),
            9 | 10 => receipts.extend(request.check().await.unwrap().receipt()),
            11 | 12 if !receipts.is_empty() => {
                _ = request.refund(receipts.pop().unwrap()).await.unwrap()
            }
            13 => _ = tokens.refund("a", cost / 4).await.unwrap(),
            14 => drop(Waiter::start(&tokens, "a", waiting.wait()).await),
            _ if !open.is_empty() => {
                let estimate = open.swap_remove(random.usize(..open.len()));
                let left = estimate.settle(cost / random.u64(1..8)).await.unwrap();
                assert_eq!(left, tokens.peek("a").await.unwrap().remaining());
            }
            _ => {}
        }
        decisions.push(request.peek().await.unwrap());
    }
    decisions
}

pub async fn edits_far_back_in_a_log_agree_with_memory(url: &str) {
    for seed in seeds(3) {
        let expected = edits(Bed::memory(), seed).await;
        assert_same(&expected, &edits(Bed::shared(url).await, seed).await, seed);
    }
}

/// A log that grows to some thousands of entries, turns over, and shrinks to a few.
pub async fn edits(bed: Bed, seed: u64) -> Vec<Decision> {
    let random = &mut Rng::with_seed(seed);
    let log = bed.limiter(match seed % 3 {
        0 => limit(SlidingCounter, "30000/min")
            .with_slots(10_000)
            .unwrap(),
        _ => limit(SlidingLog, "30000/min"),
    });
    let gate = bed
        .store
        .limiter("gate", limit(TokenBucket, "40/s").with_burst(1).unwrap());
    let (mut receipts, mut decisions) = (Vec::new(), Vec::new());
    // Turns that are booked far ahead put every later hit in the middle.
    let booked = [gate.request("a").max_wait(secs(60.0)), log.request("a")];
    for _ in 0..if seed % 3 == 1 { 40 } else { 0 } {
        let sets = join_all((0..20).map(|_| AsyncLimiter::check_all(&booked))).await;
        receipts.extend(
            sets.iter()
                .flat_map(|set| set.as_ref().unwrap().each()[1].receipt()),
        );
    }
    for step in 0..3500 {
        let gap = if step < 3200 { 50_000 } else { 1_500_000 };
        bed.clock.advance(Duration::from_micros(random.u64(..gap)));
        let decision = log.check_cost("a", random.u64(1..4)).await.unwrap();
        receipts.extend(decision.receipt());
        decisions.push(decision);
        match random.u16(..if step < 1300 { 0x4000 } else { 400 }) {
            0..12 => {
                let refunds = (0..[1, 2, 60][random.usize(..3)]).map(|_| {
                    let receipt =
                        receipts[random.usize(receipts.len().saturating_sub(2500)..receipts.len())];
                    log.request("a").cost(random.u64(1..4)).refund(receipt)
                });
                // Calls may overtake each other, which changes nothing once all have been made.
                join_all(refunds)
                    .await
                    .into_iter()
                    .for_each(|it| _ = it.unwrap());
            }
            12 => _ = log.refund("a", random.u64(..500)).await.unwrap(),
            13..20 => {
                let wide = log.request("a").cost(random.u64(25_000..30_000));
                decisions.push(wide.peek().await.unwrap());
            }
            // More than the totals had room for.
            _ if step == 1000 && seed % 3 == 2 => {
                let receipt = log.charge("a", 1 << 40).await.unwrap().receipt().unwrap();
                log.request("a")
                    .cost(1 << 40)
                    .refund(receipt)
                    .await
                    .unwrap();
            }
            _ => {}
        }
    }
    decisions
}
