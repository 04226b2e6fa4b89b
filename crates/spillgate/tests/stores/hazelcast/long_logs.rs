//! No call's work grows with the length of a log, or with the size of a batch.

use std::time::Duration;

use futures_util::future::join_all;
use spillgate::Algorithm::SlidingLog;
use spillgate::{AsyncLimiter, Receipt};
use spillgate_test_servers::hazelcast::Cluster;

use super::inspector::Inspector;
use super::stored::bed;
use crate::bed::{Bed, START, limit, remaining};

const KEY: &str = "a965b044ba6e0237fe0a68b025c4aabb0565ddbdb306c6b4";
const LIMIT: u64 = 1_000_000;

fn expiry(hit: u64) -> u64 {
    START.as_micros() as u64 + 60_000_000 + hit
}

fn expire(bed: &Bed, hits: u64) {
    bed.clock.set(Duration::from_micros(expiry(hits - 1)));
}

/// The log of a hit every microsecond, as the first release stored it: full pages and one hit more.
/// Returns the limiter, and receipts for every `stride`th hit.
async fn long_log(
    (bed, inspector): &(Bed, Inspector),
    pages: u64,
    stride: usize,
) -> (AsyncLimiter, Vec<Receipt>) {
    let (log, newest) = (
        bed.limiter(limit(SlidingLog, &format!("{LIMIT}/min"))),
        pages * 64,
    );
    let mut receipts = Vec::new();
    for hit in (0..newest).step_by(stride).take(200) {
        bed.clock.set(START + Duration::from_micros(hit));
        receipts.extend(log.check("alice").await.unwrap().receipt());
    }
    let entry = |hit: u64| format!("{:016x}{hit:016x}", expiry(hit));
    for page in 0..pages {
        let entries = String::from_iter((page * 64..page * 64 + 64).map(entry));
        inspector
            .set(&format!("{KEY}{page:016x}"), &format!("put 04{entries}"))
            .await;
    }
    let head = [expiry(newest) - 60_000_000, 0, newest, newest + 1].map(|it| format!("{it:016x}"));
    inspector
        .set(KEY, &format!("put 03{}{}", head.concat(), entry(newest)))
        .await;
    bed.clock.set(START + Duration::from_micros(newest));
    (log, receipts)
}

pub async fn old_hits_are_refunded_at_once_with_few_writes(cluster: &Cluster) {
    let both @ (bed, inspector) = &bed(cluster, "far").await;
    let (log, receipts) = long_log(both, 1250, 400).await;
    let before = inspector.usage().await;
    log.request("alice").refund(receipts[1]).await.unwrap();
    let after = inspector.usage().await;
    let changed = after
        .iter()
        .filter(|(key, entry)| before.get(*key) != Some(entry));
    assert!(changed.count() < 10);

    // The member's own count of the calls of the key's lane.
    let trips = async || {
        let calls = inspector
            .entries()
            .await
            .into_values()
            .filter(|it| !it.is_usage());
        calls
            .map(|it| u64::from_str_radix(&it.value[2..18], 16).unwrap())
            .sum::<u64>()
    };
    let surplus = async || trips().await - bed.store.shared_stats().unwrap().calls;
    let before = surplus().await;
    let refunds = receipts.iter().map(|it| log.request("alice").refund(*it));
    assert!(join_all(refunds).await.iter().all(Result::is_ok));
    assert!(surplus().await > before, "no call was cut short");
    for expired in [1_u64, 402, 40_000, 79_999] {
        expire(bed, expired);
        let live = 80_001 - expired - (200 - expired.div_ceil(400));
        assert_eq!(remaining(&log, "alice").await, LIMIT - live);
    }
}

pub async fn a_folded_log_is_exact_once_its_old_pages_have_expired(cluster: &Cluster) {
    let both @ (bed, inspector) = &bed(cluster, "expired-pages").await;
    let (log, receipts) = long_log(both, 60, 1500).await;
    // The first slice will then start inside a page.
    expire(bed, 5);
    assert!(log.check("alice").await.unwrap().is_allowed());
    log.request("alice").refund(receipts[2]).await.unwrap();
    for page in 0..40 {
        inspector.set(&format!("{KEY}{page:016x}"), "remove").await;
        for expired in [page * 64 + 64, page * 64 + 80] {
            expire(bed, expired);
            assert_eq!(remaining(&log, "alice").await, LIMIT - (3841 - expired));
        }
    }
}

/// Forms 8 and 9, as docs/hazelcast.md lays them out.
pub async fn a_folded_log_never_changes(cluster: &Cluster) {
    let both @ (bed, inspector) = &bed(cluster, "folded").await;
    let (log, receipts) = long_log(both, 10, 40).await;
    log.request("alice").refund(receipts[1]).await.unwrap();

    let before = |hit: u64| hit - u64::from(hit > 40);
    let entry =
        |last, before: u64, fold: u64| format!("{:016x}{before:016x}{fold:016x}", expiry(last));
    let plain = |hit| entry(hit, before(hit), 0);
    let slice = |first: u64| entry((first + 31).min(638), before(first), first << 8 | 0x81);
    // Hits 0 to 63, less the 40th, were unfolded. Slices stand for the others but the last two.
    let header = [expiry(640) - 60_000_000, 639, 1, 640].map(|it| format!("{it:016x}"));
    let entries = (0..31).map(plain).chain([entry(63, 31, 0x101)]);
    let entries = entries
        .chain((64..639).step_by(32).map(slice))
        .chain([639, 640].map(plain));
    let page = (31..64)
        .filter(|hit| *hit != 40)
        .map(|hit| entry(hit, before(hit) - 31, 0));
    let usage = inspector.usage().await;
    assert_eq!(
        usage[KEY].value,
        format!("08{}{}", header.concat(), String::from_iter(entries))
    );
    assert_eq!(
        usage[&format!("{KEY}{:016x}", -1_i64)].value,
        format!("09{}", String::from_iter(page))
    );

    expire(bed, 100);
    assert_eq!(remaining(&log, "alice").await, LIMIT - 541);
}
