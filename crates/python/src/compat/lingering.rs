//! Whether the call that posts a small request stays for its answer.
//!
//! A server polls once a step, so an answer that comes just after the call costs it a whole step.

use std::time::{Duration, Instant};

/// How long a call stays at most. It covers waking the peer's thread.
pub const LINGER: Duration = Duration::from_micros(200);
/// A post that comes sooner after the last is part of a burst.
const PAUSE: Duration = Duration::from_micros(100);
/// Larger requests seldom end within that time.
const SMALL: u64 = 64 << 10;
/// After this many late answers in a row, only one call in [`RETRY_EVERY`] stays.
const PATIENCE: u32 = 4;
const RETRY_EVERY: u32 = 32;

/// What one link's posts have shown.
#[derive(Default)]
pub struct Lingering {
    last_post: Option<Instant>,
    /// The small, lone requests since the last prompt answer.
    unanswered: u32,
}

impl Lingering {
    /// Call for each post. Those of a burst do not stay, as they would wait for each other.
    pub fn should_stay(&mut self, posted: Instant, bytes: u64) -> bool {
        let is_lone = self.last_post.replace(posted).is_none_or(|last| posted - last >= PAUSE);
        if !is_lone || bytes > SMALL {
            return false;
        }
        self.unanswered = self.unanswered.wrapping_add(1);
        self.unanswered <= PATIENCE || self.unanswered.is_multiple_of(RETRY_EVERY)
    }

    /// Call after staying. That time is no pause of the caller's.
    pub fn stayed(&mut self, until: Instant, was_answered: bool) {
        self.last_post = Some(until);
        if was_answered {
            self.unanswered = 0;
        }
    }
}
