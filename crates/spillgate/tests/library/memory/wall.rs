//! What setting the system's wall clock does to limits in memory.

use std::io::Cursor;
use std::time::Duration;

use spillgate::Algorithm::{self, *};
use spillgate::{Limit, Limiter, ManualClock, MemoryStore, Refill};

use crate::limit;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
/// The start of 15 January 2027, in UTC.
const MIDNIGHT: Duration = Duration::from_secs(20_833 * 86_400);

fn every_kind(rate: &str) -> impl Iterator<Item = Limit> {
    let interval = limit(TokenBucket, rate).with_refill(Refill::Interval);
    let plain = Algorithm::ALL.map(|algorithm| limit(algorithm, rate));
    plain.into_iter().chain(interval)
}

fn at(since_midnight: Duration, limit: Limit) -> (Limiter, ManualClock) {
    let clock = ManualClock::at(MIDNIGHT + since_midnight);
    (Limiter::with_clock(limit, &clock), clock)
}

fn spend(limiter: &Limiter, key: &str) -> usize {
    (0..20)
        .filter(|_| limiter.request(key).check().is_allowed())
        .count()
}

fn wait(limiter: &Limiter, key: &str) -> Duration {
    limiter.peek(key).retry_after().unwrap()
}

/// Saves now, and loads on `clock`.
fn restarted(limiter: &Limiter, clock: &ManualClock) -> Limiter {
    let mut saved = Vec::new();
    limiter.store().save(&mut saved).unwrap();
    let loaded = MemoryStore::builder().clock(clock).load(Cursor::new(saved));
    loaded.unwrap().0.limiter("default", limiter.limit())
}

#[test]
fn a_step_back_by_whole_periods_changes_no_decision() {
    // A real step is measured to within a few microseconds.
    let micros = Duration::from_micros(3);
    for step in [HOUR, HOUR - micros, HOUR + micros, 3650 * DAY] {
        for limit in every_kind("5/s") {
            let [(stepped, clock), (steady, other)] = [(); 2].map(|()| at(SECOND / 100, limit));
            for tick in 0..100 {
                if tick == 25 {
                    clock.set_wall(clock.now() - step);
                }
                let admitted = |it: &Limiter| {
                    let is_polite = tick % 3 != 0 || it.check("polite").is_allowed();
                    (is_polite, spend(it, "greedy"))
                };
                let expected = (true, admitted(&steady).1);
                assert_eq!(admitted(&stepped), expected, "{limit}, {step:?}, {tick}");
                clock.advance(SECOND / 10);
                other.advance(SECOND / 10);
            }
        }
    }
}

#[test]
fn only_fixed_windows_notice_a_step() {
    for limit in every_kind("5/h").filter(|it| it.algorithm() != FixedWindow) {
        for wall in [MIDNIGHT - 100 * MINUTE, MIDNIGHT + 100 * MINUTE] {
            let (limiter, clock) = at(Duration::ZERO, limit);
            let receipt = limiter.check_cost("a", 5).receipt().unwrap();
            let before = limiter.peek("a");
            clock.set_wall(wall);
            assert_eq!(limiter.peek("a"), before, "{limit}");
            assert_eq!(limiter.request("a").cost(5).refund(receipt), 5, "{limit}");
        }
    }
}

#[test]
fn a_window_still_ends_at_the_wall_clocks_midnight() {
    let (limiter, clock) = at(12 * HOUR, limit(FixedWindow, "5/day"));
    assert_eq!(spend(&limiter, "a"), 5);
    clock.set_wall(MIDNIGHT + 11 * HOUR);
    assert_eq!(wait(&limiter, "a"), 13 * HOUR);
    clock.advance(13 * HOUR);
    assert_eq!((spend(&limiter, "a"), wait(&limiter, "a")), (5, DAY));

    clock.set_wall(MIDNIGHT + DAY + 20 * HOUR);
    assert_eq!(wait(&limiter, "a"), 4 * HOUR);
    clock.set_wall(MIDNIGHT + 3 * DAY + HOUR);
    assert_eq!((spend(&limiter, "a"), wait(&limiter, "a")), (5, 23 * HOUR));
}

#[test]
fn a_step_back_across_an_edge_does_not_bring_the_last_window_back() {
    let (limiter, clock) = at(23 * HOUR, limit(FixedWindow, "5/day"));
    assert_eq!(spend(&limiter, "forgotten"), 5);
    clock.advance(90 * MINUTE);
    assert_eq!(spend(&limiter, "early"), 5);
    clock.set_wall(MIDNIGHT + 23 * HOUR + 30 * MINUTE);
    assert_eq!(spend(&limiter, "forgotten"), 5);
    for key in ["early", "forgotten"] {
        assert_eq!(wait(&limiter, key), DAY + 30 * MINUTE, "{key}");
    }
}

#[test]
fn a_step_back_that_is_corrected_frees_nobody() {
    let (limiter, clock) = at(12 * HOUR, limit(FixedWindow, "5/day"));
    assert_eq!(spend(&limiter, "before"), 5);
    clock.set_wall(10 * DAY + HOUR);
    assert_eq!(spend(&limiter, "meanwhile"), 5);
    assert_eq!(wait(&limiter, "before"), 23 * HOUR);
    clock.advance(MINUTE);
    clock.set_wall(clock.now());
    for key in ["before", "meanwhile"] {
        assert_eq!(wait(&limiter, key), 12 * HOUR - MINUTE, "{key}");
    }
}

#[test]
fn booked_turns_move_with_their_windows() {
    let (limiter, clock) = at(10 * SECOND, limit(FixedWindow, "1/min"));
    let book = || limiter.request("a").max_wait(HOUR).check().delay();
    assert_eq!(
        [book(), book(), book()].map(|it| it.as_secs()),
        [0, 50, 110]
    );
    clock.set_wall(clock.now() - HOUR - 5 * SECOND);
    assert_eq!(book().as_secs(), 175);
    clock.advance(235 * SECOND);
    assert_eq!(spend(&limiter, "a"), 1);
    clock.advance(HOUR);
    assert_eq!(limiter.store().stats().keys, 0);
}

#[cfg(feature = "calendar")]
#[test]
fn a_calendar_quota_outlives_a_step_by_less_than_a_window() {
    let daily = Limit::calendar("5/day", "Europe/Berlin").unwrap();
    let (limiter, clock) = at(12 * HOUR, daily);
    assert_eq!((spend(&limiter, "a"), wait(&limiter, "a")), (5, 11 * HOUR));
    clock.set_wall(clock.now() - 10 * DAY - HOUR);
    assert_eq!(wait(&limiter, "a"), 12 * HOUR);
    clock.advance(12 * HOUR);
    assert_eq!(spend(&limiter, "a"), 5);
}

#[test]
fn state_that_is_saved_after_a_step_opens_on_the_new_time() {
    for limit in every_kind("5/min") {
        for wall in [MIDNIGHT - HOUR, MIDNIGHT + HOUR] {
            let (limiter, clock) = at(Duration::ZERO, limit);
            clock.set_wall(wall);
            assert_eq!(spend(&limiter, "a"), 5);
            // A new process knows nothing of the step.
            let next = restarted(&limiter, &ManualClock::at(wall + SECOND));
            clock.advance(SECOND);
            assert_eq!(next.peek("a"), limiter.peek("a"), "{limit}");
            assert_eq!(restarted(&limiter, &clock).peek("a"), limiter.peek("a"));
        }
    }
}

#[test]
fn state_that_is_loaded_after_a_step_back_goes_on_from_the_save() {
    for limit in every_kind("5/min") {
        let (limiter, _) = at(10 * SECOND, limit);
        assert_eq!(spend(&limiter, "a"), 5);
        let clock = ManualClock::at(MIDNIGHT + 10 * SECOND);
        clock.set_wall(clock.now() - HOUR);
        let next = restarted(&limiter, &clock);
        assert_eq!(next.peek("a"), limiter.peek("a"), "{limit}");

        // As on a machine that boots before it has learnt the time.
        clock.set_wall(clock.now());
        assert_eq!(next.peek("a"), limiter.peek("a"), "{limit}");
        clock.advance(MINUTE);
        assert_eq!(spend(&next, "a"), 5, "{limit}");
    }
}
