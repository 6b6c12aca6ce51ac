//! Requests at fixed addresses. Their communicator owns them, so closing it frees unfinished ones.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::failure::{Failure, Result};
use crate::lock;
use crate::opaque::Opaque;

const FIRST_SIZE: usize = 8;

pub struct Slot<T> {
    /// Its place in the pool.
    pub index: usize,
    busy: AtomicBool,
    state: Mutex<T>,
}

impl<T> Slot<T> {
    /// Fills a vacant slot, which is busy until [`Self::poll`] finds it done.
    #[inline]
    pub fn occupy(&self) -> MutexGuard<'_, T> {
        self.busy.store(true, Ordering::Relaxed);
        lock(&self.state)
    }

    /// Whether `is_done` says so; if it does, the slot is vacant again.
    #[inline]
    pub fn poll(&self, is_done: impl FnOnce(&mut T) -> Result<bool>) -> Result<bool> {
        let mut state = lock(&self.state);
        if !self.busy.load(Ordering::Relaxed) {
            return Err(Failure::misuse("the request was already reported as done"));
        }
        let done = is_done(&mut state)?;
        self.busy.store(!done, Ordering::Relaxed);
        Ok(done)
    }
}

pub struct Pool<T> {
    /// Not boxes, which would claim to be the only pointer while the host holds another.
    slots: Vec<Arc<Opaque<Slot<T>>>>,
    /// Requests mostly end in order, so the search starts after the newest.
    next: usize,
    limit: usize,
}

impl<T: Default + Send + 'static> Pool<T> {
    pub fn new(limit: usize) -> Self {
        Self { slots: Vec::new(), next: 0, limit }
    }

    /// A slot that is not busy, or none at the limit.
    #[inline]
    pub fn vacant(&mut self) -> Option<&Opaque<Slot<T>>> {
        let is_vacant = |&index: &usize| !self.slots[index].busy.load(Ordering::Relaxed);
        let index = (self.next..self.slots.len()).chain(0..self.next).find(is_vacant);
        let index = index.or_else(|| self.grow())?;
        self.next = index + 1;
        Some(&self.slots[index])
    }

    /// Doubles the pool, and returns the first new index.
    #[cold]
    fn grow(&mut self) -> Option<usize> {
        let old = self.slots.len();
        let slot = |index| Slot { index, busy: AtomicBool::new(false), state: Mutex::default() };
        let added = old..(old * 2).max(FIRST_SIZE).min(self.limit);
        self.slots.extend(added.map(|index| Arc::new(Opaque::new(slot(index)))));
        (old < self.limit).then_some(old)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_slot_is_given_exactly_when_fewer_than_the_limit_are_busy(
            limit in 1..40usize,
            steps in prop::collection::vec(prop::option::weighted(0.3, any::<usize>()), 0..200),
        ) {
            let mut pool = Pool::<()>::new(limit);
            let mut busy = Vec::new();
            for step in steps {
                if let Some(pick) = step.filter(|_| !busy.is_empty()) {
                    let index: usize = busy.swap_remove(pick % busy.len());
                    prop_assert!(pool.slots[index].poll(|_| Ok(true)).unwrap());
                    prop_assert!(pool.slots[index].poll(|_| Ok(true)).is_err());
                } else if let Some(slot) = pool.vacant() {
                    prop_assert!(slot.index < limit && !busy.contains(&slot.index));
                    drop(slot.occupy());
                    busy.push(slot.index);
                } else {
                    prop_assert_eq!(busy.len(), limit);
                }
            }
        }
    }
}
