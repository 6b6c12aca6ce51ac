//! The transports that both ends have, and which of them was agreed.

use std::time::Duration;

use ferrywire_transport::{Port, PortPair, Setup};

/// One that both ends have.
pub struct Choice {
    pub name: &'static str,
    /// Its place among the engine's providers, and so in a region's registrations.
    pub provider: usize,
    pub setup: Setup,
    pub lanes: u8,
    pub has_devices: bool,
    pub shares_memory: bool,
    pub confirms_device_reads: bool,
    pub local_ports: Vec<Port>,
    /// When those were read.
    pub read_at: Duration,
    pub remote_ports: Vec<Port>,
}

impl Choice {
    /// The slower end's, or 0 if that is not known.
    pub fn megabits(&self, route: &PortPair) -> u64 {
        let speed = |ports: &[Port], index: usize| ports.get(index).map_or(0, |port| port.speed);
        speed(&self.local_ports, route.local_port).min(speed(&self.remote_ports, route.remote_port))
    }
}

#[derive(Default)]
pub struct Transports {
    /// In this end's order of preference.
    pub common: Vec<Choice>,
    pub selected: Option<usize>,
    /// The peer waits to be told of this end's ports.
    pub owes_ports: bool,
    /// The peer's offers that are being answered.
    pub answering: usize,
}

impl Transports {
    #[inline]
    pub fn selected(&self) -> Option<&Choice> {
        self.common.get(self.selected?)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.common.iter().position(|choice| choice.name == name)
    }

    /// The transport of the sockets, if both ends let it carry data.
    pub fn fallback(&self) -> Option<&'static str> {
        self.common.iter().find(|choice| choice.setup == Setup::Dialled).map(|choice| choice.name)
    }

    pub fn is_on_sockets(&self) -> bool {
        self.selected().is_some_and(|choice| choice.setup == Setup::Dialled)
    }
}
