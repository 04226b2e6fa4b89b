//! Quotas by the calendar of a time zone.

use std::time::Duration;

use spillgate::Limit;

use crate::bed::{Bed, admitted, remaining, secs};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

/// Quota, zone, start and length. Each start is from `TZ=ZONE date -d DAY +%s`.
#[rustfmt::skip]
const WINDOWS: [(&str, &str, u64, u64); 12] = [
    ("2/month", "Europe/Berlin", 1_832_972_400, 29 * DAY), // 2028-02-01
    ("2/month", "Europe/Berlin", 1_835_478_000, 31 * DAY - HOUR), // 2028-03-01
    ("2/month", "UTC", 4_105_123_200, 28 * DAY), // 2100-02-01
    ("2/day", "Europe/Berlin", 1_837_638_000, 23 * HOUR), // 2028-03-26
    ("2/day", "America/New_York", 1_825_560_000, 25 * HOUR), // 2027-11-07
    ("2/day", "America/Santiago", 1_820_116_800, 23 * HOUR), // 2027-09-05, which has no midnight
    ("2/day", "America/Havana", 1_825_560_000, 25 * HOUR), // 2027-11-07, which has two
    ("2/day", "Australia/Lord_Howe", 1_822_483_800, 23 * HOUR + 1800), // 2027-10-03
    ("2/day", "Asia/Kathmandu", 1_809_108_900, DAY), // 2027-05-01
    ("2/week", "UTC", 1_799_020_800, 7 * DAY), // 2027-01-04
    ("2/week", "Pacific/Auckland", 1_806_231_600, 7 * DAY + HOUR), // 2027-03-29
    ("2/year", "Pacific/Kiritimati", 1_830_247_200, 366 * DAY), // 2028-01-01
];

pub async fn windows_follow_leap_days_and_clock_changes(bed: Bed) {
    for (quota, zone, start, length) in WINDOWS {
        let context = format!("{quota} in {zone} from {start}");
        let limiter = bed
            .store
            .limiter(&context, Limit::calendar(quota, zone).unwrap());
        let (start, length) = (Duration::from_secs(start), Duration::from_secs(length));
        bed.clock.set(start - secs(0.000_001));
        assert_eq!(admitted(&limiter, "a", 3).await, 2, "{context}");
        bed.clock.set(start);
        assert_eq!(
            limiter.check("a").await.unwrap().reset_after(),
            length,
            "{context}"
        );
        bed.clock.set(start + length - secs(30.0));
        assert_eq!(admitted(&limiter, "a", 2).await, 1, "{context}");
        let rejected = limiter.check("a").await.unwrap();
        assert_eq!(rejected.retry_after(), Some(secs(30.0)), "{context}");
        bed.clock.set(start + length);
        assert_eq!(remaining(&limiter, "a").await, 2, "{context}");
    }
}

pub async fn a_turn_is_booked_in_the_month_that_it_falls_in(bed: Bed) {
    let limiter = bed.limiter(Limit::calendar("1/month", "UTC").unwrap());
    let mut days = 0;
    for length in [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31] {
        let booked = limiter
            .request("a")
            .max_wait(Duration::MAX)
            .check()
            .await
            .unwrap();
        assert_eq!(booked.delay().as_secs(), days * DAY);
        days += length;
        assert_eq!(booked.reset_after().as_secs(), days * DAY);
    }
    let too_far = limiter
        .request("a")
        .max_wait(Duration::MAX)
        .check()
        .await
        .unwrap();
    assert!(!too_far.is_allowed());
}
