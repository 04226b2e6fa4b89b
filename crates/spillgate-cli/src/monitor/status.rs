//! `/v1/status`: what the dashboard shows. It gives totals, and the page works out rates.

use serde_json::{Value, json};
use spillgate::policy::{Counts, Rule};

use super::Monitor;
use super::events::{RELOADS, STATE_SAVES};

const CLIENTS_SHOWN: usize = 10;

impl Monitor {
    pub(super) fn status(&self) -> Vec<u8> {
        let active = self.gate.current();
        let own = active.counts().map(|(rule, it)| policy_rule(rule, it));
        let envoy = ((self.envoy_counts)().into_iter())
            .map(|(name, counts)| json!({ "name": name, "counts": counted(counts) }));
        let store = self.gate.store();
        let memory = store.memory_stats();
        let failing = RELOADS.iter().filter(|(_, reloads)| reloads.is_failing());
        let status = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "uptime": self.started.0.elapsed().as_secs_f64(),
            "held": self.gate.held(),
            "failing_reloads": Vec::from_iter(failing.map(|(file, _)| file)),
            "failing_to_save": STATE_SAVES.is_failing(),
            "store": {
                "name": self.store_name,
                "shared": !store.is_memory(),
                "up": self.is_store_up(),
                "errors": store.shared_stats().map_or(0, |it| it.errors),
                "keys": memory.keys,
                "bytes": memory.bytes,
                "max_bytes": self.max_memory,
                "evictions": memory.evictions,
            },
            "rules": Vec::from_iter(own.chain(envoy)),
            "most_rejected": self.most_rejected.top(CLIENTS_SHOWN),
        });
        format!("{status}\n").into_bytes()
    }

    pub(super) fn is_store_up(&self) -> bool {
        let store = self.gate.store();
        store.is_ready() && store.shared_stats().is_none_or(|it| it.healthy)
    }
}

fn policy_rule(rule: &Rule, counts: Counts) -> Value {
    json!({
        "name": rule.name(),
        "counts": counted(counts),
        "policy": {
            "limits": Vec::from_iter(rule.limits().iter().map(ToString::to_string)),
            "key": Vec::from_iter(rule.key_sources().map(|source| source.to_string())),
            "plans": Vec::from_iter(rule.plan_names()),
            "shadow": rule.is_shadow(),
        },
    })
}

fn counted(counts: Counts) -> Value {
    json!({
        "allowed": counts.allowed,
        "rejected": counts.rejected,
        "shadow_rejected": counts.shadow_rejected,
        "uncharged": counts.uncharged,
        "exempt": counts.exempt,
        "degraded": counts.degraded,
        "missing_key": counts.missing_key,
    })
}
