//! Choosing how to write the bulk ring.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between cores that do not, each
//! line has to be fetched back from the reader first, and going through memory is three times as
//! fast. Threads move, and a virtual machine hides where they are, so the writer times both.

use std::time::Instant;

use crate::Move;
use ferrywire_sys::copy;

/// A shorter step is too quick to time, and always takes ordinary stores.
const LONG: usize = 16 << 10;

/// Long steps between comparisons.
const PERIOD: u32 = 64;

/// Ordinary stores spare the reader a trip to memory, so they may take this much longer.
const HANDICAP: f32 = 1.6;

#[derive(Default)]
pub struct Stores {
    /// From 0 to 3; the upper half bypasses the cache. One odd comparison changes nothing.
    votes: u8,
    steps: u32,
    /// Seconds a byte of the last timed step with ordinary stores.
    ordinary: f32,
}

impl Stores {
    /// Makes one step's moves, of `len` bytes in all.
    ///
    /// # Safety
    /// Every source is readable and every destination writable.
    #[inline]
    pub unsafe fn copy(&mut self, moves: impl Iterator<Item = Move>, len: usize) {
        let (bypass, timed) = if len < LONG { (false, false) } else { self.plan() };
        let start = timed.then(Instant::now);
        // SAFETY: as the caller vouches.
        unsafe { if bypass { copy::stream(moves) } else { copy::gather(moves) } };
        if let Some(start) = start {
            self.record(bypass, start.elapsed().as_secs_f32() / len as f32);
        }
    }

    /// Whether the next long step bypasses the cache, and whether it is timed.
    fn plan(&mut self) -> (bool, bool) {
        self.steps = (self.steps + 1) % PERIOD;
        match PERIOD - self.steps {
            2 => (false, true),
            1 => (true, true),
            _ => (self.votes >= 2, false),
        }
    }

    fn record(&mut self, bypass: bool, cost: f32) {
        if !bypass {
            self.ordinary = cost;
        } else if self.ordinary > cost * HANDICAP {
            self.votes = (self.votes + 1).min(3);
        } else {
            self.votes = self.votes.saturating_sub(1);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// How many of a period's steps bypass the cache, where doing so costs 1.
    fn period(stores: &mut Stores, ordinary: f32) -> usize {
        let step = |_: &u32| {
            let (bypass, timed) = stores.plan();
            if timed {
                stores.record(bypass, if bypass { 1.0 } else { ordinary });
            }
            bypass
        };
        (0..PERIOD).filter(step).count()
    }

    #[test]
    fn the_choice_follows_a_lasting_change_but_not_one_slow_step() {
        let mut stores = Stores::default();
        let costs = [1.2, 50.0, 1.2, 1.2, 3.0, 3.0, 3.0, 3.0, 1.2, 1.2, 1.2];
        let is_bypassing = costs.map(|cost| u8::from(period(&mut stores, cost) > 32));
        assert_eq!(is_bypassing, [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0]);
    }
}
