//! A set-up that cannot work is refused at the start, with the cause.

use crate::support::*;
use crate::tls::Identity;

#[test]
fn mistakes_are_named() {
    let (identity, other) = (Identity::new(), Identity::new());
    let (cert, key) = (&identity.cert, &identity.key);
    let (own, _reserved) = reserve_port();
    let to = |url| format!("--proxy 127.0.0.1:0 --upstream {url}");
    let with = |flags: &str| format!("{} {flags}", to("http://127.0.0.1:1"));
    for (args, cause) in [
        ("--proxy 127.0.0.1:0".into(), "needs --upstream"),
        ("--upstream http://127.0.0.1:1".into(), "needs --proxy"),
        (to("localhost:3000"), "must start with http://"),
        (to("http://127.0.0.1:1/api"), "cannot have a path"),
        (to("http://127.0.0.1:99999"), "port"),
        (to("http://me:pw@127.0.0.1:1"), "user or password"),
        (
            format!("--proxy {own} --upstream http://{own}"),
            "own --proxy",
        ),
        (
            format!("--listen {own} --proxy 127.0.0.1:0 --upstream http://{own}"),
            "own --listen",
        ),
        (with("--proxy-protocol"), "needs --trusted-proxies"),
        (with("--upstream-timeout 0"), "longer than 0"),
        (with(&format!("--upstream-ca {cert}")), "needs an https://"),
        (with(&format!("--tls-cert {cert}")), "go together"),
        (
            with(&format!("--tls-cert {key} --tls-key {key}")),
            "no certificate",
        ),
        (
            with(&format!("--tls-cert {cert} --tls-key {cert}")),
            "private key",
        ),
        (
            with(&format!("--tls-cert {cert} --tls-key {}", other.key)),
            "not the key",
        ),
    ] {
        let mut command = spillgate();
        command
            .args(["serve", "--limit", "1/s"])
            .args(args.split(' '));
        let mut process = Process::spawn(&mut command);
        assert!(!process.await_exit().success(), "{args}");
        assert!(process.output().contains(cause), "{args}");
    }
}

#[test]
fn one_command_protects_a_service() {
    let application = Application::start();
    let upstream = format!("http://localhost:{}/", application.address.port());
    let server = Server::start(&[
        "--limit",
        "3/day",
        "--proxy",
        "127.0.0.1:0",
        "--upstream",
        &upstream,
    ]);
    let status = |source| {
        let mut client = Client::connect_from(source, server.address_of("Proxy"));
        client.send(&Request::post("/").body("hi")).status
    };
    assert_eq!(["127.0.0.2"; 5].map(status), [200, 200, 200, 429, 429]);
    assert_eq!(status("127.0.0.3"), 200);
    assert_eq!(application.requests(), 4);
}
