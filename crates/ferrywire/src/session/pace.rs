//! How fast a rail has been, for sharing work between rails and for sizing windows.

use std::time::Duration;

const ASSUMED_MEGABITS: u64 = 10_000;
/// The link's nominal speed counts for this many bytes of measurement.
const PRIOR_BYTES: f64 = (64 << 10) as f64;
/// Older measurements fade once there are this many bytes of them.
const MEMORY_BYTES: f64 = (16 << 20) as f64;
/// A window covers two round trips, and this long a pause of either host's thread.
const SLACK: Duration = Duration::from_millis(2);

pub struct Pace {
    bytes: f64,
    seconds: f64,
    last_finish: Duration,
    was_measured: bool,
    /// The shortest time that a chunk has taken, since one last had the rail to itself.
    pub round_trip: Option<Duration>,
    /// How much has to be in flight to keep it busy, or 0 if that is not known. While the window
    /// is what limits the rail, this is twice the window.
    pub window: u64,
}

impl Pace {
    pub fn new(megabits: u64) -> Self {
        let megabits = if megabits == 0 { ASSUMED_MEGABITS } else { megabits };
        Self::assuming(1.0 / (megabits as f64 * 125_000.0))
    }

    fn assuming(seconds_per_byte: f64) -> Self {
        Self {
            bytes: PRIOR_BYTES,
            seconds: PRIOR_BYTES * seconds_per_byte,
            last_finish: Duration::ZERO,
            was_measured: false,
            round_trip: None,
            window: 0,
        }
    }

    /// What to assume of another rail on the same path.
    pub fn guess(&self) -> Self {
        Self {
            round_trip: self.round_trip,
            window: self.window,
            ..Self::assuming(self.time_for(1))
        }
    }

    /// The seconds that so many bytes would take.
    #[inline]
    pub fn time_for(&self, bytes: u64) -> f64 {
        bytes as f64 * self.seconds / self.bytes
    }

    /// Takes in a finished chunk. Time that it spent behind the one before does not count.
    pub fn record(&mut self, bytes: u64, started: Duration, now: Duration) {
        let taken = now.saturating_sub(started);
        let known = self.round_trip.filter(|_| started < self.last_finish);
        let round_trip = *self.round_trip.insert(known.map_or(taken, |known| known.min(taken)));
        self.bytes += bytes as f64;
        self.seconds += now.saturating_sub(started.max(self.last_finish)).as_secs_f64();
        self.last_finish = now;
        self.was_measured = true;
        self.window = ((2 * round_trip + SLACK).as_secs_f64() / self.time_for(1)) as u64;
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
