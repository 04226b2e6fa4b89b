//! Three servers, 80 ms from their store, with demand split 80/15/5 between them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use spillgate_test_servers::relay::Relay;

use super::Backend;
use crate::load::{Server, free_address, spillgate_binary};

const LIMIT: usize = 10_000;
const MINUTE: f64 = 60.0;
/// Long enough for a whole second quota to be spent.
const SECONDS: f64 = 130.0;
const ROUND_TRIP: Duration = Duration::from_millis(80);
const IDLE: Duration = Duration::from_secs(10);
const SPLIT: [f64; 3] = [0.80, 0.15, 0.05];
/// Enough that requests still leave on time while all of them wait for the store.
const CONNECTIONS: usize = 48;

/// Times are seconds since the start.
struct Sample {
    sent: f64,
    answered: f64,
    is_admitted: bool,
}

pub fn run(arguments: &[String]) -> Result<()> {
    let (binary, backend) = (spillgate_binary()?, Backend::start(arguments));
    let seconds = arguments.iter().find_map(|it| it.parse::<u16>().ok());
    let seconds = seconds.map_or(SECONDS, f64::from);
    println!("{LIMIT} a minute on a sliding counter, for {seconds} s of random arrivals.\n");
    println!(
        "| Demand | Requests | Rejected | Most in any minute | Limit used | Did not wait | Requests per store call | The same, less idle pings |"
    );
    println!("|---|{}", "--:|".repeat(7));
    thread::scope(|scope| {
        let (binary, port, url) = (&binary, backend.port(), backend.url());
        let rows = [2.0, 0.5].map(|load| {
            let url = url.clone();
            scope.spawn(move || row(binary, port, &url, load, seconds))
        });
        rows.into_iter().try_for_each(|row| {
            println!("{}", row.join().expect("a run does not panic")?);
            Ok(())
        })
    })
}

fn row(binary: &Path, port: u16, url: &str, load: f64, seconds: f64) -> Result<String> {
    let (relay, directory) = (Relay::to(port, ROUND_TRIP), tempfile::tempdir()?);
    let url = url.replace(&format!("127.0.0.1:{port}"), &relay.address().to_string());
    let policy = format!(
        "store = '{url}'\nnamespace = 'load-{load}'\non_store_error = 'deny'\nthreads = 1\n\
         [[rule]]\nname = 'default'\nkey = 'global'\nlimit = '{LIMIT}/min'\nsync = 'lease'\n"
    );
    fs::write(directory.path().join("policy.toml"), policy)?;
    let mut nodes = Vec::new();
    for share in SPLIT {
        let address = free_address()?;
        let listen = address.to_string();
        let args = ["serve", "--config", "policy.toml", "--listen", &listen];
        let server = Server::start(binary, &args, directory.path(), address)?;
        let per_second = load * share * LIMIT as f64 / MINUTE;
        nodes.push((server, address, Mutex::new(arrivals(per_second, seconds))));
    }
    // A client that found its own way round the relay would make the run meaningless.
    for (_, address, _) in &nodes {
        let (mut connection, start) = (connect(*address)?, Instant::now());
        while !call(&mut connection, "peek")? {
            ensure!(start.elapsed().as_secs() < 30, "the store is away");
            thread::sleep(ROUND_TRIP);
        }
        let start = Instant::now();
        call(&mut connection, "peek")?;
        ensure!(
            start.elapsed() >= ROUND_TRIP,
            "the relay is not in the path"
        );
    }

    // A node pings its store whether or not it has traffic.
    let before = relay.messages();
    thread::sleep(IDLE);
    let pings = (relay.messages() - before) as f64 * seconds / IDLE.as_secs_f64();

    let (start, calls_before) = (Instant::now(), relay.messages());
    let samples: Result<Vec<_>> = thread::scope(|scope| {
        let each = nodes.iter().flat_map(|node| [node; CONNECTIONS]);
        let clients = each.map(|(_, to, times)| scope.spawn(move || send(*to, times, start)));
        let join = |client: thread::ScopedJoinHandle<'_, _>| client.join().expect("no panic");
        Vec::from_iter(clients).into_iter().map(join).collect()
    });
    let samples: Vec<Sample> = samples?.into_iter().flatten().collect();
    let calls = (relay.messages() - calls_before) as f64;
    Ok(report(load, &samples, calls, pings))
}

fn report(load: f64, samples: &[Sample], calls: f64, pings: f64) -> String {
    let admitted = samples.iter().filter(|sample| sample.is_admitted);
    let mut times = Vec::from_iter(admitted.map(|it| it.sent.midpoint(it.answered)));
    times.sort_by(f64::total_cmp);
    let in_minute_from = |nth: usize| times[nth..].partition_point(|it| *it < times[nth] + MINUTE);
    // From how soon each permit is used again, which does not depend on where the run ends.
    let reuses = Vec::from_iter(times.windows(LIMIT + 1).map(|it| it[LIMIT] - it[0]));
    let used = match reuses.len() {
        0 => times.len() as f64 / LIMIT as f64,
        count => MINUTE * count as f64 / reuses.iter().sum::<f64>(),
    };
    let prompt = (samples.iter()).filter(|it| it.answered - it.sent < ROUND_TRIP.as_secs_f64());
    format!(
        "| {load}× the limit | {} | {} | {} | {:.1}% | {:.2}% | {:.0} | {:.0} |",
        samples.len(),
        samples.len() - times.len(),
        (0..times.len()).map(in_minute_from).max().unwrap_or(0),
        used * 100.0,
        prompt.count() as f64 * 100.0 / samples.len() as f64,
        samples.len() as f64 / calls,
        samples.len() as f64 / (calls - pings),
    )
}

/// Latest first.
fn arrivals(per_second: f64, seconds: f64) -> Vec<f64> {
    let next = |time: &f64| Some(time - (1.0 - fastrand::f64()).ln() / per_second);
    let times = std::iter::successors(Some(0.0), next).take_while(|time| *time < seconds);
    let mut times = Vec::from_iter(times);
    times.reverse();
    times
}

fn send(to: SocketAddr, times: &Mutex<Vec<f64>>, start: Instant) -> Result<Vec<Sample>> {
    let (mut connection, mut samples) = (connect(to)?, Vec::new());
    let next = || times.lock().ok()?.pop();
    while let Some(time) = next() {
        let pause = Duration::from_secs_f64(time).saturating_sub(start.elapsed());
        thread::sleep(pause);
        // The server closes a connection that has been idle for long.
        if pause.as_secs() >= 5 {
            connection = connect(to)?;
        }
        let sent = start.elapsed().as_secs_f64();
        samples.push(Sample {
            sent,
            is_admitted: call(&mut connection, "check")?,
            answered: start.elapsed().as_secs_f64(),
        });
    }
    Ok(samples)
}

fn connect(to: SocketAddr) -> Result<BufReader<TcpStream>> {
    let stream = TcpStream::connect(to)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    Ok(BufReader::new(stream))
}

/// Whether the request was allowed.
fn call(connection: &mut BufReader<TcpStream>, name: &str) -> Result<bool> {
    let request = format!("POST /v1/{name}?key=a HTTP/1.1\r\nHost: localhost\r\n\r\n");
    connection.get_mut().write_all(request.as_bytes())?;
    let mut head = String::new();
    while connection.read_line(&mut head)? > "\r\n".len() {}
    let length = (head.lines()).find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.context("no answer")?.parse()?];
    connection.read_exact(&mut body)?;
    ensure!(matches!(&head[9..12], "200" | "429"), "{head}");
    Ok(str::from_utf8(&body)?.contains(r#""allowed":true"#))
}
