//! Finds out which keys one script can use together.
//!
//! A proxy for several servers may call itself a single one, and run each script where its first
//! key is. The script's other keys would then be counted once on each server. So we write a key, and
//! see whether scripts that are sent by way of other keys can read it.

use std::hash::{BuildHasher, RandomState};

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Value};

use super::names::Names;
use crate::store::shared::LANES;
use crate::store::shared::wire::StateKey;

const WRITE: &str = "return redis.call('SET', KEYS[1], 'x', 'EX', '60')";
const READ: &str = "return redis.call('GETRANGE', KEYS[2], '0', '0')";
const DELETE: &str = "return redis.call('DEL', KEYS[1])";

/// Keys that are known to be on one server, from the fewest to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    /// The proxy pays no heed to hash tags.
    OneKey,
    OneLane,
    All,
}

impl Reach {
    pub fn covers(self, keys: &[StateKey]) -> bool {
        match self {
            Self::OneKey => keys.len() <= 1,
            Self::OneLane => keys.iter().all(|key| key.lane() == keys[0].lane()),
            Self::All => true,
        }
    }

    /// Takes one round trip, and leaves nothing behind.
    pub async fn of(mut connection: MultiplexedConnection, names: &Names) -> RedisResult<Self> {
        let nonce = RandomState::new().hash_one(());
        let name = |lane, number| format!("{}-{nonce:x}-{number}", names.probe(lane));
        let lane = nonce as usize % LANES;
        let written = name(lane, LANES);
        let in_its_lane = (0..LANES).map(|number| name(lane, number));
        let in_each_lane = (0..LANES).map(|lane| name(lane, 0));

        let mut all = redis::pipe();
        all.cmd("EVAL").arg(WRITE).arg(1).arg(&written);
        for first in in_its_lane.chain(in_each_lane) {
            all.cmd("EVAL").arg(READ).arg(2).arg(first).arg(&written);
        }
        all.cmd("EVAL").arg(DELETE).arg(1).arg(&written);
        let replies = connection.send_packed_commands(&all, 0, all.len()).await?;

        let mut replies = replies.into_iter();
        replies.next().map(Value::extract_error).transpose()?;
        // An error, such as CROSSSLOT, counts as not seeing it.
        let has_seen = |reply| matches!(reply, Value::BulkString(it) if it == b"x");
        let mut all_saw_it = || replies.by_ref().take(LANES).all(has_seen);
        Ok(if !all_saw_it() {
            Self::OneKey
        } else if !all_saw_it() {
            Self::OneLane
        } else {
            Self::All
        })
    }
}
