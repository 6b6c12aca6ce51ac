//! Atomics. A CPU does them all, here on mapped memory or in the owner's engine, so they are
//! atomic against each other whatever the transport.

use std::cell::Cell;

use ferrywire::{Atomic, Result};

use super::route::Target;
use super::{Context, Pe, invalid};

/// Where an atomic that did not block leaves the old value.
pub(super) struct Fetched {
    address: usize,
    width: usize,
}

impl Fetched {
    pub fn store(self, pe: &Pe, value: u64) -> Result<()> {
        let narrow = value as u32;
        let from =
            if self.width == 4 { (&raw const narrow).cast() } else { (&raw const value).cast() };
        // SAFETY: whoever made this vouched for the address until the context's next `quiet`.
        unsafe { pe.copy(from, self.address as *mut u8, self.width) }
    }
}

impl Pe {
    /// The quick case of `fetch_atomic`. `None`, with nothing done, if it does not apply.
    #[inline(always)]
    pub unsafe fn try_atomic(&self, word: *mut u8, op: Atomic, rank: usize) -> Option<u64> {
        let usual = (word as usize).is_multiple_of(usize::from(op.width())) && !self.crowded;
        let word = self.mapped(word, usize::from(op.width()), rank).filter(|_| usual)?;
        // SAFETY: the word is mapped and aligned.
        Some(unsafe { op.apply(word) })
    }

    /// Returns the old value.
    pub unsafe fn fetch_atomic(&self, word: *mut u8, op: Atomic, rank: usize) -> Result<u64> {
        match self.word(word, op, rank)? {
            Target::Remote(at) => self.finish(rank, at.peer.atomic(at.region, at.offset, op)),
            Target::Mapped(word) => {
                // SAFETY: the word is mapped and aligned.
                let old = unsafe { self.apply(word, op)? };
                self.yield_if_polling(word, old);
                Ok(old)
            }
        }
    }

    /// Complete after the context's next `quiet`.
    #[inline]
    pub unsafe fn atomic(
        &self,
        context: &Context,
        word: *mut u8,
        op: Atomic,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: nothing is fetched.
        unsafe { self.start_atomic(context, None, word, op, rank) }
    }

    /// The old value is in `fetch` after the context's next `quiet`.
    pub unsafe fn start_atomic(
        &self,
        context: &Context,
        fetch: Option<*mut u8>,
        word: *mut u8,
        op: Atomic,
        rank: usize,
    ) -> Result<()> {
        let fetched =
            fetch.map(|fetch| Fetched { address: fetch as usize, width: usize::from(op.width()) });
        match self.word(word, op, rank)? {
            Target::Remote(at) => {
                context.track(self, rank, at.peer.atomic(at.region, at.offset, op), fetched)
            }
            Target::Mapped(word) => {
                // SAFETY: the word is mapped and aligned.
                let old = unsafe { self.apply(word, op)? };
                fetched.map_or(Ok(()), |fetched| fetched.store(self, old))
            }
        }
    }

    pub(super) fn word(&self, word: *mut u8, op: Atomic, rank: usize) -> Result<Target<'_>> {
        let width = usize::from(op.width());
        if !(word as usize).is_multiple_of(width) {
            return Err(invalid(format!("address {word:p} is not aligned to {width} bytes")));
        }
        self.target(word, width, rank)
    }

    /// A program that keeps fetching one unchanged word is waiting for a rank that may need this
    /// processor.
    fn yield_if_polling(&self, word: *mut u8, old: u64) {
        thread_local!(static LAST: Cell<(usize, u64)> = const { Cell::new((0, 0)) });
        if self.crowded && LAST.replace((word as usize, old)) == (word as usize, old) {
            self.idle();
        }
    }
}
