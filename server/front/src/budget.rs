//! Counts bytes that callers make the server hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A connection's own buffers are larger than this, so smaller messages are not worth counting.
pub const UNCOUNTED_BYTES: usize = 16 * 1024;

pub struct Budget {
    most: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, used: AtomicUsize::new(0) })
    }

    pub fn most(&self) -> usize {
        self.most
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.used().saturating_add(bytes) <= self.most
    }

    pub fn is_exceeded(&self) -> bool {
        self.used() > self.most
    }
}

/// Part of a budget, given back when it is dropped.
#[derive(Default)]
pub struct Share(Option<(Arc<Budget>, usize)>);

impl Share {
    /// Makes it `bytes` in all, and says whether the budget still holds.
    pub fn grow_to(&mut self, budget: &Arc<Budget>, bytes: usize) -> bool {
        if bytes <= UNCOUNTED_BYTES {
            return true;
        }
        let (_, held) = self.0.get_or_insert_with(|| (budget.clone(), 0));
        let more = bytes.saturating_sub(*held);
        *held += more;
        budget.used.fetch_add(more, Relaxed) + more <= budget.most
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if let Some((budget, held)) = &self.0 {
            budget.used.fetch_sub(*held, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_until_they_are_dropped() {
        let (budget, mut one, mut other) =
            (Budget::new(100_000), Share::default(), Share::default());
        assert!(one.grow_to(&budget, 30_000) && one.grow_to(&budget, 60_000));
        assert!(!other.grow_to(&budget, 50_000));
        drop(other);
        assert_eq!(budget.used(), 60_000);
    }
}
