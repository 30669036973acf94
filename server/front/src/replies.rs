//! Bounds the replies that callers have asked for and not read.
//!
//! Fifty bytes may ask for megabytes, and thousands of such calls can be let in before the first
//! is answered. So a reply counts from when its call is let in, at the size that is expected.

use crate::budget::{Budget, Share, UNCOUNTED_BYTES};
use bytes::Bytes;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

// So many connections can each have all of their part before any is held back for the others.
const PARTS: usize = 4;
// While too much is unread in all, a connection that takes no reply for this long is closed.
const STALLED: Duration = Duration::from_secs(5);
const LENGTH_CLASSES: usize = 1024;

/// The whole server's.
pub struct Replies {
    owed: Arc<Budget>,
    unread: Arc<Budget>,
    /// What is expected of a request that is like none that has been answered.
    pub largest_declared: AtomicUsize,
    /// By the length of the request, or 0.
    recent: [AtomicUsize; LENGTH_CLASSES],
}

impl Replies {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self {
            owed: Budget::new(most),
            unread: Budget::new(most),
            largest_declared: AtomicUsize::new(0),
            recent: std::array::from_fn(|_| AtomicUsize::new(0)),
        })
    }

    pub fn expected(&self, request_bytes: usize) -> usize {
        match self.like(request_bytes).load(Relaxed) {
            0 => self.largest_declared.load(Relaxed),
            bytes => bytes,
        }
    }

    /// What is expected rises at once, and falls slowly.
    pub fn note(&self, request_bytes: usize, reply_bytes: usize) {
        let recent = self.like(request_bytes);
        let before = recent.load(Relaxed);
        let after = reply_bytes.max(before - before / 8).max(UNCOUNTED_BYTES);
        if after != before {
            recent.store(after, Relaxed);
        }
    }

    /// Lengths that begin with the same six bits are alike.
    fn like(&self, request_bytes: usize) -> &AtomicUsize {
        let shift = (request_bytes | 32).ilog2() as usize - 5;
        &self.recent[(32 * shift + (request_bytes >> shift)) % LENGTH_CLASSES]
    }
}

/// One connection's.
pub struct Account {
    all: Arc<Replies>,
    /// What is expected, and what is unread.
    owed: Arc<Budget>,
    unread: Arc<Budget>,
    last_read: Mutex<Instant>,
    /// Keeps the calls that wait for room in order, so that only the first is woken.
    line: tokio::sync::Mutex<()>,
    shrank: Notify,
    has_unread: Notify,
}

/// Bytes on an account, until this is dropped.
pub struct Debt {
    account: Arc<Account>,
    shares: [Share; 2],
}

impl Drop for Debt {
    fn drop(&mut self) {
        self.shares = Default::default();
        self.account.shrank.notify_one();
    }
}

/// A reply, until the last of it has been written to the socket.
struct Unread<F: FnMut()> {
    data: Vec<u8>,
    _shares: [Share; 2],
    debt: Debt,
    on_written: F,
}

impl<F: FnMut()> AsRef<[u8]> for Unread<F> {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl<F: FnMut()> Drop for Unread<F> {
    fn drop(&mut self) {
        *self.debt.account.last_read.lock() = Instant::now();
        (self.on_written)();
    }
}

impl Account {
    pub fn new(all: &Arc<Replies>) -> Arc<Self> {
        Arc::new(Self {
            all: all.clone(),
            owed: Budget::new(all.owed.most() / PARTS),
            unread: Budget::new(usize::MAX),
            last_read: Mutex::new(Instant::now()),
            line: tokio::sync::Mutex::new(()),
            shrank: Notify::new(),
            has_unread: Notify::new(),
        })
    }

    /// Waits for room. A connection that is owed nothing always has some, whatever others do.
    pub async fn promise(self: &Arc<Self>, bytes: usize) -> Debt {
        let _first = self.line.lock().await;
        while self.owed.used() > 0 && !(self.owed.has_room(bytes) && self.all.owed.has_room(bytes))
        {
            self.shrank.notified().await;
        }
        self.debt(bytes)
    }

    /// Counts `data` as unread for as long as the result lives.
    pub fn reply(
        self: &Arc<Self>,
        data: Vec<u8>,
        on_written: impl FnMut() + Send + 'static,
    ) -> Bytes {
        if data.len() > UNCOUNTED_BYTES && self.unread.used() == 0 {
            *self.last_read.lock() = Instant::now();
            self.has_unread.notify_one();
        }
        let (debt, _shares) =
            (self.debt(data.len()), shares(&self.unread, &self.all.unread, data.len()));
        Bytes::from_owner(Unread { data, _shares, debt, on_written })
    }

    /// Ends when the connection should be closed, to free what it does not read.
    pub async fn stalled(&self) {
        loop {
            self.has_unread.notified().await;
            loop {
                sleep(STALLED / 5).await;
                if self.unread.used() == 0 {
                    break;
                }
                if self.all.unread.is_exceeded() && self.last_read.lock().elapsed() > STALLED {
                    return;
                }
            }
        }
    }

    fn debt(self: &Arc<Self>, bytes: usize) -> Debt {
        Debt { account: self.clone(), shares: shares(&self.owed, &self.all.owed, bytes) }
    }
}

fn shares(own: &Arc<Budget>, all: &Arc<Budget>, bytes: usize) -> [Share; 2] {
    [own, all].map(|budget| {
        let mut share = Share::default();
        share.grow_to(budget, bytes);
        share
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    const MIB: usize = 1 << 20;

    fn at_once<T>(future: impl Future<Output = T>) -> Option<T> {
        match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    #[test]
    fn only_a_connection_that_is_owed_something_is_held_back() {
        let all = Replies::new(8 * MIB);
        let [one, other, greedy] = [(); 3].map(|()| Account::new(&all));
        let promised = at_once(one.promise(MIB)).unwrap();
        let unread = one.reply(vec![0; MIB], || {});
        assert!(at_once(one.promise(MIB)).is_none());
        drop(unread);
        assert!(at_once(one.promise(MIB)).is_some());
        let _everything = at_once(greedy.promise(9 * MIB)).unwrap();
        assert!(at_once(one.promise(MIB)).is_none() && at_once(other.promise(MIB)).is_some());
        drop(promised);
        assert!(at_once(one.promise(MIB)).is_some());
    }

    #[test]
    fn what_is_expected_follows_the_replies_to_requests_of_that_length() {
        let all = Replies::new(MIB);
        all.largest_declared.store(7 * MIB, Relaxed);
        all.note(40, 8 * MIB);
        all.note(41, 10);
        assert_eq!([40, 41, 42].map(|n| all.expected(n)), [8 * MIB, UNCOUNTED_BYTES, 7 * MIB]);
        all.note(40, 10);
        assert_eq!(all.expected(40), 7 * MIB);
    }
}
