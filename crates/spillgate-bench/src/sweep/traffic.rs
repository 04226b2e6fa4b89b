//! The kinds of traffic: which rules there are, and which rule and key each request has.

use fastrand::Rng;
use spillgate::Algorithm;

use crate::library::string_key;

const FEW_KEYS: usize = 1_000;
const MANY_KEYS: usize = 1_000_000;
const MANY_RULES: usize = 1_000;
const HOT_KEYS: usize = 20;
/// Of 20 bytes each.
const LONG_KEY_REPEATS: usize = 25;
const ADMITS_ALL: &str = "100000000/min";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// 1,000 keys of 20 bytes, under one sliding counter that admits all. The rest vary this.
    Plain,
    /// Keys drawn evenly from a million.
    Large,
    /// The same million, the nth drawn about 1/n as often as the first.
    Zipf,
    /// Keys of 500 bytes.
    LongKeys,
    /// Nine requests in ten come from 20 blocked clients.
    Rejected,
    /// 1,000 rules, with a key each.
    ManyRules,
    /// 20 keys whose hits all stay in a sliding log: the one state that grows with the limit.
    LargeLimits,
}

pub const KINDS: [(&str, Kind); 7] = [
    ("plain", Kind::Plain),
    ("large", Kind::Large),
    ("zipf", Kind::Zipf),
    ("long-keys", Kind::LongKeys),
    ("rejected", Kind::Rejected),
    ("many-rules", Kind::ManyRules),
    ("large-limits", Kind::LargeLimits),
];

pub struct Rule {
    pub name: String,
    pub algorithm: Algorithm,
    pub rate: &'static str,
}

pub struct Draw {
    /// An index into the rules.
    pub rule: usize,
    pub key: String,
}

pub struct Traffic {
    pub name: &'static str,
    pub rules: Vec<Rule>,
    /// Made beforehand and in the order of use, as keys are fresh from the network. A load that
    /// reaches the end starts again.
    pub draws: Vec<Draw>,
    pub rejected_share: f64,
}

impl Traffic {
    /// The same every time.
    pub fn new((name, kind): (&'static str, Kind)) -> Self {
        let counter = |rate| (Algorithm::SlidingCounter, rate);
        let limits = match kind {
            Kind::Rejected => vec![counter(ADMITS_ALL), counter("1/h")],
            Kind::ManyRules => vec![counter(ADMITS_ALL); MANY_RULES],
            Kind::LargeLimits => vec![(Algorithm::SlidingLog, "1000000000/day")],
            _ => vec![counter(ADMITS_ALL)],
        };
        let rule = |(number, (algorithm, rate))| Rule {
            name: format!("rule{number}"),
            algorithm,
            rate,
        };
        let rejected_share = if kind == Kind::Rejected { 0.9 } else { 0.0 };
        let count = match kind {
            Kind::Large | Kind::Zipf => MANY_KEYS,
            _ => 20 * FEW_KEYS,
        };
        let mut random = Rng::with_seed(1);
        let draw = |_| {
            let few = random.usize(..FEW_KEYS);
            let (rule, key) = match kind {
                Kind::Large => (0, random.usize(..MANY_KEYS)),
                Kind::Zipf => (0, (MANY_KEYS as f64).powf(random.f64()) as usize),
                Kind::Rejected if random.f64() < rejected_share => (1, few % HOT_KEYS),
                Kind::ManyRules => (few % MANY_RULES, few),
                Kind::LargeLimits => (0, few % HOT_KEYS),
                _ => (0, few),
            };
            let key = match kind {
                Kind::LongKeys => string_key(key).repeat(LONG_KEY_REPEATS),
                _ => string_key(key),
            };
            Draw { rule, key }
        };
        Self {
            name,
            rules: limits.into_iter().enumerate().map(rule).collect(),
            draws: (0..count).map(draw).collect(),
            rejected_share,
        }
    }

    /// The rule's name and the key of each draw.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.draws.iter()).map(|draw| (&*self.rules[draw.rule].name, &*draw.key))
    }

    /// A policy file, given how to write a rule from its name and limit.
    pub fn policy(&self, write: fn(&str, &str) -> String) -> String {
        let rules = self.rules.iter().map(|rule| {
            let (rate, algorithm) = (rule.rate, rule.algorithm);
            let limit = format!("{{ rate = '{rate}', algorithm = '{algorithm}' }}");
            write(&rule.name, &limit)
        });
        rules.collect()
    }
}
