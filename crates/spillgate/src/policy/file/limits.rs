//! Reading limits: a rule's own, and those of its plans and overrides.

use super::node::{Node, Parsed, Value};
use crate::{Algorithm, Error, Limit, Rate};

const FIELDS: [&str; 5] = ["rate", "algorithm", "burst", "slots", "refill"];

/// Reads the `limit` of `rule`.
pub(super) fn of_rule(rule: &Node, limit: &Node) -> Parsed<Vec<Limit>> {
    if let (Some(burst), [_, _, ..]) = (rule.get("burst"), limit.items()) {
        return Err(burst.fault(
            "the rule has several limits, so say which it is for: limit = [{ rate = \"20/s\", burst = 40 }, \"10000/day\"]",
        ));
    }
    read_list(limit, |item| {
        let option = |name| item.get(name).or_else(|| rule.get(name));
        // A limit with an algorithm of its own is not bound by the options of the rule's.
        let has_own_algorithm = item.get("algorithm").is_some();
        build(item, |name| match name {
            "slots" | "refill" if has_own_algorithm => item.get(name),
            _ => option(name),
        })
    })
}

/// Reads the limits of a plan or an override of `rule`.
///
/// Each is set up like the rule's limit of the same period, so that the two share their usage. Only
/// the burst is not inherited: it was chosen for another rate.
pub(super) fn of_plan(rule: &Node, limit: &Node) -> Parsed<Vec<Limit>> {
    let own_limits = rule.get("limit").map_or(&[][..], Node::items);
    read_list(limit, |item| {
        let period = rate_of(item)?.period();
        let same_period = |own: &&Node| rate_of(own).is_ok_and(|rate| rate.period() == period);
        let sibling = own_limits.iter().find(same_period);
        let chain = [Some(item), sibling, Some(rule)];
        // Options come from no further than whatever chose the algorithm.
        let chooser = chain
            .iter()
            .position(|node| node.is_some_and(|n| n.get("algorithm").is_some()));
        let chain = &chain[..=chooser.unwrap_or(chain.len() - 1)];
        build(item, |name| match name {
            "burst" => item.get(name),
            _ => chain.iter().flatten().find_map(|node| node.get(name)),
        })
    })
}

fn read_list(list: &Node, read: impl Fn(&Node) -> Parsed<Limit>) -> Parsed<Vec<Limit>> {
    const MOST: usize = 16;
    let is_leaky = |limit: &Limit| limit.algorithm() == Algorithm::LeakyBucket;
    let mut limits: Vec<Limit> = Vec::new();
    for item in list.some_items()? {
        let limit = read(item)?;
        let rate = limit.rate();
        if let Some(other) = limits.iter().find(|l| l.rate().period() == rate.period()) {
            let other = other.rate();
            return Err(item.fault(format!("{other} and {rate} have the same period: keep one")));
        }
        if is_leaky(&limit) && limits.iter().any(is_leaky) {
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

/// The rate of `"20/s"` or of `{ rate = "20/s", … }`.
fn rate_of(item: &Node) -> Parsed<Rate> {
    if !matches!(item.value, Value::Table(_)) {
        return item.parse();
    }
    item.expect_fields(&FIELDS, |name| {
        (name == "limit").then_some("did you mean `rate`?")
    })?;
    let rate = item.read("rate", Node::parse)?;
    rate.ok_or_else(|| item.fault("needs a `rate`, such as \"100/min\""))
}

fn build<'a>(item: &Node, option: impl Fn(&'static str) -> Option<&'a Node>) -> Parsed<Limit> {
    let rate = rate_of(item)?;
    let algorithm = option("algorithm").map(Node::parse).transpose()?;
    let mut limit = Limit::new(algorithm.unwrap_or_default(), rate);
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
