//! Waking from a pause. What queued up meanwhile may be from a peer that has since closed the
//! connection or given it up, and has told its caller that those writes failed.
//!
//! So nothing is read until a socket shows which it is. A hang-up may be stuck behind unsent data
//! or lost in a cut, so each socket is probed: an open one acknowledges, and a closed one resets.

use std::time::Duration;

use ferrywire_transport::Standing;

use super::timing::Timing;
use crate::wire::control::RailId;

/// How each socket stands, by rail.
pub type Standings = Vec<(RailId, Standing)>;

#[derive(Default)]
pub enum Pause {
    #[default]
    None,
    Holding(Hold),
    /// The peer left during a pause. Its answers and messages still count, and its requests do not.
    Abandoned,
}

pub struct Hold {
    since: Duration,
    /// The pause was so long that the peer will have given up, unless it was stopped too.
    outlasted_peer: bool,
    before: Standings,
}

impl Pause {
    #[inline]
    pub fn is_holding(&self) -> bool {
        matches!(self, Self::Holding(_))
    }

    #[inline]
    pub fn is_abandoned(&self) -> bool {
        matches!(self, Self::Abandoned)
    }

    /// This process was stopped for `length`, and runs again.
    pub fn hold(&mut self, now: Duration, length: Duration, timing: Timing, before: Standings) {
        if !self.is_abandoned() {
            let outlasted_peer = length >= timing.peer_timeout;
            *self = Self::Holding(Hold { since: now, outlasted_peer, before });
        }
    }

    /// The peer has shown that it is there.
    pub fn release(&mut self) {
        if self.is_holding() {
            *self = Self::None;
        }
    }

    /// Ends the hold, if the sockets have shown whether the peer is still there.
    pub fn review(
        &mut self,
        now: Duration,
        timing: Timing,
        sockets: &Standings,
        needs_sockets: bool,
    ) {
        let Self::Holding(hold) = self else { return };
        let is_open = |socket: &(RailId, Standing)| match socket.1 {
            Standing::HungUp => false,
            Standing::Acknowledged(_) => !hold.before.contains(socket),
            Standing::Open => true,
        };
        let hung_up = sockets.iter().filter(|socket| socket.1 == Standing::HungUp).count();
        // The sockets' network may be cut while the one that carries the data works.
        let can_do_without = !needs_sockets
            && hung_up == 0
            && !hold.outlasted_peer
            && now >= hold.since + timing.patience() / 4;
        if sockets.is_empty() || sockets.iter().any(is_open) || can_do_without {
            *self = Self::None;
        } else if hung_up == sockets.len() {
            *self = Self::Abandoned;
        }
    }
}
