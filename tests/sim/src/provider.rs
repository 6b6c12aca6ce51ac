//! One host's simulated NICs, as the transport `rc`, `uc` or `shm`.

use std::net::IpAddr;
use std::sync::Mutex;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{
    Address, Error, Link, Memory, Offer, Port, PortPair, Registration, Result, Transport,
};

use super::link::{Plug, ReliableLink};
use super::lossy::LossyLink;
use super::network::{ATOMIC_PORT, PathId, Shared};

/// The least distance that host memory has.
const NUMA_NODE: u8 = 3;

/// A port of 100 Gb/s with these classes and addresses, best first. IPv4 subnets are /24.
pub fn port(name: &str, addresses: &[(&str, &str)]) -> Port {
    let address = |&(class, ip): &(&str, &str)| {
        let (ip, prefix) = match ip.parse().expect("an IP address") {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), 120),
            IpAddr::V6(ip) => (ip, 64),
        };
        Address { bytes: ip.octets(), prefix, class: class.to_owned() }
    };
    Port {
        name: name.to_owned(),
        speed: 100_000,
        addresses: addresses.iter().map(address).collect(),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// With native remote access.
    Reliable,
    Lossy,
    /// A reliable stream, and mappings of allocated memory.
    Mapping,
}

pub struct Nics {
    pub network: Shared,
    pub side: usize,
    pub kind: Kind,
    /// False as when notifications are switched off.
    pub has_streams: bool,
    /// From every region to each port. Regions that share a PCI bridge with one count as a GPU's.
    pub distances: Vec<u8>,
}

pub struct Registered {
    network: Shared,
    side: usize,
    uncovered: Mutex<Vec<u8>>,
    key: u64,
    pub address: usize,
    nic_atomics: bool,
    distances: Vec<u8>,
}

struct Half(Box<dyn Link>);

impl Nics {
    fn link(&self, cable: u64, route: &PortPair) -> Box<dyn Link> {
        let plug = Plug { network: self.network.clone(), cable, side: self.side };
        match self.kind {
            Kind::Reliable => ReliableLink::boxed(plug, self.has_streams && route.lane == 0, true),
            Kind::Lossy => LossyLink::boxed(plug),
            Kind::Mapping => ReliableLink::mapping(plug, self.mapper(cable, route)),
        }
    }

    /// The dialler makes both ends, and leaves one with the cable.
    fn mapper(&self, cable: u64, route: &PortPair) -> Option<Box<dyn Link>> {
        if self.side == 1 {
            return self.network.lock().end(cable, 1).mapper.take();
        }
        let both = || {
            let shm = ferrywire_transport::open("shm", &Default::default())?;
            let (half, offer) = shm.offer(route)?;
            let (theirs, answer) = shm.answer(route, &offer)?;
            Result::Ok((half.complete(&answer)?, theirs))
        };
        let (ours, theirs) = both().expect("this host has shared memory");
        self.network.lock().end(cable, 1).mapper = Some(theirs);
        Some(ours)
    }

    fn check(&self, route: &PortPair) -> Result<()> {
        let is_there = self.ports()[route.local_port].addresses.contains(&route.local);
        if is_there { Ok(()) } else { Err(Error::failed("the port no longer has that address")) }
    }
}

impl Transport for Nics {
    fn ports(&self) -> Vec<Port> {
        self.network.lock().ports[self.side].clone()
    }

    fn lanes(&self) -> u8 {
        self.network.lock().limits.lanes
    }

    fn register(&self, memory: &Memory) -> Result<Option<Box<dyn Registration>>> {
        if self.kind != Kind::Reliable {
            return Ok(None);
        }
        let key = self.network.lock().next_id();
        self.network.lock().memories.insert(key, memory.clone());
        let ports = 0..self.distances.len();
        let registered = Registered {
            network: self.network.clone(),
            side: self.side,
            uncovered: Mutex::new(ports.clone().map(|port| port as u8).collect()),
            key,
            address: memory.address,
            nic_atomics: memory.nic_atomics,
            distances: self.distances.clone(),
        };
        let gpus = self.distances.iter().min().filter(|&&nearest| nearest < NUMA_NODE);
        for port in ports.filter(|&port| gpus.is_none_or(|&it| it == self.distances[port])) {
            // A port that refuses stays uncovered.
            let _ = registered.extend(port);
        }
        Ok(Some(Box::new(registered)))
    }

    fn may_block(&self) -> bool {
        false
    }

    fn offer(&self, route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)> {
        self.check(route)?;
        let cable = self
            .network
            .lock()
            .lay(PathId::Ports(route.local_port, route.remote_port), &route.local.class);
        Ok((Box::new(Half(self.link(cable, route))), cable.to_le_bytes().to_vec()))
    }

    fn answer(&self, route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        let link = self.link(u64::from_le_bytes(offer.try_into().expect("a cable's id")), route);
        self.check(route).map(|()| (link, Vec::new()))
    }
}

impl Offer for Half {
    fn complete(self: Box<Self>, _answer: &[u8]) -> Result<Box<dyn Link>> {
        Ok(self.0)
    }
}

impl Registration for Registered {
    fn key(&self) -> Vec<u8> {
        [&self.key.to_le_bytes()[..], &lock(&self.uncovered)].concat()
    }

    fn covers(&self, port: usize) -> bool {
        !lock(&self.uncovered).contains(&(port as u8))
    }

    fn extend(&self, port: usize) -> Result<()> {
        let mut network = self.network.lock();
        *network.registrations.entry((self.side, port)).or_default() += 1;
        if network.full_ports.contains(&(self.side, port)) {
            return Err(Error::failed("the NIC has no room for more pages"));
        }
        lock(&self.uncovered).retain(|&other| usize::from(other) != port);
        Ok(())
    }

    fn distances(&self) -> Vec<u8> {
        self.distances.clone()
    }

    fn atomic_ports(&self) -> Vec<usize> {
        self.nic_atomics.then_some(ATOMIC_PORT).into_iter().collect()
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.network.lock().memories.remove(&self.key);
    }
}
