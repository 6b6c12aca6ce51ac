//! A connection's rails, each behind its own lock. The table only grows, so it needs none.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

use super::duty::Duty;
use crate::rail::Rail;
use crate::session::RailIndex;

/// Slots come in blocks of this many, then twice as many, and so on.
const FIRST_BLOCK: usize = 2;

pub type RailGuard<'a> = MutexGuard<'a, Option<Box<Rail>>>;

#[derive(Default)]
#[repr(align(64))]
pub struct Slot {
    rail: Mutex<Option<Box<Rail>>>,
    /// Threads that wait for the lock. Pollers keep off it meanwhile.
    contenders: AtomicU32,
    is_polled: AtomicBool,
    pub duty: Duty,
    /// The nanoseconds that moving its bulk has taken, since they were last weighed.
    pub busy: AtomicU64,
}

impl Slot {
    #[inline]
    pub fn lock(&self) -> RailGuard<'_> {
        self.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let rail = self.rail.lock().unwrap_or_else(after_panic);
            self.contenders.fetch_sub(1, Relaxed);
            rail
        })
    }

    #[inline]
    pub fn try_lock(&self) -> Option<RailGuard<'_>> {
        match self.rail.try_lock() {
            Ok(rail) => Some(rail),
            Err(TryLockError::Poisoned(poisoned)) => Some(after_panic(poisoned)),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// As [`Self::try_lock`], but it also gives way to a thread that waits.
    #[inline]
    pub fn try_lock_to_poll(&self) -> Option<RailGuard<'_>> {
        if self.contenders.load(Relaxed) > 0 { None } else { self.try_lock() }
    }

    /// Whether each turn polls it, and not only a sweep.
    #[inline]
    pub fn is_polled(&self) -> bool {
        self.is_polled.load(Relaxed)
    }

    #[inline]
    pub fn set_polled(&self, is_polled: bool) {
        self.is_polled.store(is_polled, Relaxed);
    }
}

/// The thread that panicked is about to end the connection. Until then the link is not touched.
#[cold]
fn after_panic(poisoned: PoisonError<RailGuard<'_>>) -> RailGuard<'_> {
    let mut rail = poisoned.into_inner();
    rail.iter_mut().for_each(|rail| rail.has_failed = true);
    rail
}

#[derive(Default)]
pub struct Slots {
    first: [Slot; FIRST_BLOCK],
    /// Enough for the most rails that a session takes.
    later: [OnceLock<Box<[Slot]>>; 9],
    used: AtomicUsize,
}

impl Slots {
    #[inline]
    pub fn get(&self, RailIndex(index): RailIndex) -> &Slot {
        if let Some(slot) = self.first.get(index) {
            return slot;
        }
        let size = 1 << index.ilog2();
        let block = &self.later[(size / FIRST_BLOCK).ilog2() as usize];
        &block.get_or_init(|| (0..size).map(|_| Slot::default()).collect())[index - size]
    }

    /// Call once a slot has been filled.
    pub fn mark_used(&self, index: RailIndex) {
        self.get(index).set_polled(true);
        self.used.fetch_max(index.0 + 1, Release);
    }

    /// Every index that has held a rail.
    #[inline]
    pub fn indices(&self) -> impl Iterator<Item = RailIndex> + use<> {
        (0..self.used.load(Acquire)).map(RailIndex)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_has_a_slot_of_its_own() {
        let slots = Slots::default();
        let places = (0..1024).map(|index| std::ptr::from_ref(slots.get(RailIndex(index))));
        assert_eq!(places.collect::<std::collections::BTreeSet<_>>().len(), 1024);
    }
}
