//! Reads one file into a [`Config`], and refuses what envoyproxy/ratelimit refuses.
//!
//! Errors never repeat a descriptor's value: it may be an API key, and errors are logged.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use spillgate::policy::suggest;
use spillgate::{Algorithm, Limit, Rate};

use super::tree::{Branch, Level};
use super::yaml::{self, Field, Node, Parsed, Remark};
use super::{Config, Rule};
use crate::ways_in::envoy::messages::Unit;

const TOP_LEVEL: &[&str] = &["domain", "descriptors"];
const DESCRIPTOR: &[&str] = &[
    "key",
    "value",
    "rate_limit",
    "descriptors",
    "shadow_mode",
    "quota_mode",
    "share_threshold",
    "detailed_metric",
    "value_to_metric",
    "metadata",
];
const RATE_LIMIT: &[&str] = &[
    "unit",
    "requests_per_unit",
    "unlimited",
    "name",
    "replaces",
    "algorithm",
    "burst",
];
/// The fields that upstream does not have.
const OURS: &[&str] = &["algorithm", "burst"];

/// Reads files, one after another.
#[derive(Default)]
pub struct Reader {
    pub config: Config,
    pub merges_domains: bool,
    /// For each domain, where it was first declared and what its top level holds.
    domains: HashMap<String, (String, Siblings)>,
    file: String,
    warnings: Vec<Remark>,
}

/// Where each descriptor of one level was declared, by upstream's name for it: `key_value`.
type Siblings = HashMap<String, String>;

struct Fields<'n>(&'n [Field]);

impl<'n> Fields<'n> {
    /// A field that is null counts as absent, which is how generators write absent ones.
    fn read<T>(&self, name: &str, read: impl FnOnce(&'n Node) -> Parsed<T>) -> Parsed<Option<T>> {
        let is_named = |(own, _): &&Field| own.spelling().is_ok_and(|own| own == name);
        let Some((_, node)) = (self.0.iter().rfind(is_named)).filter(|(_, it)| !it.is_null())
        else {
            return Ok(None);
        };
        read(node).map(Some).map_err(|mut fault| {
            fault.text.insert_str(0, &format!("`{name}`: "));
            fault
        })
    }

    fn text(&self, name: &str) -> Parsed<&'n str> {
        Ok(self.read(name, Node::text)?.unwrap_or_default())
    }

    fn flag(&self, name: &str) -> Parsed<bool> {
        Ok(self.read(name, Node::boolean)?.unwrap_or_default())
    }

    fn list(&self, name: &str) -> Parsed<&'n [Rc<Node>]> {
        Ok(self.read(name, Node::items)?.unwrap_or_default())
    }
}

impl Reader {
    /// Adds the file called `name`.
    pub fn add(&mut self, name: &str, text: &str) -> anyhow::Result<()> {
        name.clone_into(&mut self.file);
        let placed = |remark: Remark| format!("{name}:{}: {}", remark.line, remark.text);
        let outcome = self.document(text);
        (self.config.warnings).extend(self.warnings.drain(..).map(placed));
        outcome.map_err(|mut fault| {
            // Pasting leaves these, and the parser may stumble only on the next line.
            let is_odd =
                |line: &str| !line.trim_start().starts_with('#') && line.contains('\u{a0}');
            if let Some(index) = text.lines().take(fault.line).position(is_odd) {
                fault.text += &format!("; line {} has a non-breaking space", index + 1);
            }
            anyhow::Error::msg(placed(fault))
        })
    }

    fn document(&mut self, text: &str) -> Parsed<()> {
        let no_domain = || Remark {
            line: 1,
            text: "the file needs a `domain`".into(),
        };
        let root = yaml::parse(text, &mut self.warnings)?;
        let root = root.filter(|root| !root.is_null()).ok_or_else(no_domain)?;
        let fields = self.fields(&root, TOP_LEVEL)?;
        let domain = fields.read("domain", |node| Ok((node.text()?, node)))?;
        let (domain, node) = (domain.filter(|(name, _)| !name.is_empty())).ok_or_else(no_domain)?;

        let (first, mut siblings) = match self.domains.remove(domain) {
            Some((first, _)) if !self.merges_domains => {
                return Err(node.remark(format!(
                    "the domain {domain:?} is already declared at {first}; \
                     --envoy-merge-domains lets files share one"
                )));
            }
            Some(known) => known,
            None => (self.place(node), Siblings::new()),
        };
        let mut level = self.config.domains.remove(domain).unwrap_or_default();
        let mut parent = Parent {
            domain,
            path: "",
            level: &mut level,
            siblings: &mut siblings,
        };
        self.descriptors(&fields, &mut parent)?;
        self.config.domains.insert(domain.into(), level);
        self.domains.insert(domain.into(), (first, siblings));
        Ok(())
    }

    fn descriptors(&mut self, fields: &Fields<'_>, parent: &mut Parent<'_>) -> Parsed<()> {
        let mut nodes = fields.list("descriptors")?.iter();
        nodes.try_for_each(|node| self.descriptor(node, parent))
    }

    fn descriptor(&mut self, node: &Node, parent: &mut Parent<'_>) -> Parsed<()> {
        let fields = self.fields(node, DESCRIPTOR)?;
        let (key, value) = (fields.text("key")?, fields.text("value")?);
        if key.is_empty() {
            return Err(node.remark("this descriptor needs a `key`"));
        }
        let (joined, shown_value) = match value {
            "" => (key.to_owned(), ""),
            _ => (format!("{key}_{value}"), "=…"),
        };
        match parent.siblings.entry(joined) {
            Entry::Vacant(vacant) => vacant.insert(self.place(node)),
            Entry::Occupied(first) => {
                return Err(node.remark(format!(
                    "this descriptor repeats the key and value of the one at {}",
                    first.get()
                )));
            }
        };
        let shares_counter = fields.flag("share_threshold")?;
        if shares_counter && !value.contains('*') {
            return Err(node.remark("`share_threshold` needs a `value` with a * in it"));
        }
        fields.flag("detailed_metric")?;
        fields.flag("value_to_metric")?;
        fields.read("metadata", Node::fields)?;

        let comma = if parent.path.is_empty() { "" } else { ", " };
        let path = format!("{}{comma}{}{shown_value}", parent.path, key.escape_debug());
        let mut rule = Rule {
            domain: parent.domain.into(),
            path: path.clone(),
            place: self.place(node),
            is_shadow: fields.flag("shadow_mode")?,
            is_quota: fields.flag("quota_mode")?,
            ..Rule::default()
        };
        let mut branch = Branch {
            shares_counter,
            ..Branch::default()
        };
        if let Some(node) = fields.read("rate_limit", Ok)? {
            self.rate_limit(node, &mut rule)?;
            branch.rule = Some(self.config.rules.len());
            self.config.rules.push(rule);
        }
        let mut below = Parent {
            domain: parent.domain,
            path: &path,
            level: &mut branch.below,
            siblings: &mut Siblings::new(),
        };
        self.descriptors(&fields, &mut below)?;
        parent.level.insert(key, value, branch);
        Ok(())
    }

    fn rate_limit(&mut self, node: &Node, rule: &mut Rule) -> Parsed<()> {
        let fields = self.fields(node, RATE_LIMIT)?;
        rule.name = fields.text("name")?.into();
        for item in fields.list("replaces")? {
            match self.fields(item, &["name"])?.text("name")? {
                "" => return Err(item.remark("this item of `replaces` needs a `name`")),
                name if name == rule.name => {
                    return Err(item.remark("`replaces` names the limit itself"));
                }
                name => rule.replaces.push(name.into()),
            }
        }
        let count = fields.read("requests_per_unit", |node| self.count(node))?;
        if fields.flag("unlimited")? {
            // Generators write an empty or unknown unit here.
            fields.read("unit", |node| match Unit::named(node.text()?) {
                Some(_) => Err(node.remark("an `unlimited` limit takes no unit")),
                None => Ok(()),
            })?;
            for name in OURS {
                fields.read(name, |node| {
                    Err::<(), _>(node.remark("an `unlimited` limit takes none"))
                })?;
            }
            return Ok(());
        }

        const UNITS: &str = "second, minute, hour, day, week, month or year";
        let period = fields.read("unit", |node| {
            let text = node.text()?;
            let period = Unit::named(text).and_then(Unit::period);
            period.ok_or_else(|| node.remark(format!("{text:?} is not {UNITS}")))
        })?;
        let period =
            period.ok_or_else(|| node.remark(format!("this limit needs a `unit`: {UNITS}")))?;
        if count.is_none() {
            let text = "this limit has no `requests_per_unit`, so it rejects everything";
            self.warnings.push(node.remark(text));
        }
        let rate = Rate::new(count.unwrap_or(0).into(), period).map_err(|it| node.remark(it))?;
        let algorithm = fields.read("algorithm", algorithm)?;
        let limit = Limit::new(algorithm.unwrap_or(Algorithm::FixedWindow), rate);
        let with_burst = fields.read("burst", |node| {
            let burst = self.count(node)?.into();
            limit.with_burst(burst).map_err(|cause| node.remark(cause))
        })?;
        rule.limit = Some(with_burst.unwrap_or(limit));
        Ok(())
    }

    fn count(&mut self, node: &Node) -> Parsed<u32> {
        let count = node.integer().and_then(|it| u32::try_from(it).ok());
        let most = u32::MAX;
        let count = count.ok_or_else(|| {
            node.remark(format!(
                "expected a whole number from 0 to {most}, without quotes"
            ))
        })?;
        if node.spelling()?.parse().is_ok_and(|it: u32| it != count) {
            let text = format!("a leading zero makes this an octal number: {count}");
            self.warnings.push(node.remark(text));
        }
        Ok(count)
    }

    /// Upstream checks names against one list wherever they stand, and ignores a misplaced one.
    fn fields<'n>(&mut self, node: &'n Node, expected: &[&str]) -> Parsed<Fields<'n>> {
        let fields = node.fields()?;
        for (node, value) in fields {
            let name = node.spelling()?;
            if expected.contains(&name) {
                continue;
            }
            let homes = [
                (TOP_LEVEL, "at the top level"),
                (DESCRIPTOR, "in a descriptor, beside its `key`"),
                (RATE_LIMIT, "inside `rate_limit`"),
            ];
            let Some((_, home)) = homes.iter().find(|(names, _)| names.contains(&name)) else {
                let help = suggest(name, expected.iter().copied());
                let name = String::from_iter(name.chars().take(64));
                return Err(node.remark(format!("unknown field {name:?}: {help}")));
            };
            if OURS.contains(&name) {
                return Err(node.remark(format!("`{name}` belongs {home}")));
            }
            // Envoy Gateway gives each file a name.
            if !(value.is_null() || name == "name" && expected == TOP_LEVEL) {
                let text = format!("`{name}` is ignored here: it belongs {home}");
                self.warnings.push(node.remark(text));
            }
        }
        Ok(Fields(fields))
    }

    fn place(&self, node: &Node) -> String {
        format!("{}:{}", self.file, node.line)
    }
}

/// What a list of descriptors hangs from.
struct Parent<'a> {
    domain: &'a str,
    path: &'a str,
    level: &'a mut Level,
    siblings: &'a mut Siblings,
}

fn algorithm(node: &Node) -> Parsed<Algorithm> {
    match node.text()?.parse().map_err(|cause| node.remark(cause))? {
        Algorithm::LeakyBucket => Err(node.remark(
            "Envoy delays no request, so a leaky bucket could not space them out: \
             use token-bucket, which allows the same requests",
        )),
        algorithm => Ok(algorithm),
    }
}
