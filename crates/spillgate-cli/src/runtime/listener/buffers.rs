//! One cap on the memory that requests and unread answers take, over all connections.
//!
//! Each connection has an [`Account`]. A large request claims what it and its answer will need
//! before it is read, and waits if that does not fit. Connections that hold memory and keep us
//! waiting then give way, as many as it takes, so that those who do read get their turn.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::Cursor;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::Buf;
use tokio::time::timeout;

/// Accounts draw on the cap in whole steps. So small calls never wait, and take no shared lock.
pub const STEP_BYTES: usize = 16 << 10;
/// Four of the largest claims.
const LEAST_CAP: usize = 16 << 20;
const MOST_CAP: usize = 256 << 20;
/// For how many sweeps a client may move less than a step in each, before it has to give way.
const SLOW_SWEEPS: usize = 4;

/// What all connections share.
#[derive(Default)]
pub struct Buffers {
    cap: usize,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    used: usize,
    /// The part of `used` whose connections have been told to give way.
    leaving: usize,
    /// What the claims in `waiting` add up to.
    wanted: usize,
    /// What a call that could not wait was last refused.
    refused: usize,
    waiting: BTreeMap<Rank, Waker>,
    arrivals: i64,
}

/// Connections that have read an answer before go first, in order. Of the others the smallest claim
/// goes first and then the latest, since the earlier ones may be a flood that will never read.
type Rank = (bool, usize, i64);

impl Buffers {
    pub fn new(max_memory: u64) -> Arc<Self> {
        Arc::new(Self {
            cap: max_memory.clamp(LEAST_CAP as u64, MOST_CAP as u64) as usize,
            pool: Mutex::default(),
        })
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pool {
    fn wake_first(&self) {
        self.waiting.values().take(1).for_each(Waker::wake_by_ref);
    }
}

/// One connection's share. Only its own thread touches it, but hyper wants it `Send`.
#[derive(Default)]
pub struct Account {
    buffers: Arc<Buffers>,
    held: AtomicUsize,
    /// The part of `held` that waits for the client to send or to read.
    awaiting_client: AtomicUsize,
    /// Bytes read and written since the last sweep.
    moved: AtomicUsize,
    slow_sweeps: AtomicUsize,
    has_read_an_answer: AtomicBool,
    is_giving_way: AtomicBool,
}

fn in_whole_steps(bytes: usize) -> usize {
    bytes - bytes % STEP_BYTES
}

fn replace_part(total: &AtomicUsize, old: usize, new: usize) {
    total.store(total.load(Relaxed) - old + new, Relaxed);
}

impl Account {
    pub(super) fn new(buffers: &Arc<Buffers>) -> Arc<Self> {
        Arc::new(Self {
            buffers: Arc::clone(buffers),
            ..Self::default()
        })
    }

    /// Counts memory that is in use already, even beyond the cap.
    #[inline]
    pub fn hold(self: &Arc<Self>, bytes: usize) -> Held {
        let mut held = Held {
            account: Arc::clone(self),
            bytes: 0,
            awaits_client: false,
        };
        held.resize(bytes);
        held
    }

    /// Waits until that much fits under the cap, but no longer than `patience`.
    #[inline]
    pub async fn claim(self: &Arc<Self>, bytes: usize, patience: Duration) -> Option<Held> {
        let mut held = self.hold(0);
        if held.resize_within(bytes, self.buffers.cap) {
            return Some(held);
        }
        let place = Place::take(self, bytes);
        // Registered first, so that no release in between is missed.
        let turn = poll_fn(|cx| {
            match place.register(cx.waker()) && held.resize_within(bytes, self.buffers.cap) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        });
        Box::pin(timeout(patience, turn)).await.ok()?;
        Some(held)
    }

    /// Whether the connection is to let go of what it holds. Its task is woken when this becomes so.
    pub fn is_giving_way(&self) -> bool {
        self.is_giving_way.load(Relaxed)
    }

    pub(super) fn note_moved(&self, bytes: usize) {
        replace_part(&self.moved, 0, bytes);
    }

    /// Counts one more sweep, and says whether the connection must give way to others.
    pub(super) fn must_give_way(&self) -> bool {
        let moved = self.moved.swap(0, Relaxed);
        if self.awaiting_client.load(Relaxed) < STEP_BYTES {
            self.slow_sweeps.store(0, Relaxed);
            return false;
        }
        let sweeps = self.slow_sweeps.fetch_add(1, Relaxed);
        let (mut pool, cap) = (self.buffers.pool(), self.buffers.cap);
        let staying = pool.used - pool.leaving;
        // Small gRPC calls are never refused, so only this stops their answers from piling up.
        let is_overrun = staying > 2 * cap && sweeps > 0;
        if moved >= STEP_BYTES && !is_overrun {
            self.slow_sweeps.store(1, Relaxed);
            return false;
        }
        let is_short = staying + pool.wanted + pool.refused > cap;
        if (is_overrun || is_short && sweeps >= SLOW_SWEEPS) && !self.is_giving_way() {
            let bytes = in_whole_steps(self.held.load(Relaxed));
            pool.leaving += bytes;
            pool.refused = pool.refused.saturating_sub(bytes);
            self.is_giving_way.store(true, Relaxed);
        }
        self.is_giving_way()
    }
}

/// A claim's place in the queue.
struct Place<'a> {
    buffers: &'a Buffers,
    rank: Rank,
    bytes: usize,
}

impl<'a> Place<'a> {
    fn take(account: &'a Account, bytes: usize) -> Self {
        let mut pool = account.buffers.pool();
        pool.arrivals += 1;
        pool.wanted += bytes;
        let rank = match account.has_read_an_answer.load(Relaxed) {
            true => (false, 0, pool.arrivals),
            false => (true, bytes / STEP_BYTES, -pool.arrivals),
        };
        Self {
            buffers: &account.buffers,
            rank,
            bytes,
        }
    }

    /// Says whether it is the first.
    fn register(&self, waker: &Waker) -> bool {
        let mut pool = self.buffers.pool();
        pool.waiting.insert(self.rank, waker.clone());
        pool.waiting.keys().next() == Some(&self.rank)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut pool = self.buffers.pool();
        pool.waiting.remove(&self.rank);
        pool.wanted -= self.bytes;
        pool.wake_first();
    }
}

/// Memory that counts until this is dropped.
pub struct Held {
    account: Arc<Account>,
    bytes: usize,
    awaits_client: bool,
}

impl Held {
    /// Even beyond the cap.
    pub fn resize(&mut self, bytes: usize) {
        self.resize_within(bytes, usize::MAX);
    }

    /// For a call that cannot wait. Says whether it fitted; if not, room is made for the next.
    #[inline]
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let fits = self.resize_within(bytes, self.account.buffers.cap);
        if !fits {
            self.account.buffers.pool().refused = bytes;
        }
        fits
    }

    #[inline]
    fn resize_within(&mut self, bytes: usize, cap: usize) -> bool {
        let account = &*self.account;
        let before = account.held.load(Relaxed);
        let after = before - self.bytes + bytes;
        let [old, new] = [before, after].map(in_whole_steps);
        if old != new {
            let mut pool = account.buffers.pool();
            let used = pool.used - old + new;
            if new > old && used > cap {
                return false;
            }
            pool.used = used;
            if account.is_giving_way() {
                pool.leaving = pool.leaving - old + new;
                account.is_giving_way.store(new > 0, Relaxed);
            }
            if new < old {
                pool.wake_first();
            }
        }
        account.held.store(after, Relaxed);
        if self.awaits_client {
            replace_part(&account.awaiting_client, self.bytes, bytes);
        }
        self.bytes = bytes;
        true
    }

    /// Says whether it is up to the client how long this is held.
    pub fn await_client(&mut self, is_so: bool) {
        let [old, new] = [self.awaits_client, is_so].map(|it| usize::from(it) * self.bytes);
        replace_part(&self.account.awaiting_client, old, new);
        self.awaits_client = is_so;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// An answer, which counts until all of it has been written.
pub struct Unsent {
    bytes: Cursor<Vec<u8>>,
    held: Option<Held>,
}

impl Unsent {
    /// About what HTTP/2 keeps for a stream beside its data.
    const STREAM_BYTES: usize = 1024;

    /// For HTTP/1, where a connection has one answer at a time and a small one needs no counting.
    #[inline]
    pub fn only(bytes: Vec<u8>, account: &Arc<Account>) -> Self {
        if bytes.capacity() >= STEP_BYTES {
            return Self::new(bytes, account);
        }
        let bytes = Cursor::new(bytes);
        Self { bytes, held: None }
    }

    #[inline]
    pub fn new(bytes: Vec<u8>, account: &Arc<Account>) -> Self {
        let mut held = account.hold(bytes.capacity() + Self::STREAM_BYTES);
        held.await_client(true);
        Self {
            bytes: Cursor::new(bytes),
            held: Some(held),
        }
    }
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        if let Some(held) = self.held.as_ref().filter(|_| !self.bytes.has_remaining()) {
            held.account.has_read_an_answer.store(true, Relaxed);
        }
    }
}
