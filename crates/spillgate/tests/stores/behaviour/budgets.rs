//! Reservations, bans and pauses.

use std::collections::BTreeMap;

use spillgate::Algorithm::{self, *};
use spillgate::{AsyncLimiter, Decision};

use crate::bed::{Bed, Waiter, admitted, limit, remaining, secs};

const SETTLEABLE: [Algorithm; 4] = [FixedWindow, SlidingLog, SlidingCounter, TokenBucket];

fn wait_of(decision: Decision) -> f64 {
    decision.retry_after().unwrap().as_secs_f64()
}

pub async fn parallel_estimates_cannot_overspend_and_the_rest_comes_back(bed: Bed) {
    for algorithm in SETTLEABLE {
        let tokens = bed.limiter(limit(algorithm, "10000/min"));
        let mut reservations = Vec::new();
        for _ in 0..20 {
            reservations.push(tokens.reserve("a", 1000).await.unwrap());
        }
        assert_eq!(reservations.iter().filter(|it| it.is_allowed()).count(), 10);
        for reservation in reservations {
            reservation.settle(400).await.unwrap();
        }
        assert_eq!(remaining(&tokens, "a").await, 6000, "{algorithm}");

        drop(tokens.reserve("a", 1000).await.unwrap());
        let low = tokens.reserve("a", 0).await.unwrap();
        assert_eq!(low.settle(500).await.unwrap(), 4500, "{algorithm}");
        let far_too_low = tokens.reserve("a", 1).await.unwrap();
        assert_eq!(far_too_low.settle(9000).await.unwrap(), 0);
        assert!(!tokens.check_cost("a", 0).await.unwrap().is_allowed());
    }
    let queue = bed.limiter(limit(LeakyBucket, "10/min"));
    let refusal = queue.reserve("a", 1).await.unwrap_err().to_string();
    assert!(refusal.contains("cannot be settled"), "{refusal}");
    assert_eq!(remaining(&queue, "a").await, 10);
}

pub async fn a_slow_call_gets_its_rest_back_from_a_bucket(bed: Bed) {
    let tokens = bed.limiter(limit(TokenBucket, "10000/100s"));
    let mut reservations = Vec::new();
    for _ in 0..10 {
        reservations.push(tokens.reserve("a", 1000).await.unwrap());
    }
    bed.at(20.0);
    for reservation in reservations {
        reservation.settle(400).await.unwrap();
    }
    // As if 4,000 had been charged, of which 2,000 have come back since.
    assert_eq!(remaining(&tokens, "a").await, 8000);
}

pub async fn settling_late_credits_no_later_window(bed: Bed) {
    for algorithm in SETTLEABLE {
        let tokens = bed.limiter(limit(algorithm, "10/min"));
        bed.at(0.0);
        let stale = tokens.reserve("a", 10).await.unwrap();
        bed.at(60.0);
        assert_eq!(admitted(&tokens, "a", 11).await, 10);
        assert_eq!(stale.settle(0).await.unwrap(), 0, "{algorithm}");
    }
}

pub async fn settling_never_lets_a_bucket_pass_its_burst(bed: Bed) {
    let tokens = bed.limiter(limit(TokenBucket, "10/10s"));
    let first = tokens.reserve("a", 5).await.unwrap();
    let second = tokens.reserve("a", 5).await.unwrap();
    assert_eq!(first.settle(0).await.unwrap(), 5);
    bed.at(5.0);
    assert_eq!(admitted(&tokens, "a", 11).await, 10);
    assert_eq!(second.settle(0).await.unwrap(), 0);
}

pub async fn requests_and_tokens_are_reserved_together(bed: Bed) {
    let calls = bed.store.limiter("calls", limit(FixedWindow, "60/min"));
    let tokens = bed.store.limiter("tokens", limit(FixedWindow, "10000/min"));
    let both =
        |cost| AsyncLimiter::reserve_all([calls.request("a"), tokens.request("a").cost(cost)]);
    let [_, first] = both(9000).await.unwrap();
    let [call, second] = both(2000).await.unwrap();
    assert!(first.is_allowed() && !call.is_allowed() && !second.is_allowed());
    assert_eq!(second.settle(5000).await.unwrap(), 1000, "it never ran");
    assert_eq!(first.settle(3000).await.unwrap(), 7000);
    assert_eq!(remaining(&calls, "a").await, 59);
}

/// Calls to a language model: (start in seconds, prompt tokens, generated tokens).
/// `SPILLGATE_LLM_TRACE` names a CSV of one day with those columns, the first a timestamp.
fn llm_calls() -> Vec<(f64, u64, u64)> {
    let Some(path) = std::env::var_os("SPILLGATE_LLM_TRACE") else {
        let (mut random, mut time) = (fastrand::Rng::with_seed(9), 0.0);
        let call = |_| {
            time += random.f64().powi(3);
            (time, random.u64(1..8000), random.u64(..1200).pow(2) / 1200)
        };
        return (0..600).map(call).collect();
    };
    let call = |line: &str| {
        let fields = Vec::from_iter(line.split([',', ' ', ':']));
        let number = |at: usize| fields[at].parse::<f64>().unwrap();
        let time = number(1) * 3600.0 + number(2) * 60.0 + number(3);
        (time, number(4) as u64, number(5) as u64)
    };
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().skip(1).map(call).collect()
}

/// What each charge is, as (microsecond, tokens). Settling edits it, or adds one for the excess.
struct Books(Vec<(u64, u64)>);

impl Books {
    const LIMIT: u64 = 300_000;
    const MINUTE: u64 = 60_000_000;

    fn remaining(&self, algorithm: Algorithm, now: u64) -> u64 {
        const SECOND: u64 = 1_000_000;
        let recent = self
            .0
            .iter()
            .rev()
            .take_while(|(time, _)| now < time + Self::MINUTE);
        let oldest_live = recent
            .filter(|(_, tokens)| *tokens > 0)
            .map(|(time, _)| *time)
            .min();
        let counts = |time: u64| match algorithm {
            FixedWindow => time / Self::MINUTE == now / Self::MINUTE,
            SlidingCounter => oldest_live.is_some_and(|it| time / SECOND >= it / SECOND),
            _ => now < time + Self::MINUTE,
        };
        let used = if algorithm == TokenBucket {
            let (mut level, mut last) = (0u64, 0);
            for &(time, tokens) in self.0.iter().chain(&[(now, 0)]) {
                level = level.saturating_sub((time - last) * Self::LIMIT) + tokens * Self::MINUTE;
                last = time;
            }
            level.div_ceil(Self::MINUTE)
        } else {
            let live = self.0.iter().rev().take_while(|(time, _)| counts(*time));
            live.map(|(_, tokens)| tokens).sum()
        };
        Self::LIMIT.saturating_sub(used)
    }
}

/// Each call reserves its prompt and 500 tokens, and settles when it has generated its answer.
pub async fn a_trace_of_llm_calls_is_charged_as_the_books_say(bed: Bed) {
    // A bucket equals the books only if no other charge comes between an estimate and its settling.
    for algorithm in SETTLEABLE {
        let per_token = if algorithm == TokenBucket { 0.0 } else { 0.02 };
        let tokens = bed.limiter(limit(algorithm, &format!("{}/min", Books::LIMIT)));
        let (calls, mut books) = (llm_calls(), Books(Vec::new()));
        let micros = |time: f64| secs(time).as_micros() as u64;
        // By time, then call; each holds the reservation and its line in the books, once it has any.
        let starts = calls.iter().enumerate();
        let mut events = BTreeMap::from_iter(starts.map(|(n, it)| ((micros(it.0), n), None)));
        let (mut passed, mut charged) = (0, 0);
        while let Some(((now, number), reserved)) = events.pop_first() {
            bed.at(now as f64 / 1e6);
            let (_, prompt, generated) = calls[number];
            let (estimate, cost) = (prompt + 500, prompt + generated);
            let Some((reservation, line)) = reserved else {
                let reservation = tokens.reserve("a", estimate).await.unwrap();
                let fits = estimate <= books.remaining(algorithm, now);
                assert_eq!(reservation.is_allowed(), fits, "{algorithm}: call {number}");
                if fits {
                    let end = now + micros(generated as f64 * per_token);
                    events.insert((end, number), Some((reservation, books.0.len())));
                    books.0.push((now, estimate));
                }
                continue;
            };
            books.0[line].1 = cost.min(estimate);
            books.0.push((now, cost.saturating_sub(estimate)));
            let left = reservation.settle(cost).await.unwrap();
            assert_eq!(
                left,
                books.remaining(algorithm, now),
                "{algorithm}: call {number}"
            );
            (passed, charged) = (passed + 1, charged + cost);
        }
        assert!(
            (calls.len() / 10..calls.len()).contains(&passed),
            "{passed}"
        );
        println!(
            "{algorithm}: {passed} of {} calls, {charged} tokens",
            calls.len()
        );
    }
}

pub async fn a_ban_outlasts_the_window_and_is_not_extended(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let logins = bed.limiter(limit(algorithm, "3/min"));
        let logins = logins.with_ban(secs(900.0)).unwrap();
        bed.at(0.0);
        assert_eq!(admitted(&logins, "a", 3).await, 3);
        assert!(
            wait_of(logins.peek("a").await.unwrap()) <= 60.0,
            "a peek bans nobody"
        );
        assert_eq!(
            wait_of(logins.check("a").await.unwrap()),
            900.0,
            "{algorithm}"
        );
        assert_eq!(admitted(&logins, "b", 1).await, 1);

        bed.at(899.0);
        let banned = logins.check("a").await.unwrap();
        assert_eq!(
            (wait_of(banned), banned.remaining()),
            (1.0, 0),
            "{algorithm}"
        );
        assert_eq!(logins.peek("a").await.unwrap(), banned);
        assert_eq!(
            logins.wait("a").await.unwrap(),
            banned,
            "nobody waits out a ban"
        );
        let other_plan = logins.with_limit(limit(FixedWindow, "100/h"));
        assert_eq!(admitted(&other_plan, "a", 1).await, 0);

        bed.at(900.0);
        assert_eq!(admitted(&logins, "a", 5).await, 3, "{algorithm}");
        assert!(logins.reset("a").await.unwrap());
        assert_eq!(admitted(&logins, "a", 3).await, 3, "{algorithm}");
        logins.reset("a").await.unwrap();
    }
}

pub async fn only_the_limit_that_was_exceeded_bans(bed: Bed) {
    let site = bed.store.limiter("site", limit(FixedWindow, "2/min"));
    let user = bed.store.limiter("user", limit(FixedWindow, "3/h"));
    let user = user.with_ban(secs(900.0)).unwrap();
    let both = [site.request(()), user.request("a")];
    let check = async || AsyncLimiter::check_all(&both).await.unwrap().overall();
    assert!(check().await.is_allowed() && check().await.is_allowed());
    assert_eq!(wait_of(check().await), 60.0);
    assert_eq!(user.check_cost("a", 4).await.unwrap().retry_after(), None);
    bed.at(60.0);
    assert!(check().await.is_allowed(), "neither of those began a ban");
    assert_eq!(wait_of(check().await), 3540.0, "the limit outlasts the ban");
    assert_eq!(remaining(&site, "").await, 2);

    let batch = [
        user.request("b").cost(2),
        user.request("b").cost(2),
        user.request("b"),
    ];
    let batch = AsyncLimiter::check_batch(&batch).await.unwrap();
    assert_eq!(
        Vec::from_iter(batch.iter().map(Decision::is_allowed)),
        [true, false, false]
    );
}

pub async fn after_a_pause_a_bucket_resumes_evenly(bed: Bed) {
    for algorithm in [TokenBucket, LeakyBucket] {
        bed.at(0.0);
        let plain = bed.limiter(limit(algorithm, "5/5s"));
        assert!(plain.pause("a", secs(30.0)).await.unwrap_err().is_invalid());
        let calls = plain.pausable();
        for length in [10.0, 30.0, 30.0, 20.0] {
            calls.pause("a", secs(length)).await.unwrap();
        }
        assert_eq!(
            wait_of(calls.check("a").await.unwrap()),
            30.0,
            "{algorithm}"
        );
        assert_eq!(admitted(&calls, "b", 1).await, 1);
        for turn in [30.0, 31.0, 32.0] {
            let booked = calls
                .request("a")
                .max_wait(secs(60.0))
                .check()
                .await
                .unwrap();
            assert_eq!(booked.delay(), secs(turn), "{algorithm}");
        }
        assert!(calls.reset("a").await.unwrap());
        assert_eq!(admitted(&calls, "a", 6).await, 5);
        calls.reset("a").await.unwrap();
    }
}

pub async fn after_a_pause_a_window_passes_no_more_than_its_count(bed: Bed) {
    let calls = bed.limiter(limit(SlidingLog, "2/10s")).pausable();
    calls.pause("a", secs(30.0)).await.unwrap();
    for turn in [30.0, 30.0, 40.0, 40.0, 50.0] {
        let booked = calls
            .request("a")
            .max_wait(secs(60.0))
            .check()
            .await
            .unwrap();
        assert_eq!(booked.delay(), secs(turn));
    }
}

pub async fn a_waiter_that_a_pause_sends_back_pays_once(bed: Bed) {
    let calls = bed
        .store
        .limiter("calls", limit(LeakyBucket, "1/s"))
        .pausable();
    let tokens = bed
        .store
        .limiter("tokens", limit(TokenBucket, "10000/366days"));
    assert_eq!(admitted(&calls, "a", 1).await, 1);
    let both = [calls.request("a"), tokens.request("a").cost(4000)];
    let wait = async { Ok(AsyncLimiter::wait_all(&both).await?.overall()) };
    let mut waiter = Waiter::start(&calls, "a", wait).await;
    calls.pause("a", secs(30.0)).await.unwrap();
    for time in [1.0, 30.0] {
        bed.at(time);
        assert_eq!(waiter.settled(&calls, "a").await.is_some(), time == 30.0);
    }
    assert_eq!(remaining(&tokens, "a").await, 6000);
}

pub async fn a_pause_holds_back_a_turn_that_was_already_booked(bed: Bed) {
    for algorithm in Algorithm::ALL {
        bed.at(0.0);
        let name = algorithm.to_string();
        let calls = bed.store.limiter(&name, limit(algorithm, "1/s")).pausable();
        assert_eq!(admitted(&calls, "a", 1).await, 1);
        let mut patient = Waiter::start(&calls, "a", calls.wait("a")).await;
        let hasty = calls.request("a").max_wait(secs(10.0)).wait();
        let mut hasty = Waiter::start(&calls, "a", hasty).await;
        calls.pause("a", secs(30.0)).await.unwrap();

        bed.at(2.0);
        assert_eq!(patient.settled(&calls, "a").await, None, "{algorithm}");
        assert!(!hasty.settled(&calls, "a").await.unwrap().is_allowed());
        bed.at(29.999_999);
        assert_eq!(patient.settled(&calls, "a").await, None, "{algorithm}");
        bed.at(30.0);
        assert!(
            patient.settled(&calls, "a").await.unwrap().is_allowed(),
            "{algorithm}"
        );
    }
}
