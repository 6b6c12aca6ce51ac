//! The places that rails fill. A path outlives its rails, and remembers how they fared.

use std::net::SocketAddr;
use std::time::Duration;

use ferrywire_transport::PortPair;

use super::pairing::Anchor;
use crate::session::rails::MOST_RAILS;
use crate::wire::control::RailId;

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// The other half are for spares, and for rails that are being replaced.
const MOST_PATHS: usize = MOST_RAILS / 2;
/// Further lanes and flows leave this many paths for the first of others.
const RESERVED_PATHS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Socket(SocketAddr),
    /// A further socket to an address that has one, numbered from 1.
    Flow(SocketAddr, u8),
    Port {
        anchor: Anchor,
        lane: u8,
    },
}

pub enum State {
    /// Not needed until the connection is used.
    Dormant,
    /// A flow that is not wanted at present.
    Retired,
    Waiting {
        until: Duration,
    },
    /// The route is kept while its offer waits for the peer's answer.
    Dialling {
        rail: RailId,
        offered: Option<PortPair>,
    },
    Live {
        rail: RailId,
        since: Duration,
    },
}

pub struct Path {
    pub target: Target,
    pub state: State,
    /// Which route is next.
    pub next_route: usize,
    /// How often every route has failed, or the rail has, since it last ran steadily.
    pub setbacks: u32,
    /// The ports between which it has worked.
    pub proven: Option<(usize, usize)>,
}

impl Path {
    fn new(target: Target) -> Self {
        Self { target, state: State::Dormant, next_route: 0, setbacks: 0, proven: None }
    }

    pub fn rail(&self) -> Option<RailId> {
        match self.state {
            State::Dialling { rail, .. } | State::Live { rail, .. } => Some(rail),
            _ => None,
        }
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.target, Target::Socket(_))
    }

    pub fn is_first_lane(&self) -> bool {
        matches!(self.target, Target::Port { lane: 0, .. })
    }

    pub fn is_due(&self, now: Duration) -> bool {
        matches!(self.state, State::Waiting { until } if until <= now)
    }

    /// Waits twice as long as the last time, and then starts over with the first route.
    pub fn back_off(&mut self, now: Duration, longest: Duration) {
        let delay = FIRST_DELAY * (1 << self.setbacks.min(10));
        self.state = State::Waiting { until: now + delay.min(longest) };
        self.setbacks += 1;
        self.next_route = 0;
    }
}

/// A path's number is its place here. Both ends use it for their statistics.
pub struct Paths(pub Vec<Path>);

impl Paths {
    /// The handshake's socket is rail 0.
    pub fn new(first: Option<SocketAddr>) -> Self {
        let live = |to| Path {
            state: State::Live { rail: 0, since: Duration::ZERO },
            ..Path::new(Target::Socket(to))
        };
        Self(first.into_iter().map(live).collect())
    }

    /// Puts these in the place of the paths between ports.
    pub fn replace_ports(&mut self, targets: impl Iterator<Item = Target>) {
        self.0.retain(Path::is_socket);
        self.0.extend(targets.take(MOST_PATHS).map(Path::new));
    }

    /// Gives each of these addresses a path: a new one, or one whose own address has gone.
    pub fn aim_sockets(&mut self, wanted: &[SocketAddr]) {
        let is_stale = |path: &&mut Path| {
            path.is_socket()
                && path.rail().is_none()
                && !wanted.iter().any(|&to| path.target == Target::Socket(to))
        };
        for target in wanted.iter().map(|&to| Target::Socket(to)) {
            if self.0.iter().any(|path| path.target == target) {
                continue;
            }
            let has_room = self.0.len() < MOST_PATHS;
            match self.0.iter_mut().skip(1).find(is_stale) {
                Some(path) => *path = Path::new(target),
                None if has_room => self.0.push(Path::new(target)),
                None => {}
            }
        }
    }

    /// Has a target dialled, unless it already is or there is no room for it.
    pub fn want(&mut self, target: Target) {
        let is_first = matches!(target, Target::Port { lane: 0, .. });
        let has_room = self.0.len() < MOST_PATHS - if is_first { 0 } else { RESERVED_PATHS };
        let fresh = Path { state: State::Waiting { until: Duration::ZERO }, ..Path::new(target) };
        match self.0.iter_mut().find(|path| path.target == target) {
            Some(path @ Path { state: State::Retired, .. }) => *path = fresh,
            None if has_room => self.0.push(fresh),
            _ => {}
        }
    }

    /// Aims at `count` sockets to each address that works. Gives the number of each path that this
    /// retires, and its rail if it has one.
    pub fn set_flows(&mut self, count: u8) -> Vec<(u16, Option<RailId>)> {
        let addresses: Vec<_> = self.live_sockets().map(|(_, to)| to).collect();
        for number in 1..count {
            addresses.iter().for_each(|&to| self.want(Target::Flow(to, number)));
        }
        let is_unwanted = |path: &Path| match (path.target, &path.state) {
            (_, State::Retired) => false,
            // While an address's first socket is down, its flows may be all that is left.
            (Target::Flow(to, _), State::Live { .. }) if !addresses.contains(&to) => false,
            (Target::Flow(_, number), _) => number >= count,
            _ => false,
        };
        let retire = |(number, path): (u16, &mut Path)| {
            let rail = path.rail();
            path.state = State::Retired;
            (number, rail)
        };
        (0..).zip(&mut self.0).filter(|(_, path)| is_unwanted(path)).map(retire).collect()
    }

    pub fn wake(&mut self, which: impl Fn(&Path) -> bool) {
        for path in
            self.0.iter_mut().filter(|path| matches!(path.state, State::Dormant) && which(path))
        {
            path.state = State::Waiting { until: Duration::ZERO };
        }
    }

    /// Has every socket that is not up dialled by `latest`.
    pub fn hurry_sockets(&mut self, latest: Duration) {
        self.wake(Path::is_socket);
        for path in self.0.iter_mut().filter(|path| path.is_socket()) {
            if let State::Waiting { until } = &mut path.state {
                *until = latest.min(*until);
            }
        }
    }

    pub fn live_sockets(&self) -> impl Iterator<Item = (RailId, SocketAddr)> {
        self.0.iter().filter_map(|path| match (&path.state, path.target) {
            (State::Live { rail, .. }, Target::Socket(to)) => Some((*rail, to)),
            _ => None,
        })
    }

    pub fn number_of(&self, rail: RailId) -> Option<usize> {
        self.0.iter().position(|path| path.rail() == Some(rail))
    }

    pub fn of(&mut self, rail: RailId) -> Option<&mut Path> {
        self.0.iter_mut().find(|path| path.rail() == Some(rail))
    }
}
