//! Requests in flight.

use spillgate::{Concurrency, Slot};

use crate::bed::{Bed, secs};

pub async fn take(limit: &Concurrency, key: &str, tries: usize) -> Vec<Slot> {
    let mut slots = Vec::new();
    for _ in 0..tries {
        slots.extend(limit.acquire(key).await.unwrap());
    }
    slots
}

/// Moves the clock a second at a time, and lets each renewal reach the store.
pub async fn live_through(bed: &Bed, limit: &Concurrency, seconds: u32) {
    for _ in 0..seconds {
        bed.clock.advance(secs(1.0));
        for _ in 0..2 {
            tokio::task::yield_now().await;
            limit.available("a").await.unwrap();
        }
    }
}

pub async fn a_freed_slot_is_usable_at_once(bed: Bed) {
    let exports = bed.store.concurrency("exports", 3);
    let mut slots = take(&exports, "a", 4).await;
    assert_eq!((slots.len(), take(&exports, "b", 1).await.len()), (3, 1));
    slots.pop().unwrap().release().await;
    slots.extend(take(&exports, "a", 2).await);
    assert_eq!(slots.len(), 3);
    slots.truncate(1);
    assert_eq!(exports.available("a").await.unwrap(), 2);
    assert!(
        take(&bed.store.concurrency("closed", 0), "a", 1)
            .await
            .is_empty()
    );
}

pub async fn a_live_slot_outlasts_its_timeout(bed: Bed) {
    let streams = bed.store.concurrency("streams", 3);
    let mut slots = take(&streams, "a", 2).await;
    live_through(&bed, &streams, 7).await;
    slots.extend(take(&streams, "a", 2).await);
    for _ in 0..10 {
        live_through(&bed, &streams, 29).await;
        assert!(take(&streams, "a", 1).await.is_empty());
    }
    for (freed, slot) in (1..).zip(slots) {
        slot.release().await;
        assert_eq!(streams.available("a").await.unwrap(), freed);
    }
    live_through(&bed, &streams, 15).await;
    assert_eq!(streams.available("a").await.unwrap(), 3);
}
