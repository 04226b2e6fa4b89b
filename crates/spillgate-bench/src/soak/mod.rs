//! A long run of paced, mixed load. It fails unless every request gets the right answer, blocked
//! clients stay blocked, and memory levels off under the cap.
//!
//! Two servers run side by side, one on the memory store and one on Redis. Each has its policy
//! reloaded throughout, and its store restarted half way. The argument is the duration, such as
//! `30s`. Keys arrive at a fixed rate, so the cap is scaled with the duration, and always fills.

mod bed;
mod streams;

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use spillgate::parse_duration;

use self::bed::{Bed, Report};
use crate::load::spillgate_binary;
use crate::proxy::start_upstream;

const FULL_LENGTH: Duration = Duration::from_secs(600);
/// The server's default, which 20 million keys fill more than twice.
const FULL_CAP_MIB: f64 = 256.0;
const SHORTEST: Duration = Duration::from_secs(20);

/// Prints the table, or fails.
pub fn run(arguments: &[String]) -> Result<()> {
    let length = match arguments {
        [] => FULL_LENGTH,
        [length] => parse_duration(length)?,
        _ => bail!("expected one duration, such as 10min"),
    };
    ensure!(length >= SHORTEST, "a soak takes {SHORTEST:?} or more");
    let cap = (FULL_CAP_MIB * length.div_duration_f64(FULL_LENGTH).min(1.0)).ceil();
    let (binary, directory) = (spillgate_binary()?, tempfile::tempdir()?);
    let upstream = start_upstream(directory.path())?;
    let plan = bed::Plan {
        binary,
        upstream: upstream.address(),
        length,
        cap,
        has_failed: false.into(),
    };
    let beds = [Bed::in_memory(&plan)?, Bed::on_redis(&plan)?];
    let [memory, redis] = thread::scope(|scope| {
        let threads = beds.map(|bed| scope.spawn(|| bed.soak()));
        threads.map(|thread| thread.join().expect("a soak panicked"))
    });
    let memory = memory.context("THE SOAK FAILED on the memory store")?;
    let redis = redis.context("THE SOAK FAILED on Redis")?;
    let reports = [memory, redis].map(|report| report.expect("neither was cut short"));

    println!("| {length:?}, with a cap of {cap} MiB | Memory | Redis |\n|---|--:|--:|");
    let [left, right] = reports.each_ref().map(Report::rows);
    for ((label, left), (_, right)) in left.into_iter().zip(right) {
        println!("| {label} | {left} | {right} |");
    }
    for (store, report) in ["the memory store", "Redis"].into_iter().zip(reports) {
        let verdict = report.check_memory(cap);
        verdict.with_context(|| format!("THE SOAK FAILED on {store}"))?;
    }
    println!(
        "\nPassed: every request was answered, the blocked stayed blocked, memory levelled off."
    );
    Ok(())
}
