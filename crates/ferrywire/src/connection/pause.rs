//! Waking from a pause. What queued up meanwhile may be from a peer that has since closed the
//! connection or given it up, and has told its caller that those writes failed.
//!
//! So nothing is read until a socket shows which it is. A hang-up may be stuck behind unsent data
//! or lost in a cut, so each socket is probed: an open one acknowledges, and a closed one resets.

use std::time::Duration;

use ferrywire_transport::{self as transport, ErrorKind as LinkError, Standing};
use rustix::time::{ClockId, clock_gettime};

use super::Connection;
use crate::node::Clock;
use crate::providers::TCP;

/// A longer gap between ticks is a pause.
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// No descriptor announces an acknowledgement.
pub const REVIEW_EVERY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Pause {
    /// The next tick comes before this, unless the process is stopped.
    overdue_at: Duration,
    hold: Option<Hold>,
    /// The peer left during a pause. Its answers and messages still count, and its requests do not.
    pub is_abandoned: bool,
}

struct Hold {
    since: Duration,
    /// The pause was so long that the peer will have given up, unless it was stopped too.
    outlasted_peer: bool,
    /// How each socket stood when the pause ended, by rail.
    before: Vec<(u32, Standing)>,
    peer_is_there: bool,
}

impl Pause {
    #[inline]
    pub fn is_holding(&self) -> bool {
        self.hold.is_some()
    }

    pub fn peer_is_there(&mut self) {
        if let Some(hold) = &mut self.hold {
            hold.peer_is_there = true;
        }
    }
}

impl Connection {
    /// The time to a few milliseconds, cheap enough to read for every frame.
    #[inline]
    fn rough_time(&self) -> Duration {
        match &self.node.clock {
            Clock::Real(_) => {
                clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
            }
            simulated => simulated.now(),
        }
    }

    pub(super) fn expect_tick(&mut self) {
        let gap = self.shorter_timeout().clamp(LONGEST_GAP / 2, LONGEST_GAP);
        self.pause.overdue_at = self.rough_time() + gap;
    }

    /// Starts a hold if a tick is overdue. True if there is a hold.
    #[inline]
    pub(super) fn notice_pause(&mut self) -> bool {
        if self.rough_time() > self.pause.overdue_at {
            self.resumed();
        }
        self.pause.is_holding()
    }

    /// This process was stopped, and runs again.
    #[cold]
    pub fn resumed(&mut self) {
        let now = self.rough_time();
        let length = (now + LONGEST_GAP).saturating_sub(self.pause.overdue_at);
        self.expect_tick();
        if self.ended.is_some() || self.pause.is_abandoned {
            return;
        }
        self.pause.hold = Some(Hold {
            since: now,
            outlasted_peer: length >= self.identity.timeout.unwrap_or(self.node.config.timeout),
            before: self.standings(),
            peer_is_there: false,
        });
        for rail in self.rails.iter_mut().filter(|rail| rail.works() && rail.is_socket()) {
            rail.probe();
        }
        self.activity += 1;
    }

    fn standings(&self) -> Vec<(u32, Standing)> {
        let up = self.rails.iter().filter(|rail| rail.is_up);
        up.filter_map(|rail| Some((rail.id, rail.link.standing()?))).collect()
    }

    /// Ends the hold, if the sockets have shown whether the peer is still there.
    #[cold]
    pub(super) fn review_hold(&mut self) {
        self.notice_pause();
        let Some(hold) = &self.pause.hold else { return };
        let sockets = self.standings();
        let is_open = |socket: &(u32, Standing)| match socket.1 {
            Standing::HungUp => false,
            Standing::Acknowledged(_) => !hold.before.contains(socket),
            Standing::Open => true,
        };
        let hung_up = sockets.iter().filter(|socket| socket.1 == Standing::HungUp).count();
        // The sockets' network may be cut while the one that carries the data works.
        let can_do_without = self.active != TCP
            && hung_up == 0
            && !hold.outlasted_peer
            && self.rough_time() >= hold.since + self.patience() / 4;
        if hold.peer_is_there || sockets.is_empty() || sockets.iter().any(is_open) || can_do_without
        {
            self.end_hold();
        } else if hung_up == sockets.len() {
            self.pause.is_abandoned = true;
            self.rails.iter_mut().for_each(|rail| rail.intake.refuse_write());
            self.end_hold();
            for rail in &mut self.rails {
                let cause = "it hung up while this process was paused";
                rail.fail(transport::Error::new(LinkError::HungUp, cause));
                self.has_faults = true;
            }
        }
    }

    /// Handles the frames that were read just as the pause was noticed.
    fn end_hold(&mut self) {
        self.pause.hold = None;
        self.activity += 1;
        for index in 0..self.rails.len() {
            if let Err(violation) = self.handle_frames(index) {
                self.lose(&format!("it broke the protocol by sending {violation}"));
            }
        }
    }
}
