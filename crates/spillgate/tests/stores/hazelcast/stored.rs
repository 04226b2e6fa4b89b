//! What the store keeps on the members, and for how long.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use spillgate::Algorithm::{self, *};
use spillgate::{AsyncLimiter, ManualClock, Store};
use spillgate_test_servers::hazelcast::Cluster;
use tokio::task::JoinSet;

use super::inspector::{Inspector, LANES};
use crate::bed::{Bed, START, admitted, limit, remaining, secs};
use crate::shared::outages::eventually;
use crate::shared::patient_builder;

pub async fn bed(cluster: &Cluster, namespace: &str) -> (Bed, Inspector) {
    let clock = ManualClock::at(START);
    let builder = patient_builder().namespace(namespace).clock(&clock);
    let store = builder
        .remember_rejections(false)
        .connect(&cluster.url())
        .await;
    let store = store.unwrap();
    (Bed { store, clock }, Inspector::of(cluster, namespace))
}

pub async fn on_real_time(cluster: &Cluster, namespace: &str) -> (Store, Inspector) {
    let builder = patient_builder().namespace(namespace);
    let store = builder
        .remember_rejections(false)
        .connect(&cluster.url())
        .await;
    (store.unwrap(), Inspector::of(cluster, namespace))
}

/// One entry of a sliding log for each hit, a microsecond apart.
pub async fn fill_log(bed: &Bed, log: &AsyncLimiter, key: &str, hits: usize) {
    for _ in 0..hits {
        assert_eq!(admitted(log, key, 1).await, 1);
        bed.clock.advance(Duration::from_micros(1));
    }
}

fn real_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

/// Members keep their entries while they are upgraded one at a time, so every version must read
/// these, which are laid out as docs/hazelcast.md says.
pub async fn stored_values_never_change(cluster: &Cluster) {
    let start = START.as_micros() as u64;
    let hit = |nth: u64| format!("{:016x}{nth:016x}", start + 60_000_000 + nth);
    let key = |identity| format!("a965b044ba6e0237fe0a68b025c4aabb{identity}");
    let pinned = BTreeMap::from([
        (
            key("9dc04e882948bd2f"),
            format!("01{:014x}{:014x}{:014x}", start + 65, 3, 60_000_000 - 650),
        ),
        (
            key("eb8b1ad4116bc617"),
            format!(
                "02{0:014x}{1:014x}{1:014x}{2:014x}{3:014x}",
                start + 65,
                0,
                2,
                start + 60_000_000
            ),
        ),
        (
            key("0565ddbdb306c6b4"),
            format!(
                "03{:016x}{:016x}{:016x}{:016x}{}",
                start + 64,
                0,
                64,
                65,
                hit(64)
            ),
        ),
        (
            key("0565ddbdb306c6b40000000000000000"),
            format!("04{}", String::from_iter((0..64).map(hit))),
        ),
    ]);
    let limiters = |bed: &Bed| {
        [
            (TokenBucket, "10/min"),
            (TokenBucket, "600/h"),
            (SlidingLog, "65/min"),
        ]
        .map(|(algorithm, rate)| bed.limiter(limit(algorithm, rate)))
    };

    let (written, inspector) = bed(cluster, "written").await;
    let [meter, held, log] = limiters(&written);
    assert_eq!(admitted(&meter, "alice", 3).await, 3);
    fill_log(&written, &log, "alice", 65).await;
    assert_eq!(admitted(&meter, "alice", 1).await, 1);
    // Another limit sets this turn, so the bucket holds its units until then.
    let gate = written.store.limiter("gate", limit(FixedWindow, "1/min"));
    assert_eq!(admitted(&gate, "alice", 1).await, 1);
    let set = [
        gate.request("alice").max_wait(secs(60.0)),
        held.request("alice").cost(2),
    ];
    assert!(AsyncLimiter::check_all(&set).await.unwrap().is_allowed());
    assert!(gate.reset("alice").await.unwrap());
    let values = inspector.usage().await.into_iter();
    assert_eq!(
        BTreeMap::from_iter(values.map(|(key, entry)| (key, entry.value))),
        pinned
    );

    let (opened, inspector) = bed(cluster, "opened").await;
    opened.clock.set(written.clock.now());
    for (key, value) in &pinned {
        inspector.set(key, &format!("put {value}")).await;
    }
    for ((opened, written), left) in limiters(&opened)
        .iter()
        .zip([meter, held, log])
        .zip([6, 598, 0])
    {
        let decision = opened.peek("alice").await.unwrap();
        assert_eq!(decision.remaining(), left);
        assert_eq!(decision, written.peek("alice").await.unwrap());
    }
}

/// Form 6: a bucket that holds units for two turns, each set by another limit.
pub async fn a_bucket_with_two_releases_never_changes(cluster: &Cluster) {
    let start = START.as_micros() as u64;
    let key = "a965b044ba6e0237fe0a68b025c4aabbeb8b1ad4116bc617";
    let numbers = [start, 0, 0, 5, start + 60_000_000, 3, start + 120_000_000];
    let numbers = numbers.map(|number| format!("{number:014x}"));
    let pinned = format!("06{}", numbers.concat());
    let bucket = |bed: &Bed| bed.limiter(limit(TokenBucket, "600/h"));

    let (written, inspector) = bed(cluster, "written-6").await;
    let held = bucket(&written);
    let gate = written.store.limiter("gate", limit(FixedWindow, "1/min"));
    assert_eq!(admitted(&gate, "alice", 1).await, 1);
    for cost in [2, 3] {
        let set = [
            gate.request("alice").max_wait(secs(120.0)),
            held.request("alice").cost(cost),
        ];
        assert!(AsyncLimiter::check_all(&set).await.unwrap().is_allowed());
    }
    assert_eq!(inspector.usage().await[key].value, pinned);

    let (opened, inspector) = bed(cluster, "opened-6").await;
    inspector.set(key, &format!("put {pinned}")).await;
    // A unit drains in 6 s, but not before its release.
    for (time, left) in [(0.0, 595), (66.0, 596), (119.0, 597), (126.0, 598)] {
        opened.clock.set(START + secs(time));
        assert_eq!(remaining(&bucket(&opened), "alice").await, left);
    }
}

/// Form 7, which a bucket has only while estimates are open.
pub async fn a_bucket_with_marks_never_changes(cluster: &Cluster) {
    let key = "a965b044ba6e0237fe0a68b025c4aabb9dc04e882948bd2f";
    let (bed, inspector) = bed(cluster, "marks").await;
    let tokens = bed.limiter(limit(TokenBucket, "10/min"));
    let first = tokens.reserve("alice", 2).await.unwrap();
    bed.at(2.0);
    let second = tokens.reserve("alice", 2).await.unwrap();
    let meter = "010663f6d252a4800000000000000300000002625a00";
    let pinned = format!(
        "07 00000000000003 00000002625a00 16 {meter} \
         0663f6d2342000 00000000000001 00000002625a00 00000001 \
         0663f6d252a480 00000000000002 00000000000000 00000001"
    );
    assert_eq!(inspector.usage().await[key].value, pinned.replace(' ', ""));
    first.settle(1).await.unwrap();
    second.settle(3).await.unwrap();
    assert_eq!(inspector.usage().await[key].value, meter);
}

pub async fn a_damaged_value_affects_its_key_alone(cluster: &Cluster) {
    let (bed, inspector) = bed(cluster, "damage").await;
    let spoilers: [fn(&str) -> String; 6] = [
        |_| "put ".into(),
        |_| "text hello".into(),
        |value| format!("put 63{}", &value[2..]),
        |value| format!("put {}", &value[..value.len() - 2]),
        |value| format!("put {value}00"),
        |value| format!("put {}{}", &value[..2], "f".repeat(value.len() - 2)),
    ];
    // The same key under another limit is in the same lane, and so in the same call.
    let neighbour = bed
        .store
        .limiter("neighbour", limit(FixedWindow, "1000/day"));
    for (algorithm, hits, format) in [
        (TokenBucket, 1, "01"),
        (SlidingCounter, 1, "03"),
        (SlidingLog, 65, "04"),
    ] {
        let limiter = bed.limiter(limit(algorithm, "100/day"));
        for spoil in spoilers {
            assert!(neighbour.reset("a").await.is_ok());
            fill_log(&bed, &limiter, "a", hits).await;
            let mut usage = inspector.usage().await.into_iter();
            let (key, entry) = usage.find(|(_, it)| it.value.starts_with(format)).unwrap();
            inspector.set(&key, &spoil(&entry.value)).await;

            let batch = [
                neighbour.request("a"),
                limiter.request("a"),
                neighbour.request("a"),
            ];
            let batch = AsyncLimiter::check_batch(&batch).await.unwrap();
            let degraded = Vec::from_iter(batch.iter().map(|it| it.is_degraded()));
            assert_eq!(
                degraded,
                [false, true, false],
                "{algorithm}: {}",
                spoil(&entry.value)
            );
            assert_eq!(remaining(&neighbour, "a").await, 998);
            assert!(bed.store.shared_stats().unwrap().healthy);

            limiter.reset("a").await.unwrap();
            let mended = limiter.peek("a").await.unwrap();
            assert_eq!((mended.is_degraded(), mended.remaining()), (false, 100));
        }
    }
}

pub async fn a_decision_on_a_long_log_writes_little(cluster: &Cluster) {
    let (bed, inspector) = bed(cluster, "long").await;
    let log = bed.limiter(limit(SlidingLog, "1000/min"));
    fill_log(&bed, &log, "a", 640).await;
    let before = inspector.usage().await;
    fill_log(&bed, &log, "a", 1).await;
    let after = inspector.usage().await;
    let changed = after
        .iter()
        .filter(|(key, entry)| before.get(*key) != Some(entry));
    assert!(
        changed
            .map(|(_, entry)| entry.value.len() / 2)
            .sum::<usize>()
            < 1100
    );

    // Giving back takes the pages apart again.
    assert_eq!(log.refund("a", 600).await.unwrap(), 959);
    bed.clock.set(START + secs(60.000_030));
    assert_eq!(remaining(&log, "a").await, 990);
}

pub async fn every_entry_outlives_its_usage_by_seconds(cluster: &Cluster) {
    let (manual, manual_inspector) = bed(cluster, "manual-ttl").await;
    let (real, real_inspector) = on_real_time(cluster, "real-ttl").await;
    for (store, inspector, extra) in [
        (manual.store, manual_inspector, 3600.0),
        (real, real_inspector, 0.0),
    ] {
        for algorithm in Algorithm::ALL {
            let limiter = store.limiter("test", limit(algorithm, "10/366days"));
            assert_eq!(remaining(&limiter, "a").await, 10);
            assert!(limiter.check_cost("a", 0).await.unwrap().is_allowed());
            assert_eq!(limiter.refund("a", 1).await.unwrap(), 10);
            assert!(inspector.usage().await.is_empty());

            // A later write must set the TTL again, not fall back on the map's.
            let before = real_time();
            assert_eq!(admitted(&limiter, "a", 3).await, 3);
            assert_eq!(limiter.refund("a", 1).await.unwrap(), 8);
            let lasts = limiter.check("a").await.unwrap().reset_after() + secs(extra);
            let usage = Vec::from_iter(inspector.usage().await.into_values());
            let expected = before + lasts + secs(1.0)..real_time() + lasts + secs(3.0);
            assert!(
                usage.len() == 1 && expected.contains(&usage[0].expiry),
                "{usage:?}"
            );
            assert!(limiter.reset("a").await.unwrap());
        }
        let last_calls = inspector.entries().await;
        assert_eq!(last_calls.len(), usize::from(LANES));
        let soon = real_time() + secs(600.0);
        assert!(last_calls.values().all(|entry| entry.expiry <= soon));
    }
}

pub async fn idle_entries_expire_and_live_ones_never_early(cluster: &Cluster) {
    let (store, inspector) = on_real_time(cluster, "expiry").await;
    let only_last_calls = inspector.held(3).await;
    for algorithm in Algorithm::ALL {
        let limiter = store.limiter("idle", limit(algorithm, "1/s"));
        let requests = Vec::from_iter((0..200).map(|key| limiter.request(key)));
        AsyncLimiter::check_batch(&requests).await.unwrap();
    }
    // A log in use outlives its first pages, and lets no more through for it.
    let log = store.limiter("busy", limit(SlidingLog, "100/1900ms"));
    let (start, mut passed) = (Instant::now(), 0);
    while passed <= 300 {
        passed += admitted(&log, "a", 1).await as u32;
        assert!(start.elapsed() >= secs(1.9) * (passed.saturating_sub(1) / 100));
        tokio::time::sleep(secs(0.005)).await;
    }
    assert_eq!(store.shared_stats().unwrap().degraded, 0);
    let is_empty = async || inspector.held(3).await == only_last_calls;
    eventually("owners and backups hold no usage", is_empty).await;
}

pub async fn a_repeated_or_overtaken_call_charges_nothing(cluster: &Cluster) {
    let inspector = Inspector::of(cluster, "repeat");
    let first = inspector.charge(0, 1).await;
    assert_eq!(first.1, Some(1));
    assert_eq!(inspector.charge(0, 1).await, first);
    assert_eq!(inspector.charge(0, 3).await.1, Some(2));
    assert_eq!(inspector.charge(0, 2).await.1, None);
    assert_eq!(inspector.charge(0, 4).await.1, Some(3));
}

pub async fn a_decision_takes_at_most_one_round_trip(cluster: &Cluster) {
    let (store, inspector) = on_real_time(cluster, "trips").await;
    // The members' own record of how many calls each lane has made.
    let calls = async || -> u64 {
        let entries = inspector.entries().await.into_values();
        (entries.filter(|entry| !entry.is_usage()))
            .map(|entry| u64::from_str_radix(&entry.value[2..18], 16).unwrap())
            .sum()
    };
    for algorithm in Algorithm::ALL {
        let limiter = store.limiter("test", limit(algorithm, "1000/366days"));
        let before = calls().await;
        assert_eq!(admitted(&limiter, "a", 10).await, 10);
        assert_eq!(calls().await - before, 10);

        let callers = (0..200).map(|key| {
            let limiter = limiter.clone();
            async move { admitted(&limiter, &key.to_string(), 1).await }
        });
        assert_eq!(JoinSet::from_iter(callers).join_all().await, [1; 200]);
        assert!(calls().await - before <= 10 + 100);
    }
}

pub async fn one_call_carries_256_checks_of_a_hot_key(cluster: &Cluster) {
    let bed = Bed::shared(&cluster.url()).await;
    let calls = || bed.store.shared_stats().unwrap().calls;
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "401/day"));
        let before = calls();
        let checks = (0..256).map(|_| limiter.check_cost("hot", 2));
        let decisions = futures_util::future::join_all(checks).await;
        assert_eq!(calls(), before + 1);
        let allowed = decisions.iter().flatten().filter(|it| it.is_allowed());
        assert!(
            allowed
                .map(|it| it.remaining())
                .eq((0..200).map(|nth| 399 - 2 * nth))
        );
        assert_eq!(remaining(&limiter, "hot").await, 1);
    }
}
