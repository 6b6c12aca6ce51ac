//! Rails coming and going.

use std::net::SocketAddr;

use ferrywire_transport::Port;

use super::action::{Action, Linking};
use super::additions;
use super::ids::RailIndex;
use super::rails::{Fault, MOST_RAILS, RailInfo, RailState, Request};
use super::state::{Phase, Session};
use crate::error::Cause;
use crate::wire::control::{Control, Declined, RailId};
use crate::wire::frame::Refusal;

impl Session {
    pub fn find_rail(&self, id: RailId) -> Option<RailIndex> {
        self.rails.find(id)
    }

    /// A rail of the agreed transport, over which memory may be shared.
    pub fn sharing_rail(&self) -> Option<RailIndex> {
        let name = self.transports.selected()?.name;
        self.rails.indices(|rail| rail.works() && rail.info.transport == name).first().copied()
    }

    /// Whether this end is still making that rail.
    pub fn expects_rail(&self, id: RailId) -> bool {
        self.dialler.as_ref().is_some_and(|dialler| dialler.expects(id))
    }

    /// A link has been made. Gives its place, or `None` if it is to be dropped.
    pub fn handle_rail_added(&mut self, info: RailInfo) -> Option<RailIndex> {
        if self.dialler.is_some() && !self.expects_rail(info.id) {
            if info.route.is_some() {
                self.handle_rail_declined(info.id, true, None);
            }
            return None;
        }
        let is_full = self.rails.iter().count() >= MOST_RAILS;
        if self.error().is_some() || is_full || self.rails.find(info.id).is_some() {
            return None;
        }
        let choice = self.transports.find(info.transport).map(|at| &self.transports.common[at]);
        let megabits =
            choice.zip(info.route.as_ref()).map_or(0, |(choice, route)| choice.megabits(route));
        if info.route.is_none() {
            self.pause.release();
        }
        let index = self.rails.add(info, megabits);
        // The other end says nothing on a new rail until it has heard.
        if self.dialler.is_some() {
            self.actions.push_back(Action::Probe(index));
        }
        Some(index)
    }

    /// A link could not be made, or is no longer wanted. The peer is to drop any half that it has.
    pub fn handle_rail_declined(
        &mut self,
        rail: RailId,
        peer_has_half: bool,
        why: Option<Declined>,
    ) {
        if peer_has_half {
            self.ordered.tell(&Control::Fence { rail, blameless: true });
        }
        if let Some(why) = why {
            self.with_dialler(|dialler, context| dialler.dial_failed(context, rail, why));
        }
    }

    pub fn handle_offered(&mut self, linking: Linking, offer: Vec<u8>) {
        self.with_dialler(|dialler, context| dialler.offered(context, linking, offer));
    }

    /// The peer's offer has been answered, and its rail added if that worked.
    pub fn handle_answered(&mut self, rail: RailId, answer: Result<Vec<u8>, Declined>) {
        self.transports.answering = self.transports.answering.saturating_sub(1);
        self.ordered.tell(&Control::Answer { rail, answer });
    }

    /// This end's link is complete, and the peer's waits to hear of it.
    pub fn handle_confirmation(&mut self, rail: RailId, confirmation: Vec<u8>) {
        self.ordered.tell(&Control::Confirm { rail, confirmation });
    }

    pub fn handle_ports(&mut self, transport: usize, ports: Vec<Port>) {
        let Some(choice) = self.transports.common.get_mut(transport) else { return };
        if std::mem::take(&mut self.transports.owes_ports) {
            self.ordered.tell(&Control::Ports(ports.clone()));
        }
        choice.local_ports = ports;
        choice.read_at = self.now;
        self.with_dialler(|dialler, _| dialler.local_ports_read());
    }

    /// Whether sockets were agreed on, so that each link of both hosts is to have one.
    pub fn is_on_sockets(&self) -> bool {
        self.transports.is_on_sockets()
    }

    /// For the dialler: the address in use, and every one on which the peer listens.
    pub fn peer_addresses(&self) -> Option<(SocketAddr, &[SocketAddr])> {
        let plan = &self.dialler.as_ref()?.plan;
        Some((*plan.sockets.first()?, &plan.offered))
    }

    /// For the dialler: these addresses lie on further links.
    pub fn handle_further_addresses(&mut self, addresses: &[SocketAddr]) {
        self.with_dialler(|dialler, _| dialler.aim_sockets(addresses));
    }

    /// For the listener: its addresses have changed. They travel as the names of ports.
    pub fn handle_own_addresses(&mut self, addresses: &[SocketAddr]) {
        let port = |address: &SocketAddr| Port {
            name: address.to_string(),
            speed: 0,
            addresses: Vec::new(),
        };
        self.ordered.tell(&Control::Ports(addresses.iter().map(port).collect()));
    }

    pub fn handle_probe_sent(&mut self, index: RailIndex) {
        if let Some(rail) = self.rails.get_mut(index) {
            let queue = if rail.info.can.stream { &mut rail.requests } else { &mut rail.posts };
            queue.push_back(Request::Probe);
        }
    }

    #[cold]
    pub fn handle_rail_failed(&mut self, index: RailIndex, fault: Fault) {
        self.rails.fail(index, fault);
    }

    /// The peer has dropped its end of a rail. This end's goes before that is acknowledged.
    pub fn handle_fence(&mut self, index: RailIndex, blameless: bool) {
        self.rails.fail(index, Fault { blameless, ..Fault::new("the peer gave it up") });
        self.handle_late_acks();
        self.drop_rail(index);
    }

    /// Whether a rail has failed or the peer has said goodbye.
    #[inline]
    pub fn has_faults(&self) -> bool {
        self.rails.has_faults() || matches!(self.phase, Phase::Draining(_))
    }

    /// A peer that leaves may have sent answers and a goodbye first, on any rail. If this holds,
    /// read each to its end before [`Self::drop_faulty_rails`].
    pub fn is_peer_leaving(&self) -> bool {
        let has_hung_up = |rail: &RailState| rail.fault.as_ref().is_some_and(Fault::is_hang_up);
        matches!(self.phase, Phase::Draining(_)) || self.rails.iter().any(has_hung_up)
    }

    #[cold]
    pub fn drop_faulty_rails(&mut self) {
        self.handle_late_acks();
        match std::mem::replace(&mut self.phase, Phase::Open) {
            Phase::Draining(goodbye) => self.accept_goodbye(goodbye),
            phase => self.phase = phase,
        }
        while let Some(index) = self.rails.next_faulty() {
            self.drop_rail(index);
        }
    }

    fn drop_rail(&mut self, index: RailIndex) {
        if self.rails.are_all_paths_up() {
            self.failover.first_fault = None;
        }
        let Some(rail) = self.rails.remove(index) else { return };
        if rail.info.crosses_network {
            self.flows.lost(rail.backlog);
        }
        let Some(fault) = &rail.fault else { return };
        let Self { failover, peer, ordered, actions, .. } = self;
        if rail.info.closes_slowly {
            failover.copy_started(rail.info.id);
        }
        if let Some(culprit) = failover.rail_failed((index, &rail), fault, peer, ordered, actions) {
            let error = self.operations.refused(culprit.operation, Refusal::Closed);
            self.operations[culprit.operation].failure.get_or_insert(error);
        }
        additions::condemn(&mut self.operations, &rail, &self.peer);
        self.additions.wake();
        if rail.is_up && rail.is_socket() && fault.is_hang_up() {
            self.health.suspect_exit(&mut self.rails, &mut self.actions);
        }
        let id = rail.info.id;
        if rail.is_up {
            self.with_dialler(|dialler, context| dialler.rail_lost(context, id, fault.blameless));
        } else {
            let reason = format!("the path never worked: {}: {}", rail.info.name, fault.cause);
            self.handle_rail_declined(id, false, Some(Declined { is_expected: false, reason }));
        }
        if !self.rails.iter().any(|rail| rail.is_up) && !matches!(self.phase, Phase::Draining(_)) {
            let has_hung_up = self.health.suspects_exit() || fault.is_hang_up();
            self.lose(
                if has_hung_up { Cause::HungUp } else { Cause::NoPath },
                "no path to it is left",
            );
        }
        self.release_drained_keys();
    }
}
