//! Dropping a link that closes slowly, on a thread that nothing else depends on.
//!
//! The drop is the fence. So it counts as a copy from that rail, and what waits for such a copy
//! waits for it: the fences of both ends, the connection's end, and closing a peer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use super::locked::Locked;
use super::state::{Connection, Core, Dropping, Input, Resume};
use crate::copier::Output;
use crate::rail::Rail;
use crate::runtime::node::Queue;
use crate::wire::control::RailId;

/// Reports the drop of its rail, even if its task is never run.
struct Doomed {
    connection: Arc<Connection>,
    rail: Option<Box<Rail>>,
}

impl Drop for Doomed {
    fn drop(&mut self) {
        let Some(rail) = self.rail.take() else { return };
        let id = rail.id;
        if catch_unwind(AssertUnwindSafe(|| drop(rail))).is_err() {
            tracing::error!("closing a link failed; this is a bug in ferrywire");
        }
        self.connection.undropped.fetch_sub(1, Release);
        self.connection.post(Input::Copied(id, 0, Resume::Dropped, Ok(Output::Value(0))));
    }
}

impl Locked<'_> {
    pub fn close_link(&mut self, rail: Box<Rail>) {
        if !rail.link.closes_slowly() {
            return drop(rail);
        }
        let borrows = rail.link.borrows();
        self.core.dropping.push(Dropping { rail: rail.id, borrows, answer: None });
        self.core.copies += 1;
        self.connection.undropped.fetch_add(1, Relaxed);
        let (node, queue) = (self.connection.node.clone(), Queue::Closing(self.connection.serial));
        let doomed = Doomed { connection: self.connection.clone(), rail: Some(rail) };
        self.defer(move || node.blocking.start(queue, move || drop(doomed)));
    }

    /// Gives the answer that has waited for it.
    pub fn link_dropped(&mut self, rail: RailId) -> Option<(RailId, u64, Resume)> {
        let wakers = std::mem::take(&mut self.core.late_wakers);
        self.wake_later(wakers);
        let place = self.core.dropping.iter().position(|link| link.rail == rail)?;
        self.core.dropping.remove(place).answer
    }
}

impl Core {
    /// Asks for a wake-up when outcomes may be shown again. False if they may now.
    pub fn wake_after_drops(&mut self, waker: &Waker) -> bool {
        let waits = self.withholds_outcomes();
        if waits && !self.late_wakers.iter().any(|known| known.will_wake(waker)) {
            self.late_wakers.push(waker.clone());
        }
        waits
    }
}

impl Connection {
    /// Whether every link that has left its rail is gone.
    pub fn has_dropped_its_links(&self) -> bool {
        self.undropped.load(Acquire) == 0
    }
}
