//! One rail's signs of life.

use std::time::Duration;

use crate::wire::frame::HEADER;

/// What a rail has done since the last tick.
#[derive(Clone, Copy, Default)]
pub struct RailReport {
    pub received: usize,
    pub has_moved_bulk: bool,
    /// Where its outgoing stream ends, and whether some of that waits for room.
    pub stream_end: u64,
    pub has_unsent: bool,
    /// Its frames wait for a copy, and this end may not be reading it.
    pub is_suspended: bool,
}

#[derive(Default)]
pub struct Liveness {
    pub report: RailReport,
    /// Since the last tick, the peer's engine has answered a request or sent a receipt.
    pub has_replied: bool,
    /// Since the last tick, a post has completed.
    pub has_completed: bool,
    pub unheard: Duration,
    pub since_reply: Duration,
    /// For how long it has owed an answer without progress.
    pub stalled: Duration,
    /// For how much of that the peer was answering on another rail.
    pub outrun: Duration,
    pub was_waiting: bool,
    /// The bytes that have come since this end last said anything, and for how long.
    unreceipted: usize,
    unreceipted_for: Duration,
    /// Where the outgoing stream ended at the last tick.
    said: u64,
}

impl Liveness {
    /// Silence says nothing of the peer while this end is not listening.
    pub fn is_heard(&self) -> bool {
        self.report.received > 0 || self.report.is_suspended
    }

    pub fn advance(&mut self, elapsed: Duration, is_waiting: bool) {
        let after =
            |since: Duration, sign: bool| if sign { Duration::ZERO } else { since + elapsed };
        let has_replied = std::mem::take(&mut self.has_replied);
        let has_moved = std::mem::take(&mut self.has_completed) || self.report.has_moved_bulk;
        let has_progressed = self.is_heard() || has_replied || has_moved;
        self.unheard = after(self.unheard, has_progressed);
        self.since_reply = after(self.since_reply, has_replied);
        self.stalled = after(self.stalled, has_progressed || !is_waiting || !self.was_waiting);
        self.was_waiting = is_waiting;
    }

    /// A sender whose bytes drain slowly, or wait for a copy, hears no answer for a long time. An
    /// acknowledgement of nothing tells it that this end is alive. True if one is to be sent now.
    pub fn take_receipt(&mut self, elapsed: Duration, every: Duration) -> bool {
        let RailReport { received, stream_end, has_unsent, is_suspended, .. } = self.report;
        let has_spoken = std::mem::replace(&mut self.said, stream_end) != stream_end;
        self.unreceipted = if has_spoken { 0 } else { self.unreceipted + received };
        // A lone header gets none, or receipts would answer each other for ever.
        let is_owed = (is_suspended || ![0, HEADER].contains(&self.unreceipted)) && !has_unsent;
        self.unreceipted_for =
            if is_owed { self.unreceipted_for + elapsed } else { Duration::ZERO };
        if !is_owed || self.unreceipted_for < every {
            return false;
        }
        self.said += HEADER as u64;
        self.unreceipted = 0;
        self.unreceipted_for = Duration::ZERO;
        true
    }
}
