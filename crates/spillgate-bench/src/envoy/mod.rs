//! Envoy's rate limit service on one core, beside a tonic service that decides nothing.
//!
//! The load and Redis share the other core. The peer and the load are this same program, run again
//! so that each can be pinned.

pub mod client;
#[allow(dead_code, reason = "the peer uses a part")]
#[path = "../../../spillgate-cli/src/ways_in/envoy/messages.rs"]
mod messages;
mod peer;

use std::fs;

use anyhow::{Context, Result, bail, ensure};

use crate::load::{Run, Server, free_address, median, spillgate_binary};

const ROUNDS: usize = 7;
const METHOD: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const LIMITS: &str = "
domain: bench
descriptors:
  - { key: user, rate_limit: { unit: minute, requests_per_unit: 1000000 } }
  - key: route
    value: /api/*
    descriptors:
      - { key: user, rate_limit: { unit: hour, requests_per_unit: 1000000, algorithm: token-bucket } }
";

/// Prints the table. An argument is the number of descriptors in a call: 1, or 2 for a nested
/// wildcard as well.
pub fn run(arguments: &[String]) -> Result<()> {
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["peer", address] => peer::serve(address.parse()?),
        ["load", address, descriptors] => client::load(address.parse()?, descriptors.parse()?),
        [] => compare("1"),
        [descriptors @ ("1" | "2")] => compare(descriptors),
        _ => bail!("expected 1 or 2, the descriptors in each call"),
    }
}

fn compare(descriptors: &str) -> Result<()> {
    let (binary, this) = (spillgate_binary()?, std::env::current_exe()?);
    let directory = tempfile::tempdir()?;
    let directory = directory.path();
    fs::write(directory.join("limits.yaml"), LIMITS)?;

    let redis = free_address()?;
    let port = redis.port().to_string();
    let args = ["--bind", "127.0.0.1", "--save", "", "--port", &port];
    let _redis = Server::start_beside_wrk("redis-server", &args, directory, redis)?;
    let spillgate = |store: &str| {
        let address = free_address()?;
        // An outage would be decided in memory, and flatter the figure.
        let args = format!(
            "serve --listen 127.0.0.1:0 --grpc {address} --envoy-config limits.yaml \
             --store {store} --on-store-error deny --store-timeout 10s"
        );
        Server::start(
            &binary,
            &Vec::from_iter(args.split(' ')),
            directory,
            address,
        )
    };
    let address = free_address()?;
    let args = ["envoy", "peer", &address.to_string()];
    let servers = [
        (
            "empty tonic service",
            Server::start(&this, &args, directory, address)?,
        ),
        ("Spillgate, memory", spillgate("memory")?),
        ("Spillgate, Redis", spillgate(&format!("redis://{redis}"))?),
    ];

    let mut results = servers.each_ref().map(|_| (Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for ((_, server), (runs, tails)) in servers.iter().zip(&mut results) {
            let args = ["envoy", "load", &server.address().to_string(), descriptors];
            let (report, cpu) = server.under(&this, &args)?;
            let figures: Result<Vec<f64>, _> = report.split_whitespace().map(str::parse).collect();
            let [calls, seconds, tail] =
                *figures?.first_chunk().context("the load gave no figures")?;
            ensure!(calls > 0.0, "no call was answered");
            runs.push(Run {
                rate: calls / seconds,
                cpu_micros: cpu.as_secs_f64() * 1e6 / calls,
                refused: 0.0,
            });
            tails.push(tail);
        }
    }

    println!("| Server | Calls/s | Ratio | CPU µs each | Ratio per CPU | 99th percentile, µs |");
    println!("|---|--:|--:|--:|--:|--:|");
    let peer = Run::median(&results[0].0);
    for ((name, _), (runs, tails)) in servers.iter().zip(results) {
        let run = Run::median(&runs);
        println!(
            "| {name} | {:.0} | {:.2}x | {:.2} | {:.2}x | {:.0} |",
            run.rate,
            run.rate / peer.rate,
            run.cpu_micros,
            peer.cpu_micros / run.cpu_micros,
            median(tails),
        );
    }
    Ok(())
}
