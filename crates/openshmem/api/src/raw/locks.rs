//! Queue locks (Mellor-Crummey and Scott) in one symmetric 64-bit word: first come, first served,
//! and every waiter watches its own memory.
//!
//! The first half, on one home rank, names the queue's last rank. The second half is each rank's
//! own entry. Both hold a rank plus one, or 0 for nobody.

use std::sync::atomic::{AtomicU32, Ordering};

use ferrywire::{Atomic, AtomicOp, Result};

use super::{Pe, invalid};

/// A thread of this rank holds the lock or is in the queue.
const CLAIMED: u32 = 1 << 31;
const GRANTED: u32 = 1 << 30;
const NEXT: u32 = GRANTED - 1;

struct Lock<'a> {
    pe: &'a Pe,
    tail: *mut u8,
    home: usize,
    entry: &'a AtomicU32,
    me: u64,
}

impl<'a> Lock<'a> {
    fn at(pe: &'a Pe, word: *mut u8) -> Result<Self> {
        let home = pe.location(word, 8)?.offset / 8 % pe.size();
        pe.word(word, Atomic::u32(AtomicOp::Load), pe.rank())?;
        // SAFETY: the word is aligned, and symmetric memory lives as long as `pe`.
        let entry = unsafe { AtomicU32::from_ptr(word.add(4).cast()) };
        Ok(Self { pe, tail: word, home, entry, me: pe.rank() as u64 + 1 })
    }

    fn claim(&self) -> bool {
        self.entry.compare_exchange(0, CLAIMED, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    fn on_tail(&self, op: AtomicOp) -> Result<u64> {
        // SAFETY: the word is symmetric.
        unsafe { self.pe.fetch_atomic(self.tail, Atomic::u32(op), self.home) }
    }

    fn mark(&self, rank_plus_one: u64, bits: u64) -> Result<()> {
        let entry = self.entry.as_ptr().cast();
        let op = Atomic::u32(AtomicOp::Or(bits));
        // SAFETY: the word is symmetric.
        unsafe { self.pe.fetch_atomic(entry, op, rank_plus_one as usize - 1).map(drop) }
    }

    /// `setter` is the rank that has to set them, if that is known.
    fn await_bits(&self, mask: u32, setter: Option<usize>) -> Result<u32> {
        let look = || Some(self.entry.load(Ordering::Acquire) & mask).filter(|&set| set != 0);
        self.pe.wait_on(setter, look)
    }
}

impl Pe {
    pub fn set_lock(&self, word: *mut u8) -> Result<()> {
        let lock = Lock::at(self, word)?;
        self.wait_for(|| lock.claim().then_some(()))?;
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
        if lock.claim() {
            if lock.on_tail(AtomicOp::CompareSwap { expected: 0, new: lock.me })? == 0 {
                return Ok(true);
            }
            lock.entry.store(0, Ordering::Release);
        }
        self.idle();
        Ok(false)
    }

    /// The caller completes its puts first.
    pub fn clear_lock(&self, word: *mut u8) -> Result<()> {
        let lock = Lock::at(self, word)?;
        let entry = lock.entry.load(Ordering::Acquire);
        if entry & CLAIMED == 0 {
            return Err(invalid(format!("this rank does not hold the lock at {word:p}")));
        }
        let release = AtomicOp::CompareSwap { expected: lock.me, new: 0 };
        let is_last = entry & NEXT == 0 && lock.on_tail(release)? == lock.me;
        let next = if is_last { 0 } else { lock.await_bits(NEXT, None)? };
        lock.entry.store(0, Ordering::SeqCst);
        if is_last { Ok(()) } else { lock.mark(next.into(), GRANTED.into()) }
    }
}
