//! The word by which threads agree on who looks after a connection.
//!
//! Exactly one worker holds a hot connection, or is about to be sent it. Whoever makes a cold one
//! hot must send it. So nothing that is asked of a connection, or left in a rail, goes unseen.

use super::atomic::AtomicU32;
use super::atomic::Ordering::{AcqRel, Relaxed};

const HOT: u32 = 1;

/// What the next turn is to do beside polling. They combine with `|`.
pub mod pending {
    /// The session has something to send or to settle.
    pub const SESSION: u32 = 1 << 1;
    /// Another thread has left an input.
    pub const INPUTS: u32 = 1 << 2;
    pub const SWEEP: u32 = 1 << 3;
    pub const TICK: u32 = 1 << 4;
    /// Mapped copies have steps left.
    pub const COPIES: u32 = 1 << 5;
}

pub struct Handover(AtomicU32);

impl Handover {
    pub fn cold() -> Self {
        Self(AtomicU32::new(0))
    }

    #[inline]
    pub fn is_hot(&self) -> bool {
        self.0.load(Relaxed) & HOT != 0
    }

    #[inline]
    pub fn has(&self, flags: u32) -> bool {
        self.0.load(Relaxed) & flags != 0
    }

    /// Asks for work. True if that has made the connection hot.
    #[inline]
    #[must_use]
    pub fn request(&self, flags: u32) -> bool {
        self.0.fetch_or(flags | HOT, AcqRel) & HOT == 0
    }

    /// Call after changing a rail under its lock. True if this has made the connection hot.
    ///
    /// That lock orders it with [`Self::cool`]: either the worker saw the change, or this sees
    /// that the connection is cold.
    #[inline]
    #[must_use]
    pub fn heat(&self) -> bool {
        !self.is_hot() && self.request(0)
    }

    /// Takes those of `flags` that have been asked for.
    #[inline]
    pub fn take(&self, flags: u32) -> u32 {
        if self.has(flags) { self.0.fetch_and(!flags, AcqRel) & flags } else { 0 }
    }

    /// For the worker that holds it. `arm` locks each rail, arms it, and says whether all are idle.
    /// True if the worker is rid of the connection.
    pub fn cool(&self, arm: impl FnOnce() -> bool) -> bool {
        let has_pending = self.0.compare_exchange(HOT, 0, AcqRel, Relaxed).is_err();
        // If another thread has made it hot meanwhile, it is in the mail.
        !has_pending && (arm() || !self.request(pending::SWEEP))
    }
}
