//! Queue locks (Mellor-Crummey and Scott) in one symmetric 64-bit word: first come, first served,
//! and every waiter watches its own memory.
//!
//! The first half, on one home rank, names the queue's last rank. The second half is each rank's
//! own entry. Both hold a rank plus one, or 0 for nobody.

use ferrywire::{Atomic, AtomicOp, Result};

use super::{Pe, invalid};

/// A thread of this rank holds the lock or is in the queue.
const CLAIMED: u64 = 1 << 31;
const GRANTED: u64 = 1 << 30;
const NEXT: u64 = GRANTED - 1;

struct Lock<'a> {
    pe: &'a Pe,
    tail: *mut u8,
    home: usize,
    entry: *mut u8,
    me: u64,
}

impl<'a> Lock<'a> {
    fn at(pe: &'a Pe, word: *mut u8) -> Result<Self> {
        let home = pe.location(word, 8)?.offset / 8 % pe.size();
        pe.word(word, Atomic::u32(AtomicOp::Load), pe.rank())?;
        Ok(Self { pe, tail: word, home, entry: word.wrapping_add(4), me: pe.rank() as u64 + 1 })
    }

    #[inline]
    fn claim(&self) -> Result<bool> {
        Ok(self.on_entry(AtomicOp::CompareSwap { expected: 0, new: CLAIMED })? == 0)
    }

    #[inline(always)]
    fn on_entry(&self, op: AtomicOp) -> Result<u64> {
        // SAFETY: `at` has checked that the word is symmetric and aligned.
        unsafe { self.pe.apply(self.entry, Atomic::u32(op)) }
    }

    fn on_tail(&self, op: AtomicOp) -> Result<u64> {
        // SAFETY: the word is symmetric.
        unsafe { self.pe.fetch_atomic(self.tail, Atomic::u32(op), self.home) }
    }

    fn mark(&self, rank_plus_one: u64, bits: u64) -> Result<()> {
        let op = Atomic::u32(AtomicOp::Or(bits));
        // SAFETY: the word is symmetric.
        unsafe { self.pe.fetch_atomic(self.entry, op, rank_plus_one as usize - 1).map(drop) }
    }

    /// `setter` is the rank that has to set them, if that is known.
    fn await_bits(&self, mask: u64, setter: Option<usize>) -> Result<u64> {
        self.pe.await_bits(setter, self.entry, Atomic::u32(AtomicOp::Load), mask)
    }
}

impl Pe {
    pub fn set_lock(&self, word: *mut u8) -> Result<()> {
        let lock = Lock::at(self, word)?;
        if !lock.claim()? {
            self.wait_for(|| lock.claim().map(|claimed| claimed.then_some(())).transpose())??;
        }
        let previous = lock.on_tail(AtomicOp::Swap(lock.me))?;
        if previous != 0 {
            lock.mark(previous, lock.me)?;
            lock.await_bits(GRANTED, Some(previous as usize - 1))?;
        }
        Ok(())
    }

    /// Whether the lock was free, and is now held.
    pub fn try_lock(&self, word: *mut u8) -> Result<bool> {
        let lock = Lock::at(self, word)?;
        if lock.claim()? {
            if lock.on_tail(AtomicOp::CompareSwap { expected: 0, new: lock.me })? == 0 {
                return Ok(true);
            }
            lock.on_entry(AtomicOp::Swap(0))?;
        }
        self.idle();
        Ok(false)
    }

    /// The caller completes its puts first.
    pub fn clear_lock(&self, word: *mut u8) -> Result<()> {
        let lock = Lock::at(self, word)?;
        let entry = lock.on_entry(AtomicOp::Load)?;
        if entry & CLAIMED == 0 {
            return Err(invalid(format!("this rank does not hold the lock at {word:p}")));
        }
        let release = AtomicOp::CompareSwap { expected: lock.me, new: 0 };
        let is_last = entry & NEXT == 0 && lock.on_tail(release)? == lock.me;
        let next = if is_last { 0 } else { lock.await_bits(NEXT, None)? };
        lock.on_entry(AtomicOp::Swap(0))?;
        if is_last { Ok(()) } else { lock.mark(next, GRANTED) }
    }
}
