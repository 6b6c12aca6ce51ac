//! The word through which an owner stops those who copy into its memory.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::atomic::AtomicU32;

const CLOSED: u32 = 1 << 31;

/// A closed bit and a count of the copiers inside. Once closed and empty, it stays so.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Gate(AtomicU32);

/// Keeps a [`Gate`] from being empty.
#[must_use]
pub struct Entered<'a>(&'a Gate);

impl Gate {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// `None` once it is closed.
    #[inline]
    pub fn enter(&self) -> Option<Entered<'_>> {
        let mut state = 0;
        while let Err(found) = self.0.compare_exchange_weak(state, state + 1, Acquire, Relaxed) {
            if found & CLOSED != 0 {
                return None;
            }
            state = found;
        }
        Some(Entered(self))
    }

    pub fn close(&self) {
        self.0.fetch_or(CLOSED, AcqRel);
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.0.load(Acquire) & CLOSED != 0
    }

    /// Whether nobody is inside. What those who left have written is then visible.
    pub fn is_empty(&self) -> bool {
        self.0.load(Acquire) & !CLOSED == 0
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}
