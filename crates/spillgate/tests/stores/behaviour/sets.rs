//! Several limits on one request, all or nothing.

use spillgate::Algorithm::{self, *};
use spillgate::AsyncLimiter;

use crate::bed::{Bed, admitted, limit, remaining, secs};

pub async fn a_blocked_user_does_not_drain_a_shared_limit(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let site = bed.store.limiter(
            &format!("site {algorithm}"),
            limit(SlidingCounter, "100/min"),
        );
        let user = bed.store.limiter("user", limit(algorithm, "10/min"));
        let mut requests = [site.request(()), user.request("a")];
        let mut passed = 0;
        for _ in 0..30 {
            requests.reverse();
            passed += usize::from(
                AsyncLimiter::check_all(&requests)
                    .await
                    .unwrap()
                    .is_allowed(),
            );
        }
        assert_eq!(
            (passed, site.peek(()).await.unwrap().remaining()),
            (10, 90),
            "{algorithm}"
        );
    }
}

pub async fn each_limit_has_its_own_cost_and_the_longest_wait_is_reported(bed: Bed) {
    let calls = bed.store.limiter("calls", limit(FixedWindow, "2/3s"));
    let tokens = bed.store.limiter("tokens", limit(FixedWindow, "10000/40s"));
    let set = |cost| [calls.request("a"), tokens.request("a").cost(cost)];
    assert!(
        AsyncLimiter::peek_all(&set(10_000))
            .await
            .unwrap()
            .is_allowed()
    );
    assert_eq!(
        AsyncLimiter::check_all(&set(9000))
            .await
            .unwrap()
            .overall()
            .remaining(),
        1
    );

    let rejected = AsyncLimiter::check_all(&set(2000)).await.unwrap();
    let each: Vec<_> = rejected
        .each()
        .iter()
        .map(|it| (it.is_allowed(), it.remaining()))
        .collect();
    assert_eq!(each, [(true, 1), (false, 1000)]);

    assert_eq!(admitted(&calls, "a", 2).await, 1);
    let both = AsyncLimiter::check_all(&set(2000)).await.unwrap();
    assert_eq!(both.overall().retry_after(), Some(secs(40.0)));
    let never = AsyncLimiter::check_all(&set(20_000)).await.unwrap();
    assert_eq!(never.overall().retry_after(), None);
}

pub async fn requests_on_the_same_key_must_fit_together(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "10/min"));
        let twice = |cost| [limiter.request("a").cost(cost); 2];
        assert!(
            !AsyncLimiter::check_all(&twice(6))
                .await
                .unwrap()
                .is_allowed()
        );
        assert_eq!(
            AsyncLimiter::check_all(&twice(4))
                .await
                .unwrap()
                .each()
                .len(),
            2
        );
        assert_eq!(remaining(&limiter, "a").await, 2, "{algorithm}");
    }
}

pub async fn impossible_sets_are_refused_uncharged(bed: Bed) {
    let leaky = bed.limiter(limit(LeakyBucket, "10/min"));
    let error = AsyncLimiter::check_all(&[leaky.request("a"), leaky.request("b")])
        .await
        .unwrap_err();
    assert!(
        error.is_invalid() && error.to_string().contains("two leaky-bucket"),
        "{error}"
    );
    let error = AsyncLimiter::check_all(&[leaky.request("a"); 65])
        .await
        .unwrap_err();
    assert!(error.to_string().contains("at most 64"), "{error}");
    assert_eq!(remaining(&leaky, "a").await, 10);
    assert!(AsyncLimiter::check_all(&[]).await.unwrap().is_allowed());
}

pub async fn a_delayed_request_counts_from_when_it_goes_ahead(bed: Bed) {
    let queue = bed.store.limiter("queue", limit(LeakyBucket, "2/min"));
    let log = bed.store.limiter("log", limit(SlidingLog, "5/min"));
    for delay in [0.0, 30.0] {
        let set = AsyncLimiter::check_all(&[log.request("b"), queue.request("a")])
            .await
            .unwrap();
        assert_eq!(set.overall().delay(), secs(delay));
    }
    assert_eq!(admitted(&log, "b", 1).await, 1);
    for (time, left) in [(59.0, 2), (60.0, 4), (90.0, 5)] {
        bed.at(time);
        assert_eq!(remaining(&log, "b").await, left);
    }
}

pub async fn one_users_wait_does_not_stall_a_shared_bucket(bed: Bed) {
    let site = bed.store.limiter("site", limit(TokenBucket, "10/s"));
    let user = bed.store.limiter("user", limit(SlidingLog, "1/min"));
    assert_eq!(admitted(&user, "a", 1).await, 1);
    let set = [site.request("all"), user.request("a")].map(|request| request.max_wait(secs(60.0)));
    assert_eq!(
        AsyncLimiter::check_all(&set)
            .await
            .unwrap()
            .overall()
            .delay(),
        secs(60.0)
    );
    for (time, others) in [(0.0, 9), (60.0, 9), (61.0, 10)] {
        bed.at(time);
        assert_eq!(admitted(&site, "all", 11).await, others);
    }
}

pub async fn a_standing_queue_does_not_fill_a_shared_bucket(bed: Bed) {
    let site = bed.store.limiter("site", limit(TokenBucket, "20/s"));
    let user = bed.store.limiter("user", limit(LeakyBucket, "3/3s"));
    assert_eq!(admitted(&user, "a", 2).await, 2);
    for second in 0..40 {
        bed.at(second.into());
        let set = AsyncLimiter::check_all(&[site.request("all"), user.request("a")]).await;
        assert_eq!(set.unwrap().overall().delay(), secs(2.0));
        assert!(remaining(&site, "all").await >= 15, "at {second}");
    }
}

pub async fn one_deadline_holds_for_the_whole_set(bed: Bed) {
    let quick = bed.store.limiter("quick", limit(TokenBucket, "1/s"));
    let slow = bed.store.limiter("slow", limit(SlidingLog, "1/h"));
    assert_eq!(admitted(&slow, "a", 1).await, 1);
    let set = [quick.request("a").max_wait(secs(2.0)), slow.request("a")];
    let rejection = AsyncLimiter::wait_all(&set).await.unwrap().overall();
    assert_eq!(rejection.retry_after(), Some(secs(3598.0)));
}

pub async fn one_users_burst_costs_a_shared_limit_only_what_passed(bed: Bed) {
    let user = bed.store.limiter("user", limit(FixedWindow, "10/h"));
    for (key, algorithm) in [("a", TokenBucket), ("b", SlidingLog)] {
        let site = bed.store.limiter("site", limit(algorithm, "100/h"));
        let caller = |_| {
            let (site, user) = (site.clone(), user.clone());
            tokio::spawn(async move {
                AsyncLimiter::check_all(&[site.request("all"), user.request(key)]).await
            })
        };
        let mut passed = 0;
        for caller in (0..100).map(caller).collect::<Vec<_>>() {
            passed += u64::from(caller.await.unwrap().unwrap().is_allowed());
        }
        assert_eq!(
            (passed, remaining(&site, "all").await),
            (10, 90),
            "{algorithm}"
        );
    }
}

pub async fn racing_sets_never_exceed_either_limit(bed: Bed) {
    let site = bed.store.limiter("site", limit(TokenBucket, "150/h"));
    let user = bed.store.limiter("user", limit(SlidingLog, "20/h"));
    let caller = |n: usize| {
        let (site, user) = (site.clone(), user.clone());
        tokio::spawn(async move {
            let set = AsyncLimiter::check_all(&[user.request(n % 10), site.request(())]).await;
            set.unwrap().is_allowed()
        })
    };
    let mut passed = [0; 10];
    for (n, caller) in (0..300)
        .map(caller)
        .collect::<Vec<_>>()
        .into_iter()
        .enumerate()
    {
        passed[n % 10] += usize::from(caller.await.unwrap());
    }
    // Across servers, a lost race can leave a place empty for a moment. Fill those.
    let _ = site.peek(()).await.unwrap();
    for n in 0..200 {
        passed[n % 10] += usize::from(caller(n).await.unwrap());
    }
    assert_eq!(passed.iter().sum::<usize>(), 150);
    assert!(passed.iter().all(|passed| *passed <= 20), "{passed:?}");
}
