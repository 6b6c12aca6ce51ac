//! Queue pairs that belong to no link: the borrower, usually a GPU kernel, works their rings.
//!
//! They are all on one port, because two NICs' atomics are not atomic against each other.

use std::sync::Arc;

use super::layouts::Layouts;
use crate::verbs::pair::{Poster, QueuePair, Service, Shape};
use crate::verbs::pinning::{Pinned, Pinning};
use crate::verbs::ports::{Ports, Trial};
use crate::verbs::setup::{Hello, Unconnected};
use crate::{Address, DeviceRoute, Error, ErrorKind, Memory, Options, Port, PortPair, Result};

/// Both rings then have at least 512 places, which hold several whole waves' requests.
const SHAPE: Shape =
    Shape { service: Service::Reliable, poster: Poster::Gpu, depth: 256, receives: 0, inline: 32 };

/// The one port.
pub struct Lender {
    ports: Arc<Ports>,
    adapter: usize,
    index: usize,
    port: Port,
}

impl Lender {
    /// Takes the working port nearest to `memory`. `turn` chooses among equally near ones.
    pub fn open(options: &Options, memory: &Memory, turn: usize) -> Result<Self> {
        let trial = Trial { shape: SHAPE, inspect: |pair| Layouts::of(pair).map(drop) };
        let ports = Ports::open(None, &Options { named: true, ..options.clone() }, &trial)?;
        let place = ports.place_of(memory);
        let distance = |adapter: usize| Some(ports.adapters[adapter].distance(place.as_ref()?));
        let mut usable: Vec<_> = (ports.owners().zip(ports.describe()).enumerate())
            .map(|(index, (adapter, port))| (adapter, index, port))
            .filter(|(adapter, _, port)| {
                !port.addresses.is_empty() && ports.adapters[*adapter].device.has_atomics()
            })
            .collect();
        let nearest =
            usable.iter().map(|&(adapter, ..)| distance(adapter)).min().ok_or_else(|| {
                Error::new(
                    ErrorKind::Absent,
                    "no ConnectX NIC here has both atomics and a port that is up",
                )
            })?;
        usable.retain(|&(adapter, ..)| distance(adapter) == nearest);
        let (adapter, index, port) = usable.swap_remove(turn % usable.len());
        Ok(Self { ports: Arc::new(ports), adapter, index, port })
    }

    /// What a peer passes to [`Self::offer`].
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Registers memory under one key. PCI ordering stays strict, so that a flag lands after the
    /// data that it announces.
    pub fn register(&self, memory: &Memory) -> Result<Registered> {
        let adapter = &self.ports.adapters[self.adapter];
        let mut pinned = None;
        let mut pin = |route: DeviceRoute<'_>| {
            let plain = Pinning::plain(adapter, memory, route);
            pinned = Some(Pinning { atomics: memory.nic_atomics, ..plain }.pin(None)?);
            Ok(())
        };
        match &memory.device {
            Some(gpu) => gpu.register(&mut pin)?,
            None => pin(DeviceRoute::PeerMemory)?,
        }
        let whole = |pinned: Pinned| match (&pinned.local.keys[..], &pinned.remote.keys.keys[..]) {
            (&[local_key], &[remote_key]) => Some(Registered {
                address: pinned.local.base,
                local_key,
                remote_key,
                _pinned: pinned,
            }),
            _ => None,
        };
        pinned.and_then(whole).ok_or_else(|| {
            Error::failed(format!("{} has no single key for {} bytes", self.port.name, memory.len))
        })
    }

    /// Makes `count` queue pairs for one peer, which may be this port itself.
    pub fn offer(&self, peer: &Port, count: usize) -> Result<Bundle> {
        let (local, remote) = best_addresses(&self.port, peer).ok_or_else(|| {
            let (own, peer) = (&self.port.name, peer.name.escape_debug());
            Error::failed(format!("{own} and the peer's {peer} have no kind of address in common"))
        })?;
        let route = PortPair { local_port: self.index, local, remote_port: 0, remote, lane: 0 };
        let halves = (0..count).map(|_| Unconnected::new(&self.ports, &route, SHAPE));
        Ok(Bundle { halves: halves.collect::<Result<_>>()? })
    }
}

/// Both ends choose the same two: on one subnet if they can, and then each port's best.
fn best_addresses(own: &Port, peer: &Port) -> Option<(Address, Address)> {
    let share_a_subnet = |one: &Address, other: &Address| {
        let differing = u128::from_be_bytes(one.bytes) ^ u128::from_be_bytes(other.bytes);
        differing.leading_zeros() >= one.prefix.max(other.prefix).into()
    };
    (own.addresses.iter().enumerate())
        .flat_map(|one| peer.addresses.iter().enumerate().map(move |other| (one, other)))
        .filter(|((_, one), (_, other))| one.class == other.class)
        .min_by_key(|&((rank, one), (other_rank, other))| {
            let tie = (&one.class, one.bytes.min(other.bytes), one.bytes.max(other.bytes));
            (!share_a_subnet(one, other), rank + other_rank, tie)
        })
        .map(|((_, one), (_, other))| (one.clone(), other.clone()))
}

/// Memory that the lent queue pairs reach, until this is dropped.
pub struct Registered {
    /// The first byte, as the NIC knows it.
    pub address: u64,
    pub local_key: u32,
    pub remote_key: u32,
    _pinned: Pinned,
}

/// Queue pairs that await the same number of a peer's.
pub struct Bundle {
    halves: Vec<Unconnected>,
}

/// The first queue pair's [`Hello`], and the number and nonce of each.
type Description = (Vec<u8>, Vec<(u32, u32)>);

impl Bundle {
    /// What the peer passes to [`Self::connect`].
    pub fn describe(&self) -> Vec<u8> {
        let hellos = || self.halves.iter().map(|half| &half.hello);
        let description: Description = (
            hellos().next().map(Hello::encode).unwrap_or_default(),
            hellos().map(|hello| (hello.queue_pair, hello.nonce)).collect(),
        );
        postcard::to_stdvec(&description).expect("plain data always serialises")
    }

    pub fn connect(self, description: &[u8]) -> Result<Vec<LentPair>> {
        let (first, numbers) = (postcard::from_bytes::<Description>(description).ok())
            .filter(|(_, numbers)| numbers.len() == self.halves.len())
            .ok_or_else(|| Error::failed("the peer has made a different number of queue pairs"))?;
        let first = Hello::decode(&first)?;
        let connect = |(half, (queue_pair, nonce)): (Unconnected, _)| {
            let peer = Hello { queue_pair, nonce, ..first.clone() };
            let path = half.path(&peer);
            (half.pair.ready_to_receive(path).and_then(|()| half.pair.ready_to_send(path)))
                .map_err(|cause| {
                    Error::os(&format!("connecting {}", half.describe(&peer)), cause)
                })?;
            Ok(LentPair { layouts: Layouts::of(&half.pair)?, _pair: half.pair })
        };
        self.halves.into_iter().zip(numbers).map(connect).collect()
    }
}

/// A connected queue pair whose rings are unused. Dropping it stops the NIC, and frees them.
pub struct LentPair {
    pub layouts: Layouts,
    _pair: QueuePair,
}

// SAFETY: the layouts are only addresses. Whoever uses them answers for that.
unsafe impl Send for LentPair {}
// SAFETY: as above.
unsafe impl Sync for LentPair {}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(addresses: &[(&str, u8)]) -> Port {
        let address = |&(class, subnet): &(&str, u8)| Address {
            bytes: [subnet, addresses.len() as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
            prefix: 8,
            class: class.into(),
        };
        Port {
            name: "mlx5_0:1".into(),
            speed: 0,
            addresses: addresses.iter().map(address).collect(),
        }
    }

    #[test]
    fn both_ends_choose_the_same_addresses_and_prefer_one_subnet() {
        let one = port(&[("v2", 1), ("v2", 2), ("v1", 3)]);
        for (other, subnets) in [
            (port(&[("v2", 9), ("v2", 2)]), Some((2, 2))),
            (port(&[("v2", 2), ("v2", 1)]), Some((1, 1))),
            (port(&[("v1", 9)]), Some((3, 9))),
            (port(&[("ib", 1)]), None),
        ] {
            let chosen = best_addresses(&one, &other);
            assert_eq!(chosen.as_ref().map(|(own, peer)| (own.bytes[0], peer.bytes[0])), subnets);
            assert_eq!(chosen.map(|(own, peer)| (peer, own)), best_addresses(&other, &one));
        }
    }
}
