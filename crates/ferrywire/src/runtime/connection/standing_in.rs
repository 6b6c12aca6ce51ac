//! A caller that moves bulk in the place of a worker that has no core.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::drive::Effort;
use super::state::Connection;

/// How long it waits for more bulk.
const PATIENCE: Duration = Duration::from_micros(20);
/// A ring holds so little that it is worth waiting for the peer's next poll.
const RING_PATIENCE: Duration = Duration::from_micros(250);

impl Connection {
    /// Moves bulk until `deadline` at the latest. True if there was any.
    pub fn stand_in(self: &Arc<Self>, deadline: Instant) -> bool {
        let found = self.turn(true);
        if !(found.is_mid_frame || found.is_contended || self.has_cpu_copies()) {
            return false;
        }
        let patience = if self.transport.get() == Some(&"shm") { RING_PATIENCE } else { PATIENCE };
        let mut worked_at = Instant::now();
        loop {
            let worked = self.progress(Effort::Waiting);
            let now = Instant::now();
            if worked {
                worked_at = now;
            }
            if now >= deadline.min(worked_at + patience) {
                return true;
            }
            let is_taken = |index| self.slots.get(index).try_lock().is_none();
            if !worked && self.slots.indices().any(is_taken) {
                // The worker that has the rail may be waiting for this core.
                std::thread::yield_now();
            }
        }
    }
}
