//! The client against real members, which run the counting processor from `hazelcast/src/test`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use spillgate_hazelcast::{Client, Error, ErrorKind, Key, Processor, Refusal};
use spillgate_test_servers::hazelcast::{CLUSTER_NAME, Cluster};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};

const COUNTER: Processor = Processor {
    factory_id: 7001,
    class_id: 1,
};
const SPILLGATE_FACTORY: i32 = i32::from_be_bytes(*b"SPLG");
const ANY_KEY: Key = Key {
    group: 0,
    bytes: b"key",
};
const KEYS: u32 = 256;

struct Counted {
    count: i64,
    /// Of the member that ran the processor.
    port: u16,
    /// Whether the call reached that member without being forwarded.
    is_direct: bool,
}

async fn add(client: &Client, key: u32, amount: i64) -> Result<Counted, Error> {
    let group = key as u16;
    let bytes = &key.to_be_bytes();
    let reply = client
        .execute(
            "counts",
            Key { group, bytes },
            COUNTER,
            &amount.to_be_bytes(),
        )
        .await?;
    Ok(Counted {
        count: i64::from_be_bytes(reply[..8].try_into().unwrap()),
        port: u16::from_be_bytes([reply[8], reply[9]]),
        is_direct: reply[10] == 1,
    })
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(120), wait)
        .await
        .unwrap_or_else(|_| panic!("never true: {what}"));
}

async fn expect_direct_routes(client: &Client, cluster: &Cluster, members: &[usize]) {
    let expected: BTreeSet<_> = members.iter().map(|&member| cluster.port(member)).collect();
    eventually("every call goes straight to its owner", async || {
        let mut ports = BTreeSet::new();
        for key in 0..KEYS {
            match add(client, key, 0).await {
                Ok(Counted {
                    port,
                    is_direct: true,
                    ..
                }) => ports.insert(port),
                _ => return false,
            };
        }
        ports == expected && client.connected_members() == members.len()
    })
    .await;
}

/// What one caller saw of its own key.
#[derive(Debug, Default)]
struct Tally {
    count: i64,
    unknown: i64,
    /// Increments that nothing accounts for.
    repeats: i64,
}

/// Runs `change` while a caller for each key keeps adding 1, and checks that no count is ever lost.
async fn under_load(client: &Client, change: impl AsyncFnOnce()) -> Vec<Tally> {
    let stop = Arc::new(AtomicBool::new(false));
    let mut callers = JoinSet::new();
    for key in 0..KEYS {
        let mut tally = Tally {
            count: add(client, key, 1).await.unwrap().count,
            ..Tally::default()
        };
        let (client, stop) = (client.clone(), stop.clone());
        callers.spawn(async move {
            let mut in_doubt = 0;
            while !stop.load(Ordering::Relaxed) {
                match add(&client, key, 1).await {
                    Ok(Counted { count, .. }) => {
                        assert!(
                            count > tally.count,
                            "key {key} fell to {count} after {tally:?}"
                        );
                        tally.repeats += (count - tally.count - 1 - in_doubt).max(0);
                        (tally.count, in_doubt) = (count, 0);
                    }
                    Err(error) if error.kind() == ErrorKind::Unknown => {
                        tally.unknown += 1;
                        in_doubt += 1;
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::NotRun, "{error}"),
                }
                sleep(Duration::from_millis(50)).await;
            }
            tally
        });
    }
    change().await;
    stop.store(true, Ordering::Relaxed);
    callers.join_all().await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Maven: run scripts/test"]
async fn follows_a_cluster_as_members_join_and_die() {
    let mut cluster = Cluster::reserve(3);
    cluster.start_members(&[0, 1]);
    let client = Client::start([cluster.address(0)], CLUSTER_NAME);
    expect_direct_routes(&client, &cluster, &[0, 1]).await;

    let joining = under_load(&client, async || {
        block_in_place(|| cluster.start_members(&[2]));
        expect_direct_routes(&client, &cluster, &[0, 1, 2]).await;
    });
    for tally in joining.await {
        assert_eq!((tally.unknown, tally.repeats), (0, 0));
    }

    // The victim is the only address that the client was given. Frozen first, it is sure to have
    // calls in flight when it dies, and sure not to have run the one that we watch.
    let mut key = KEYS;
    while add(&client, key, 1).await.unwrap().port != cluster.port(0) {
        key += 1;
    }
    block_in_place(|| cluster.wait_until_safe());
    let dying = under_load(&client, async || {
        cluster.freeze(0);
        let kill = async {
            sleep(Duration::from_millis(500)).await;
            block_in_place(|| cluster.kill(0));
        };
        let (in_flight, ()) = tokio::join!(add(&client, key, 1), kill);
        assert_eq!(
            in_flight.err().map(|error| error.kind()),
            Some(ErrorKind::Unknown)
        );
        expect_direct_routes(&client, &cluster, &[1, 2]).await;
    });
    for tally in dying.await {
        // Members may repeat a call that they had forwarded to the victim.
        assert!(tally.repeats <= 1, "{tally:?}");
    }
    assert_eq!(
        add(&client, key, 0).await.unwrap().count,
        1,
        "kept by the backup, not sent again"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Maven: run scripts/test"]
async fn starts_without_a_cluster_and_outlives_it() {
    let mut cluster = Cluster::reserve(1);
    let client = Client::start([cluster.address(0)], CLUSTER_NAME);
    for _ in 0..2 {
        let error = add(&client, 0, 1).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::NotRun, "{error}");

        cluster.start_members(&[0]);
        eventually("connected", async || client.connected_members() == 1).await;
        assert_eq!(add(&client, 0, 1).await.unwrap().count, 1);

        cluster.kill(0);
        eventually("disconnected", async || client.connected_members() == 0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Maven: run scripts/test"]
async fn pipelines_calls_and_names_the_cause_of_a_refusal() {
    let mut cluster = Cluster::reserve(2);
    cluster.start_members(&[1]);
    let dead_then_live = [cluster.address(0), cluster.address(1)];
    let client = Client::start(dead_then_live.clone(), CLUSTER_NAME);

    let calls = (0..2000).map(|_| client.clone());
    let calls: JoinSet<_> = calls
        .map(|c| async move { add(&c, 0, 1).await.unwrap().count })
        .collect();
    let counts: BTreeSet<_> = calls.join_all().await.into_iter().collect();
    assert_eq!(counts, (1..=2000).collect());

    let stranger = Client::start(dead_then_live, "prod");
    let error = add(&stranger, 0, 1).await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Refused(Refusal::ClusterName));
    assert!(error.to_string().contains(r#"not named "prod""#), "{error}");

    for (factory_id, class_id, request_bytes, why) in [
        (7002, 1, 8, Refusal::MissingFactory),
        (SPILLGATE_FACTORY, 9999, 8, Refusal::UnreadableProcessor),
        (
            COUNTER.factory_id,
            COUNTER.class_id,
            17 << 20,
            Refusal::Other,
        ),
    ] {
        let (processor, request) = (
            Processor {
                factory_id,
                class_id,
            },
            vec![0; request_bytes],
        );
        let error = client
            .execute("counts", ANY_KEY, processor, &request)
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused(why), "{error}");
    }

    let thrown = client
        .execute("counts", ANY_KEY, COUNTER, b"short")
        .await
        .unwrap_err();
    assert_eq!(thrown.kind(), ErrorKind::Unknown);
    assert!(
        thrown.to_string().contains("BufferUnderflowException"),
        "{thrown}"
    );

    let large = client
        .execute("counts", ANY_KEY, COUNTER, &vec![0; 4 << 20])
        .await
        .unwrap();
    assert_eq!(large[..8], [0; 8]);
}

#[tokio::test]
async fn a_bad_address_list_is_an_error_that_names_it() {
    for (addresses, cause) in [
        (vec![], "no Hazelcast member"),
        (vec!["no-port"], "no-port"),
    ] {
        let error = add(&Client::start(addresses, CLUSTER_NAME), 0, 1)
            .await
            .err()
            .unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
