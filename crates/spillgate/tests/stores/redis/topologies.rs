//! Sentinel and Cluster.

use std::time::Duration;

use spillgate::Algorithm::*;
use spillgate::{AsyncLimiter, Store};
use spillgate_test_servers::redis::{Cluster, Sentinels, Server};

use crate::bed::{admitted, limit, remaining};
use crate::shared::outages::{Load, eventually, hasty_builder, until_healthy};
use crate::shared::patient_builder;

fn keys(server: &Server) -> u64 {
    server.call("DBSIZE")
}

async fn use_keys(limiter: &AsyncLimiter, count: u32) {
    let requests: Vec<_> = (0..count).map(|key| limiter.request(("{}", key))).collect();
    let decisions = AsyncLimiter::check_batch(&requests).await.unwrap();
    assert!(
        decisions
            .iter()
            .all(|it| it.is_allowed() && !it.is_degraded())
    );
}

/// Waits until the store itself is writing to `server`.
async fn until_written_to(store: &Store, server: &Server) {
    eventually("the new master is in use", async || {
        !server.info("cmdstat_eval").is_empty()
    })
    .await;
    until_healthy(store).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn sentinel_replaces_a_master_that_is_killed_under_load() {
    let mut group = Sentinels::start();
    let store = patient_builder().connect(&group.url()).await.unwrap();
    let limiter = store.limiter("test", limit(SlidingLog, "10/day"));
    assert_eq!(admitted(&limiter, "a", 4).await, 4);
    group.master.wait_for_replica(&group.replica);
    let load = Load::start(&store).await;
    group.sentinels[0].kill();
    group.master.kill();
    load.go_on().await;
    group.wait_for_failover();
    until_written_to(&store, &group.replica).await;
    assert!(load.finish(false).await > 0);
    assert_eq!(admitted(&limiter, "a", 10).await, 6);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn an_ordered_failover_costs_no_decision() {
    let group = Sentinels::start();
    let store = patient_builder().connect(&group.url()).await.unwrap();
    let load = Load::start(&store).await;
    group.order_failover();
    group.wait_for_failover();
    until_written_to(&store, &group.replica).await;
    assert_eq!(load.finish(false).await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_url_of_the_wrong_kind_is_named() {
    let group = Sentinels::start();
    let (master, sentinel) = (group.master.port(), group.sentinels[0].port());
    for (url, cause) in [
        (group.sentinels[0].url(), "redis+sentinel://"),
        (
            format!("redis+sentinel://127.0.0.1:{master}/main"),
            "not a Sentinel",
        ),
        (
            format!("redis+sentinel://127.0.0.1:{sentinel}/other"),
            "no master named \"other\"",
        ),
        (
            format!("{},127.0.0.1:{}", group.master.url(), group.replica.port()),
            "in no cluster",
        ),
        (format!("{}/99", group.master.url()), "DB index"),
    ] {
        let error = patient_builder().connect(&url).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{url}: {error}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn clients_spread_evenly_over_slots_that_never_change() {
    let (cluster, absent) = (Cluster::start(), Server::reserve(""));
    let url = format!("{},127.0.0.1:{}", absent.url(), cluster.shards[1].port());
    let store = patient_builder().connect(&url).await.unwrap();
    use_keys(&store.limiter("test", limit(SlidingLog, "10/day")), 3000).await;
    let in_slot = |slot| {
        let count = |shard: &Server| shard.call::<u64>(&format!("CLUSTER COUNTKEYSINSLOT {slot}"));
        cluster.shards.iter().map(count).sum::<u64>()
    };
    let lanes: Vec<_> = (0..64).map(|lane| in_slot(lane * 256 + 128)).collect();
    assert!(
        lanes.iter().sum::<u64>() == 3000 && !lanes.contains(&0),
        "{lanes:?}"
    );
    for shard in &cluster.shards {
        assert!((900..1100).contains(&keys(shard)));
        assert_eq!(shard.info("errorstat_MOVED"), "");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn resharding_under_load_costs_no_decision() {
    let cluster = Cluster::start();
    let store = patient_builder().connect(&cluster.url()).await.unwrap();
    let load = Load::start(&store).await;
    // Sets whose keys share a slot and sets whose keys do not, all charged to one total.
    let total = store.limiter("total", limit(SlidingLog, "1000000/day"));
    let hourly = store.limiter("user", limit(SlidingCounter, "1000000/h"));
    let daily = store.limiter(
        "user",
        limit(TokenBucket, "1/day").with_burst(30_000).unwrap(),
    );
    let (stop, mut stopped) = tokio::sync::oneshot::channel();
    let sets = tokio::spawn(async move {
        let mut rounds = 0;
        while stopped.try_recv().is_err() {
            rounds += 1;
            for user in 0..64 {
                let set = [hourly.request(user), daily.request(user), total.request(())];
                let set = AsyncLimiter::check_all(&set).await.unwrap().overall();
                assert!(set.is_allowed() && !set.is_degraded());
            }
        }
        assert_eq!(remaining(&hourly, "7").await, 1_000_000 - rounds);
        assert_eq!(remaining(&daily, "7").await, 30_000 - rounds);
        assert_eq!(
            total.peek(()).await.unwrap().remaining(),
            1_000_000 - 64 * rounds
        );
    });
    for lane in 0..6 {
        cluster.move_slot(lane * 256 + 128, 0, 1, Duration::from_millis(20));
        load.go_on().await;
    }
    stop.send(()).unwrap();
    sets.await.unwrap();
    assert_eq!(load.finish(true).await, 0);
    for redirection in ["errorstat_ASK", "errorstat_MOVED"] {
        assert_ne!(cluster.shards[0].info(redirection), "");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_lost_shard_affects_only_its_clients_until_its_replica_takes_over() {
    let mut cluster = Cluster::with("cluster-require-full-coverage no");
    let replica = cluster.add_replica(0);
    let store = hasty_builder().connect(&cluster.url()).await.unwrap();
    let limiter = store.limiter("test", limit(SlidingLog, "10/day"));
    use_keys(&limiter, 300).await;
    cluster.shards[0].wait_for_replica(&replica);
    let on_lost_shard = keys(&cluster.shards[0]);
    cluster.shards[0].kill();

    let requests: Vec<_> = (0..300)
        .map(|key| limiter.request(("{}", key)).cost(0))
        .collect();
    let during = AsyncLimiter::check_batch(&requests).await.unwrap();
    assert_eq!(
        during.iter().filter(|it| it.is_degraded()).count() as u64,
        on_lost_shard
    );

    replica.call::<()>("CLUSTER FAILOVER TAKEOVER");
    until_healthy(&store).await;
    let after = AsyncLimiter::check_batch(&requests).await.unwrap();
    assert!(
        after
            .iter()
            .all(|it| it.remaining() == 9 && !it.is_degraded())
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_node_that_has_not_heard_of_a_shard_does_not_take_it_away() {
    let cluster = Cluster::with("cluster-require-full-coverage no");
    let store = patient_builder().connect(&cluster.url()).await.unwrap();
    let limiter = store.limiter("test", limit(SlidingLog, "10/day"));
    use_keys(&limiter, 300).await;
    // Whichever is asked next lacks one, as in a cluster that has just been formed.
    for (at, shard) in cluster.shards.iter().enumerate() {
        let id: String = cluster.shards[(at + 1) % 3].call("CLUSTER MYID");
        shard.call::<()>(&format!("CLUSTER FORGET {id}"));
        shard.call::<()>("CONFIG RESETSTAT");
    }
    let was_asked = |shard: &Server| !shard.info("cmdstat_cluster|slots").is_empty();
    eventually("a survey", async || cluster.shards.iter().any(was_asked)).await;
    for _ in 0..3 {
        use_keys(&limiter, 300).await;
    }
}
