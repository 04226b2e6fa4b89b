//! How the cost of deciding a request grows with the number of rules.
//!
//! Requests are spread evenly over the rules and each meets one. Every size has 1,000 live keys, so
//! that the store's share is the same. Arguments narrow the run as in the `layer` suite.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, Request};
use spillgate::Store;
use spillgate::policy::{Gate, HttpRequest, Mode};

use crate::layer::{at_once, fastest};

const SIZES: [usize; 2] = [10, 1_000];
const REQUESTS: usize = 1_000;
const PASSES_PER_ROUND: usize = 20;
const ROUNDS: usize = 31;

/// What tells the rules apart: a rule's `match`, and the URL of a request that meets it. In both,
/// `#` is the rule's number, and `@` and `&` are its quotient and remainder by 32.
const SHAPES: [(&str, &str, &str); 9] = [
    ("exact path", "path = '/api/v1/thing#'", "/api/v1/thing#"),
    (
        "path prefix",
        "path_prefix = '/service#'",
        "/service#/items/7",
    ),
    (
        "path pattern",
        "path = '/users/{id}/thing#'",
        "/users/4711/thing#",
    ),
    ("respelled path", "path = '/api/thing#'", "/API/./%74hing#"),
    (
        "host",
        "host = 'site#.example.com'",
        "http://site#.example.com/",
    ),
    (
        "wildcard host",
        "host = '*.site#.test'",
        "http://www.site#.test/",
    ),
    (
        "host and path",
        "host = 'site@.test', path = '/thing&'",
        "http://site@.test/thing&",
    ),
    ("header", "header.x-tenant = 'tenant#'", "/"),
    ("network", "network = '20.@.&.0/24'", "/"),
];

pub fn run(filters: &[String]) -> Result<()> {
    println!("Nanoseconds to match a request, decide it and make its headers.\n");
    println!("| Rules differ by | 10 rules | 1,000 rules | ratio |");
    println!("|---|--:|--:|--:|");
    for (label, conditions, url) in SHAPES {
        if !filters.iter().all(|filter| label.contains(filter)) {
            continue;
        }
        let [few, many] = SIZES.map(|size| Site::new(size, conditions, url));
        let sites = [few?, many?];
        let mut rounds = [const { Vec::new() }; 2];
        for _ in 0..ROUNDS {
            for (site, times) in sites.iter().zip(&mut rounds) {
                times.push(site.time()?);
            }
        }
        let [few, many] = rounds.map(fastest);
        println!("| {label} | {few:.0} | {many:.0} | {:.2} |", many / few);
    }
    Ok(())
}

struct Site {
    gate: Gate,
    requests: Vec<(Request<()>, IpAddr)>,
}

impl Site {
    fn new(size: usize, conditions: &str, url: &str) -> Result<Self> {
        let fill = |template: &str, rule: usize| {
            let numbers = [('#', rule), ('@', rule / 32), ('&', rule % 32)];
            numbers
                .iter()
                .fold(template.to_owned(), |text, (mark, number)| {
                    text.replace(*mark, &number.to_string())
                })
        };
        let template =
            format!("[[rule]]\nname = 'rule#'\nlimit = '1000/day'\nmatch = {{ {conditions} }}\n");
        let policy: String = (0..size).map(|rule| fill(&template, rule)).collect();

        let mut order = Vec::from_iter(0..REQUESTS);
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        let requests = order.into_iter().map(|number| {
            let (rule, client) = (number % size, number / size);
            let request = Request::get(fill(url, rule)).header("x-tenant", fill("tenant#", rule));
            let peer = Ipv4Addr::new(20, (rule / 32) as u8, (rule % 32) as u8, client as u8);
            Ok((request.body(())?, peer.into()))
        });
        Ok(Self {
            gate: Gate::new(policy.parse()?, Store::memory()),
            requests: requests.collect::<Result<_>>()?,
        })
    }

    fn time(&self) -> Result<f64> {
        let mut headers = HeaderMap::new();
        let start = Instant::now();
        for _ in 0..PASSES_PER_ROUND {
            for (request, peer) in &self.requests {
                let enforcer = self.gate.current();
                let request = HttpRequest::from_http(black_box(request), Some(*peer));
                let verdict = at_once(enforcer.decide_request(&request, Mode::Wait))?;
                headers.clear();
                verdict.headers().apply(&mut headers);
                ensure!(verdict.is_allowed() && headers.len() == 2, "{verdict:?}");
            }
        }
        Ok(start.elapsed().as_nanos() as f64 / (PASSES_PER_ROUND * REQUESTS) as f64)
    }
}
