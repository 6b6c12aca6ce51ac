//! Which rails to make, and when to make them again. The end that connected does this for both.

use std::net::SocketAddr;
use std::time::Duration;

use ferrywire_transport::{self as transport, Port, Route};

use super::control::{Control, Declined};
use super::linking::{MOST_RAILS, Offered};
use super::pairing::{self, Anchor};
use super::spares::Spare;
use super::{Connection, Plan};
use crate::introduction::escape_ports;
use crate::providers::TCP;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// A rail that fails sooner than this after coming up is flapping.
const STEADY_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    Socket(SocketAddr),
    Port { anchor: Anchor, lane: u8 },
}

enum State {
    /// Not needed until the connection is used.
    Dormant,
    Waiting {
        until: Duration,
    },
    /// The offer is present until the peer answers it.
    Dialling {
        rail: u32,
        offer: Option<Offered>,
    },
    Live {
        rail: u32,
        since: Duration,
    },
}

/// A place for one rail.
struct Slot {
    target: Target,
    state: State,
    /// Which route is next.
    next_route: usize,
    /// How often every route has failed, or the rail has, since it last ran steadily.
    setbacks: u32,
    /// The ports between which it has worked.
    proven: Option<(usize, usize)>,
}

pub struct Dialler {
    pub plan: Plan,
    /// Which of the common transports is being tried, or has been selected.
    pub trying: Option<usize>,
    /// Some slot may have something to do.
    pub is_due: bool,
    slots: Vec<Slot>,
    pub spares: Vec<Spare>,
    last_rail: u32,
    is_in_use: bool,
    asked_for_ports: bool,
    trying_since: Duration,
    /// The first reason that the transport being tried gave, and whether it was an expected one.
    first_failure: Option<Declined>,
}

impl Slot {
    fn new(target: Target, state: State) -> Self {
        Self { target, state, next_route: 0, setbacks: 0, proven: None }
    }

    fn rail(&self) -> Option<u32> {
        match self.state {
            State::Dialling { rail, .. } | State::Live { rail, .. } => Some(rail),
            _ => None,
        }
    }

    fn is_first_lane(&self) -> bool {
        matches!(self.target, Target::Port { lane: 0, .. })
    }

    fn set_back(&mut self, now: Duration, longest: Duration) {
        let delay = FIRST_DELAY * (1 << self.setbacks.min(10));
        self.state = State::Waiting { until: now + delay.min(longest) };
        (self.setbacks, self.next_route) = (self.setbacks + 1, 0);
    }
}

impl Dialler {
    pub fn new(plan: Plan) -> Self {
        let live = || State::Live { rail: 0, since: Duration::ZERO };
        Self {
            slots: plan
                .sockets
                .iter()
                .take(1)
                .map(|&to| Slot::new(Target::Socket(to), live()))
                .collect(),
            plan,
            spares: Vec::new(),
            trying: None,
            is_due: true,
            last_rail: 0,
            is_in_use: false,
            asked_for_ports: false,
            trying_since: Duration::ZERO,
            first_failure: None,
        }
    }

    pub fn drop_port_slots(&mut self) {
        self.slots.retain(|slot| matches!(slot.target, Target::Socket(_)));
    }

    pub fn new_rail_id(&mut self) -> u32 {
        self.last_rail += 1;
        self.last_rail
    }

    /// Whether this rail is still wanted.
    pub fn expects(&self, rail: u32) -> bool {
        let spares = self.spares.iter().map(Spare::rail);
        self.slots.iter().map(Slot::rail).chain(spares).any(|id| id == Some(rail))
    }

    /// The TCP rails that are up, each with its address.
    pub fn live_sockets(&self) -> impl Iterator<Item = (u32, SocketAddr)> {
        self.slots.iter().filter_map(|slot| match (&slot.state, slot.target) {
            (State::Live { rail, .. }, Target::Socket(to)) => Some((*rail, to)),
            _ => None,
        })
    }

    pub fn fill_slot(&mut self, slot: u16, rail: u32, now: Duration) {
        self.slots[usize::from(slot)].state = State::Live { rail, since: now };
    }

    /// Has every TCP rail that is not up dialled by `latest`.
    pub fn hurry_sockets(&mut self, latest: Duration) {
        let is_socket = |slot: &Slot| matches!(slot.target, Target::Socket(_));
        self.wake(is_socket);
        for slot in self.slots.iter_mut().filter(|slot| is_socket(slot)) {
            if let State::Waiting { until } = &mut slot.state {
                *until = latest.min(*until);
            }
        }
    }

    /// Gives each of these addresses a slot: a new one, or one whose own address has gone.
    pub fn aim_sockets(&mut self, wanted: &[SocketAddr]) {
        let is_stale = |slot: &Slot| {
            slot.rail().is_none() && !wanted.iter().any(|&to| slot.target == Target::Socket(to))
        };
        for target in wanted.iter().map(|&to| Target::Socket(to)) {
            if self.slots.iter().any(|slot| slot.target == target) {
                continue;
            }
            let has_room = self.slots.len() < MOST_RAILS / 2;
            match self.slots.iter_mut().skip(1).find(|slot| is_stale(slot)) {
                Some(slot) => *slot = Slot::new(target, State::Dormant),
                None if has_room => self.slots.push(Slot::new(target, State::Dormant)),
                None => {}
            }
        }
        if self.is_in_use {
            self.hurry_sockets(Duration::ZERO);
        }
    }

    fn spare_of(&mut self, rail: u32) -> Option<&mut Spare> {
        self.spares.iter_mut().find(|spare| spare.rail() == Some(rail))
    }

    fn wake(&mut self, which: impl Fn(&Slot) -> bool) {
        for slot in
            self.slots.iter_mut().filter(|slot| matches!(slot.state, State::Dormant) && which(slot))
        {
            slot.state = State::Waiting { until: Duration::ZERO };
            self.is_due = true;
        }
    }

    fn slot_of(&mut self, rail: u32) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.rail() == Some(rail))
    }
}

impl Connection {
    /// The ports of the transport being tried: this end's, then the peer's.
    fn ports(&self) -> Option<(Vec<Port>, &[Port])> {
        let dialler = self.dialler.as_ref()?;
        let choice = &self.common[dialler.trying?];
        let mut local = choice.provider.as_ref()?.ports(self.node.clock.now());
        if let Some(devices) = dialler.plan.devices.as_ref().filter(|_| choice.name != "shm") {
            local
                .iter_mut()
                .filter(|port| !admits(devices, &port.name))
                .for_each(|port| port.addresses.clear());
        }
        Some((local, &choice.remote_ports))
    }

    /// Lays out the slots of the transport being tried, and starts on the likeliest.
    pub(super) fn plan_rails(&mut self) {
        let (mut targets, mut likeliest) = (Vec::new(), None);
        if let Some((local, remote)) = self.ports() {
            let anchors = pairing::anchors(&local, remote);
            likeliest = anchors
                .iter()
                .copied()
                .find(|&a| !pairing::routes(&local, remote, a, 0).is_empty());
            let choice = self.dialler.as_ref().and_then(|dialler| self.common.get(dialler.trying?));
            let lanes = choice
                .and_then(|choice| choice.provider.as_ref())
                .map_or(1, |p| p.transport.lanes());
            targets.extend(
                (0..lanes).flat_map(|lane| {
                    anchors.iter().map(move |&anchor| Target::Port { anchor, lane })
                }),
            );
            if likeliest.is_none() {
                let reason = format!("no pair of ports can talk: {}", self.list_ports());
                return self.pass_over(reason, false);
            }
        }
        let Some(dialler) = &mut self.dialler else { return };
        if likeliest.is_none() {
            targets.extend(dialler.plan.sockets.iter().skip(1).map(|&to| Target::Socket(to)));
        }
        dialler.drop_port_slots();
        dialler.slots.extend(
            targets
                .into_iter()
                .take(MOST_RAILS / 2)
                .map(|target| Slot::new(target, State::Dormant)),
        );
        (dialler.trying_since, dialler.first_failure) = (self.node.clock.now(), None);
        dialler.wake(|slot| {
            Some(slot.target) == likeliest.map(|anchor| Target::Port { anchor, lane: 0 })
        });
    }

    fn list_ports(&self) -> String {
        let Some((local, remote)) = self.ports() else { return String::new() };
        let show = |ports: &[Port]| {
            let one = |port: &Port| match port.addresses.first() {
                Some(address) => {
                    let ip = std::net::Ipv6Addr::from(address.bytes).to_canonical();
                    format!("{} ({}, {ip})", port.name, address.class)
                }
                None => format!("{} (down)", port.name),
            };
            ports.iter().map(one).collect::<Vec<_>>().join(", ")
        };
        format!("this host has {}, and the peer has {}", show(&local), show(remote))
    }

    /// The connection is being used, so it gets all of its rails.
    #[inline]
    pub(super) fn want_rails(&mut self) {
        if let Some(dialler) = self.dialler.as_mut().filter(|dialler| !dialler.is_in_use) {
            dialler.is_in_use = true;
            dialler.wake(|_| true);
        }
    }

    #[cold]
    pub(super) fn dial(&mut self) {
        if self.dialler.as_ref().is_some_and(|dialler| dialler.trying.is_none()) {
            self.try_next_transport();
        }
        let now = self.node.clock.now();
        while let Some(dialler) = self.dialler.as_mut().filter(|dialler| dialler.is_due) {
            dialler.is_due = false;
            let is_ready =
                |slot: &Slot| matches!(slot.state, State::Waiting { until } if until <= now);
            let ready: Vec<_> =
                (0..dialler.slots.len()).filter(|&at| is_ready(&dialler.slots[at])).collect();
            ready.into_iter().for_each(|slot| self.dial_slot(slot, now));
            if self.selected.is_none() {
                self.give_up_if_hopeless(now);
            }
        }
    }

    fn give_up_if_hopeless(&mut self, now: Duration) {
        let Some(dialler) = &mut self.dialler else { return };
        let all_failed =
            dialler.slots.iter().filter(|slot| slot.is_first_lane()).all(|slot| slot.setbacks > 0);
        let is_late = now >= dialler.trying_since + self.node.config.timeout / 2;
        let Some(failure) = dialler.first_failure.take_if(|_| all_failed || is_late) else {
            return;
        };
        let pending =
            dialler.slots.iter().filter(|slot| slot.is_first_lane()).filter_map(Slot::rail);
        for id in pending.collect::<Vec<_>>() {
            if let Some(index) = self.rail_index(id) {
                self.link_failed(index, transport::Error::failed("another transport is tried"));
            }
        }
        let ports =
            if failure.by_nature { String::new() } else { format!("; {}", self.list_ports()) };
        self.pass_over(failure.reason + &ports, failure.by_nature);
    }

    /// Flapping rails wait longer, but not while the connection has nothing else.
    fn longest_delay(&self) -> Duration {
        let has_rail = self.rails.iter().any(|rail| rail.works() && self.carries_data(rail));
        if has_rail { LONGEST_DELAY } else { self.patience() / 2 }
    }

    fn dial_slot(&mut self, index: usize, now: Duration) {
        let (route, longest) = (self.next_route(index), self.longest_delay());
        let reach_within = self.is_peer_silent().then(|| self.urgent_retry());
        let Some(dialler) = &mut self.dialler else { return };
        let (rail, slot) = (dialler.new_rail_id(), &mut dialler.slots[index]);
        slot.state = State::Dialling { rail, offer: None };
        if let Target::Socket(to) = slot.target {
            if std::mem::replace(&mut slot.next_route, 1) > 0 {
                return slot.set_back(now, longest);
            }
            return self.effects().dials.push((rail, to, reach_within));
        }
        let provider = dialler.trying.and_then(|choice| self.common[choice].provider.clone());
        let (Some(route), Some(provider)) = (route, provider) else {
            slot.set_back(now, longest);
            if self.selected.is_some() && !std::mem::replace(&mut dialler.asked_for_ports, true) {
                self.tell(&Control::AskPorts);
            }
            return;
        };
        slot.next_route += 1;
        self.offer_rail(rail, &provider, route);
    }

    /// Where a rail's offer is kept, if that rail is still being dialled.
    pub(super) fn offer_for(&mut self, rail: u32) -> Option<&mut Option<Offered>> {
        match &mut self.dialler.as_mut()?.slot_of(rail)?.state {
            State::Dialling { offer, .. } => Some(offer),
            _ => None,
        }
    }

    /// The route that a slot tries next, read from the ports as they are now.
    fn next_route(&self, index: usize) -> Option<Route> {
        let slot = &self.dialler.as_ref()?.slots[index];
        let Target::Port { anchor, lane } = slot.target else { return None };
        let (local, remote) = self.ports()?;
        let mut routes = pairing::routes(&local, remote, anchor, lane);
        // A rail returns to its own pair of ports, unless the transport has no other rail at all.
        if self.rails.iter().any(|rail| rail.works() && rail.route.is_some()) {
            routes.retain(|route| {
                slot.proven.is_none_or(|pair| pair == (route.local_port, route.remote_port))
            });
        }
        let route = routes.into_iter().nth(slot.next_route)?;
        let is_same = |other: &Route| {
            (other.local_port, other.remote_port, other.lane)
                == (route.local_port, route.remote_port, lane)
        };
        let mut taken = self.rails.iter().filter_map(|rail| rail.route.as_ref());
        (!taken.any(is_same)).then_some(route)
    }

    /// An attempt at a rail came to nothing. The slot goes on to its next route.
    pub(super) fn dial_failed(&mut self, rail: u32, failure: Declined) {
        let is_selecting = self.selected.is_none();
        let soon = self.node.clock.now() + self.urgent_retry() / 4;
        let Some(dialler) = &mut self.dialler else { return };
        if let Some(spare) = dialler.spare_of(rail) {
            return spare.retry_at(soon);
        }
        let Some(slot) = dialler.slot_of(rail) else { return };
        tracing::debug!(
            "peer {}: a rail did not come up: {}",
            self.identity.address,
            failure.reason
        );
        slot.state = State::Waiting { until: Duration::ZERO };
        dialler.is_due = true;
        if is_selecting {
            dialler.first_failure.get_or_insert(failure);
            dialler.wake(Slot::is_first_lane);
        }
    }

    /// A rail has been dropped.
    pub(super) fn rail_gone(&mut self, rail: u32, was_up: bool, blameless: bool, reason: &str) {
        if !was_up {
            let reason = format!("the path never worked: {reason}");
            return self.dial_failed(rail, Declined { by_nature: false, reason });
        }
        let (now, longest) = (self.node.clock.now(), self.longest_delay());
        let Some(dialler) = &mut self.dialler else { return };
        let Some(slot) = dialler.slot_of(rail) else { return };
        if matches!(slot.state, State::Live { since, .. } if now >= since + STEADY_AFTER) {
            slot.setbacks = 0;
        }
        if blameless {
            (slot.state, slot.next_route) = (State::Waiting { until: now }, 0);
        } else {
            slot.set_back(now, longest);
        }
        dialler.is_due = true;
        dialler.wake(|_| true);
    }

    pub(super) fn probe_answered(&mut self, index: usize) {
        let rail = &self.rails[index];
        let Some(dialler) = self.dialler.as_mut().filter(|_| !rail.is_up) else { return };
        if let Some(spare) = dialler.spare_of(rail.id) {
            return spare.answered(self.node.clock.now());
        }
        let Some(number) = dialler.slots.iter().position(|slot| slot.rail() == Some(rail.id))
        else {
            return;
        };
        let (id, is_socket, slot) = (rail.id, rail.is_socket(), &mut dialler.slots[number]);
        slot.state = State::Live { rail: id, since: self.node.clock.now() };
        if let (None, Some(route)) = (slot.proven, &rail.route) {
            (slot.proven, slot.setbacks) = (Some((route.local_port, route.remote_port)), 0);
        }
        self.bring_up(index, number as u16);
        self.tell(&Control::Joined { rail: id, slot: number as u16 });
        if self.selected.is_none() && !is_socket {
            self.select();
        }
    }

    pub(super) fn serve_ports(&mut self) {
        let ports = self.provider.as_ref().map(|provider| provider.ports(self.node.clock.now()));
        self.tell(&Control::Ports(ports.unwrap_or_default()));
    }

    pub(super) fn ports_arrived(&mut self, mut ports: Vec<Port>) {
        if self.selected == Some(TCP) {
            return self.sockets_offered(&ports);
        }
        escape_ports(&mut ports);
        let Some(dialler) = &mut self.dialler else { return };
        dialler.asked_for_ports = false;
        if let Some(choice) = dialler.trying.map(|index| &mut self.common[index])
            && choice.remote_ports.len() == ports.len()
        {
            choice.remote_ports = ports;
        }
    }
}

/// Whether a list takes a port that is called `device` or `device:number`.
fn admits(devices: &ferrywire_host::DeviceList, port: &str) -> bool {
    let numbered =
        port.rsplit_once(':').and_then(|(device, number)| Some((device, number.parse().ok()?)));
    let (device, number) = numbered.unwrap_or((port, 1));
    devices.allows(device, number)
}
