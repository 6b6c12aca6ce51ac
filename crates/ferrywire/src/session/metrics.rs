//! What a session tells of itself: its counters, its latencies and the age of what still runs.

use std::time::Duration;

use super::ids::{OperationIndex, RailIndex};
use super::rails::RailState;
use super::state::Session;
use crate::stats::{Counters, PeerStats};

impl Session {
    /// Whether a transfer or request that is being timed has begun or ended.
    #[inline]
    pub fn wants_stamp(&self) -> bool {
        self.operations.watch.wants_stamp() | self.rails.wants_stamp()
    }

    /// Tells it when that was.
    pub fn handle_stamp(&mut self, now: Duration) {
        self.operations.stamp(now);
        self.rails.stamp(now);
    }

    pub fn counters(&self) -> Counters {
        self.operations.counters
    }

    pub fn stats(&self, now: Duration) -> PeerStats {
        let transfers = self.operations.table.transfers();
        PeerStats {
            address: self.peer.clone(),
            transport: self.rails.active,
            counters: self.counters(),
            latency: self.operations.watch.latency,
            oldest: transfers.map(|transfer| transfer.start.age(now)).max().unwrap_or_default(),
            rails: self.rails.stats(|index, rail| self.oldest_on(index, rail, now)),
        }
    }

    fn oldest_on(&self, index: RailIndex, rail: &RailState, now: Duration) -> Duration {
        let frames = self.ordered.operations_on(index);
        let operations = rail.chunks().map(|chunk| chunk.operation).chain(frames);
        let age = |operation: OperationIndex| Some(self.operations.start_of(operation)?.age(now));
        operations.filter_map(age).max().unwrap_or_default()
    }
}
