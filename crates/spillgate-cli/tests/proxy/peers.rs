//! Between other people's software: HAProxy in front, nginx behind, curl as the client.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;
use crate::tls::Identity;

fn curl(identity: &Identity, args: &[&str]) -> String {
    let mut curl = Command::new("curl");
    curl.args([
        "-q",
        "-sS",
        "--noproxy",
        "*",
        "-m60",
        "--cacert",
        &identity.cert,
    ]);
    let output = curl.args(args).output().expect("cannot run curl");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs haproxy and curl: run scripts/test"]
fn haproxy_names_the_client_of_a_tls_connection() {
    let (identity, application) = (Identity::new(), Application::start());
    let balanced = ["--proxy-protocol", "--trusted-proxies", "127.0.0.1"];
    let upstream = format!("http://{}", application.address);
    let proxy = Proxy::start(
        GENEROUS,
        &upstream,
        &[&identity.flags()[..], &balanced].concat(),
    );
    for (send, http, version) in [
        ("send-proxy", "--http1.1", "1.1"),
        ("send-proxy-v2", "--http2", "2"),
    ] {
        let ((address, _reserved), directory) = (reserve_port(), TempDir::new().unwrap());
        let config = format!(
            "global\n maxconn 16\nlisten tcp\n timeout client 1m\n timeout server 1m\n \
             timeout connect 1m\n bind {address}\n server ours {} {send}\n",
            proxy.address
        );
        fs::write(directory.path().join("cfg"), config).unwrap();
        let mut haproxy = Process::spawn(
            Command::new("haproxy")
                .args(["-f", "cfg"])
                .current_dir(&directory),
        );
        haproxy.await_port(address);
        let url = format!("https://{address}/");
        let echo = curl(
            &identity,
            &[http, "--interface", "127.0.0.9", "-w%{http_version}", &url],
        );
        assert!(echo.contains("x-forwarded-for: 127.0.0.9\r\n"), "{echo}");
        assert!(echo.ends_with(&format!("\r\n\r\n{version}")), "{echo}");
    }
}

#[test]
#[ignore = "needs nginx and curl: run scripts/test"]
fn no_post_is_lost_or_repeated_while_nginx_retires_connections() {
    let identity = Identity::new();
    for (protocol, listen) in [("HTTP/1.1", "ssl"), ("HTTP/2.0", "ssl http2")] {
        let ((address, _reserved), directory) = (reserve_port(), TempDir::new().unwrap());
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{
                client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
                uwsgi_temp_path temp; scgi_temp_path temp;
                log_format path $uri; access_log paths.log path; keepalive_requests 25;
                ssl_certificate {}; ssl_certificate_key {};
                server {{ listen {address} {listen}; return 200 '$server_protocol\\n'; }}
            }}",
            identity.cert, identity.key
        );
        fs::write(directory.path().join("nginx.conf"), config).unwrap();
        let mut command = Command::new("nginx");
        let mut nginx = Process::spawn(
            command
                .args(["-p", ".", "-c", "nginx.conf"])
                .current_dir(&directory),
        );
        nginx.await_port(address);
        let args = [&identity.flags()[..], &["--upstream-ca", &identity.cert]].concat();
        let proxy = Proxy::start(GENEROUS, &format!("https://{address}"), &args);

        let urls = format!("https://{}/[1-300]", proxy.address);
        let answers = curl(&identity, &["-Z", "--parallel-max", "8", "-dpay", &urls]);
        assert_eq!(answers, format!("{protocol}\n").repeat(300));
        let log = eventually("nginx's log", || {
            let log = fs::read_to_string(directory.path().join("paths.log")).unwrap();
            (log.lines().count() >= 300).then_some(log)
        });
        let mut paths: Vec<u32> = log.lines().map(|it| it[1..].parse().unwrap()).collect();
        paths.sort_unstable();
        assert_eq!(paths, (1..=300).collect::<Vec<_>>());
    }
}
