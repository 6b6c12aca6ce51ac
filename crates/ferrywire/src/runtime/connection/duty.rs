//! The word by which threads agree on who polls one rail.
//!
//! That is whoever drives the connection, unless the rail has a helper. A helper is inside its rail
//! most of the time, so others ask it to fetch the rail's chunks itself. Whoever takes the rail
//! from it takes that request too, and so none is lost.

use std::num::NonZeroU16;

use super::atomic::AtomicU32;
use super::atomic::Ordering::{AcqRel, Relaxed};

const REQUEST: u32 = 1 << 16;

/// A worker other than the main one, which has the engine's own chores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Helper(NonZeroU16);

impl Helper {
    pub fn new(number: usize) -> Option<Self> {
        NonZeroU16::new(number.try_into().ok()?).map(Self)
    }

    pub fn number(self) -> usize {
        self.0.get().into()
    }

    fn word(self) -> u32 {
        self.0.get().into()
    }
}

pub struct Duty(AtomicU32);

impl Default for Duty {
    fn default() -> Self {
        Self(AtomicU32::new(0))
    }
}

impl Duty {
    #[inline]
    pub fn helper(&self) -> Option<Helper> {
        NonZeroU16::new(self.0.load(Relaxed) as u16).map(Helper)
    }

    /// For the worker that holds the connection, which then tells the new helper. True if the last
    /// one leaves a request.
    #[must_use]
    pub fn assign(&self, helper: Option<Helper>) -> bool {
        self.0.swap(helper.map_or(0, Helper::word), AcqRel) & REQUEST != 0
    }

    /// Leaves the rail to whoever drives the connection, if it is this helper's. True if that
    /// leaves a request.
    #[must_use]
    pub fn resign(&self, helper: Helper) -> bool {
        let free = |word| (word & !REQUEST == helper.word()).then_some(0);
        self.0.fetch_update(AcqRel, Relaxed, free).is_ok_and(|word| word & REQUEST != 0)
    }

    /// Asks the helper to fetch chunks. False if there is none.
    #[inline]
    #[must_use]
    pub fn request(&self) -> bool {
        self.0.fetch_update(AcqRel, Relaxed, |word| (word != 0).then_some(word | REQUEST)).is_ok()
    }

    #[inline]
    pub fn take_request(&self, helper: Helper) -> bool {
        let asked = helper.word() | REQUEST;
        self.0.load(Relaxed) == asked
            && self.0.compare_exchange(asked, helper.word(), AcqRel, Relaxed).is_ok()
    }
}
