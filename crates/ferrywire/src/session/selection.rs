//! Which rails may carry a transfer, and what to ask for when better ones could.
//!
//! A GPU's bytes take only its nearest NICs, since crossing a CPU ruins peer-to-peer PCIe. Host
//! memory takes every NIC, the nearest first. If no rail joins two GPUs' NICs, one is asked for.
//! Failing that, this end's region is registered on a farther NIC, and at last the peer's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use ferrywire_host::Distance;
use ferrywire_transport::{Direction, PortPair};

use super::ids::RailIndex;
use super::operations::Data;
use super::rails::{RailState, Rails};
use super::transports::Choice;
use crate::memory::{Batch, Coverage, RegionCore};
use crate::wire::control::UNCOVERED;

/// For how many ticks transfers wait for a rail, and for a registration, before they go another way.
const RAIL_TICKS: u64 = 3;
const REGISTRATION_TICKS: u64 = 20;
/// The most rails that are asked for between two GPUs.
const MOST_PAIRS: usize = 8;
/// From this many rows of tensors on, those that are shorter than this on average take a stream.
const MANY_ROWS: usize = 4096;
const SHORT_ROW: u64 = 128;

pub struct Candidate {
    pub index: RailIndex,
    /// Another NIC is nearer to the host memory.
    pub is_far: bool,
}

#[derive(Default)]
pub struct Selection {
    pub is_native: bool,
    /// Lane by lane, so that neighbours are on different ports.
    pub bulk: Vec<Candidate>,
    /// The first lane of each of the nearest pairs of ports, whether or not it carries bulk.
    pub first_lanes: Vec<RailIndex>,
}

/// What would give a transfer a better rail.
pub enum Wish {
    /// A rail between a local and a remote port.
    Pair(usize, usize),
    Extend(Arc<RegionCore>, Vec<usize>),
    /// A key for all ports, to the peer's region with this id.
    Widen(u64),
}

/// All that a selection depends on, but for registrations.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    generation: u64,
    /// The local and the remote region, and the length of bytes that have none. `None` unless a
    /// NIC may move them.
    regions: Option<(Option<u64>, u64, usize)>,
}

#[derive(Default)]
pub struct Selector {
    /// The last selection, which serves until the regions or the rails change.
    key: Option<Key>,
    selection: Selection,
    pub wishes: Vec<Wish>,
    ticks: u64,
    /// The tick at which each pair of ports was first missed, and each region asked for.
    missed_pairs: BTreeMap<(usize, usize), u64>,
    extending: BTreeMap<u64, u64>,
    widening: BTreeMap<u64, u64>,
    wished_pairs: BTreeSet<(usize, usize)>,
}

impl Selector {
    pub fn tick(&mut self) {
        self.ticks += 1;
    }

    pub fn extended(&mut self, local: u64) {
        self.extending.remove(&local);
        self.key = None;
    }

    /// False if that was not asked for.
    pub fn widened(&mut self, remote: u64) -> bool {
        self.key = None;
        self.widening.remove(&remote).is_some()
    }

    /// `None` means that the transfer has to wait.
    #[inline(always)]
    pub fn select(
        &mut self,
        local: Option<&Arc<RegionCore>>,
        data: &Data,
        rails: &Rails,
        transport: &Choice,
    ) -> Option<&Selection> {
        let ends = Ends::of(local, data, transport);
        let regions = (local.map(|it| it.id), data.remote.description.id, data.bytes.len());
        let key = Key { generation: rails.generation, regions: ends.as_ref().map(|_| regions) };
        if self.key != Some(key) {
            self.key = self.select_anew(ends, rails).then_some(key);
        }
        self.key.map(|_| &self.selection)
    }

    #[inline(never)]
    fn select_anew(&mut self, ends: Option<Ends<'_>>, rails: &Rails) -> bool {
        self.selection.bulk.clear();
        self.selection.first_lanes.clear();
        if let Some(ends) = ends.filter(|ends| rails.iter().any(|it| ends.route(it).is_some())) {
            let [here, there] = ends.sides();
            let best = self.selection.take_native(&ends, rails);
            let awaits_rail = best != Some(0) && self.wish_for_pairs(&here, &there);
            if best.is_some() {
                return true;
            }
            if awaits_rail || self.wish_for_registration(&ends, rails) {
                return false;
            }
        }
        self.selection.take_streams(rails);
        !self.selection.bulk.is_empty()
    }

    /// True while such a rail may still be on its way.
    fn wish_for_pairs(&mut self, here: &Side<'_>, there: &Side<'_>) -> bool {
        let (local, remote) = (here.nearest_ports(), there.nearest_ports());
        let mut is_awaited = false;
        for turn in 0..local.len().max(remote.len()) {
            let pair = (local[turn % local.len()], remote[turn % remote.len()]);
            let missed_at = *self.missed_pairs.entry(pair).or_insert(self.ticks);
            is_awaited |= self.ticks < missed_at + RAIL_TICKS;
            // Every port has a rail to somewhere, which is enough for host memory.
            if here.is_on_gpu && there.is_on_gpu && self.wished_pairs.insert(pair) {
                self.wishes.push(Wish::Pair(pair.0, pair.1));
            }
        }
        is_awaited
    }

    /// True while a registration that would open a working rail is worth waiting for.
    fn wish_for_registration(&mut self, ends: &Ends<'_>, rails: &Rails) -> bool {
        let [here, there] = ends.sides();
        let routes = || rails.iter().filter_map(|rail| ends.route(rail));
        let may_extend = |port| ends.local.is_some_and(|(_, it)| it.may_extend(port));
        let openable = || {
            routes().filter(|route| may_extend(route.local_port) && there.covers(route.remote_port))
        };
        let length =
            |route: &&PortPair| here.distance(route.local_port) + there.distance(route.remote_port);
        let shortest = openable().map(|route| length(&route)).min();
        let remote = &ends.data.remote;
        let (asked, id, wish) = if let (Some((region, _)), Some(_)) = (ends.local, shortest) {
            let nearest = openable().filter(|route| Some(length(route)) == shortest);
            let ports: BTreeSet<_> = nearest.map(|route| route.local_port).collect();
            (&mut self.extending, region.id, Wish::Extend(region.clone(), Vec::from_iter(ports)))
        } else if remote.description.wider.get().is_none()
            && !remote.closed.load(Acquire)
            && routes().any(|route| !there.covers(route.remote_port))
        {
            (&mut self.widening, remote.description.id, Wish::Widen(remote.description.id))
        } else {
            return false;
        };
        let asked_at = *asked.entry(id).or_insert_with(|| {
            self.wishes.push(wish);
            self.ticks
        });
        self.ticks < asked_at + REGISTRATION_TICKS
    }
}

/// A frame describes thousands of such rows in one entry, where a NIC needs a request for each.
#[inline]
fn is_finely_strided(data: &Data) -> bool {
    let Batch::Runs(runs) = &data.blocks else { return false };
    runs.rows() >= MANY_ROWS && data.total < runs.rows() as u64 * SHORT_ROW
}

impl Selection {
    /// Takes the rails that reach both regions with the least detour, and gives that detour.
    fn take_native(&mut self, ends: &Ends<'_>, rails: &Rails) -> Option<u16> {
        let [here, there] = ends.sides();
        // The detour, and then the whole distance.
        let rank = |rail: &RailState| {
            let &PortPair { local_port: from, remote_port: to, .. } = ends.route(rail)?;
            (here.covers(from) && there.covers(to)).then(|| {
                (here.detour(from) + there.detour(to), here.distance(from) + there.distance(to))
            })
        };
        let best = rails.iter().filter_map(rank).min()?;
        self.is_native = true;
        for (index, rail) in rails.entries() {
            let Some(rank) = rank(rail).filter(|rank| rank.0 == best.0) else { continue };
            if rail.lane() == 0 && rank == best {
                self.first_lanes.push(index);
            }
            if !rail.is_for_messages {
                self.bulk.push(Candidate { index, is_far: rank != best });
            }
        }
        self.bulk.sort_by_key(|candidate| rails[candidate.index].lane());
        Some(best.0)
    }

    /// A socket stands in while the transport that carries the data has no stream.
    fn take_streams(&mut self, rails: &Rails) {
        let streams = || rails.entries().filter(|(_, rail)| rail.works() && rail.info.can.stream);
        let carries_data = streams().any(|(_, rail)| rail.carries_data);
        let all_drain = streams().all(|(_, rail)| rail.is_draining);
        let best = streams().filter(|(_, rail)| {
            rail.carries_data == carries_data && (all_drain || !rail.is_draining)
        });
        self.is_native = false;
        self.bulk.extend(best.map(|(index, _)| Candidate { index, is_far: false }));
    }
}

/// A transfer's regions, both of which the transport has registered.
struct Ends<'a> {
    /// `None` for bytes that would have to go inline.
    local: Option<(&'a Arc<RegionCore>, &'a Coverage)>,
    data: &'a Data,
}

impl<'a> Ends<'a> {
    #[inline]
    fn of(local: Option<&'a Arc<RegionCore>>, data: &'a Data, transport: &Choice) -> Option<Self> {
        data.remote.description.key.as_ref()?;
        if is_finely_strided(data) {
            return None;
        }
        let lands_on_device = data.direction == Direction::Read && local?.memory.device.is_some();
        if lands_on_device && !transport.confirms_device_reads {
            return None;
        }
        let local = match local {
            Some(region) => Some((region, region.coverage(transport.provider)?)),
            None => None,
        };
        Some(Self { local, data })
    }

    fn sides(&self) -> [Side<'a>; 2] {
        let (region, coverage) = self.local.unzip();
        let distances = coverage.map_or(&[][..], |it| &it.distances);
        let is_on_device = region.is_some_and(|it| it.memory.device.is_some());
        let remote = &self.data.remote;
        [
            Side::new(distances, coverage, is_on_device),
            Side::new(remote.description.newest_distances(), None, remote.is_on_device()),
        ]
    }

    /// The ports of a rail that could post the transfer, if they have its regions registered.
    fn route<'r>(&self, rail: &'r RailState) -> Option<&'r PortPair> {
        let can = &rail.info.can;
        let fits = self.local.is_some() || self.data.bytes.len() <= can.inline;
        rail.info.route.as_ref().filter(|_| rail.works_for_data() && can.rma && fits)
    }
}

/// One region as its host's ports see it.
struct Side<'a> {
    distances: &'a [u8],
    /// A peer tells this through the distances.
    coverage: Option<&'a Coverage>,
    nearest: u8,
    is_on_gpu: bool,
}

impl<'a> Side<'a> {
    fn new(distances: &'a [u8], coverage: Option<&'a Coverage>, is_on_device: bool) -> Self {
        let nearest = distances.iter().copied().min().unwrap_or(Distance::Unknown as u8);
        // Not every peer says what is on a GPU, but only a PCI device shares a bridge with a NIC.
        let is_on_gpu =
            !distances.is_empty() && (is_on_device || nearest < Distance::NumaNode as u8);
        Self { distances, coverage, nearest, is_on_gpu }
    }

    fn covers(&self, port: usize) -> bool {
        self.distances.get(port) != Some(&UNCOVERED)
            && self.coverage.is_none_or(|coverage| coverage.covers(port))
    }

    fn distance(&self, port: usize) -> u16 {
        self.distances.get(port).copied().unwrap_or(self.nearest).into()
    }

    /// The part of the distance that rules a port out while a nearer one works.
    fn detour(&self, port: usize) -> u16 {
        if self.is_on_gpu { self.distance(port) - u16::from(self.nearest) } else { 0 }
    }

    /// Never empty, and few whatever a peer claims.
    fn nearest_ports(&self) -> Vec<usize> {
        let ports = 0..self.distances.len().clamp(1, u8::MAX.into());
        let nearest = ports.clone().map(|port| self.distance(port)).min();
        ports.filter(|&port| Some(self.distance(port)) == nearest).take(MOST_PAIRS).collect()
    }
}
