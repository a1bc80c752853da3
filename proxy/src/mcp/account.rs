//! The limits that an agent shares with its delegates: its rate, and the memory that it may tie up.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use parking_lot::Mutex;

/// For its messages that are being answered, its open streams, and replies that it has not read.
pub const MOST_HELD: usize = 256 << 20;
/// About what an open stream or a request takes, besides its message.
pub const REQUEST_COST: usize = 32 << 10;
/// About what one JSON value takes at most once it is parsed. As text it can be two bytes.
pub const VALUE_COST: usize = 96;

#[derive(Default)]
pub struct Account {
    limiter: Mutex<Option<(NonZeroU32, DefaultDirectRateLimiter)>>,
    held: AtomicUsize,
}

/// Memory that counts against an account until this is dropped.
pub struct Held(Arc<Account>, AtomicUsize);

struct Unread {
    bytes: Bytes,
    _held: Held,
}

impl Account {
    /// Counts a call, or says how long to wait.
    pub fn count_call(&self, per_minute: NonZeroU32) -> Result<(), Duration> {
        let mut limiter = self.limiter.lock();
        limiter.take_if(|(limit, _)| *limit != per_minute);
        let (_, limiter) =
            limiter.get_or_insert_with(|| (per_minute, RateLimiter::direct(Quota::per_minute(per_minute))));
        limiter.check().map_err(|until| until.wait_time_from(limiter.clock().now()))
    }

    pub fn hold(self: &Arc<Self>, size: usize) -> Held {
        self.held.fetch_add(size, Relaxed);
        Held(self.clone(), size.into())
    }

    /// The same bytes, which count until they have been sent. A reply is never refused, since its call has run.
    pub fn until_read(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        match bytes.len() {
            0..REQUEST_COST => bytes,
            size => Bytes::from_owner(Unread { bytes, _held: self.hold(size) }),
        }
    }
}

impl Held {
    /// Returns whether the account is still within its limit.
    pub fn add(&self, size: usize) -> bool {
        self.1.fetch_add(size, Relaxed);
        self.0.held.fetch_add(size, Relaxed) + size <= MOST_HELD
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.held.fetch_sub(*self.1.get_mut(), Relaxed);
    }
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
