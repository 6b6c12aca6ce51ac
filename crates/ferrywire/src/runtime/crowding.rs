//! Whether the workers must share their cores, so that a caller's poll should do their work.
//!
//! Bulk between two processes moves only while both ends run. Workers that each get half a core
//! seldom run at the same time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How long a worker's report holds. One whose work a caller does has no cause to repeat it.
const REPORT_HOLDS: Duration = Duration::from_millis(100);
/// A program that polls many transfers in a row helps once.
const BETWEEN_HELPS: Duration = Duration::from_micros(100);

/// Its times are nanoseconds of the engine's clock. Lost updates do no harm.
#[derive(Default)]
pub(crate) struct Crowding {
    crowded_until: AtomicU64,
    next_help: AtomicU64,
}

impl Crowding {
    /// A worker has lost its core to an unrelated thread.
    pub fn report(&self, now: Duration) {
        self.crowded_until.store((now + REPORT_HOLDS).as_nanos() as u64, Relaxed);
    }

    pub fn wants_help(&self, now: Duration) -> bool {
        let period = self.next_help.load(Relaxed)..self.crowded_until.load(Relaxed);
        period.contains(&(now.as_nanos() as u64))
    }

    pub fn helped(&self, until: Duration) {
        self.next_help.store((until + BETWEEN_HELPS).as_nanos() as u64, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn help_is_wanted_for_a_while_after_a_report_and_not_twice_in_a_row() {
        let (crowding, at) = (Crowding::default(), Duration::from_micros);
        assert!(!crowding.wants_help(at(0)));
        crowding.report(at(1000));
        assert!(crowding.wants_help(at(1000)));
        crowding.helped(at(2000));
        let wanted = [2010, 2200, 100_000, 102_000].map(|now| crowding.wants_help(at(now)));
        assert_eq!(wanted, [false, true, true, false]);
    }
}
