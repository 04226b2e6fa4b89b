//! Callers that leave at each step on the way to a reservation or a ticket.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use spillgate::Algorithm::*;
use spillgate::policy::{Call, Gate, Mode, Settlement};

use super::outages::eventually;
use crate::bed::{Bed, limit, remaining};

const POLICY: &str = "
    [[rule]]
    name = 'login'
    limit = '3/day'
    count = { status = 401 }
    [[rule]]
    name = 'tokens'
    limit = '100/day'
    algorithm = 'token-bucket'
    [[rule]]
    name = 'slots'
    concurrency = 1
    [[rule]]
    name = 'trial'
    limit = '5/day'
    shadow = true
";

/// Polls `work` so many times, and leaves when it is next woken.
async fn leave_after<T>(polls: usize, work: impl Future<Output = T>) -> Option<T> {
    let (mut work, mut left) = (pin!(work), polls);
    poll_fn(|cx| {
        if left == 0 {
            return Poll::Ready(None);
        }
        left -= 1;
        work.as_mut().poll(cx).map(Some)
    })
    .await
}

pub async fn a_reservation_is_given_back_wherever_its_caller_leaves(url: &str) {
    let bed = Bed::shared(url).await;
    let enforcer = Gate::new(POLICY.parse().unwrap(), bed.store.clone()).current();
    let left = async |rule, key: &str| {
        let key = [key];
        let calls = [Call::new(rule, &key)];
        let verdict = enforcer.decide(&calls, Mode::Peek).await.unwrap();
        let own = verdict.rules().next().unwrap().decision;
        own.unwrap().remaining()
    };
    let all = [("login", 3), ("tokens", 100), ("slots", 1), ("trial", 5)];
    for polls in 1.. {
        // On a cluster these lie apart.
        let keys = all.map(|(rule, _)| [format!("{rule}{polls}")]);
        let calls = Vec::from_iter(all.iter().zip(&keys).map(|(it, key)| Call::new(it.0, key)));
        let reserved = leave_after(polls, enforcer.reserve(&calls, Mode::Check)).await;
        let kept = u64::from(reserved.is_some());
        for ((rule, whole), [key]) in all.iter().zip(&keys) {
            eventually(rule, async || left(rule, key).await == whole - kept).await;
        }
        if reserved.is_some() {
            return assert!(polls > 2);
        }
    }
}

pub async fn a_ticket_stays_good_wherever_its_renewer_leaves(url: &str) {
    let bed = Bed::shared(url).await;
    let enforcer = Gate::new(POLICY.parse().unwrap(), bed.store.clone()).current();
    let mut success = Settlement::default();
    success.status = Some(http::StatusCode::OK);
    for polls in 1.. {
        let calls = ["login", "slots"].map(|rule| Call::new(rule, &["a"]));
        let (_, ticket) = enforcer.reserve(&calls, Mode::Check).await.unwrap();
        let ticket = ticket.unwrap();
        if leave_after(polls, enforcer.renew(&ticket)).await.is_some() {
            return assert!(enforcer.settle(&ticket, success).await.unwrap().is_none());
        }
        eventually("the ticket settles", async || {
            enforcer.settle(&ticket, success).await.unwrap().is_some()
        })
        .await;
    }
}

pub async fn a_limiters_reservation_is_given_back_if_its_caller_leaves(url: &str) {
    let bed = Bed::shared(url).await;
    let logins = bed.limiter(limit(SlidingLog, "3/day"));
    assert!(leave_after(1, logins.reserve("a", 2)).await.is_none());
    eventually("all is back", async || remaining(&logins, "a").await == 3).await;
}
