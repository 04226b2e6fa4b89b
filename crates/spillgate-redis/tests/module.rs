//! What is particular to the module. `scripts/test` also runs the library's Redis suites with it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use redis::{RedisResult, cmd};
use spillgate::store::module::SCRIPT;
use spillgate::{Algorithm, AsyncLimiter, Limit, ManualClock, Store};
use spillgate_test_servers::redis::{Cluster, Server};

const CAN_LOAD: &str = "enable-module-command yes";

fn library() -> PathBuf {
    let file = format!("{DLL_PREFIX}spillgate_redis{DLL_SUFFIX}");
    std::env::current_exe().unwrap().with_file_name(file)
}

fn load(server: &Server) {
    load_from(server, &library());
}

fn load_from(server: &Server, path: &Path) {
    let mut load = cmd("MODULE");
    load.arg("LOAD").arg(path.to_str());
    load.exec(&mut server.connect()).unwrap();
}

fn with_module(config: &str) -> Server {
    let server = Server::with(&format!("{CAN_LOAD}\n{config}"));
    load(&server);
    server
}

/// How often the server has run a command.
fn calls(server: &Server, command: &str) -> u64 {
    let statistics = server.info(&format!("cmdstat_{command}"));
    (statistics.split(['=', ',']).nth(1)).map_or(0, |calls| calls.parse().unwrap())
}

/// A limiter of each algorithm, on a node of its own, whose clock moves only when told to.
async fn node(url: &str) -> (ManualClock, [AsyncLimiter; 5]) {
    let clock = ManualClock::at(Duration::from_secs(1_798_761_600));
    let builder = Store::builder()
        .clock(&clock)
        .timeout(Duration::from_secs(60));
    let store = builder.connect(url).await.unwrap();
    let limit = |algorithm| Limit::new(algorithm, "1000000/366days".parse().unwrap());
    (
        clock,
        Algorithm::ALL.map(|it| store.limiter("test", limit(it))),
    )
}

/// Checks 100 keys under each limiter, of which each has `used` units until then.
async fn check_all(limiters: &[AsyncLimiter], used: &mut u64) {
    *used += 1;
    for limiter in limiters {
        let requests = Vec::from_iter((0..100).map(|key| limiter.request(key)));
        for decision in AsyncLimiter::check_batch(&requests).await.unwrap() {
            assert!(!decision.is_degraded());
            assert_eq!(decision.remaining(), 1_000_000 - *used);
        }
    }
}

async fn until_module_is_used(server: &Server, limiters: &[AsyncLimiter], used: &mut u64) {
    let (start, before) = (Instant::now(), calls(server, "spillgate.run"));
    while calls(server, "spillgate.run") == before {
        assert!(start.elapsed().as_secs() < 60, "the module is not used");
        check_all(limiters, used).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn it_is_loaded_and_removed_shard_by_shard_with_no_loss_of_usage() {
    let cluster = Cluster::with(CAN_LOAD);
    let [first, second, _] = &cluster.shards;
    load(first);
    let ((_, limiters), used) = (node(&cluster.url()).await, &mut 0);
    cluster
        .shards
        .iter()
        .for_each(|it| it.call("CONFIG RESETSTAT"));
    check_all(&limiters, used).await;
    assert!(calls(first, "spillgate.run") > 0 && calls(first, "evalsha") == 0);
    assert!(calls(second, "evalsha") > 0);

    load(second);
    until_module_is_used(second, &limiters, used).await;
    first.call::<()>("MODULE UNLOAD spillgate");
    check_all(&limiters, used).await;
    assert!(calls(first, "evalsha") > 0);
    load(first);
    until_module_is_used(first, &limiters, used).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_user_without_its_permission_gets_the_script() {
    let server = with_module("");
    server.call::<()>("ACL SETUSER app on nopass ~* +@all -spillgate.run");
    let url = format!("redis://app:x@127.0.0.1:{}", server.port());
    let ((_, limiters), used) = (node(&url).await, &mut 0);
    check_all(&limiters, used).await;
    assert_eq!(calls(&server, "spillgate.run"), 0);
    server.call::<()>("ACL SETUSER app +spillgate.run");
    until_module_is_used(&server, &limiters, used).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_module_of_another_version_is_left_unused() {
    // A copy whose script differs in a comment.
    let (mut bytes, start) = (
        fs::read(library()).unwrap(),
        &SCRIPT.source.as_bytes()[..40],
    );
    let at = bytes.windows(start.len()).position(|it| it == start);
    bytes[at.unwrap() + 3] ^= 32;
    let other = library().with_extension("other");
    fs::copy(library(), &other).unwrap();
    fs::write(&other, bytes).unwrap();

    let server = with_module("");
    let ((_, limiters), used) = (node(&server.url()).await, &mut 0);
    until_module_is_used(&server, &limiters, used).await;
    server.call::<()>("MODULE UNLOAD spillgate");
    load_from(&server, &other);
    check_all(&limiters, used).await;

    server.call::<()>("CONFIG RESETSTAT");
    check_all(&node(&server.url()).await.1, used).await;
    assert!(calls(&server, "spillgate.run") == 0 && calls(&server, "evalsha") > 0);
}

/// The same values, which expire within a minute of each other.
fn assert_same_keys(expected: &[(String, Vec<u8>, i64)], server: &Server) {
    let actual = contents(server);
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!((&actual.0, &actual.1), (&expected.0, &expected.1));
        assert!(
            actual.2 > 0 && (actual.2 - expected.2).abs() < 60,
            "{actual:?}"
        );
    }
}

fn contents(server: &Server) -> Vec<(String, Vec<u8>, i64)> {
    let (mut names, mut connection) = (server.call::<Vec<String>>("KEYS *"), server.connect());
    names.sort();
    let each = names.into_iter().map(|name| {
        let value = cmd("GET").arg(&name).query(&mut connection).unwrap();
        let end = cmd("EXPIRETIME").arg(&name).query(&mut connection).unwrap();
        (name, value, end)
    });
    each.collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_replica_and_the_append_only_file_need_no_module() {
    let mut server = with_module("appendonly yes\nappendfsync no");
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}", server.port()));
    server.wait_for_replica(&replica);
    let (clock, limiters) = node(&server.url()).await;
    let used = &mut 0;
    for _ in 0..3 {
        clock.advance(Duration::from_secs(1));
        check_all(&limiters, used).await;
    }
    for limiter in &limiters {
        assert!(limiter.reset(1).await.unwrap());
        limiter.refund(2, 1).await.unwrap();
    }
    let _open = limiters[3].reserve(3, 10).await.unwrap();
    assert_eq!(calls(&server, "mget"), 1, "only the probe has run a script");
    // A log that grows long enough to be handed to the script.
    for _ in 0..300 {
        clock.advance(Duration::from_secs(1));
        assert!(!limiters[1].check(4).await.unwrap().is_degraded());
    }
    assert!(calls(&server, "setrange") > 10);

    let expected = contents(&server);
    assert_eq!(expected.len(), 5 * 99);
    server.wait_for_replica(&replica);
    assert_same_keys(&expected, &replica);
    assert_eq!(server.info("sync_full"), "1");
    server.kill();
    server.revive();
    assert_same_keys(&expected, &server);
}

/// A check of a token bucket, on one key.
fn sound_request() -> Vec<u8> {
    let mut request = vec![0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0, 1, 4, 0, 60];
    for field in [10_u64, 60_000_000, 10, 1, 0, 0, 0, 0, 0, 0] {
        request.extend(&field.to_be_bytes()[1..]);
    }
    request.extend([0, 1, 0, 1, 0, 1, 1]);
    request
}

/// The library fuzzes the readers at length. This shows that a server takes the outcome well.
#[test]
#[ignore = "needs Redis: run scripts/test"]
fn bad_calls_get_an_error_and_the_server_goes_on() {
    let server = with_module("");
    let mut connection = server.connect();
    let mut run =
        |hash: &str, count: usize, keys: &[&str], request: &[u8]| -> RedisResult<Vec<u8>> {
            let mut run = cmd("SPILLGATE.RUN");
            run.arg(hash).arg(count).arg(keys).arg(request).arg("");
            run.query(&mut connection)
        };
    let (hash, sound) = (&*SCRIPT.hash, sound_request());
    for (outcome, code) in [
        (run(&"0".repeat(40), 1, &["a"], &sound), "NOSCRIPT"),
        (
            run(hash, 2, &["a", "a"], &[&sound[..13], &sound[12..]].concat()),
            "ERR",
        ),
        (run(hash, 2, &["a"], &sound), "ERR"),
        (run(hash, 0, &[], &sound), "ERR"),
        (run(hash, 1, &["a"], &sound[1..]), "ERR"),
        (run(hash, 1, &["a"], b""), "ERR"),
        (cmd("SPILLGATE.RUN").query(&mut server.connect()), "ERR"),
    ] {
        assert_eq!(outcome.unwrap_err().code(), Some(code));
    }
    assert_eq!(server.call::<u64>("DBSIZE"), 0);

    let random = &mut fastrand::Rng::with_seed(1);
    let mut other = server.connect();
    for round in 0..3000 {
        let mut request = sound.clone();
        for _ in 0..random.u8(..4) {
            request[random.usize(..sound.len())] = random.u8(..12);
        }
        if let Err(error) = run(hash, 1, &["a"], &request) {
            assert_eq!(error.detail(), Some("the request cannot be read"));
        }
        let mut spoil = match round % 10 {
            0 => cmd("DEL"),
            1 => cmd("SADD"),
            2 => cmd("INCRBY"),
            _ => cmd("SETRANGE"),
        };
        spoil.arg("a").arg(random.u8(..30));
        spoil.arg((round % 10 > 2).then(|| vec![random.u8(..)]));
        let _ = spoil.exec(&mut other);
    }
    server.call::<()>("SET a hello");
    assert_eq!(run(hash, 1, &["a"], &sound).unwrap()[7..], [255]);
    assert_eq!(server.call::<String>("GET a"), "hello");
}
