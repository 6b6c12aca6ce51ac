//! Spare sockets, dialled while the peer is silent.
//!
//! TCP doubles its wait after each loss, so a socket may stay silent for as long again after a cut
//! has ended. A new socket works at once, and takes the place of an old one that is still stuck.

use std::net::SocketAddr;
use std::time::Duration;

use super::context::Context;
use super::paths::{self, Paths};
use crate::session::action::Action;
use crate::session::ids::RailIndex;
use crate::session::rails::Fault;
use crate::wire::control::{Control, RailId};

pub struct Spare {
    /// The rail that it may replace, and that rail's address.
    pub stuck: RailId,
    to: SocketAddr,
    /// When that rail last gave cause for doubt.
    doubted_at: Duration,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Waiting { until: Duration },
    Dialling { rail: RailId },
    Ready { rail: RailId, since: Duration },
}

impl Spare {
    pub fn new(stuck: RailId, to: SocketAddr, now: Duration) -> Self {
        Self { stuck, to, doubted_at: now, state: State::Waiting { until: now } }
    }

    pub fn rail(&self) -> Option<RailId> {
        match self.state {
            State::Waiting { .. } => None,
            State::Dialling { rail } | State::Ready { rail, .. } => Some(rail),
        }
    }

    pub fn answered(&mut self, now: Duration) {
        if let State::Dialling { rail } = self.state {
            self.state = State::Ready { rail, since: now };
        }
    }

    pub fn retry_at(&mut self, until: Duration) {
        self.state = State::Waiting { until };
    }

    /// False once it has been used, or is no longer needed.
    pub fn tick(
        &mut self,
        cx: &mut Context<'_>,
        paths: &mut Paths,
        last_rail: &mut RailId,
    ) -> bool {
        let patience = cx.timing.patience();
        let stuck = cx.rails.find(self.stuck).filter(|&index| cx.rails[index].works());
        let stalled = stuck.map_or(Duration::ZERO, |index| cx.rails[index].liveness.stalled);
        if stalled >= patience / 4 || cx.is_peer_silent {
            self.doubted_at = cx.now;
        }
        // One late answer does not clear a rail: its other direction may still be stuck.
        let Some(stuck) = stuck.filter(|_| cx.now < self.doubted_at + 2 * patience) else {
            if let Some(index) = self.rail().and_then(|rail| cx.rails.find(rail)) {
                cx.rails.fail(index, Fault::blameless("it was not needed"));
            }
            return false;
        };
        match self.state {
            State::Waiting { until } if until <= cx.now => {
                *last_rail += 1;
                self.state = State::Dialling { rail: *last_rail };
                let reach_within = Some(cx.timing.urgent_retry());
                cx.actions.push_back(Action::Dial { rail: *last_rail, to: self.to, reach_within });
            }
            // A peer that was only paused answers on the old socket too, given a moment.
            State::Ready { rail, since }
                if stalled >= patience && cx.now >= since + patience / 2 =>
            {
                replace(cx, paths, stuck, rail);
                return false;
            }
            _ => {}
        }
        true
    }
}

fn replace(cx: &mut Context<'_>, paths: &mut Paths, stuck: RailIndex, spare: RailId) {
    let Some(index) = cx.rails.find(spare).filter(|&index| cx.rails[index].fault.is_none()) else {
        return;
    };
    let path = cx.rails[stuck].path;
    paths.0[usize::from(path)].state = paths::State::Live { rail: spare, since: cx.now };
    cx.rails.bring_up(index, path, cx.peer);
    // Ahead of the fence, so that the peer is never left without a rail.
    cx.ordered.tell(&Control::Joined { rail: spare, path });
    cx.rails.fail(stuck, Fault::new("silent while a new socket answered"));
}
