//! What a gate counts, and shows to its watcher, behind the layer.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use http::{Request, Response};
use spillgate::http::RateLimitLayer;
use spillgate::policy::{KeyText, RejectionWatcher, Rule};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::*;

#[derive(Clone, Default)]
struct Notes(Arc<Mutex<Vec<String>>>);

impl RejectionWatcher for Notes {
    fn rejected(&self, rule: &Rule, key: &KeyText<'_>) {
        let note = format!("{} {key}", rule.name());
        self.0.lock().unwrap().push(note);
    }
}

#[test]
fn each_of_the_layer_s_paths_counts_once_and_names_the_key() {
    let tight = "[[rule]]\nname = 'tight'\nlimit = '2/day'\n";
    let loose = "[[rule]]\nname = 'loose'\nlimit = '9/day'\nkey = 'global'\n";
    for policy in [
        tight.to_owned(),
        format!("{tight}match.path = '/'"),
        format!("{tight}max_delay = '1ms'"),
        format!("{loose}{tight}"),
    ] {
        let (site, notes) = (Site::new(&policy), Notes::default());
        site.gate.watch_rejections(notes.clone());
        let layer = RateLimitLayer::from(site.gate.clone());
        let layer = layer.for_peer("2001:db8::1".parse().unwrap());
        for _ in 0..3 {
            let hello = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
            now(layer.layer(hello).oneshot(Request::new(String::new()))).unwrap();
            site.gate.reload(policy.parse().unwrap());
        }
        let counts = site.counts("tight");
        assert_eq!((counts.allowed, counts.rejected), (2, 1), "{policy}");
        assert_eq!(*notes.0.lock().unwrap(), ["tight 2001:db8::/64"]);
    }
}
