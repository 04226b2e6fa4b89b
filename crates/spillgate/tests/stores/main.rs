//! One behaviour suite, run unchanged on every store, and what only shared stores must show.

mod bed;
#[macro_use]
mod behaviour;
#[cfg(feature = "_shared")]
#[macro_use]
mod shared;

mod memory {
    behaviour_suite!(bed = crate::bed::Bed::memory());
}

#[cfg(feature = "hazelcast")]
mod hazelcast;
#[cfg(feature = "redis")]
mod redis;
