//! Peek, reset, forced charges, refunds, batches and changing limits.

use spillgate::Algorithm::{self, *};
use spillgate::AsyncLimiter;

use crate::bed::{Bed, admitted, limit, remaining, secs};

pub async fn peeks_rejections_and_cost_zero_leave_no_trace(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "2/min"));
        assert!(limiter.peek("a").await.unwrap().is_allowed());
        assert!(limiter.check_cost("a", 0).await.unwrap().is_allowed());
        assert!(!limiter.check_cost("a", 3).await.unwrap().is_allowed());
        assert_eq!(limiter.refund("a", 1).await.unwrap(), 2);
        assert!(!limiter.reset("a").await.unwrap(), "{algorithm}");

        assert_eq!(admitted(&limiter, "a", 5).await, 2);
        assert_eq!(
            limiter.peek("a").await.unwrap(),
            limiter.check("a").await.unwrap()
        );
        assert!(limiter.reset("a").await.unwrap());
        assert_eq!(admitted(&limiter, "a", 5).await, 2);
    }
}

pub async fn reading_a_debt_does_not_cancel_it(bed: Bed) {
    for (algorithm, wait) in [
        (TokenBucket, 0.62),
        (LeakyBucket, 0.62),
        (SlidingLog, 1.0),
        (FixedWindow, 1.0),
    ] {
        let limiter = bed.limiter(limit(algorithm, "50/s"));
        assert!(limiter.charge("a", 80).await.unwrap().is_allowed());
        for _ in 0..2 {
            let peek = limiter.peek("a").await.unwrap();
            assert_eq!(
                (peek.remaining(), peek.retry_after()),
                (0, Some(secs(wait))),
                "{algorithm}"
            );
        }
        assert_eq!(limiter.refund("a", 40).await.unwrap(), 10);
    }
}

pub async fn a_boundless_debt_stays_a_debt(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "1/366days"));
        for _ in 0..3 {
            assert_eq!(limiter.charge("a", u64::MAX).await.unwrap().remaining(), 0);
        }
        assert!(!limiter.check("a").await.unwrap().is_allowed());
        assert_eq!(limiter.refund("a", u64::MAX).await.unwrap(), 1);
    }
}

pub async fn a_refund_never_credits_a_later_window(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "10/min"));
        bed.at(0.0);
        let old = limiter.check_cost("a", 6).await.unwrap().receipt().unwrap();
        bed.at(60.0);
        let new = limiter.check_cost("a", 7).await.unwrap().receipt().unwrap();
        assert_eq!(
            limiter.request("a").cost(6).refund(old).await.unwrap(),
            3,
            "{algorithm}"
        );
        assert_eq!(
            limiter.request("a").cost(50).refund(new).await.unwrap(),
            10,
            "{algorithm}"
        );
        assert_eq!(admitted(&limiter, "a", 11).await, 10);
    }
}

pub async fn a_receipt_gives_back_no_more_than_its_own_charge(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "10/min"));
        assert_eq!(admitted(&limiter, "a", 9).await, 9);
        let receipt = limiter.check("a").await.unwrap().receipt().unwrap();
        assert_eq!(
            limiter.request("a").cost(10).refund(receipt).await.unwrap(),
            1,
            "{algorithm}"
        );
    }
}

pub async fn one_refill_is_not_credited_to_two_refunds(bed: Bed) {
    let limiter = bed.limiter(limit(TokenBucket, "10/10s"));
    let five = limiter.request("a").cost(5);
    let first = five.check().await.unwrap().receipt().unwrap();
    let second = five.check().await.unwrap().receipt().unwrap();
    assert_eq!(five.refund(first).await.unwrap(), 5);
    bed.at(5.0);
    assert_eq!(admitted(&limiter, "a", 11).await, 10);
    assert_eq!(five.refund(second).await.unwrap(), 0);
}

pub async fn a_refund_finds_its_own_entry_or_else_the_newest(bed: Bed) {
    let limiter = bed.limiter(limit(SlidingLog, "9/min"));
    let mut receipts = Vec::new();
    for time in [0.0, 10.0, 20.0] {
        bed.at(time);
        receipts.push(limiter.check_cost("a", 3).await.unwrap().receipt().unwrap());
    }
    assert_eq!(
        limiter
            .request("a")
            .cost(2)
            .refund(receipts[0])
            .await
            .unwrap(),
        2
    );
    assert_eq!(limiter.refund("a", 4).await.unwrap(), 6);
    for (time, left) in [(60.0, 7), (70.0, 9)] {
        bed.at(time);
        assert_eq!(remaining(&limiter, "a").await, left);
    }
}

pub async fn usage_is_kept_when_the_limit_changes(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "100/h"));
        let clone = limiter.clone();
        assert!(limiter.check_cost("a", 80).await.unwrap().is_allowed());
        for (rate, left) in [
            ("100/h", 20),
            ("50/h", 0),
            ("200/h", 120),
            ("200/min", 200),
            ("100/h", 20),
        ] {
            limiter.set_limit(limit(algorithm, rate));
            assert_eq!(remaining(&clone, "a").await, left, "{algorithm} {rate}");
        }
    }
}

pub async fn plans_share_usage_and_names_do_not(bed: Bed) {
    let free = bed.limiter(limit(TokenBucket, "2/min"));
    let paid = free.with_limit(limit(TokenBucket, "5/min"));
    assert_eq!(admitted(&free, "a", 9).await, 2);
    assert_eq!(admitted(&paid, "a", 9).await, 3);
    assert_eq!(
        remaining(&bed.store.limiter("test", paid.limit()), "a").await,
        0
    );
    assert_eq!(
        remaining(&bed.store.limiter("other", paid.limit()), "a").await,
        5
    );
}

pub async fn a_value_and_its_text_are_one_key(bed: Bed) {
    let limiter = bed.limiter(limit(FixedWindow, "9/min"));
    let address: std::net::IpAddr = "192.0.2.1".parse().unwrap();
    assert_eq!(limiter.check((42, address)).await.unwrap().remaining(), 8);
    assert_eq!(
        limiter
            .check(("42", "192.0.2.1"))
            .await
            .unwrap()
            .remaining(),
        7
    );
    assert_eq!(limiter.check(("ab", "{c}")).await.unwrap().remaining(), 8);
    assert_eq!(limiter.check(("a", "b{c}")).await.unwrap().remaining(), 8);
}

pub async fn a_batch_is_decided_in_order(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "90/min"));
        let requests: Vec<_> = (0..700).map(|n| limiter.request(n % 7)).collect();
        let decisions = AsyncLimiter::check_batch(&requests).await.unwrap();
        assert_eq!(decisions.len(), 700);
        for (n, decision) in (0u64..).zip(decisions) {
            let expected = (n / 7 < 90, 89u64.saturating_sub(n / 7));
            assert_eq!(
                (decision.is_allowed(), decision.remaining()),
                expected,
                "{algorithm} {n}"
            );
        }
    }
}

pub async fn racing_callers_get_exactly_the_limit(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "500/h"));
        let caller = |_| {
            let limiter = limiter.clone();
            tokio::spawn(async move { admitted(&limiter, "hot", 5).await })
        };
        let mut passed = 0;
        for caller in (0..200).map(caller).collect::<Vec<_>>() {
            passed += caller.await.unwrap();
        }
        assert_eq!(passed, 500, "{algorithm}");
    }
}
