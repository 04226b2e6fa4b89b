//! TLS on either side. A second proxy serves as the TLS client.

use std::fs;

use tempfile::TempDir;

use crate::support::*;

/// A self-signed certificate for 127.0.0.1 and its key, as paths.
pub struct Identity {
    pub cert: String,
    pub key: String,
    _directory: TempDir,
}

impl Identity {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(change: impl FnOnce(&mut rcgen::CertificateParams)) -> Self {
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        change(&mut params);
        let key = rcgen::KeyPair::generate().unwrap();
        let directory = TempDir::new().unwrap();
        let write = |name, text: String| {
            let path = directory.path().join(name);
            fs::write(&path, text).unwrap();
            path.to_str().unwrap().to_owned()
        };
        Self {
            cert: write("cert.pem", params.self_signed(&key).unwrap().pem()),
            key: write("key.pem", key.serialize_pem()),
            _directory: directory,
        }
    }

    pub fn flags(&self) -> [&str; 4] {
        ["--tls-cert", &self.cert, "--tls-key", &self.key]
    }
}

fn in_front_of(inner: &Proxy, args: &[&str]) -> Proxy {
    Proxy::start(GENEROUS, &format!("https://{}", inner.address), args)
}

#[test]
fn requests_and_websockets_cross_tls() {
    let identity = Identity::new();
    let (inner, upstream) = set_up(&identity.flags());
    let outer = in_front_of(&inner, &["--upstream-ca", &identity.cert]);
    let mut client = outer.connect();
    let seen = pass(&mut client, &upstream, Request::get("/").to_bytes());
    assert_eq!(seen.header("x-forwarded-proto"), "https");

    // The pooled connection is HTTP/2, which cannot carry this.
    let upgrade = Request::get("/").header("Connection", "upgrade");
    client.write(upgrade.header("Upgrade", "websocket").to_bytes());
    let mut service = upstream.accept();
    Seen::read(&mut service);
    service.write("HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n");
    assert_eq!(client.read_head().status, 101);
    client.write("ping");
    assert_eq!(read_bytes(&mut service, 4), b"ping");
    service.write("pong");
    drop(service);
    assert_eq!(read_rest(&mut client), "pong");
}

#[test]
fn an_upstream_must_prove_who_it_is() {
    let (identity, other) = (Identity::new(), Identity::new());
    let (inner, upstream) = set_up(&identity.flags());
    for (args, cause) in [
        (&["--upstream-ca", &other.cert][..], "has a wrong signature"),
        (
            &["--upstream-ca", &identity.cert, "--upstream-host", "b.test"],
            "not valid for name b.test: its subjectAltName lists 127.0.0.1",
        ),
    ] {
        let mut outer = in_front_of(&inner, args);
        let reply = outer.connect().send(&Request::get("/"));
        reply.assert_problem(502, "cannot be reached");
        (outer.server.process).await_output(cause, 1);
    }
    upstream.assert_no_connection();
}

#[test]
fn a_pinned_certificate_may_be_marked_as_a_ca_but_must_be_in_date() {
    for (from, until, cause) in [
        (2000, 4000, None),
        (2000, 2001, Some("days ago")),
        (3999, 4000, Some("is not valid for another")),
    ] {
        let identity = Identity::with(|params| {
            params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
            params.not_before = rcgen::date_time_ymd(from, 1, 1);
            params.not_after = rcgen::date_time_ymd(until, 1, 1);
        });
        let (inner, upstream) = set_up(&identity.flags());
        let mut outer = in_front_of(&inner, &["--upstream-ca", &identity.cert]);
        let Some(cause) = cause else {
            pass(
                &mut outer.connect(),
                &upstream,
                Request::get("/").to_bytes(),
            );
            continue;
        };
        assert_eq!(outer.connect().send(&Request::get("/")).status, 502);
        outer.server.process.await_output(cause, 1);
    }
}

#[test]
fn a_renewed_certificate_is_served_once_its_key_is_there() {
    let (identity, renewed) = (Identity::new(), Identity::new());
    let (mut inner, upstream) = set_up(&identity.flags());
    let trusting_old = in_front_of(&inner, &["--upstream-ca", &identity.cert]);
    let trusting_new = in_front_of(&inner, &["--upstream-ca", &renewed.cert]);
    let request = Request::get("/").to_bytes();

    fs::copy(&renewed.cert, &identity.cert).unwrap();
    inner.server.process.await_output("is not the key of", 1);
    pass(&mut trusting_old.connect(), &upstream, &request);

    fs::copy(&renewed.key, &identity.key).unwrap();
    inner.server.process.await_output("the new certificate", 1);
    pass(&mut trusting_new.connect(), &upstream, &request);
}

#[test]
fn pem_may_be_pasted_into_one_file_on_windows() {
    let identity = Identity::new();
    let [cert, key] = [&identity.cert, &identity.key].map(|it| fs::read_to_string(it).unwrap());
    let pasted = format!("\u{feff}{cert}\n{key}").replace('\n', " \r\n  ");
    fs::write(&identity.key, pasted).unwrap();
    let (inner, upstream) = set_up(&["--tls-cert", &identity.key, "--tls-key", &identity.key]);
    let outer = in_front_of(&inner, &["--upstream-ca", &identity.key]);
    pass(
        &mut outer.connect(),
        &upstream,
        Request::get("/").to_bytes(),
    );
}

#[test]
fn a_stalled_handshake_is_dropped() {
    let identity = Identity::new();
    let (proxy, _upstream) =
        set_up(&[&identity.flags()[..], &["--client-timeout", "200ms"]].concat());
    let mut client = proxy.connect();
    client.write([0x16, 3, 1]);
    assert!(client.is_closed());
}
