//! Which rails to make, and when to make them again. The end that connected does this for both.
//!
//! It tries each transport that both ends have until one's rail works. A rail between ports takes
//! an offer, an answer and a probe; a socket takes a dial and a probe.

mod context;
mod pairing;
mod paths;
mod spares;

use std::net::SocketAddr;
use std::time::Duration;

pub use context::Context;
use ferrywire_host::DeviceList;
use ferrywire_transport::{Port, PortPair, Setup};

use self::pairing::Anchor;
use self::paths::{Path, Paths, State, Target};
use self::spares::Spare;
use super::action::{Action, Linking};
use super::flows::MOST_FLOWS;
use super::ids::RailIndex;
use super::ordered::OnAnswer;
use super::rails::Fault;
use super::transports::Choice;
use crate::wire::control::{Control, Declined, RailId};
use crate::wire::hello::Features;

const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// A rail that fails sooner than this after coming up is flapping.
const STEADY_AFTER: Duration = Duration::from_secs(10);
/// Ports that were read longer ago are read again before they are dialled.
const PORTS_STAY_FRESH: Duration = Duration::from_millis(500);

/// What only the dialling end knows.
pub struct DialPlan {
    /// The address of the handshake socket, then those of any other sockets to make.
    pub sockets: Vec<SocketAddr>,
    /// Every address on which the peer listens.
    pub offered: Vec<SocketAddr>,
    /// Limits the local ports.
    pub devices: Option<DeviceList>,
    /// Transports that this end would have preferred, and why they cannot be used.
    pub passed_over: Vec<(&'static str, Declined)>,
}

pub struct Dialler {
    pub plan: DialPlan,
    /// Some path may have something to do.
    pub is_due: bool,
    /// Which of the common transports is being tried, or has been selected.
    trying: Option<usize>,
    trying_since: Duration,
    /// The first reason that the transport being tried gave.
    first_failure: Option<Declined>,
    paths: Paths,
    spares: Vec<Spare>,
    last_rail: RailId,
    /// How many sockets to each address this end wants, and the peer.
    flows: (u8, u8),
    is_in_use: bool,
    awaits_local_ports: bool,
    awaits_remote_ports: bool,
}

impl Dialler {
    pub fn new(plan: DialPlan) -> Self {
        Self {
            paths: Paths::new(plan.sockets.first().copied()),
            plan,
            is_due: true,
            trying: None,
            trying_since: Duration::ZERO,
            first_failure: None,
            spares: Vec::new(),
            last_rail: 0,
            flows: (1, 1),
            is_in_use: false,
            awaits_local_ports: false,
            awaits_remote_ports: false,
        }
    }

    /// Whether this rail is still wanted.
    pub fn expects(&self, rail: RailId) -> bool {
        self.paths.number_of(rail).is_some() || self.spares.iter().any(|it| it.rail() == Some(rail))
    }

    /// The connection is being used, so it gets all of its rails.
    #[inline]
    pub fn want_all_rails(&mut self) {
        if !std::mem::replace(&mut self.is_in_use, true) {
            self.paths.wake(|_| true);
            self.is_due = true;
        }
    }

    pub fn want_flows(&mut self, cx: &mut Context<'_>, count: u8) {
        self.flows.0 = count;
        self.set_flows(cx);
    }

    pub fn peer_wants_flows(&mut self, cx: &mut Context<'_>, count: u8) {
        self.flows.1 = count.min(MOST_FLOWS);
        self.set_flows(cx);
    }

    fn set_flows(&mut self, cx: &mut Context<'_>) {
        if cx.transports.selected.is_none() {
            return;
        }
        let retired = self.paths.set_flows(self.flows.0.max(self.flows.1));
        let (paths, rails): (Vec<_>, Vec<_>) = retired.into_iter().unzip();
        for rail in rails.into_iter().flatten() {
            if let Some(index) = cx.rails.find(rail) {
                cx.rails.fail(index, Fault::blameless("it is no longer needed"));
            }
        }
        cx.rails.retire(&paths);
        if !paths.is_empty() && cx.features.has(Features::RAIL_REQUESTS) {
            cx.ordered.tell(&Control::Retired { paths });
        }
        self.is_due = true;
    }

    /// Tries for rails between two ports, unless the usual ones join those.
    pub fn want_pair(&mut self, cx: &Context<'_>, local: usize, remote: usize) {
        self.want_all_rails();
        let Some(choice) = cx.transports.selected() else { return };
        let ports = self.local_ports(choice);
        let first_choice = |anchor| {
            let route = pairing::routes(&ports, &choice.remote_ports, anchor, 0).into_iter().next();
            route.map(|route| (route.local_port, route.remote_port))
        };
        let joins_them = |path: &Path| match path.target {
            Target::Port { anchor, lane: 0 } => {
                path.proven.or_else(|| first_choice(anchor)) == Some((local, remote))
            }
            _ => false,
        };
        let exists = local < ports.len() && remote < choice.remote_ports.len();
        if exists && !self.paths.0.iter().any(joins_them) {
            self.paths.want(Target::Port { anchor: Anchor::Both(local, remote), lane: 0 });
            self.is_due = true;
        }
    }

    /// Why no transport works.
    pub fn reasons(&self) -> String {
        let reasons =
            self.plan.passed_over.iter().map(|(name, why)| format!("{name}: {}", why.reason));
        reasons.collect::<Vec<_>>().join("; ")
    }

    /// Gives the connection a socket to each of these addresses too.
    pub fn aim_sockets(&mut self, wanted: &[SocketAddr]) {
        self.paths.aim_sockets(wanted);
        if self.is_in_use {
            self.paths.hurry_sockets(Duration::ZERO);
            self.is_due = true;
        }
    }

    pub fn tick(&mut self, cx: &mut Context<'_>) {
        self.is_due = true;
        if cx.is_peer_silent {
            self.paths.hurry_sockets(cx.now + cx.timing.urgent_retry());
            for (stuck, to) in self.paths.live_sockets() {
                if self.spares.iter().all(|spare| spare.stuck != stuck) {
                    self.spares.push(Spare::new(stuck, to, cx.now));
                }
            }
        }
        self.spares.retain_mut(|spare| spare.tick(cx, &mut self.paths, &mut self.last_rail));
    }

    /// Starts on every path whose time has come.
    #[cold]
    pub fn run(&mut self, cx: &mut Context<'_>) {
        if self.trying.is_none() {
            self.try_next_transport(cx);
        }
        while std::mem::take(&mut self.is_due) {
            for number in 0..self.paths.0.len() {
                if self.paths.0[number].is_due(cx.now) {
                    self.dial(cx, number);
                }
            }
            if cx.transports.selected.is_none() {
                self.pass_over_if_hopeless(cx);
            }
        }
    }

    fn try_next_transport(&mut self, cx: &mut Context<'_>) {
        let next = self.trying.map_or(0, |last| last + 1);
        self.trying = Some(next);
        self.trying_since = cx.now;
        self.first_failure = None;
        self.paths.replace_ports(std::iter::empty());
        match cx.transports.common.get(next) {
            // A peer that has just exited fails every rail too, so it is first asked for an answer.
            None => cx.ordered.tell_then(&Control::AskPorts, OnAnswer::Unreachable),
            Some(choice) if choice.setup == Setup::Dialled => {
                self.paths.aim_sockets(self.plan.sockets.get(1..).unwrap_or_default());
                self.select(cx);
            }
            Some(choice) if !self.lay_out_ports(choice) => {
                let reason = format!("no pair of ports can talk: {}", self.list_ports(choice));
                self.pass_over(cx, Declined { is_expected: false, reason });
            }
            Some(_) => {}
        }
    }

    /// Makes a transport's paths, and starts on the likeliest. False if none can work.
    fn lay_out_ports(&mut self, choice: &Choice) -> bool {
        let local = self.local_ports(choice);
        let anchors = pairing::anchors(&local, &choice.remote_ports);
        let has_route =
            |anchor: &&_| !pairing::routes(&local, &choice.remote_ports, **anchor, 0).is_empty();
        let Some(&likeliest) = anchors.iter().find(has_route) else { return false };
        let lane = |lane| anchors.iter().map(move |&anchor| Target::Port { anchor, lane });
        self.paths.replace_ports((0..choice.lanes).flat_map(lane));
        self.paths.wake(|path| path.target == Target::Port { anchor: likeliest, lane: 0 });
        self.is_due = true;
        true
    }

    /// With those that this connection may not use shown as down.
    fn local_ports(&self, choice: &Choice) -> Vec<Port> {
        let mut ports = choice.local_ports.clone();
        if let Some(devices) = self.plan.devices.as_ref().filter(|_| choice.has_devices) {
            let excluded = ports.iter_mut().filter(|port| !admits(devices, &port.name));
            excluded.for_each(|port| port.addresses.clear());
        }
        ports
    }

    fn list_ports(&self, choice: &Choice) -> String {
        let one = |port: &Port| match port.addresses.first() {
            Some(address) => {
                let ip = std::net::Ipv6Addr::from(address.bytes).to_canonical();
                format!("{} ({}, {ip})", port.name, address.class)
            }
            None => format!("{} (down)", port.name),
        };
        let show = |ports: &[Port]| ports.iter().map(one).collect::<Vec<_>>().join(", ");
        let here = show(&self.local_ports(choice));
        format!("this host has {here}, and the peer has {}", show(&choice.remote_ports))
    }

    fn pass_over_if_hopeless(&mut self, cx: &mut Context<'_>) {
        let first_lanes = || self.paths.0.iter().filter(|path| path.is_first_lane());
        let all_failed = first_lanes().all(|path| path.setbacks > 0);
        let is_late = cx.now >= self.trying_since + cx.timing.timeout / 2;
        let Some(mut failure) = self.first_failure.take_if(|_| all_failed || is_late) else {
            return;
        };
        for id in first_lanes().filter_map(Path::rail) {
            if let Some(index) = cx.rails.find(id) {
                cx.rails.fail(index, Fault::new("another transport is tried"));
            }
        }
        if let Some(choice) = self.choice(cx).filter(|_| !failure.is_expected) {
            failure.reason += &format!("; {}", self.list_ports(choice));
        }
        self.pass_over(cx, failure);
    }

    fn pass_over(&mut self, cx: &mut Context<'_>, why: Declined) {
        let Some(choice) = self.choice(cx) else { return };
        self.plan.passed_over.push((choice.name, why));
        self.try_next_transport(cx);
    }

    fn choice<'a>(&self, cx: &'a Context<'_>) -> Option<&'a Choice> {
        cx.transports.common.get(self.trying?)
    }

    /// Settles on the transport being tried.
    fn select(&mut self, cx: &mut Context<'_>) {
        let Some(&Choice { name, .. }) = self.choice(cx) else { return };
        let peer = cx.peer;
        for (other, Declined { is_expected, reason }) in &self.plan.passed_over {
            if *is_expected {
                tracing::debug!("peer {peer}: using {name}, not {other}: {reason}");
            } else {
                tracing::warn!("peer {peer}: using {name}, not {other}: {reason}");
            }
        }
        cx.transports.selected = self.trying;
        cx.rails.select(name, cx.transports.fallback());
        cx.ordered
            .tell_then(&Control::Selected { transport: name.to_owned() }, OnAnswer::Established);
    }

    fn dial(&mut self, cx: &mut Context<'_>, number: usize) {
        let rail = self.last_rail + 1;
        let path = &mut self.paths.0[number];
        let longest = match (path.target, path.proven) {
            // The fabric most likely keeps its rails apart.
            (Target::Port { anchor: Anchor::Both(..), .. }, None) => Duration::MAX,
            _ => longest_delay(cx),
        };
        let action = match path.target {
            Target::Socket(_) | Target::Flow(..) if path.next_route > 0 => {
                return path.back_off(cx.now, longest);
            }
            Target::Socket(to) | Target::Flow(to, _) => {
                let reach_within = cx.is_peer_silent.then(|| cx.timing.urgent_retry());
                Action::Dial { rail, to, reach_within }
            }
            Target::Port { .. } => {
                let Some(transport) = self.trying.filter(|_| self.has_fresh_ports(cx)) else {
                    return;
                };
                let is_first = cx.transports.selected.is_none();
                let Some(route) = self.next_route(cx, number) else {
                    if !is_first && !std::mem::replace(&mut self.awaits_remote_ports, true) {
                        cx.ordered.tell(&Control::AskPorts);
                    }
                    return self.paths.0[number].back_off(cx.now, longest);
                };
                Action::Offer(Linking { rail, transport, route, is_first })
            }
        };
        let path = &mut self.paths.0[number];
        path.state = State::Dialling { rail, offered: None };
        path.next_route += 1;
        self.last_rail = rail;
        cx.actions.push_back(action);
    }

    /// If not, they are read again, and the paths are due once that is done.
    fn has_fresh_ports(&mut self, cx: &mut Context<'_>) -> bool {
        let is_fresh =
            self.choice(cx).is_some_and(|choice| cx.now < choice.read_at + PORTS_STAY_FRESH);
        if !is_fresh && !std::mem::replace(&mut self.awaits_local_ports, true) {
            cx.actions.extend(self.trying.map(Action::ReadPorts));
        }
        is_fresh
    }

    pub fn local_ports_read(&mut self) {
        self.awaits_local_ports = false;
        self.is_due = true;
    }

    pub fn remote_ports_arrived(&mut self, cx: &mut Context<'_>, ports: Vec<Port>) {
        self.awaits_remote_ports = false;
        let choice = self.trying.and_then(|index| cx.transports.common.get_mut(index));
        if let Some(choice) = choice.filter(|choice| choice.remote_ports.len() == ports.len()) {
            choice.remote_ports = ports;
        }
    }

    fn next_route(&self, cx: &Context<'_>, number: usize) -> Option<PortPair> {
        let path = &self.paths.0[number];
        let Target::Port { anchor, lane } = path.target else { return None };
        let choice = self.choice(cx)?;
        let mut routes =
            pairing::routes(&self.local_ports(choice), &choice.remote_ports, anchor, lane);
        let ports = |route: &PortPair| (route.local_port, route.remote_port);
        // A rail returns to its own pair of ports, unless the transport has no other rail at all.
        if cx.rails.iter().any(|rail| rail.works() && !rail.is_socket()) {
            routes.retain(|route| path.proven.is_none_or(|pair| pair == ports(route)));
        }
        let route = routes.into_iter().nth(path.next_route)?;
        let mut taken = cx.rails.iter().filter_map(|rail| rail.info.route.as_ref());
        (!taken.any(|other| ports(other) == ports(&route) && other.lane == lane)).then_some(route)
    }

    /// This end's half of a link is made, so the peer is asked for the other.
    pub fn offered(&mut self, cx: &mut Context<'_>, linking: Linking, offer: Vec<u8>) {
        let Linking { rail, transport, route, .. } = linking;
        let Some(Path { state: State::Dialling { offered, .. }, .. }) = self.paths.of(rail) else {
            return;
        };
        let PortPair { local_port, local, remote_port, remote, lane } =
            offered.insert(route).clone();
        let route = PortPair {
            local_port: remote_port,
            local: remote,
            remote_port: local_port,
            remote: local,
            lane,
        };
        let transport = cx.transports.common[transport].name.to_owned();
        cx.ordered.tell(&Control::Offer { rail, transport, route, offer });
    }

    /// The offer that the peer has answered, if it is still wanted.
    pub fn take_offer(&mut self, cx: &Context<'_>, rail: RailId) -> Option<Linking> {
        let State::Dialling { offered, .. } = &mut self.paths.of(rail)?.state else { return None };
        let is_first = cx.transports.selected.is_none();
        Some(Linking { rail, transport: self.trying?, route: offered.take()?, is_first })
    }

    /// An attempt at a rail came to nothing. Its path goes on to the next route.
    pub fn dial_failed(&mut self, cx: &Context<'_>, rail: RailId, failure: Declined) {
        if let Some(spare) = self.spare_of(rail) {
            return spare.retry_at(cx.now + cx.timing.urgent_retry() / 4);
        }
        let Some(path) = self.paths.of(rail) else { return };
        tracing::debug!("peer {}: a rail did not come up: {}", cx.peer, failure.reason);
        path.state = State::Waiting { until: Duration::ZERO };
        self.is_due = true;
        if cx.transports.selected.is_none() {
            self.first_failure.get_or_insert(failure);
            self.paths.wake(Path::is_first_lane);
        }
    }

    /// A rail that had worked has been dropped.
    pub fn rail_lost(&mut self, cx: &Context<'_>, rail: RailId, blameless: bool) {
        let Some(path) = self.paths.of(rail) else { return };
        if matches!(path.state, State::Live { since, .. } if cx.now >= since + STEADY_AFTER) {
            path.setbacks = 0;
        }
        if blameless {
            path.state = State::Waiting { until: cx.now };
            path.next_route = 0;
        } else {
            path.back_off(cx.now, longest_delay(cx));
        }
        self.paths.wake(|_| true);
        self.is_due = true;
    }

    /// A new rail has answered its probe.
    pub fn rail_proven(&mut self, cx: &mut Context<'_>, index: RailIndex) {
        let info = &cx.rails[index].info;
        let rail = info.id;
        if let Some(spare) = self.spare_of(rail) {
            return spare.answered(cx.now);
        }
        let Some(number) = self.paths.number_of(rail) else { return };
        let path = &mut self.paths.0[number];
        path.state = State::Live { rail, since: cx.now };
        if let (None, Some(route)) = (path.proven, &info.route) {
            path.proven = Some((route.local_port, route.remote_port));
            path.setbacks = 0;
        }
        match path.target {
            Target::Port { anchor: anchor @ Anchor::Both(..), lane: 0 } => {
                let lanes = self.choice(cx).map_or(1, |choice| choice.lanes);
                (1..lanes).for_each(|lane| self.paths.want(Target::Port { anchor, lane }));
                self.is_due = true;
            }
            Target::Socket(_) => self.set_flows(cx),
            _ => {}
        }
        cx.rails.bring_up(index, number as u16, cx.peer);
        cx.ordered.tell(&Control::Joined { rail, path: number as u16 });
        if cx.transports.selected.is_none() && !cx.rails[index].is_socket() {
            self.select(cx);
        }
    }

    fn spare_of(&mut self, rail: RailId) -> Option<&mut Spare> {
        self.spares.iter_mut().find(|spare| spare.rail() == Some(rail))
    }
}

/// Flapping rails wait longer, but not while the connection has nothing else.
fn longest_delay(cx: &Context<'_>) -> Duration {
    if cx.rails.data_rails() > 0 { LONGEST_DELAY } else { cx.timing.patience() / 2 }
}

/// Whether a list takes a port that is called `device` or `device:number`.
fn admits(devices: &DeviceList, port: &str) -> bool {
    let numbered =
        port.rsplit_once(':').and_then(|(device, number)| Some((device, number.parse().ok()?)));
    let (device, number) = numbered.unwrap_or((port, 1));
    devices.allows(device, number)
}
