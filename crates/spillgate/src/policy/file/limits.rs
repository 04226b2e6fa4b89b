//! Reading limits: a rule's own, and those of its plans and overrides.

use std::collections::HashMap;

use super::node::{Node, Parsed, Value};
use crate::rate::parse_in_seasons;
use crate::{Error, Limit, Rate, parse_duration};

const FIELDS: [&str; 5] = ["rate", "algorithm", "burst", "slots", "refill"];

/// Reads the `limit` of `rule`, and then its `concurrency`.
pub(super) fn of_rule(rule: &Node) -> Parsed<Vec<Limit>> {
    let rates = rule.read("limit", |limit| rates_of_rule(rule, limit))?;
    let slots = rule.read("concurrency", |count| concurrency(rule, count))?;
    Ok(rates.into_iter().flatten().chain(slots).collect())
}

fn rates_of_rule(rule: &Node, limit: &Node) -> Parsed<Vec<Limit>> {
    if let (Some(burst), [_, _, ..]) = (rule.get("burst"), limit.items()) {
        return Err(burst.fault(
            "the rule has several limits, so say which it is for: limit = [{ rate = \"20/s\", burst = 40 }, \"10000/day\"]",
        ));
    }
    read_list(limit.some_items()?.iter(), |item| {
        // A limit with an algorithm of its own is not bound by the options of the rule's. Nor is a
        // calendar quota beside other limits, since it can have only one algorithm.
        let stands_apart = item.get("algorithm").is_some()
            || limit.items().len() > 1 && follows_calendar(rule, item)?;
        build(rule, item, |name| match name {
            "algorithm" | "slots" | "refill" if stands_apart => item.get(name),
            _ => item.get(name).or_else(|| rule.get(name)),
        })
    })
}

/// Reads the limits of a plan or an override of `rule`.
///
/// Each is set up like the rule's limit of the same period, so that the two share their usage. Only
/// the burst is not inherited: it was chosen for another rate.
///
/// `{ concurrency = 10 }` may stand among them. A plan that gives only rates keeps the rule's
/// concurrency, and one that gives only that keeps the rule's rates. `own` are the rule's limits.
pub(super) fn of_plan(rule: &Node, plan: &Node, own: &[Limit]) -> Parsed<Vec<Limit>> {
    let items = plan.some_items()?.iter();
    let (counts, rates): (Vec<_>, Vec<_>) = items.partition(|it| it.get("concurrency").is_some());
    let (own_slots, own_rates): (Vec<_>, Vec<_>) = own.iter().partition(|it| it.is_concurrency());
    let mut limits = match rates.is_empty() {
        true => own_rates,
        false => rates_of_plan(rule, &rates)?,
    };
    match counts[..] {
        [] => limits.extend::<Vec<Limit>>(own_slots),
        [item] => {
            item.expect_fields(&["concurrency"], |_| {
                Some("list the limits apart, as in [\"600/min\", { concurrency = 10 }]")
            })?;
            limits.extend(item.read("concurrency", |count| concurrency(rule, count))?);
        }
        [_, second, ..] => return Err(second.fault("`concurrency` is given twice")),
    }
    Ok(limits)
}

fn rates_of_plan(rule: &Node, items: &[&Node]) -> Parsed<Vec<Limit>> {
    let own_limits = rule.get("limit").map_or(&[][..], Node::items);
    read_list(items.iter().copied(), |item| {
        let period = rate_of(item)?.period();
        let same_period = |own: &&Node| rate_of(own).is_ok_and(|rate| rate.period() == period);
        let sibling = own_limits.iter().find(same_period);
        let is_sole = sibling.is_some() && own_limits.len() == 1;
        let is_bound_by_rule = is_sole || !follows_calendar(rule, item)?;
        let chain = [Some(item), sibling, is_bound_by_rule.then_some(rule)];
        // Options come from no further than whatever chose the algorithm.
        let chooser = chain
            .iter()
            .position(|node| node.is_some_and(|n| n.get("algorithm").is_some()));
        let chain = &chain[..=chooser.unwrap_or(chain.len() - 1)];
        build(rule, item, |name| match name {
            "burst" => item.get(name),
            _ => chain.iter().flatten().find_map(|node| node.get(name)),
        })
    })
}

fn concurrency(rule: &Node, count: &Node) -> Parsed<Limit> {
    let slots = count.number::<u32>()?.into();
    let timeout = rule.get("concurrency_timeout");
    let length = rule.read("concurrency_timeout", |it| it.parse_with(parse_duration))?;
    Limit::concurrency(slots, length.unwrap_or(Limit::SLOT_TIMEOUT))
        .map_err(|cause| timeout.unwrap_or(count).fault(cause))
}

/// Refuses an option that none of the rule's limits or plans took up.
pub(super) fn ensure_options_used(rule: &Node, tiers: &[Vec<Limit>]) -> Parsed<()> {
    let any = |test: fn(&Limit) -> bool| tiers.iter().flatten().any(test);
    let has_rates = any(|limit| !limit.is_concurrency());
    let of_rates = ["algorithm", "burst", "slots", "refill"];
    let of_rates = of_rates.map(|name| (name, has_rates, "the rule has no `limit`"));
    let others = [
        (
            "timezone",
            any(|limit| limit.time_zone().is_some()),
            "it is for a fixed window per day, week, month or year, and the rule has none",
        ),
        (
            "concurrency_timeout",
            any(Limit::is_concurrency),
            "the rule has no `concurrency`",
        ),
    ];
    for (name, is_used, cause) in of_rates.into_iter().chain(others) {
        if let Some(node) = rule.get(name).filter(|_| !is_used) {
            return Err(node.fault(cause));
        }
    }
    Ok(())
}

fn read_list<'a>(
    items: impl Iterator<Item = &'a Node>,
    read: impl Fn(&Node) -> Parsed<Limit>,
) -> Parsed<Vec<Limit>> {
    const MOST: usize = 16;
    let mut limits: Vec<Limit> = Vec::new();
    // As they were written, since a rate calls a month 31 days.
    let mut spellings = HashMap::new();
    for item in items {
        let limit = read(item)?;
        let spelling = rate_node(item)?.text()?;
        let rate = limit.rate();
        if let Some(other) = spellings.insert(rate.period(), spelling) {
            return Err(item.fault(format!(
                "{other:?} and {spelling:?} count as the same period: keep one"
            )));
        }
        if limit.is_leaky() && limits.iter().any(Limit::is_leaky) {
            return Err(item.fault(format!(
                "two leaky buckets cannot both keep their spacing: write this one as {{ rate = \"{rate}\", algorithm = \"sliding-counter\" }}"
            )));
        }
        if limits.len() == MOST {
            return Err(item.fault(format!("a rule has at most {MOST} limits")));
        }
        limits.push(limit);
    }
    Ok(limits)
}

fn rate_of(item: &Node) -> Parsed<Rate> {
    (rate_node(item)?.parse_with(parse_in_seasons)).map(|(rate, _)| rate)
}

/// Whether the limit is a calendar quota, unless an algorithm is chosen for it.
fn follows_calendar(rule: &Node, item: &Node) -> Parsed<bool> {
    let (_, season) = rate_node(item)?.parse_with(parse_in_seasons)?;
    Ok(season.is_some_and(|it| !it.has_fixed_days() || rule.get("timezone").is_some()))
}

/// The rate in `"20/s"` or in `{ rate = "20/s", … }`.
fn rate_node(item: &Node) -> Parsed<&Node> {
    if !matches!(item.value, Value::Table(_)) {
        return Ok(item);
    }
    item.expect_fields(&FIELDS, |name| {
        (name == "limit").then_some("did you mean `rate`?")
    })?;
    (item.get("rate")).ok_or_else(|| item.fault("needs a `rate`, such as \"100/min\""))
}

fn build<'a>(
    rule: &Node,
    item: &Node,
    option: impl Fn(&'static str) -> Option<&'a Node>,
) -> Parsed<Limit> {
    if let Value::Limit(limit, _) = item.value {
        return Ok(limit);
    }
    let algorithm = option("algorithm").map(Node::parse).transpose()?;
    let zone = rule.read("timezone", |node| {
        node.parse_with(|zone| Limit::calendar("1/day", zone))?;
        node.text()
    })?;
    let mut limit = rate_node(item)?.parse_with(|rate| Limit::parse(rate, algorithm, zone))?;
    let placed = |node: &Node, result: Result<Limit, Error>| result.map_err(|e| node.fault(e));
    if let Some(node) = option("burst") {
        limit = placed(node, limit.with_burst(node.number()?))?;
    }
    if let Some(node) = option("slots") {
        limit = placed(node, limit.with_slots(node.number()?))?;
    }
    if let Some(node) = option("refill") {
        limit = placed(node, limit.with_refill(node.parse()?))?;
    }
    Ok(limit)
}
