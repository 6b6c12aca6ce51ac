//! Transfers that are still running when something closes: waiting for them, or saying so.

use std::sync::Arc;
use std::time::Duration;

use super::operation::Operation;
use super::operations::RegionId;
use super::{Connection, OperationId};

/// Tells transfers that move, however slowly, from those that wait for the other program.
#[derive(Default)]
pub struct Stall {
    /// How many had ended at the last tick.
    ended: u64,
    lasted: Duration,
}

impl Connection {
    pub(super) fn watch_for_stall(&mut self, elapsed: Duration) {
        let is_stalled = self.operations.running() > 0 && !self.is_moving();
        let lasted = if is_stalled { self.stall.lasted + elapsed } else { Duration::ZERO };
        self.stall = Stall { ended: self.operations.ended(), lasted };
    }

    fn is_moving(&self) -> bool {
        self.operations.ended() != self.stall.ended
            || !self.schedule.is_idle()
            || self.ordered.awaits_answer()
            || self.rails.iter().any(|rail| rail.chunks().next().is_some())
            || self.driver.upgrade().is_some_and(|driver| driver.has_copies())
    }

    /// Whether this side's transfers, or those that use one region, are worth waiting for. They
    /// are not once they have all waited `timeout` for a reader or a receive.
    pub fn is_draining(&mut self, region: Option<u64>) -> bool {
        let has_stalled = self.stall.lasted >= self.node.config.timeout && !self.is_moving();
        if self.operations.running() == 0 || has_stalled {
            return false;
        }
        let Some(region) = region else { return true };
        let users = self.operations.users_of(RegionId::Local(region));
        users.iter().any(|user| self.whole_of(*user).role.is_flushable())
    }

    /// How many of this side's transfers are running.
    pub fn running(&self) -> u64 {
        self.operations.running()
    }

    /// Call before a close ends these operations. Nobody sees the error of one whose handle is gone.
    pub(super) fn warn_of_unobserved(&self, operations: &[OperationId], what: &str) {
        let is_unobserved = |whole: &&Operation| {
            whole.role.is_flushable() && Arc::strong_count(&whole.completion) == 1
        };
        let wholes = operations.iter().map(|&id| self.whole_of(id)).filter(is_unobserved);
        let mut serials: Vec<_> = wholes.map(|whole| whole.serial).collect();
        serials.sort_unstable();
        serials.dedup();
        if !serials.is_empty() && !self.node.is_closed() {
            warn_of_dropped(what, serials.len() as u64, self.peer());
        }
    }

    /// The operation that its caller has a handle on.
    fn whole_of(&self, id: OperationId) -> &Operation {
        let operation = &self.operations[id.index];
        operation.parent.map_or(operation, |parent| &self.operations[parent])
    }
}

pub fn warn_of_dropped(what: &str, count: u64, peer: &str) {
    tracing::warn!(
        "closing {what} cut short {count} running transfer(s) with peer {peer}; wait for \
         transfers before closing"
    );
}
