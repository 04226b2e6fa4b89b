//! Named rules, and the one path by which every request is decided.
//!
//! A [`Policy`] says which limits a request meets and under which keys. A [`Gate`] binds it to a
//! store and can swap it for another under load. Every way in asks the gate's [`Enforcer`] and
//! translates the [`Verdict`].
//!
//! ```
//! use spillgate::Store;
//! use spillgate::http::HttpRequest;
//! use spillgate::policy::{Gate, Mode};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), spillgate::Error> {
//! let policy = r#"
//!     [[rule]]
//!     name = "login"
//!     match = { method = "POST", path = "/login" }
//!     limit = "1/15min"
//! "#;
//! let gate = Gate::new(policy.parse()?, Store::memory());
//!
//! let request = HttpRequest::new(b"POST", b"/login").peer([192, 0, 2, 1].into());
//! let enforcer = gate.current();
//! assert!(enforcer.decide_request(&request, Mode::Wait).await?.is_allowed());
//! assert!(!enforcer.decide_request(&request, Mode::Wait).await?.is_allowed());
//! # Ok(())
//! # }
//! ```

mod bound;
mod calls;
mod claims;
mod collisions;
mod conditions;
mod counts;
mod descriptors;
mod enforcer;
mod estimates;
mod explain;
mod file;
mod gate;
mod holding;
mod index;
mod key;
#[cfg(feature = "tower")]
mod lone;
mod matching;
mod mode;
mod path;
mod rule;
mod tab;
mod tickets;
mod verdict;
mod warnings;
mod words;

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use foldhash::HashMap;

pub use self::calls::Call;
pub use self::claims::{Claim, Claims, Hits};
pub use self::counts::{Counter, Counts, RejectionWatcher};
pub use self::descriptors::DescriptorEntry;
use self::descriptors::DomainIndex;
pub use self::enforcer::Enforcer;
pub use self::explain::Explanation;
pub use self::file::PolicyFile;
pub use self::gate::{Changes, Current, Gate};
use self::index::Index;
pub use self::key::KeyText;
pub use self::matching::Match;
pub use self::mode::Mode;
pub use self::rule::{Needs, Rule};
pub use self::tab::Tab;
pub use self::tickets::Settlement;
pub use self::verdict::{Outcome, Refusal, RuleVerdict, Verdict};
use crate::http::client::client_address;
use crate::http::network::NetworkSet;
pub use crate::http::{HeaderStyle, HttpRequest, Network};
use crate::{Error, Limit};

/// Rules, and how to tell who a request's client is. It holds no usage: see [`Gate`].
///
/// `Display` says what it enforces, a rule a line.
#[derive(Clone)]
pub struct Policy {
    rules: Vec<Rule>,
    settings: Settings,
    position_by_name: HashMap<String, usize>,
    index: Index,
    /// The rules that match Envoy's descriptors, which `index` leaves out.
    rules_by_domain: HashMap<String, DomainIndex>,
    /// What the rules that can reject read from a request.
    enforced_needs: Needs,
    enforces_by_network: bool,
    matches_paths: bool,
}

#[derive(Clone, Debug)]
struct Settings {
    trusted_proxies: NetworkSet,
    header_proxies: NetworkSet,
    exempt_networks: NetworkSet,
    ipv6_prefix: u8,
    max_held: usize,
    headers: HeaderStyle,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            trusted_proxies: NetworkSet::default(),
            header_proxies: NetworkSet::default(),
            exempt_networks: NetworkSet::default(),
            ipv6_prefix: 64,
            max_held: 10_000,
            headers: HeaderStyle::default(),
        }
    }
}

impl Settings {
    fn checked_ipv6_prefix(prefix: u8) -> Result<u8, Error> {
        match prefix {
            1..=128 => Ok(prefix),
            _ => Err(Error::invalid(format!(
                "an IPv6 prefix is from 1 to 128 bits, not {prefix}"
            ))),
        }
    }
}

impl Policy {
    fn new(mut rules: Vec<Rule>, settings: Settings) -> Self {
        for rule in &mut rules {
            rule.index_overrides(settings.ipv6_prefix);
        }
        let enforced = || rules.iter().filter(|rule| !rule.is_shadow);
        let names = rules.iter().map(|rule| rule.name.clone());
        let mut rules_by_domain = HashMap::<_, DomainIndex>::default();
        for (position, rule) in rules.iter().enumerate() {
            if let Some(conditions) = &rule.conditions.descriptor {
                for domain in &conditions.domains {
                    let index = rules_by_domain.entry(domain.clone()).or_default();
                    index.insert(position, conditions);
                }
            }
        }
        Self {
            rules_by_domain,
            position_by_name: names.zip(0..).collect(),
            index: Index::new(rules.iter().map(|rule| &rule.conditions)),
            enforced_needs: Needs::of(enforced()),
            enforces_by_network: enforced().any(|rule| !rule.conditions.networks.list().is_empty()),
            matches_paths: rules.iter().any(|rule| !rule.conditions.paths.is_empty()),
            rules,
            settings,
        }
    }

    /// One rule, named `default`, that limits every request by its client's address.
    ///
    /// Excess requests are held for up to `max_delay`. `None` means 60 seconds for a leaky bucket,
    /// and not at all for the others.
    pub fn single(limit: Limit, max_delay: Option<Duration>) -> Self {
        Self::new(vec![Rule::single(limit, max_delay)], Settings::default())
    }

    /// Reads a policy file.
    ///
    /// # Errors
    ///
    /// On the first mistake, with its file, line and cause.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        PolicyFile::read(path)?.into_policy()
    }

    /// Sets the peers whose `X-Forwarded-For` is believed.
    #[must_use]
    pub fn with_trusted_proxies(mut self, proxies: impl IntoIterator<Item = Network>) -> Self {
        self.settings.trusted_proxies = proxies.into_iter().collect();
        self
    }

    /// Sets the peers whose cost and plan headers are believed. Each must set or remove those
    /// headers on every request. A file that leaves the list to this call says `header_proxies = []`.
    #[must_use]
    pub fn with_header_proxies(mut self, proxies: impl IntoIterator<Item = Network>) -> Self {
        self.settings.header_proxies = proxies.into_iter().collect();
        self
    }

    /// Sets how many leading bits of an IPv6 address make one client. The default is 64.
    ///
    /// # Errors
    ///
    /// Unless `prefix` is from 1 to 128.
    pub fn with_ipv6_prefix(mut self, prefix: u8) -> Result<Self, Error> {
        self.settings.ipv6_prefix = Settings::checked_ipv6_prefix(prefix)?;
        Ok(Self::new(self.rules, self.settings))
    }

    /// Sets how many requests may wait for their turn at once. The default is 10,000.
    #[must_use]
    pub fn with_max_held(mut self, most: usize) -> Self {
        self.settings.max_held = most;
        self
    }

    /// Sets which rate-limit headers answers carry.
    #[must_use]
    pub fn with_headers(mut self, style: HeaderStyle) -> Self {
        self.settings.headers = style;
        self
    }

    /// The rules, in the order of the file.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The rule called `name`.
    pub fn rule(&self, name: &str) -> Option<&Rule> {
        self.position_by_name.get(name).map(|&at| &self.rules[at])
    }

    /// Whether `peer` is a trusted proxy.
    #[inline]
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.settings.trusted_proxies.contains(peer)
    }

    /// How many leading bits of an IPv6 address make one client.
    pub fn ipv6_prefix(&self) -> u8 {
        self.settings.ipv6_prefix
    }

    /// The parts of a request that any rule reads.
    pub fn needs(&self) -> Needs {
        Needs::of(&self.rules)
    }

    #[cfg(feature = "tower")]
    pub(crate) fn matches_paths(&self) -> bool {
        self.matches_paths
    }

    /// The peer's address or, if the peer is a trusted proxy, the rightmost untrusted entry of
    /// `X-Forwarded-For`.
    #[inline]
    pub fn client_address(&self, request: &HttpRequest<'_>) -> Option<IpAddr> {
        client_address(request, &self.settings.trusted_proxies)
    }
}

impl From<Limit> for Policy {
    fn from(limit: Limit) -> Self {
        Self::single(limit, None)
    }
}

impl FromStr for Policy {
    type Err = Error;

    /// Parses the text of a policy file.
    fn from_str(text: &str) -> Result<Self, Error> {
        PolicyFile::parse("policy", text)?.into_policy()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::from_iter(self.rules.iter().map(Rule::to_string));
        for (what, networks) in [
            ("trusted proxies", &self.settings.trusted_proxies),
            ("may set costs and plans", &self.settings.header_proxies),
            ("exempt from every rule", &self.settings.exempt_networks),
        ] {
            if let networks @ [_, ..] = networks.list() {
                lines.push(format!("{what}: {}", words::list(networks, ", ")));
            }
        }
        f.write_str(&lines.join("\n"))
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policy")
            .field("rules", &self.rules)
            .finish_non_exhaustive()
    }
}
