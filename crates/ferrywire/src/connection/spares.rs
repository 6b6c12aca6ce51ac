//! Spare sockets, dialled while the peer is silent.
//!
//! TCP doubles its wait after each loss, so a socket may stay silent for as long again after a cut
//! has ended. A new socket works at once, and takes the place of an old one that is still stuck.

use std::net::SocketAddr;
use std::time::Duration;

use ferrywire_transport as transport;

use super::Connection;
use super::control::Control;
use super::rail::Fault;

pub struct Spare {
    /// The rail that it may replace, and that rail's address.
    stuck: u32,
    to: SocketAddr,
    /// When that rail last gave cause for doubt.
    doubted_at: Duration,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Waiting { until: Duration },
    Dialling { rail: u32 },
    Ready { rail: u32, since: Duration },
}

impl Spare {
    pub fn rail(&self) -> Option<u32> {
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
}

impl Connection {
    /// Call on each tick.
    pub(super) fn tend_spares(&mut self, now: Duration) {
        let (is_silent, retry) = (self.is_peer_silent(), self.urgent_retry());
        let Some(dialler) = &mut self.dialler else { return };
        let mut spares = std::mem::take(&mut dialler.spares);
        if is_silent {
            dialler.hurry_sockets(now + retry);
            for (stuck, to) in dialler.live_sockets() {
                if spares.iter().all(|spare| spare.stuck != stuck) {
                    let state = State::Waiting { until: now };
                    spares.push(Spare { stuck, to, doubted_at: now, state });
                }
            }
        }
        spares.retain_mut(|spare| self.tend_spare(spare, now));
        if let Some(dialler) = &mut self.dialler {
            dialler.spares = spares;
        }
    }

    /// False once the spare has been used, or is no longer needed.
    fn tend_spare(&mut self, spare: &mut Spare, now: Duration) -> bool {
        let patience = self.patience();
        let stuck = self.rail_index(spare.stuck).filter(|&index| self.rails[index].works());
        let stalled = stuck.map_or(Duration::ZERO, |index| self.rails[index].pulse.stalled);
        if stalled >= patience / 4 || self.is_peer_silent() {
            spare.doubted_at = now;
        }
        // One late answer does not clear a rail: its other direction may still be stuck.
        let Some(stuck) = stuck.filter(|_| now < spare.doubted_at + 2 * patience) else {
            if let Some(index) = spare.rail().and_then(|rail| self.rail_index(rail)) {
                let cause = transport::Error::failed("it was not needed");
                self.rails[index].fault.get_or_insert(Fault { cause, blameless: true });
                self.has_faults = true;
            }
            return false;
        };
        match spare.state {
            State::Waiting { until } if until <= now => {
                let reach_within = Some(self.urgent_retry());
                let Some(dialler) = &mut self.dialler else { return false };
                let rail = dialler.new_rail_id();
                spare.state = State::Dialling { rail };
                self.effects().dials.push((rail, spare.to, reach_within));
            }
            // A peer that was only paused answers on the old socket too, given a moment.
            State::Ready { rail, since } if stalled >= patience && now >= since + patience / 2 => {
                self.replace_socket(stuck, rail, now);
                return false;
            }
            _ => {}
        }
        true
    }

    fn replace_socket(&mut self, stuck: usize, spare: u32, now: Duration) {
        let (Some(index), slot) = (self.rail_index(spare), self.rails[stuck].slot) else { return };
        let Some(dialler) = self.dialler.as_mut().filter(|_| self.rails[index].fault.is_none())
        else {
            return;
        };
        dialler.fill_slot(slot, spare, now);
        self.bring_up(index, slot);
        // Ahead of the fence, so that the peer is never left without a rail.
        self.tell(&Control::Joined { rail: spare, slot });
        self.link_failed(stuck, transport::Error::failed("silent while a new socket answered"));
    }
}
