//! Passwords, ACLs and TLS.

use std::path::Path;
use std::process::Command;

use spillgate::Algorithm::{self, *};
use spillgate_test_servers::redis::{Cluster, Server};

use crate::bed::{admitted, limit};
use crate::shared::patient_builder;

/// Every operation, on logs long enough to need every command.
async fn assert_works(url: &str) {
    let store = patient_builder().connect(url).await.unwrap();
    for algorithm in Algorithm::ALL {
        let limiter = store.limiter("test", limit(algorithm, "100/366days"));
        assert_eq!(admitted(&limiter, "a", 101).await, 100);
        assert_eq!(limiter.refund("a", 1).await.unwrap(), 1);
        assert!(limiter.reset("a").await.unwrap());
    }
    assert_eq!(store.shared_stats().unwrap().degraded, 0);
}

async fn assert_refused(url: &str, cause: &str) {
    let error = patient_builder().connect(url).await.unwrap_err();
    let text = format!("{error} {error:?}");
    assert!(
        text.contains(cause) && !text.contains("hunter"),
        "{url}: {text}"
    );
}

/// The user as the manual gives it, so that the manual is what is tested.
pub fn documented_user() -> String {
    let manual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/redis.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    let line = manual
        .lines()
        .find(|line| line.starts_with("ACL SETUSER spillgate"));
    line.unwrap().replace("PASSWORD", "hunter2")
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn wrong_credentials_are_named_and_never_quoted() {
    let (guarded, open) = (Server::with("requirepass hunter/2@"), Server::start());
    let address = format!("127.0.0.1:{}", guarded.port());
    assert_works(&format!("redis://:hunter/2@@{address}/3")).await;
    assert_works(&format!("redis://default:hunter%2F2%40@{address}")).await;
    assert_refused(
        &format!("redis://:hunter3@{address}"),
        "wrong user or password",
    )
    .await;
    assert_refused(&guarded.url(), "needs a password").await;
    assert_refused(
        &format!("redis://:hunter2@127.0.0.1:{}", open.port()),
        "takes no password",
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn the_documented_acl_is_enough_and_a_lesser_one_is_refused() {
    let server = Server::start();
    let url = format!("redis://spillgate:hunter2@127.0.0.1:{}", server.port());
    server.call::<()>(&documented_user());
    assert_works(&url).await;
    assert_eq!(server.call::<Vec<redis::Value>>("ACL LOG"), []);
    for command in [
        "evalsha", "time", "mget", "set", "getrange", "setrange", "expire", "del",
    ] {
        server.call::<()>(&format!("ACL SETUSER spillgate -{command}"));
        assert_refused(&url, "cannot use Redis").await;
        server.call::<()>(&format!("ACL SETUSER spillgate +{command}"));
    }
    server.call::<()>("ACL SETUSER spillgate resetkeys ~other:*");
    assert_refused(&url, "NOPERM").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn the_documented_acl_is_enough_on_a_cluster() {
    let cluster = Cluster::start();
    for shard in &cluster.shards {
        shard.call::<()>(&format!("{} +cluster|slots +asking", documented_user()));
    }
    assert_works(&format!(
        "redis://spillgate:hunter2@127.0.0.1:{}",
        cluster.shards[0].port()
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_sentinel_has_its_own_password() {
    let master = Server::with("requirepass hunter2");
    let sentinel = Server::with(&format!(
        "requirepass hunter3\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main hunter2",
        master.port()
    ));
    let url = format!(
        "redis+sentinel://:hunter2@127.0.0.1:{}/main",
        sentinel.port()
    );
    assert_works(&format!("{url}?sentinel_password=hunter3")).await;
    assert_refused(&url, "sentinel_password").await;
}

fn make_certificate(directory: &Path, name: &str, options: &str) {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
             -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
    );
    let mut openssl = Command::new("openssl");
    let output = openssl
        .args(arguments.split_whitespace())
        .current_dir(directory)
        .output();
    assert!(
        output.as_ref().is_ok_and(|it| it.status.success()),
        "openssl: {output:?}"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_certificate_given_as_the_ca_is_pinned() {
    let directory = tempfile::tempdir().unwrap();
    let files = directory.path().display();
    let serve = |name, options| {
        make_certificate(directory.path(), name, options);
        Server::with(&format!(
            "tls-cert-file {files}/{name}.pem\ntls-key-file {files}/{name}.key\ntls-auth-clients no"
        ))
    };
    let url = |host, server: &Server, ca| {
        format!("rediss://{host}:{}?ca={files}/{ca}.pem", server.port())
    };

    let bare = serve("bare", "");
    assert_works(&url("127.0.0.1", &bare, "bare")).await;

    let named = serve("named", "-addext subjectAltName=DNS:localhost");
    assert_works(&url("localhost", &named, "named")).await;
    let cause = "is not valid for name 127.0.0.1: its subjectAltName lists localhost";
    assert_refused(&url("127.0.0.1", &named, "named"), cause).await;
    assert_refused(&url("localhost", &named, "bare"), "is not in the CA file").await;

    // Only a pin excuses a certificate that names no host.
    let signed = serve(
        "signed",
        "-CA bare.pem -CAkey bare.key -addext basicConstraints=CA:FALSE",
    );
    assert_works(&url("localhost", &signed, "signed")).await;
    assert_refused(&url("localhost", &signed, "bare"), "lists no host").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn tls_checks_the_server_and_can_show_a_client_certificate() {
    let directory = tempfile::tempdir().unwrap();
    let make = |name, options| make_certificate(directory.path(), name, options);
    make("ca", "");
    make("stranger", "");
    make(
        "leaf",
        "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost",
    );
    let files = directory.path().display();
    let config = format!(
        "tls-cert-file {files}/leaf.pem\ntls-key-file {files}/leaf.key\ntls-ca-cert-file {files}/ca.pem"
    );

    let server = Server::with(&format!("{config}\ntls-auth-clients no"));
    let port = server.port();
    assert_works(&format!("rediss://localhost:{port}?ca={files}/ca.pem")).await;
    assert_refused(
        &format!("rediss://localhost:{port}?ca={files}/stranger.pem"),
        "is not signed by a trusted CA",
    )
    .await;
    assert_refused(
        &format!("rediss://127.0.0.1:{port}?ca={files}/ca.pem"),
        "not valid for name",
    )
    .await;
    assert_refused(
        &format!("rediss://localhost:{port}?ca={files}/ca.key"),
        "cannot read certificates",
    )
    .await;

    // Pasted as one line. The parser's error would list the key's bytes.
    let key = std::fs::read_to_string(format!("{files}/leaf.key")).unwrap();
    std::fs::write(format!("{files}/flat.key"), key.replace('\n', " ")).unwrap();
    let options = format!("ca={files}/ca.pem&cert={files}/leaf.pem&key={files}/flat.key");
    let url = format!("rediss://localhost:{port}?{options}");
    let error = patient_builder().connect(&url).await.unwrap_err();
    let cause = "flat.key: its PEM text is damaged or encrypted";
    assert!(error.to_string().ends_with(cause), "{error}");

    // The Sentinel names the master by an address that its certificate lacks.
    let master = Server::with(&config);
    let sentinel = Server::with(&format!(
        "{config}\ntls-replication yes\nsentinel monitor main 127.0.0.1 {} 1",
        master.port()
    ));
    let options = format!("ca={files}/ca.pem&cert={files}/leaf.pem&key={files}/leaf.key");
    assert_works(&format!(
        "rediss+sentinel://localhost:{}/main?{options}",
        sentinel.port()
    ))
    .await;

    let url = format!("rediss://localhost:{}?ca={files}/ca.pem", master.port());
    if let Ok(store) = patient_builder().connect(&url).await {
        // Redis may hang up before its reason is read.
        let limiter = store.limiter("test", limit(FixedWindow, "1/day"));
        assert!(!store.is_ready() && limiter.check("a").await.unwrap().is_degraded());
    }
}
