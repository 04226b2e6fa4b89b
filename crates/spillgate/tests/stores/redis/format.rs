//! What is kept in Redis, for how long, and at what cost.

use redis::cmd;
use spillgate::Algorithm::{self, *};
use spillgate::{AsyncLimiter, ManualClock, Store};
use spillgate_test_servers::redis::Server;

use crate::bed::{Bed, START, admitted, limit, remaining, secs};
use crate::shared::outages::eventually;
use crate::shared::patient_builder;

pub fn names(server: &Server) -> Vec<String> {
    server.call("KEYS *")
}

pub fn from_hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

async fn real_time_store(server: &Server) -> Store {
    patient_builder().connect(&server.url()).await.unwrap()
}

/// Each value is what "alice" leaves by spending 2 at START and 1 two seconds later.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn names_and_values_never_change() {
    let pinned = [
        (
            TokenBucket,
            "spillgate:default:{0yb}qWWwRLpuAjf-CmiwJcSquwFxet2kgvG3s",
            "01 0663f6d252a480 00000000000002 00000002625a00",
        ),
        (
            SlidingLog,
            "spillgate:default:{0yb}qWWwRLpuAjf-CmiwJcSquwCgsTwwcCzQY",
            "03 04 01 0663f6d252a480 00000001 00000002 00000001 0663f6d5e62b80 00000000000003 00000000000003 d5c7a700 02",
        ),
    ];
    let server = Server::start();
    for (algorithm, name, value) in pinned {
        let clock = ManualClock::at(START);
        let builder = patient_builder().namespace("default").clock(&clock);
        let store = builder.connect(&server.url()).await.unwrap();
        let limiter = store.limiter("api", limit(algorithm, "10/min"));
        assert_eq!(admitted(&limiter, "alice", 2).await, 2);
        clock.advance(secs(2.0));
        assert_eq!(admitted(&limiter, "alice", 1).await, 1);
        assert_eq!(names(&server), [name]);
        assert_eq!(
            server.call::<Vec<u8>>(&format!("GETDEL {name}")),
            from_hex(value)
        );

        assert_eq!(remaining(&limiter, "alice").await, 10);
        cmd("SET")
            .arg(name)
            .arg(from_hex(value))
            .exec(&mut server.connect())
            .unwrap();
        assert_eq!(remaining(&limiter, "alice").await, 7);
        clock.advance(secs(58.0));
        let left = if algorithm == SlidingLog { 9 } else { 10 };
        assert_eq!(remaining(&limiter, "alice").await, left);
        server.call::<()>("FLUSHALL");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_bucket_has_marks_only_while_estimates_are_open() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    let tokens = bed.limiter(limit(TokenBucket, "10/min"));
    let value = || server.call::<Vec<u8>>(&format!("GET {}", names(&server)[0]));
    let first = tokens.reserve("a", 2).await.unwrap();
    bed.at(2.0);
    let (second, third) = (tokens.reserve("a", 1).await, tokens.reserve("a", 1).await);
    let pinned = "07 00000000000003 00000002625a00 16  01 0663f6d252a480 00000000000003 00000002625a00 \
        0663f6d2342000 00000000000001 00000002625a00 00000001 \
        0663f6d252a480 00000000000002 00000000000000 00000002";
    assert_eq!(value(), from_hex(pinned));

    // For less than the estimate, the same, and more.
    for (estimate, cost) in [(first, 1), (second.unwrap(), 1), (third.unwrap(), 2)] {
        estimate.settle(cost).await.unwrap();
    }
    assert_eq!(
        value(),
        from_hex("01 0663f6d252a480 00000000000003 00000002625a00")
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn every_key_has_the_prefix_and_a_fitting_ttl_and_hides_its_user() {
    let server = Server::start();
    let store = real_time_store(&server).await;
    for algorithm in Algorithm::ALL {
        let limiter = store.limiter("test", limit(algorithm, "100/366days"));
        let period = limiter.limit().rate().period().as_secs();
        let _ = limiter.peek("alice").await.unwrap();
        let _ = limiter.check_cost("alice", 0).await.unwrap();
        let _ = limiter.check_cost("alice", 101).await.unwrap();
        limiter.refund("alice", 1).await.unwrap();
        assert_eq!(server.call::<u64>("DBSIZE"), 0, "{algorithm}");

        for step in 0..100 {
            if step % 10 == 9 {
                limiter.refund("alice", 1).await.unwrap();
            } else {
                assert_eq!(admitted(&limiter, "alice", 1).await, 1);
            }
            let [name] = &names(&server)[..] else {
                panic!("not one key")
            };
            let ttl: u64 = server.call(&format!("TTL {name}"));
            let needed = limiter.peek("alice").await.unwrap().reset_after().as_secs();
            assert!(
                (needed..needed + period / 7).contains(&ttl),
                "{algorithm}: {ttl} for {needed}"
            );
            let value: Vec<u8> = server.call(&format!("GET {name}"));
            assert!(name.starts_with("spillgate:test-"));
            assert!(!format!("{name}{}", String::from_utf8_lossy(&value)).contains("alice"));
        }
        assert!(limiter.reset("alice").await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_key_in_steady_use_outlives_its_usage() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    for (algorithm, rate) in [
        (SlidingLog, "5/day"),
        (SlidingLog, "500/day"),
        (SlidingCounter, "500/day"),
    ] {
        let limiter = bed.limiter(limit(algorithm, rate));
        let gap = 86_401 / limiter.limit().capacity() + 1;
        for _ in 0..200 {
            let needed = limiter.check("a").await.unwrap().reset_after().as_secs();
            let name = names(&server).remove(0);
            let ttl: u64 = server.call(&format!("TTL {name}"));
            // A manual clock adds an hour, of which real time may have used a little.
            assert!(
                ttl >= needed + 3000,
                "{algorithm}, {rate}: {ttl} for {needed}"
            );
            bed.clock.advance(secs(gap as f64));
            server.call::<()>(&format!("EXPIRE {name} {}", ttl - gap));
        }
        server.call::<()>("FLUSHALL");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn nothing_remains_of_idle_clients() {
    let server = Server::start();
    let store = real_time_store(&server).await;
    for algorithm in Algorithm::ALL {
        let limiter = store.limiter("test", limit(algorithm, "1000/s"));
        let requests: Vec<_> = (0..1000).map(|key| limiter.request(key)).collect();
        AsyncLimiter::check_batch(&requests).await.unwrap();
    }
    eventually("the keys have expired", async || {
        server.call::<u64>("DBSIZE") == 0
    })
    .await;
    assert_eq!(server.info("expired_keys"), "5000");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_damaged_value_affects_its_key_alone() {
    let server = Server::start();
    let store = real_time_store(&server).await;
    let (future_form, all_ones) = ([9; 43], [&[3][..], &[255; 300]].concat());
    for algorithm in Algorithm::ALL {
        let limiter = store.limiter("test", limit(algorithm, "10/366days"));
        for damage in [&b"hello"[..], &[1; 21], &future_form, &all_ones] {
            server.call::<()>("FLUSHALL");
            assert_eq!(admitted(&limiter, "a", 1).await, 1);
            cmd("SET")
                .arg(names(&server))
                .arg(damage)
                .exec(&mut server.connect())
                .unwrap();
            let both = [limiter.request("a"), limiter.request("b")];
            let both = AsyncLimiter::check_batch(&both).await.unwrap();
            assert_eq!(
                [both[0].is_degraded(), both[1].is_degraded()],
                [true, false]
            );
            assert_eq!(both[1].remaining(), 9);
            limiter.reset("a").await.unwrap();
            assert!(!limiter.peek("a").await.unwrap().is_degraded());
        }
        // A value of another type is replaced.
        let name = names(&server).remove(0);
        server.call::<()>(&format!("DEL {name}"));
        server.call::<()>(&format!("RPUSH {name} x"));
        assert_eq!(admitted(&limiter, "b", 11).await, 10);
    }
    assert_eq!(store.shared_stats().unwrap().errors, 0);
}

/// The script does not look at every entry of a short log, but the node does.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_value_with_one_field_out_of_range_gives_no_answer() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    for (algorithm, fields) in [
        // The form, the time, the level and its fraction.
        (TokenBucket, &[0, 1, 8, 15][..]),
        // The form, both sizes, the time, each index, the newest expiry, both totals, and an entry's.
        (SlidingLog, &[0, 1, 2, 3, 10, 14, 18, 22, 29, 36, 47]),
        (SlidingCounter, &[0, 1, 2, 3, 10, 14, 18, 22, 29, 36, 47]),
    ] {
        let limiter = bed.limiter(limit(algorithm, "10/min"));
        for at in fields {
            server.call::<()>("FLUSHALL");
            for _ in 0..3 {
                bed.clock.advance(secs(1.5));
                assert_eq!(admitted(&limiter, "a", 1).await, 1);
            }
            let mut damage = cmd("SETRANGE");
            damage.arg(names(&server)).arg(at).arg(&[0x7f_u8]);
            damage.exec(&mut server.connect()).unwrap();
            for decision in [limiter.peek("a").await, limiter.check("a").await] {
                assert!(decision.unwrap().is_degraded(), "{algorithm}, byte {at}");
            }
        }
    }
    assert_eq!(bed.store.shared_stats().unwrap().errors, 0);
}

/// Calls of many keys, plain steps among others, as a busy node makes them.
#[tokio::test]
#[ignore = "needs Redis: run scripts/test"]
async fn large_mixed_calls_agree_with_memory_and_outlive_their_usage() {
    let server = Server::start();
    let beds = [Bed::memory(), Bed::shared(&server.url()).await];
    let limiters = beds
        .each_ref()
        .map(|bed| Algorithm::ALL.map(|algorithm| bed.limiter(limit(algorithm, "12/day"))));
    let random = &mut fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let gap = secs(random.f64() * 8000.0);
        let wants = Vec::from_iter((0..200).map(|_| {
            let waits = round % 2 == 0 && random.u8(..10) == 0;
            (random.usize(..5), random.u8(..40), random.u64(..3), waits)
        }));
        let mut decisions = Vec::new();
        for (bed, limiters) in beds.iter().zip(&limiters) {
            bed.clock.advance(gap);
            let requests = Vec::from_iter(wants.iter().map(|(limiter, key, cost, waits)| {
                let request = limiters[*limiter].request(u32::from(*key)).cost(*cost);
                match waits {
                    true => request.max_wait(secs(9000.0)),
                    false => request,
                }
            }));
            decisions.push(AsyncLimiter::check_batch(&requests).await.unwrap());
        }
        assert!(decisions[0] == decisions[1], "round {round}");
    }
    // A manual clock adds an hour, of which real time may have used a little.
    let ttl = |name: &String| server.call::<i64>(&format!("TTL {name}"));
    assert!(names(&server).iter().all(|name| ttl(name) > 3000));
}

/// Weighs the commands that the script runs, over a period in which the log is full.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_decision_costs_no_more_in_a_longer_log() {
    let server = Server::start();
    let bed = Bed::shared(&server.url()).await;
    let mut costs = Vec::new();
    for length in [100_u32, 1000] {
        let limiter = bed.limiter(limit(SlidingLog, &format!("{length}/{length}s")));
        let run = async || {
            for _ in 0..length {
                bed.clock.advance(secs(1.0));
                assert_eq!(admitted(&limiter, "a", 1).await, 1);
            }
        };
        run().await;
        server.call::<()>("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 100000");
        server.call::<()>("SLOWLOG RESET");
        run().await;
        costs.push(weights_of_calls(&server).iter().sum::<usize>() / length as usize);
    }
    assert!(costs[0] > 0 && costs[1] < costs[0] * 5 / 4, "{costs:?}");
}

/// For each script in the slow log, the bytes of values that it read and wrote, and 100 for each
/// command.
pub fn weights_of_calls(server: &Server) -> Vec<usize> {
    type Entry = (u64, u64, u64, Vec<Vec<u8>>, String, String);
    let size = |word: &[u8]| {
        // The log cuts a long word short, and says how much it left out.
        let text = String::from_utf8_lossy(word);
        let more = text
            .strip_suffix(" more bytes)")
            .and_then(|it| it.rsplit_once('('));
        more.map_or(word.len(), |(_, more)| 128 + more.parse::<usize>().unwrap())
    };
    let number = |word: &[u8]| String::from_utf8_lossy(word).parse::<usize>().unwrap();
    let entries: Vec<Entry> = server.call("SLOWLOG GET -1");
    let cost = |(_, _, _, words, ..): &Entry| match &words[0][..] {
        b"GETRANGE" => 100 + number(&words[3]) - number(&words[2]),
        b"SET" => 100 + size(&words[2]),
        b"MSETEX" => 100 + words.iter().map(|word| size(word)).sum::<usize>(),
        b"SETRANGE" => 100 + size(&words[3]),
        b"GET" | b"MGET" => panic!("the whole log was read"),
        _ => 0,
    };
    let calls = entries.split(|(_, _, _, words, ..)| words[0].starts_with(b"EVAL"));
    calls
        .map(|commands| commands.iter().map(cost).sum())
        .collect()
}
