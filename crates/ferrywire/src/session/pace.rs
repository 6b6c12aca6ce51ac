//! How fast a rail has been, for sharing work between rails.

use std::time::Duration;

const ASSUMED_MEGABITS: u64 = 10_000;
/// The link's nominal speed counts for this many bytes of measurement.
const PRIOR_BYTES: f64 = (64 << 10) as f64;
/// Older measurements fade once there are this many bytes of them.
const MEMORY_BYTES: f64 = (16 << 20) as f64;

pub struct Pace {
    bytes: f64,
    seconds: f64,
    last_finish: Duration,
    was_measured: bool,
}

impl Pace {
    pub fn new(megabits: u64) -> Self {
        let megabits = if megabits == 0 { ASSUMED_MEGABITS } else { megabits };
        let seconds = PRIOR_BYTES / (megabits as f64 * 125_000.0);
        Self { bytes: PRIOR_BYTES, seconds, last_finish: Duration::ZERO, was_measured: false }
    }

    /// The seconds that so many bytes would take.
    #[inline]
    pub fn time_for(&self, bytes: u64) -> f64 {
        bytes as f64 * self.seconds / self.bytes
    }

    /// Takes in a finished chunk. Time that it spent behind the one before does not count.
    pub fn record(&mut self, bytes: u64, started: Duration, now: Duration) {
        self.bytes += bytes as f64;
        self.seconds += now.saturating_sub(started.max(self.last_finish)).as_secs_f64();
        self.last_finish = now;
        self.was_measured = true;
        if self.bytes > MEMORY_BYTES {
            self.bytes /= 2.0;
            self.seconds /= 2.0;
        }
    }

    /// Called on each tick with the best rail's time for a byte. A rail that was once slow gets no
    /// work and so no new measurement; its estimate recovers until it is tried again.
    pub fn decay(&mut self, best: f64) {
        if !std::mem::take(&mut self.was_measured) {
            let per_byte = (self.time_for(1) * 0.9).max(best);
            self.bytes = (self.bytes * 0.9).max(PRIOR_BYTES);
            self.seconds = per_byte * self.bytes;
        }
    }
}
