//! Atomic operations on 32- and 64-bit words.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

/// What an [`Atomic`] does to its word. Each yields the word's old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Leaves the word as it is. Allowed on a read-only region.
    Load,
    /// Stores the value.
    Swap(u64),
    /// Adds the value, wrapping.
    Add(u64),
    /// Bitwise and.
    And(u64),
    /// Bitwise or.
    Or(u64),
    /// Bitwise exclusive or.
    Xor(u64),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// What the word must hold.
        expected: u64,
        /// What it then becomes.
        new: u64,
    },
}

/// An operation on one aligned word, atomic against every peer and the owner's own CPUs.
///
/// A region with [`nic_atomics`](crate::RawMemory::nic_atomics) takes only some.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub(crate) op: AtomicOp,
    /// In bytes: 4 or 8.
    pub(crate) width: u8,
}

impl Atomic {
    /// `op` on a 64-bit word.
    pub const fn u64(op: AtomicOp) -> Self {
        Self { op, width: 8 }
    }

    /// `op` on a 32-bit word, with the low 32 bits of its operands.
    pub const fn u32(op: AtomicOp) -> Self {
        Self { op, width: 4 }
    }

    /// The word's size in bytes: 4 or 8.
    pub const fn width(self) -> u8 {
        self.width
    }

    pub(crate) fn writes(self) -> bool {
        self.op != AtomicOp::Load
    }

    /// What a NIC adds to a 64-bit word to the same effect, if it can.
    #[inline]
    pub(crate) fn addend(self) -> Option<u64> {
        match (self.width, self.op) {
            (8, AtomicOp::Add(value)) => Some(value),
            (8, AtomicOp::Load) => Some(0),
            _ => None,
        }
    }

    /// Applies it to a word of this process, and gives the old value.
    ///
    /// # Safety
    /// `word` is aligned host memory of this width, and writable if the operation writes.
    #[inline]
    pub unsafe fn apply(self, word: *mut u8) -> u64 {
        macro_rules! apply {
            ($word:expr, $int:ty) => {
                match self.op {
                    // Only a relaxed load is defined on a read-only mapping.
                    AtomicOp::Load => {
                        let value = $word.load(Relaxed);
                        fence(Acquire);
                        value
                    }
                    AtomicOp::Swap(value) => $word.swap(value as $int, SeqCst),
                    AtomicOp::Add(value) => $word.fetch_add(value as $int, SeqCst),
                    AtomicOp::And(value) => $word.fetch_and(value as $int, SeqCst),
                    AtomicOp::Or(value) => $word.fetch_or(value as $int, SeqCst),
                    AtomicOp::Xor(value) => $word.fetch_xor(value as $int, SeqCst),
                    AtomicOp::CompareSwap { expected, new } => $word
                        .compare_exchange(expected as $int, new as $int, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                }
            };
        }
        if self.width == 8 {
            // SAFETY: the caller's contract.
            let word = unsafe { AtomicU64::from_ptr(word.cast()) };
            apply!(word, u64)
        } else {
            // SAFETY: the caller's contract.
            let word = unsafe { AtomicU32::from_ptr(word.cast()) };
            apply!(word, u32).into()
        }
    }
}
