//! A real Envoy, on the configuration under deploy/.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use spillgate_test_servers::redis;
use tempfile::TempDir;

use crate::support::*;

fn spillgate_with(args: &[&str]) -> Server {
    serve_with("", |command, directory| {
        fs::write(
            directory.join("limits/d.yaml"),
            shipped("envoy/limits/edge.yaml"),
        )
        .unwrap();
        command.args(args);
    })
}

/// `more` goes at the end of the file, which is Spillgate's cluster.
fn envoy(server: &Server, token: Option<&str>, more: &str) -> Gateway {
    envoy_on(shipped("envoy/envoy.yaml") + more, server, token)
}

fn envoy_on(config: String, server: &Server, token: Option<&str>) -> Gateway {
    let config = config
        // A loaded machine must not make Envoy give up.
        .replace("timeout: 0.25s", "timeout: 60s")
        // The application sends each request back, so a test sets the usage by its length.
        .replace("x-tokens-used", "content-length");
    let ports = [
        (3000, Application::start().address),
        (8081, server.address_of(GRPC)),
    ];
    Gateway::envoy(&config, &ports, token)
}

fn statuses(envoy: &Gateway, count: usize) -> Vec<u16> {
    Vec::from_iter((0..count).map(|_| envoy.send(&Request::post("/login")).status))
}

const LIMITED: [u16; 6] = [200, 200, 200, 200, 200, 429];

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn it_gives_200s_then_429s_with_headers() {
    let server = spillgate_with(&["--envoy-headers"]);
    let envoy = envoy(&server, None, "");
    for left in ["4", "3", "2", "1", "0"] {
        let reply = envoy.send(&Request::post("/login"));
        assert_eq!(reply.status, 200);
        assert_eq!(
            reply.header("x-ratelimit-limit"),
            Some("5, 100;w=60, 5;w=3600")
        );
        assert_eq!(reply.header("x-ratelimit-remaining"), Some(left));
        assert_eq!(reply.header("ratelimit-remaining"), Some(left));
        assert_eq!(reply.header("retry-after"), None);
    }
    let reply = envoy.send(&Request::post("//Login/").header("X-Forwarded-For", "192.0.2.1"));
    assert_eq!(
        (reply.status, reply.header("ratelimit-limit")),
        (429, Some("5"))
    );
    let wait = reply.header("retry-after").unwrap();
    assert!(
        (3000..=3600).contains(&wait.parse::<u32>().unwrap()),
        "{wait}"
    );
    assert_eq!(reply.header("x-ratelimit-reset"), Some(wait));
    assert_eq!(envoy.send(&Request::get("/")).status, 200);
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn usage_reported_after_the_response_is_charged_past_the_limit() {
    let server = spillgate_with(&[]);
    let envoy = envoy(&server, None, "");
    let mut probe = call("route=chat,remote_address=127.0.0.1:0");
    probe["domain"] = "edge".into();
    let mut left = 10_000usize;
    for _ in 0..2 {
        let reply = envoy.send(&Request::post("/chat").body([b'x'; 6000]));
        assert_eq!(reply.status, 200);
        left = left.saturating_sub(reply.body.len());
        let is_charged = || ask_json(&server, &probe).ends_with(&format!(":{left}/10000"));
        eventually("the usage", || is_charged().then_some(()));
    }
    assert_eq!(envoy.send(&Request::post("/chat")).status, 429);
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn usage_reported_as_the_calls_own_hits_addend_is_charged_past_the_limit() {
    const REPORT_3000: &str = r#"http_filters:
                  - name: report
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          function envoy_on_response(response)
                            local state = response:streamInfo():filterState()
                            state:set("envoy.ratelimit.hits_addend", "envoy.ratelimit.hits_addend", "3000")
                          end"#;
    let server = spillgate_with(&[]);
    let config = shipped("envoy/envoy.yaml")
        .replace(r#"hits_addend: { format: "%RESP(x-tokens-used)%" }"#, "")
        .replace("http_filters:", REPORT_3000);
    let envoy = envoy_on(config, &server, None);
    let mut probe = call("route=chat,remote_address=127.0.0.1:0");
    probe["domain"] = "edge".into();
    for left in [7000, 4000, 1000, 0] {
        assert_eq!(envoy.send(&Request::post("/chat")).status, 200);
        let is_charged = || ask_json(&server, &probe).ends_with(&format!(":{left}/10000"));
        eventually("the usage", || is_charged().then_some(()));
    }
    assert_eq!(envoy.send(&Request::post("/chat")).status, 429);
}

#[test]
#[ignore = "needs Envoy and Redis: run scripts/test"]
fn a_store_slower_than_envoy_waits_is_not_away_and_gets_every_charge() {
    let redis = redis::Server::start();
    let args = ["--store", &redis.url(), "--store-timeout", "60s"];
    let (server, other) = (spillgate_with(&args), spillgate_with(&args));
    let config = shipped("envoy/envoy.yaml").replace("timeout: 0.25s", "timeout: 2s");
    let envoy = envoy_on(config, &server, None);
    assert_eq!(statuses(&envoy, 3), [200; 3]);
    redis.freeze();
    // Had Envoy given up, all would have passed.
    assert_eq!(statuses(&envoy, 3), [200, 200, 429]);
    assert!(server.get("/metrics").body.contains("spillgate_store_up 1"));
    redis.thaw();
    let mut probe = call("remote_address=127.0.0.1:0 route=login,remote_address=127.0.0.1:0");
    probe["domain"] = "edge".into();
    let is_charged = || ask_json(&other, &probe).ends_with("over:0/5");
    eventually("the usage", || is_charged().then_some(()));
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn without_the_token_requests_pass_and_the_log_says_so() {
    let mut server = spillgate_with(&["--token", "sesame"]);
    assert_eq!(statuses(&envoy(&server, None, ""), 6), [200; 6]);
    server.process.await_output("Envoy lets requests pass", 1);
    assert_eq!(statuses(&envoy(&server, Some("sesame"), ""), 6), LIMITED);
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn mutual_tls_admits_only_the_named_client() {
    let directory = TempDir::new().unwrap();
    let write = |name: &str, text: String| {
        let path = directory.path().join(name);
        fs::write(&path, text).unwrap();
        path.to_str().unwrap().to_owned()
    };
    // Envoy does not offer P-384.
    let new_key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(params, new_key()).unwrap();
    let issue = |name: &str| {
        let key = new_key();
        let certificate = CertificateParams::new([name.into()])
            .unwrap()
            .signed_by(&key, &authority);
        write(name, certificate.unwrap().pem() + &key.serialize_pem())
    };
    let (own, ca) = (issue("spillgate"), write("ca.pem", authority.pem()));
    let transport = |name: Option<&str>| {
        let identity = name.map(issue).map(|file| {
            json!({"certificate_chain": {"filename": file}, "private_key": {"filename": file}})
        });
        let socket = json!({"name": "envoy.transport_sockets.tls", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
            "common_tls_context": {
                "alpn_protocols": ["h2"],
                "tls_certificates": Value::from_iter(identity),
                "validation_context": {"trusted_ca": {"filename": ca}},
            },
        }});
        format!("      transport_socket: {socket}\n")
    };

    let tls = ["--grpc-tls-cert", &own, "--grpc-tls-key", &own];
    let server = spillgate_with(&tls);
    assert_eq!(
        statuses(&envoy(&server, None, &transport(None)), 6),
        LIMITED
    );

    let mutual = [
        tls,
        ["--grpc-client-ca", &ca, "--grpc-client-name", "envoy"],
    ]
    .concat();
    for (name, cause) in [(None, "TLS failed"), (Some("other"), "is not for envoy")] {
        let mut server = spillgate_with(&mutual);
        assert_eq!(
            statuses(&envoy(&server, None, &transport(name)), 6),
            [200; 6]
        );
        server.process.await_output(cause, 1);
    }
    let server = spillgate_with(&mutual);
    assert_eq!(
        statuses(&envoy(&server, None, &transport(Some("envoy"))), 6),
        LIMITED
    );
}
