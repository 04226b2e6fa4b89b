//! Fuzzes the readers of requests and of values, and the machines on whatever those let through.
//! `SPILLGATE_FUZZ=10000000` makes a longer search.

use fastrand::Rng;

use super::{Outcome, decide};
use crate::store::shared::wire::put_u56;

const KEYS: usize = 3;
const START: u64 = 1_800_000_000_000_000;

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Mostly below `usual`, and otherwise at the edge of some range.
fn number(random: &mut Rng, usual: u64, wild: bool) -> u64 {
    match wild && random.u8(..8) == 0 {
        true => {
            pick(
                random,
                &[
                    1,
                    1_000_000_000_000,
                    1_000_000_000_000_000,
                    1 << 52,
                    1 << 53,
                ],
            ) - random.u64(..2)
        }
        false => random.u64(..usual),
    }
}

/// One step on each key, each of which keeps its algorithm and period.
fn any_request(random: &mut Rng, limits: [(u8, u64); KEYS], now: u64, wild: bool) -> Vec<u8> {
    let (mut out, is_set) = (vec![0], random.u8(..4) == 0);
    put_u56(&mut out, now + 1);
    out.extend([0, KEYS as u8, 0, KEYS as u8]);
    out.extend([0; KEYS]);
    for (algorithm, period) in limits {
        let op = if is_set || random.bool() {
            1
        } else {
            random.u8(1..=10)
        };
        let has_mark = matches!((op, algorithm), (1 | 3 | 5 | 6, 4 | 5)) && random.bool();
        out.extend([
            op + 128 * u8::from(has_mark),
            algorithm,
            0,
            random.u8(1..60),
        ]);
        let [count, capacity, cost] = [40, 40, 6].map(|usual| number(random, usual, wild));
        let [room, turn, least] = [4, 1, 12].map(|rarity| match random.u8(..rarity) {
            0 => number(random, 3 * period, wild),
            _ => 0,
        });
        let time = now - period + number(random, 2 * period, wild);
        let [whole, fraction] = [40, period].map(|usual| number(random, usual, wild));
        for field in [
            count,
            period,
            capacity + 1,
            cost,
            room,
            turn,
            least,
            time,
            whole,
            fraction,
        ] {
            put_u56(&mut out, field);
        }
        if algorithm == 0 {
            out.extend([0, 2]);
            put_u56(&mut out, now - now % period);
            put_u56(&mut out, now - now % period + period);
        }
    }
    for step in 1..=KEYS as u8 {
        let set_size = if is_set {
            KEYS as u8 * u8::from(step == 1)
        } else {
            1
        };
        out.extend([0, step, 0, step, 0, 1, set_size]);
    }
    out
}

fn damage(random: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..random.u8(1..4) {
        let at = random.usize(..=bytes.len());
        match (random.u8(..12), bytes.get_mut(at)) {
            (0, _) => bytes.truncate(at),
            (1, _) | (_, None) => bytes.insert(at, random.u8(..)),
            (2..5, Some(byte)) => *byte = pick(random, &[0, 1, 2, 7, 31, 128, 255]),
            (5..9, Some(byte)) => *byte ^= 1 << random.u8(..8),
            (_, Some(byte)) => *byte = random.u8(..),
        }
    }
}

/// Runs histories in which `spoil` changes each request or the values before it. Returns how many
/// calls were decided, how many were bad, and how many keys were found damaged.
fn fuzz(wild: bool, spoil: impl Fn(&mut Rng, &mut Vec<u8>, &mut [Vec<u8>])) -> [u64; 3] {
    let calls = std::env::var("SPILLGATE_FUZZ").map_or(60_000, |it| it.parse::<u64>().unwrap());
    let mut counts = [0; 3];
    for seed in 0..calls / 30 {
        let random = &mut Rng::with_seed(seed);
        let period = pick(random, &[1000, 60_000_000, 366 * 86_400_000_000]);
        let limits = [(); KEYS].map(|()| (random.u8(..7), period));
        let (mut values, mut now) = ([const { Vec::new() }; KEYS], START);
        for _ in 0..30 {
            now = now + random.u64(..period / 8) - period / 50;
            let mut request = any_request(random, limits, now, wild);
            spoil(random, &mut request, &mut values);
            let found = values.each_ref().map(Vec::as_slice);
            match std::panic::catch_unwind(|| decide(&request, &found, now)) {
                Ok(Outcome::Decided(decided)) => {
                    counts[0] += 1;
                    counts[2] += u64::from(decided.reply[7] == 255);
                    (decided.changes()).for_each(|(key, value, _)| values[key] = value.to_vec());
                }
                Ok(Outcome::BadRequest) => counts[1] += 1,
                Ok(Outcome::ForScript) => {}
                Err(_) => panic!("seed {seed}: {request:02x?} on {values:02x?}"),
            }
        }
    }
    counts
}

#[test]
fn whatever_is_written_can_be_read() {
    let [decided, bad, damaged] = fuzz(false, |_, _, _| {});
    assert!(
        decided > 0 && bad + damaged == 0,
        "{decided}, {bad}, {damaged}"
    );
}

#[test]
fn no_request_makes_it_panic() {
    let [decided, bad, _] = fuzz(true, |random, request, _| {
        if random.bool() {
            damage(random, request);
        }
    });
    assert!(decided > bad / 4 && bad > decided / 4, "{decided}, {bad}");
}

#[test]
fn no_value_makes_it_panic() {
    let [decided, _, damaged] = fuzz(true, |random, _, values| {
        if random.u8(..4) == 0 {
            let value = &mut values[random.usize(..KEYS)];
            damage(random, value);
        }
    });
    assert!(
        (decided / 10..decided * 9 / 10).contains(&damaged),
        "{decided}, {damaged}"
    );
}
