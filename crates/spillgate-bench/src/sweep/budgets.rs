//! What each kind of budget costs, in plain checks of the same store by the same way in.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spillgate::{AsyncLimiter, Concurrency, Limit, Limiter};

use super::in_process::{Way, measure, open};
use super::served::Rig;
use super::traffic::{KINDS, Traffic};
use super::{Backend, Place, STORES, Sweep, thousands};
use crate::client::{self, Connection};
use crate::load::median;

const ROUNDS: usize = 3;
const CONNECTIONS: usize = 32;
const RATE: &str = "1000000000000/min";
const MONTHLY: &str = "1000000000000/month";
const BAN: Duration = Duration::from_secs(900);
const SLOTS: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Budget {
    Check,
    Settled,
    Calendar,
    Ban,
    Slot,
}

const BUDGETS: [(&str, Budget); 5] = [
    ("check", Budget::Check),
    ("reserve and settle", Budget::Settled),
    ("calendar", Budget::Calendar),
    ("ban", Budget::Ban),
    ("take and free a slot", Budget::Slot),
];

/// Prints the table.
pub fn run(_: &[String]) -> Result<()> {
    let (traffic, mut sweep) = (Arc::new(Traffic::new(KINDS[0])), Sweep::new()?);
    let names = BUDGETS.map(|(name, _)| name).join(" | ");
    println!("Thousands of requests a second; in brackets, what one costs in checks.\n");
    println!(
        "| Store | Way in | {names} |\n|---|---|{}",
        "--:|".repeat(BUDGETS.len())
    );
    for (store, start) in STORES {
        let backend = start();
        sweep.warm_up(&backend, std::slice::from_ref(&traffic))?;
        let skipped = usize::from(!matches!(backend, Backend::Memory));
        for way in &["sync", "async", "http"][skipped..] {
            let mut rates = BUDGETS.map(|_| Vec::new());
            for (index, (_, budget)) in (0..ROUNDS).flat_map(|_| BUDGETS.into_iter().enumerate()) {
                let place = backend.new_place();
                rates[index].push(match *way {
                    "sync" => sweep.runtime.block_on(sync(budget, &traffic)),
                    "async" => (sweep.runtime).block_on(asynchronous(budget, &traffic, &place)),
                    _ => http(budget, &traffic, &place, sweep.rig()?),
                }?);
            }
            let [check, others @ ..] = rates.map(median);
            let others = others.map(|rate| format!("{} ({:.1})", thousands(rate), check / rate));
            let (check, others) = (thousands(check), others.join(" | "));
            println!("| {store} | {way} | {check} | {others} |");
        }
    }
    Ok(())
}

impl Budget {
    fn limit(self) -> Result<Limit> {
        Ok(match self {
            Self::Calendar => Limit::calendar(MONTHLY, "Europe/Berlin")?,
            _ => Limit::sliding_counter(RATE.parse()?),
        })
    }
}

#[derive(Clone)]
struct Spender<L>(Budget, L, Concurrency);

async fn sync(budget: Budget, traffic: &Arc<Traffic>) -> Result<f64> {
    let mut limiter = Limiter::new(budget.limit()?);
    if budget == Budget::Ban {
        limiter = limiter.with_ban(BAN)?;
    }
    rate_of(
        Spender(budget, limiter, Concurrency::new(SLOTS)),
        traffic,
        1,
    )
    .await
}

async fn asynchronous(budget: Budget, traffic: &Arc<Traffic>, place: &Place) -> Result<f64> {
    let (store, callers) = open(place).await?;
    let mut limiter = store.limiter("bench", budget.limit()?);
    if budget == Budget::Ban {
        limiter = limiter.with_ban(BAN)?;
    }
    let slots = store.concurrency("bench", SLOTS);
    rate_of(Spender(budget, limiter, slots), traffic, callers).await
}

async fn rate_of(way: impl Way, traffic: &Arc<Traffic>, callers: usize) -> Result<f64> {
    let figures = measure(way, traffic, callers).await?;
    ensure!(figures.rejected == 0.0, "requests were rejected");
    Ok(figures.rate)
}

impl Way for Spender<Limiter> {
    async fn admits(&mut self, traffic: &Traffic, at: usize) -> Result<bool> {
        let (Self(budget, limiter, slots), key) = (self, &traffic.draws[at].key);
        Ok(match budget {
            Budget::Settled => limiter.reserve(key, 1000)?.settle(400) > 0,
            Budget::Slot => slots.acquire_blocking(key)?.is_some(),
            _ => limiter.check(key).remaining() > 0,
        })
    }
}

impl Way for Spender<AsyncLimiter> {
    async fn admits(&mut self, traffic: &Traffic, at: usize) -> Result<bool> {
        let (Self(budget, limiter, slots), key) = (self, &traffic.draws[at].key);
        Ok(match budget {
            Budget::Settled => limiter.reserve(key, 1000).await?.settle(400).await? > 0,
            Budget::Slot => {
                let slot = slots.acquire(key).await?.context("no slot was free")?;
                slot.release().await;
                true
            }
            _ => limiter.check(key).await?.remaining() > 0,
        })
    }
}

/// wrk cannot carry a ticket from one answer to the next request, so threads make the load.
fn http(budget: Budget, traffic: &Traffic, place: &Place, rig: &Rig) -> Result<f64> {
    let fields = match budget {
        Budget::Check | Budget::Settled => format!("limit = '{RATE}'"),
        Budget::Calendar => format!("limit = '{MONTHLY}'\ntimezone = 'Europe/Berlin'"),
        Budget::Ban => format!("limit = '{RATE}'\nban = '{}s'", BAN.as_secs()),
        Budget::Slot => format!("concurrency = {SLOTS}"),
    };
    let policy = format!("[[rule]]\nname = 'default'\nkey = 'header:x-api-key'\n{fields}");
    let server = rig.serve(&policy, place, "--listen")?;
    let (address, start) = (server.address(), Instant::now());
    let call_for_a_second = |first: usize| {
        let (mut connection, mut done) = (Connection::open(address)?, 0);
        let draws = traffic.draws.iter().cycle().skip(first * 100);
        for draw in draws.take_while(|_| start.elapsed().as_secs() < 1) {
            spend(budget, &mut connection, &draw.key)?;
            done += 1;
        }
        anyhow::Ok(done)
    };
    let done: Result<u32> = thread::scope(|scope| {
        let threads = (0..CONNECTIONS).map(|first| scope.spawn(move || call_for_a_second(first)));
        let threads = Vec::from_iter(threads).into_iter();
        threads.map(|it| it.join().expect("no panic")).sum()
    });
    Ok(f64::from(done?) / start.elapsed().as_secs_f64())
}

fn spend(budget: Budget, connection: &mut Connection, key: &str) -> Result<()> {
    let mut post = |target: String, expected: &str| {
        let reply = connection.send(&client::post(&target, ""))?;
        ensure!(reply.body.contains(expected), "{reply:?}");
        Ok(reply.body)
    };
    if !matches!(budget, Budget::Settled | Budget::Slot) {
        return post(format!("/v1/check?key={key}"), r#""allowed":true"#).map(drop);
    }
    let reserved = post(format!("/v1/reserve?key={key}&cost=1000"), "ticket")?;
    let ticket = reserved.rsplit('"').nth(1).context("no ticket")?;
    post(
        format!("/v1/settle?ticket={ticket}&cost=400"),
        r#""settled":true"#,
    )
    .map(drop)
}
