//! Members that join, die, or are set up wrongly.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use spillgate::Algorithm::{self, *};
use spillgate::{AsyncLimiter, ManualClock, Store};
use spillgate_test_servers::hazelcast::Cluster;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use super::inspector::LANES;
use super::stored::{bed, fill_log, on_real_time};
use crate::bed::{START, admitted, limit, remaining, secs};
use crate::shared::outages::eventually;
use crate::shared::patient_builder;

const CALLERS: usize = 64;
const PLENTY: u64 = 1_000_000;

/// Callers that each charge a key of their own, and check every answer against their own count.
struct Load {
    callers: JoinSet<()>,
    answers: Arc<[AtomicU64; CALLERS]>,
    is_over: Arc<AtomicBool>,
}

impl Load {
    fn start(store: &Store, name: &str) -> Self {
        let mut load = Self {
            callers: JoinSet::new(),
            answers: Arc::new([const { AtomicU64::new(0) }; CALLERS]),
            is_over: Arc::default(),
        };
        for (key, algorithm) in (0..CALLERS).zip(Algorithm::ALL.into_iter().cycle()) {
            let limiter = store.limiter(name, limit(algorithm, &format!("{PLENTY}/day")));
            let (answers, is_over) = (load.answers.clone(), load.is_over.clone());
            load.callers.spawn(async move {
                // A call of unknown outcome was charged once or not at all; any other, once.
                let (mut left, mut unknown) = (PLENTY, 0);
                while !is_over.load(Relaxed) || unknown > 0 {
                    let decision = limiter.check(key).await.unwrap();
                    if decision.is_degraded() {
                        unknown += 1;
                    } else {
                        let possible = left - 1 - unknown..left;
                        (left, unknown) = (decision.remaining(), 0);
                        assert!(
                            possible.contains(&left),
                            "{algorithm}: {left} of {possible:?}"
                        );
                    }
                    answers[key].fetch_add(1, Relaxed);
                    sleep(secs(0.02)).await;
                }
            });
        }
        load
    }

    async fn wait_for_answers(&mut self) {
        let counts = || self.answers.iter().map(|count| count.load(Relaxed));
        let before = Vec::from_iter(counts());
        eventually("every caller is answered", async || {
            self.callers.try_join_next().transpose().unwrap();
            counts().zip(&before).all(|(now, before)| now > before + 3)
        })
        .await;
    }

    /// Each caller ends on an exact answer.
    async fn finish(mut self) {
        self.wait_for_answers().await;
        self.is_over.store(true, Relaxed);
        self.callers.join_all().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Maven: run scripts/test"]
async fn usage_survives_members_that_join_and_die() {
    let mut cluster = Cluster::reserve(3);
    block_in_place(|| cluster.start_members(&[0, 1]));
    let (idle, inspector) = bed(&cluster, "idle").await;
    let log = idle.limiter(limit(SlidingLog, "100/day"));
    let bucket = idle.limiter(limit(TokenBucket, "100/day"));
    let keys = Vec::from_iter((0..64).map(|key| key.to_string()));
    for key in &keys[..8] {
        fill_log(&idle, &log, key, 70).await;
    }

    let (patient, _) = bed(&cluster, "load").await;
    let mut load = Load::start(&patient.store, "join");
    load.wait_for_answers().await;
    let before_join = inspector.usage().await;
    block_in_place(|| cluster.start_members(&[2]));
    load.finish().await;
    assert_eq!(patient.store.shared_stats().unwrap().degraded, 0);
    assert_eq!(inspector.owners().await.len(), 3);
    assert_eq!(inspector.usage().await, before_join);

    // These reach their backups by the processor alone, with no migration in between.
    for key in &keys {
        assert_eq!(admitted(&bucket, key, 2).await, 2);
    }
    for key in &keys[32..] {
        assert!(bucket.reset(key).await.unwrap());
    }
    let mut replies = Vec::new();
    for lane in 0..LANES {
        replies.push(inspector.charge(lane, 1).await);
    }
    let before_death = inspector.usage().await;

    // The default deadline. Frozen first, the member dies with calls in every state of progress.
    let builder = Store::builder().clock(&ManualClock::at(START));
    let hasty = builder.connect(&cluster.url()).await.unwrap();
    let mut load = Load::start(&hasty, "death");
    load.wait_for_answers().await;
    block_in_place(|| cluster.wait_until_safe());
    cluster.freeze(2);
    load.wait_for_answers().await;
    assert!(hasty.shared_stats().unwrap().degraded > 0);
    cluster.kill(2);
    block_in_place(|| cluster.wait_until_safe());
    load.finish().await;

    assert_eq!(
        inspector.owners().await,
        BTreeSet::from([cluster.port(0), cluster.port(1)])
    );
    for (lane, reply) in (0..).zip(replies) {
        assert_eq!(
            inspector.charge(lane, 1).await,
            reply,
            "a repeat on the backup"
        );
    }
    let after_death = inspector.usage().await;
    assert!(after_death.keys().eq(before_death.keys()));
    for (after, before) in after_death.values().zip(before_death.values()) {
        assert_eq!(after.value, before.value);
        // A backup counts the TTL from the moment at which it gets the write.
        assert!((before.expiry..before.expiry + secs(60.0)).contains(&after.expiry));
    }
    for key in &keys[..8] {
        assert_eq!(
            (remaining(&log, key).await, remaining(&bucket, key).await),
            (30, 98)
        );
    }

    // One member without the jar is enough.
    cluster.leave_out_the_jar();
    block_in_place(|| cluster.start_members(&[2]));
    let error = patient_builder().connect(&cluster.url()).await.unwrap_err();
    let advice = "lacks spillgate-hazelcast.jar: add it to the class path of every member";
    assert!(error.to_string().contains(advice), "{error}");
}

#[tokio::test]
#[ignore = "needs Java and Maven: run scripts/test"]
async fn a_release_that_the_jar_does_not_fit_is_refused() {
    let mut cluster = Cluster::reserve(1);
    cluster.use_release("5.5.0");
    cluster.start_members(&[0]);
    let error = patient_builder().connect(&cluster.url()).await.unwrap_err();
    let advice = "does not fit Hazelcast 5.5.0: run Hazelcast 5.6 or 5.7 on every member";
    assert!(error.to_string().contains(advice), "{error}");
}

#[tokio::test]
#[ignore = "needs Java and Maven: run scripts/test"]
async fn the_oldest_release_that_fits_counts_exactly() {
    let mut cluster = Cluster::reserve(1);
    cluster.use_release("5.6.0");
    cluster.start_members(&[0]);
    let store = patient_builder().connect(&cluster.url()).await.unwrap();
    for algorithm in [SlidingLog, TokenBucket] {
        let daily = store.limiter("daily", limit(algorithm, "5/day"));
        assert_eq!(admitted(&daily, "a", 8).await, 5);
        assert!(!daily.peek("a").await.unwrap().is_degraded());
    }
}

pub async fn a_wrong_cluster_name_is_refused(cluster: &Cluster) {
    let url = format!("hazelcast://{}/production", cluster.address(0));
    let error = patient_builder().connect(&url).await.unwrap_err();
    assert!(error.to_string().contains("production"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Maven: run scripts/test"]
async fn a_member_with_settings_of_its_own_starts_late_and_meets_a_flood() {
    let mut cluster = Cluster::reserve(1);
    cluster.add_java_options(
        "-Dhazelcast.internal.map.expiration.task.period.seconds=3600 \
         -Dhz.map.default.max-idle-seconds=1 -Dhz.map.default.time-to-live-seconds=1 \
         -Dhz.map.default.in-memory-format=OBJECT \
         -Dhz.map.*capped.eviction.eviction-policy=LRU -Dhz.map.*capped.eviction.size=50 \
         -Dhz.map.*capped.eviction.max-size-policy=PER_PARTITION",
    );
    let (store, inspector) = on_real_time(&cluster, "flood").await;
    let daily = store.limiter("daily", limit(SlidingLog, "5/day"));
    assert!(!store.is_ready() && daily.check("early").await.unwrap().is_degraded());
    block_in_place(|| cluster.start_members(&[0]));
    eventually("the store is back", async || {
        store.shared_stats().unwrap().healthy
    })
    .await;
    assert_eq!(admitted(&daily, "a", 3).await, 3);

    let mut keys = 0;
    let mut flood = async |limiter: &AsyncLimiter| {
        let requests = Vec::from_iter((keys..keys + 256).map(|key| limiter.request(key)));
        AsyncLimiter::check_batch(&requests).await.unwrap();
        keys += 256;
        keys
    };
    // Hazelcast's own sweep is off, so it is the new keys that clear away the expired ones.
    let brief = store.limiter("brief", limit(SlidingLog, "1/ms"));
    let shrinks = async || flood(&brief).await > inspector.held(1).await + 1000;
    eventually("expired entries make room", shrinks).await;
    assert_eq!(
        remaining(&daily, "a").await,
        2,
        "the map's own expiry must not apply"
    );

    let (capped, inspector) = on_real_time(&cluster, "capped").await;
    let lasting = capped.limiter("lasting", limit(SlidingLog, "1/day"));
    for _ in 0..10 {
        flood(&lasting).await;
    }
    assert_eq!(inspector.held(1).await, 50 * usize::from(LANES));
}
