//! Which of a provider's ports have a region registered, and how far each is from it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferrywire_transport::Registration;

use crate::wire::control::UNCOVERED;

/// A registration's state, which a session can read without taking the region's lock.
#[derive(Default)]
pub(crate) struct Coverage {
    /// Empty if all ports are alike.
    pub distances: Vec<u8>,
    ports: Vec<PortState>,
}

struct PortState {
    is_covered: AtomicBool,
    has_refused: AtomicBool,
}

impl Coverage {
    pub fn of(registration: &dyn Registration) -> Self {
        let distances = registration.distances();
        let state = |port| PortState {
            is_covered: registration.covers(port).into(),
            has_refused: false.into(),
        };
        Self { ports: (0..distances.len()).map(state).collect(), distances }
    }

    pub fn covers(&self, port: usize) -> bool {
        self.ports.get(port).is_none_or(|state| state.is_covered.load(Acquire))
    }

    pub fn covers_all(&self) -> bool {
        (0..self.ports.len()).all(|port| self.covers(port))
    }

    /// Whether it is worth asking this port to register the region.
    pub fn may_extend(&self, port: usize) -> bool {
        !self.covers(port) && !self.ports[port].has_refused.load(Acquire)
    }

    pub fn untried_ports(&self) -> Vec<usize> {
        (0..self.ports.len()).filter(|&port| self.may_extend(port)).collect()
    }

    /// Records how [`Registration::extend`] ended.
    pub fn extended(&self, port: usize, has_worked: bool) {
        let PortState { is_covered, has_refused } = &self.ports[port];
        if has_worked { is_covered } else { has_refused }.store(true, Release);
    }

    /// The distances for a peer. Take them before the key, which then covers at least as much.
    pub fn as_told(&self) -> Vec<u8> {
        let told = |(port, &distance)| if self.covers(port) { distance } else { UNCOVERED };
        self.distances.iter().enumerate().map(told).collect()
    }
}
