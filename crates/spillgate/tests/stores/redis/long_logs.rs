//! No script's work grows with the length of a log, or with the size of a batch.

use std::time::Duration;

use futures_util::future::join_all;
use redis::cmd;
use spillgate::Algorithm::SlidingLog;
use spillgate::{AsyncLimiter, Receipt};
use spillgate_test_servers::redis::Server;

use super::format::{from_hex, names, weights_of_calls};
use crate::bed::{Bed, START, admitted, limit, remaining, secs};

const GAP: u64 = 100;
const HOUR: u64 = 3_600_000_000;
const LIMIT: u64 = 4_000_000;

/// The log of a hit every `GAP` µs from the start, as the first release stored it, with its array
/// full. Returns the limiter, and receipts for every `stride`th hit.
async fn long_log(
    server: &Server,
    bed: &Bed,
    hits: u64,
    stride: u64,
) -> (AsyncLimiter, Vec<Receipt>) {
    let log = bed.limiter(limit(SlidingLog, &format!("{LIMIT}/h")));
    let mut receipts = Vec::new();
    server.call::<()>("FLUSHALL");
    for hit in (0..hits).step_by(stride as usize).take(200) {
        bed.clock.set(START + Duration::from_micros(hit * GAP));
        receipts.extend(log.check("a").await.unwrap().receipt());
    }
    let time = |hit: u64| START.as_micros() as u64 + hit * GAP;
    let (newest, places) = (time(hits - 1), hits - 1);
    let mut value = from_hex(&format!(
        "03 04 03 {newest:014x} 00000001 {hits:08x} {places:08x} {:014x} {hits:014x} {hits:014x}",
        newest + HOUR
    ));
    for hit in 0..places {
        value.extend(&(time(hit) + HOUR).to_be_bytes()[4..]);
        value.extend(&(hit + 1).to_be_bytes()[5..]);
    }
    cmd("SET")
        .arg(names(server))
        .arg(value)
        .exec(&mut server.connect())
        .unwrap();
    bed.clock.set(START + Duration::from_micros(hits * GAP));
    (log, receipts)
}

/// A call that moves this many bytes takes a few milliseconds.
const LIGHT: usize = 250_000;

async fn assert_light(server: &Server, what: &str, work: impl Future<Output = ()>) {
    server.call::<()>("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 1000000");
    server.call::<()>("SLOWLOG RESET");
    work.await;
    let heaviest = weights_of_calls(server).into_iter().max().unwrap();
    assert!(heaviest < LIGHT, "{what}: {heaviest}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn old_hits_are_refunded_at_once_in_light_calls() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    for (hits, stride) in [(80_200, 1), (80_200, 400), (1_000_000, 4999)] {
        let (log, receipts) = long_log(&server, &bed, hits, stride).await;
        let refunds = receipts.iter().rev().map(|it| log.request("a").refund(*it));
        assert_light(&server, &format!("{hits} by {stride}"), async {
            assert!(join_all(refunds).await.iter().all(Result::is_ok));
        })
        .await;
        assert_eq!(remaining(&log, "a").await, LIMIT - hits + 200);
        // Each hit expires when it would have.
        for expired in [1, 150, 201, 40_001, 80_000] {
            bed.clock
                .set(START + Duration::from_micros(HOUR + (expired - 1) * GAP));
            let refunded_later = 200_u64.saturating_sub(expired.div_ceil(stride));
            assert_eq!(
                remaining(&log, "a").await,
                LIMIT - hits + expired + refunded_later
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_long_log_grows_widens_and_shrinks_in_light_calls() {
    const HITS: u64 = 1_000_000;
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    let (log, _) = long_log(&server, &bed, HITS, HITS).await;
    assert_light(&server, "a hit in a full array", async {
        assert_eq!(log.check("a").await.unwrap().remaining(), LIMIT - HITS - 1);
    })
    .await;

    let (log, _) = long_log(&server, &bed, 50_000, HITS).await;
    assert_light(&server, "a debt that needs wider totals", async {
        assert_eq!(log.charge("a", 1 << 30).await.unwrap().remaining(), 0);
        assert_eq!(
            log.refund("a", (1 << 30) + 7).await.unwrap(),
            LIMIT - 49_993
        );
    })
    .await;

    let (log, _) = long_log(&server, &bed, HITS, HITS).await;
    assert_light(&server, "a refund of most hits", async {
        assert_eq!(log.refund("a", 900_000).await.unwrap(), LIMIT - 100_000);
    })
    .await;
}

/// A folded log reuses its pages, and is an ordinary value again once it is short.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_folded_log_takes_no_more_room_as_it_turns_over() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    let (log, receipts) = long_log(&server, &bed, 1200, 600).await;
    log.request("a").refund(receipts[1]).await.unwrap();
    let size = || server.call::<usize>(&format!("STRLEN {}", names(&server)[0]));
    let mut sizes = Vec::new();
    for hits in [1500, 1500, 1500, 1500, 100] {
        for _ in 0..hits {
            bed.clock.advance(secs(3600.0) / hits);
            assert_eq!(admitted(&log, "a", 1).await, 1);
        }
        assert_eq!(remaining(&log, "a").await, LIMIT - u64::from(hits));
        sizes.push(size());
    }
    assert!(sizes[3] < sizes[1] * 6 / 5 && sizes[4] < 3000, "{sizes:?}");
}

/// Form 8, as docs/redis.md lays it out.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_folded_log_never_changes() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    let (log, receipts) = long_log(&server, &bed, 585, 20).await;
    let value = || server.call::<Vec<u8>>(&format!("GET {}", names(&server)[0]));
    let mut pinned = value();
    log.request("a").refund(receipts[1]).await.unwrap();

    let expiry = |hit: u64| START.as_micros() as u64 + HOUR + hit * GAP;
    let total = |hit: u64| hit + u64::from(hit < 20);
    let entry =
        |hit, total: u64, fold: u64| format!("{:014x} {total:014x} {fold:010x}", expiry(hit));
    let in_array = |hit, fold| entry(hit, total(hit), fold);
    // Hits 0 to 39, less the 20th, were unfolded. Slices stand for the others but the newest.
    let header = format!(
        "08 04 03 {:014x} 00000081 0000009a 00000280 {:014x} {2:014x} {2:014x} \
         00000009 {3:08x} 00000001 00000000",
        expiry(584) - HOUR,
        expiry(584),
        584,
        pinned.len()
    );
    pinned.splice(..59, from_hex(&header));
    let array = (0..7)
        .map(|hit| in_array(hit, 0))
        .chain([in_array(39, 0x101)]);
    let slices = (71..584)
        .step_by(32)
        .map(|hit| in_array(hit, (hit + 1) << 8 | 0x81));
    let mut array = from_hex(&String::from_iter(array.chain(slices)));
    array.splice(..0, [0; 128 * 19]);
    array.resize(640 * 19, 0);
    let page = (7..40)
        .filter(|hit| *hit != 20)
        .map(|hit| entry(hit, total(39) - total(hit), 0));
    pinned.extend(
        [
            array,
            from_hex(&format!("00000000 20 {}", String::from_iter(page))),
        ]
        .concat(),
    );
    assert!(value() == pinned);

    bed.clock
        .set(START + Duration::from_micros(HOUR + 100 * GAP));
    assert_eq!(remaining(&log, "a").await, LIMIT - 484);
}

/// Redis copies a string as it grows, so none may grow past a few megabytes.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_very_long_log_goes_on_in_further_keys() {
    const MORE: u64 = 2000;
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    let length = |name: &str| server.call::<usize>(&format!("STRLEN {name}"));
    // One that the first release left, and one that has nearly filled its first key.
    for (hits, pages, further) in [(1_000_000, None, ":0"), (2000, Some(8190_u32), ":1")] {
        let (log, receipts) = long_log(&server, &bed, hits, hits / 2).await;
        let name = names(&server).remove(0);
        let longest = length(&name).max(5_100_000);
        log.request("a").refund(receipts[1]).await.unwrap();
        if let Some(pages) = pages {
            let mut count_pages = cmd("SETRANGE");
            count_pages.arg(&name).arg(51).arg(&pages.to_be_bytes());
            count_pages.exec(&mut server.connect()).unwrap();
        }
        let mut receipts = Vec::new();
        for _ in 0..MORE {
            bed.clock.advance(Duration::from_micros(GAP));
            receipts.extend(log.check("a").await.unwrap().receipt());
        }
        log.request("a").refund(receipts[700]).await.unwrap();

        let further = format!("{name}{further}");
        assert!(length(&name) <= longest && length(&further) > 0 && names(&server).len() == 2);
        let ttl = |name: &str| server.call::<i64>(&format!("TTL {name}"));
        assert!(ttl(&further) > 7200, "{}", ttl(&further));
        for (expired, refunded_later) in [(300, 1), (699, 1), (1000, 0)] {
            let time = HOUR + (hits + expired) * GAP;
            bed.clock.set(START + Duration::from_micros(time));
            assert_eq!(
                remaining(&log, "a").await,
                LIMIT - MORE + expired + refunded_later
            );
        }
        // A later hit keeps every key for longer, and a reset frees them.
        server.call::<()>(&format!("EXPIRE {further} 1000"));
        assert_eq!(admitted(&log, "a", 1).await, 1);
        assert!(ttl(&further) > 7200, "{}", ttl(&further));
        log.reset("a").await.unwrap();
        assert!(ttl(&further) <= 1 && ttl(&further) != -1);
    }
}

/// Whatever a page or the array holds, the script ends, and other keys are decided.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn damage_in_a_folded_log_stops_no_other_key() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    let random = &mut fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (log, receipts) = long_log(&server, &bed, 2000, 200).await;
        let refund = |at: usize| log.request("a").refund(receipts[at]);
        assert!(
            join_all([refund(1), refund(5)])
                .await
                .iter()
                .all(Result::is_ok)
        );
        let name = names(&server).remove(0);
        let mut value: Vec<u8> = server.call(&format!("GET {name}"));
        for _ in 0..400 {
            let at = random.usize(59..value.len());
            value[at] = random.u8(..);
        }
        cmd("SET")
            .arg(name)
            .arg(value)
            .exec(&mut server.connect())
            .unwrap();
        let _ = join_all((0..10).map(refund)).await;
        bed.clock
            .set(START + Duration::from_micros(HOUR + 1100 * GAP));
        let _ = log.check("a").await;
        assert_eq!(bed.store.shared_stats().unwrap().errors, 0);
    }
}
