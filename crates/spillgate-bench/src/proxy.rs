//! The reverse proxy beside nginx's `limit_req` and HAProxy's stick table: one core, 64
//! connections, wrk. The upstream is an nginx that answers from memory, on wrk's core.
//!
//! All three limit by client address, keep upstream connections open, log nothing, and send the
//! same four forwarding headers. Only Spillgate also sends rate-limit headers.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::load::{Run, Server, free_address, nginx_config, spillgate_binary};

/// The servers take turns, so that a disturbance hits them all.
const ROUNDS: usize = 3;
const SECONDS: u32 = 1;

struct Case {
    name: &'static str,
    rejected: bool,
    /// Lua that shapes wrk's request.
    script: &'static str,
}

const BROWSER: &str = r#"
wrk.path = "/products/1234?currency=EUR&page=2"
wrk.headers["User-Agent"] = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"
wrk.headers["Accept"] = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"
wrk.headers["Accept-Language"] = "en-GB,en;q=0.5"
wrk.headers["Accept-Encoding"] = "gzip, deflate, br, zstd"
wrk.headers["Connection"] = "keep-alive"
wrk.headers["Cookie"] = "session=" .. string.rep("s", 64)
wrk.headers["Referer"] = "https://shop.example/products"
wrk.headers["Sec-Fetch-Mode"] = "navigate"
"#;

const CASES: [Case; 5] = [
    Case {
        name: "passed, small response",
        rejected: false,
        script: "",
    },
    Case {
        name: "passed, a browser's headers",
        rejected: false,
        script: BROWSER,
    },
    Case {
        name: "passed, POST of 1 KiB",
        rejected: false,
        script: r#"wrk.method = "POST"; wrk.body = string.rep("b", 1024)"#,
    },
    Case {
        name: "passed, response of 64 KiB",
        rejected: false,
        script: r#"wrk.path = "/large""#,
    },
    Case {
        name: "rejected",
        rejected: true,
        script: "",
    },
];

/// Prints the table. Arguments pick the cases whose names contain them.
pub fn run(wanted: &[String]) -> Result<()> {
    let binary = spillgate_binary()?;
    let directory = tempfile::tempdir()?;
    let directory = directory.path();
    let upstream = start_upstream(directory)?;

    println!(
        "| Traffic | Spillgate, requests/s | nginx | HAProxy | Ratio to the better \
         | Spillgate, CPU µs each | nginx | HAProxy | Ratio to the better |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    let is_wanted = |case: &&Case| wanted.iter().all(|word| case.name.contains(word));
    for case in CASES.iter().filter(is_wanted) {
        let [ours, nginx, haproxy] = measure(case, &binary, directory, upstream.address())?;
        println!(
            "| {} | {:.0} | {:.0} | {:.0} | {:.2}x | {:.1} | {:.1} | {:.1} | {:.2}x |",
            case.name,
            ours.rate,
            nginx.rate,
            haproxy.rate,
            ours.rate / nginx.rate.max(haproxy.rate),
            ours.cpu_micros,
            nginx.cpu_micros,
            haproxy.cpu_micros,
            nginx.cpu_micros.min(haproxy.cpu_micros) / ours.cpu_micros,
        );
    }
    Ok(())
}

fn measure(case: &Case, binary: &Path, directory: &Path, upstream: SocketAddr) -> Result<[Run; 3]> {
    let per_minute = if case.rejected { 1 } else { 600_000_000 };

    let address = free_address()?;
    let args = format!(
        "serve --limit {per_minute}/min --listen 127.0.0.1:0 \
         --proxy {address} --upstream http://{upstream}"
    );
    let args: Vec<_> = args.split(' ').collect();
    let spillgate = Server::start(binary, &args, directory, address)?;

    let address = free_address()?;
    let config = nginx_proxy_config(address, upstream, per_minute);
    fs::write(directory.join("nginx.conf"), config)?;
    let args = ["-p", ".", "-c", "nginx.conf"];
    let nginx = Server::start("nginx", &args, directory, address)?;

    let address = free_address()?;
    let config = haproxy_config(address, upstream, per_minute);
    fs::write(directory.join("haproxy.cfg"), config)?;
    let haproxy = Server::start("haproxy", &["-f", "haproxy.cfg"], directory, address)?;

    let script = directory.join("request.lua");
    fs::write(&script, case.script)?;
    let mut runs = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for (server, runs) in [&spillgate, &nginx, &haproxy].into_iter().zip(&mut runs) {
            let run = server.load(&script, SECONDS)?;
            let expected = f64::from(u8::from(case.rejected));
            let is_as_meant = (run.refused - expected).abs() < 0.001;
            ensure!(is_as_meant, "{}: wrong statuses", case.name);
            runs.push(run);
        }
    }
    Ok(runs.map(|runs| Run::median(&runs)))
}

/// An nginx that answers from memory.
pub fn start_upstream(directory: &Path) -> Result<Server> {
    let address = free_address()?;
    fs::write(directory.join("large"), vec![b'l'; 64 * 1024])?;
    fs::write(directory.join("upstream.conf"), upstream_config(address))?;
    let args = ["-p", ".", "-c", "upstream.conf"];
    Server::start_beside_wrk("nginx", &args, directory, address)
}

fn upstream_config(address: SocketAddr) -> String {
    nginx_config(&format!(
        r#"open_file_cache max=2; sendfile on;
        server {{
            listen {address};
            location / {{ default_type application/json; return 200 '{{"message":"hello"}}'; }}
            location = /large {{ root .; }}
        }}"#
    ))
}

fn nginx_proxy_config(address: SocketAddr, upstream: SocketAddr, per_minute: u64) -> String {
    nginx_config(&format!(
        r#"limit_req_zone $binary_remote_addr zone=clients:10m rate={per_minute}r/m;
        limit_req_status 429;
        upstream service {{ server {upstream}; keepalive 128; keepalive_requests 1000000000; }}
        server {{
            listen {address};
            location / {{
                limit_req zone=clients burst={per_minute} nodelay;
                proxy_pass http://service;
                proxy_http_version 1.1;
                proxy_buffers 8 64k; proxy_buffer_size 64k;
                proxy_set_header Connection "";
                proxy_set_header Host $http_host;
                proxy_set_header X-Forwarded-For $remote_addr;
                proxy_set_header X-Real-IP $remote_addr;
                proxy_set_header X-Forwarded-Proto $scheme;
                proxy_set_header X-Forwarded-Host $http_host;
            }}
        }}"#
    ))
}

fn haproxy_config(address: SocketAddr, upstream: SocketAddr, per_minute: u64) -> String {
    format!(
        "global
    nbthread 1
    maxconn 1024
listen limited
    mode http
    bind {address}
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    stick-table type ip size 100k expire 1m store http_req_rate(1m)
    http-request track-sc0 src
    http-request return status 429 default-errorfiles if {{ sc_http_req_rate(0) gt {per_minute} }}
    option forwardfor
    http-request set-header X-Real-IP %[src]
    http-request set-header X-Forwarded-Proto http
    http-request set-header X-Forwarded-Host %[req.hdr(host)]
    http-reuse always
    server service {upstream}
"
    )
}
