//! Cutting operations into chunks, and giving each to the rail that will finish it first.

use std::collections::VecDeque;

use ferrywire_sys::sync::read;
use ferrywire_transport::{self as transport, Direction, Local, Post, Slices};

use super::operation::Data;
use super::rail::{Chunk, Rail, Request};
use super::wire::{ENTRY, Header, Kind, MAX_PIECES, Table};
use super::{Connection, OperationId};
use crate::Error;
use crate::memory::RegionCore;

/// A transfer up to this size takes one rail, and goes ahead of larger ones.
const SMALL: u64 = 64 << 10;
/// Room past a rail's window that only small transfers may use.
const SMALL_RESERVE: u64 = 256 << 10;
/// A large transfer moves this much before the next has its turn.
const QUANTUM: u64 = 2 << 20;
const MOST_CHUNKS_ON_A_RAIL: usize = 1024;
/// Rails that would finish within this factor of the best take turns.
const NEAR_ENOUGH: f64 = 1.25;
/// Smaller chunks tell more of a rail's delay than of its speed.
const TIMED_FROM: u64 = 32 << 10;
/// How many transfers are tried for one whose rails have room.
const LOOK_AHEAD: usize = 8;
/// For this many ticks after a small operation has met a large one, streams take half their chunk
/// and window. That costs a tenth of the bandwidth, and halves the wait behind them.
const COURTEOUS_TICKS: u8 = 10;
/// Chunks started in one go, which bounds how long the lock is held.
const BURST: usize = 256;

#[derive(Default)]
pub struct Schedule {
    small: VecDeque<OperationId>,
    large: VecDeque<OperationId>,
    /// What the first large transfer has had of its quantum.
    spent: u64,
    /// Where the search for a rail starts.
    rotation: usize,
    /// The last go ended for a reason that no event will announce.
    is_cut_short: bool,
    courteous_ticks: u8,
}

impl Schedule {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.small.is_empty() && self.large.is_empty()
    }

    /// Call as a small operation starts.
    #[inline]
    pub fn note_small(&mut self) {
        if !self.large.is_empty() {
            self.courteous_ticks = COURTEOUS_TICKS;
        }
    }

    pub fn tick(&mut self) {
        self.courteous_ticks = self.courteous_ticks.saturating_sub(1);
    }
}

/// Where and how a chunk is to go.
struct Placement {
    rail: usize,
    native: bool,
    budget: u64,
    timed: bool,
}

impl Connection {
    /// Queues an operation that has blocks to move.
    #[inline]
    pub(super) fn schedule(&mut self, index: usize) {
        let id = self.operations.id(index);
        let operation = &mut self.operations[index];
        let Some(data) = operation.data.as_ref().filter(|data| data.has_more()) else { return };
        if !std::mem::replace(&mut operation.is_scheduled, true) {
            let small = data.total <= SMALL;
            if small {
                self.schedule.note_small();
            }
            self.queue(small).push_back(id);
            if self.queue(small).len() > 2 * self.operations.len() {
                self.forget_ended();
            }
        }
    }

    /// A cancelled transfer stays in its queue, where those ahead of it may be stuck for long.
    fn forget_ended(&mut self) {
        let Self { schedule, operations, .. } = self;
        for queue in [&mut schedule.small, &mut schedule.large] {
            queue.retain(|&id| operations.find(id).is_some());
        }
    }

    /// Whether a turn would start something though nothing has arrived.
    pub(super) fn could_send_more(&self) -> bool {
        let has_room = |rail: &Rail| rail.outbox.bytes() == 0 && self.carries_data(rail);
        self.schedule.is_cut_short && !self.schedule.is_idle() && self.rails.iter().any(has_room)
    }

    #[inline]
    pub(super) fn send_data(&mut self) {
        if !self.schedule.is_idle() {
            self.send_chunks();
        }
    }

    fn send_chunks(&mut self) {
        self.schedule.is_cut_short = false;
        for _ in 0..BURST {
            if !(self.send_next(true) | self.send_next(false)) {
                return;
            }
            // Flushing may make room that these chunks took.
            self.schedule.is_cut_short = true;
        }
    }

    #[inline]
    fn queue(&mut self, small: bool) -> &mut VecDeque<OperationId> {
        if small { &mut self.schedule.small } else { &mut self.schedule.large }
    }

    /// Starts one chunk from one of the queues. False if none can go.
    #[inline]
    fn send_next(&mut self, small: bool) -> bool {
        let mut place = 0;
        while let Some(&id) = self.queue(small).get(place) {
            let Some(index) = self.operations.find(id).filter(|&index| self.may_send(index)) else {
                self.queue(small).remove(place);
                continue;
            };
            let Some(placement) = self.place(index, small) else {
                place += 1;
                // With one port, what stops one transfer stops them all.
                if place == LOOK_AHEAD || self.rails.len() <= 2 {
                    return false;
                }
                continue;
            };
            let bytes = self.send_chunk(index, &placement);
            if !self.may_send(index) {
                self.queue(small).remove(place);
                self.schedule.spent = 0;
                self.settle(index);
            } else if !small && place == 0 {
                self.schedule.spent += bytes;
                if self.schedule.spent >= QUANTUM {
                    self.schedule.spent = 0;
                    self.schedule.large.rotate_left(1);
                }
            }
            return true;
        }
        false
    }

    /// Whether an operation has more to start. If not, it counts as out of its queue.
    #[inline]
    fn may_send(&mut self, index: usize) -> bool {
        let operation = &mut self.operations[index];
        operation.is_scheduled = operation.stopped.is_none()
            && operation.failure.is_none()
            && operation.data.as_ref().is_some_and(Data::has_more);
        operation.is_scheduled
    }

    /// Chooses the rail for an operation's next chunk. `None` means that it has to wait.
    #[inline]
    fn place(&mut self, index: usize, small: bool) -> Option<Placement> {
        let operation = &self.operations[index];
        let data = operation.data.as_ref()?;
        let nearness = self.nearness(operation.local.as_deref(), data);

        // Lower is better: native access by distance, then a stream, then a spare socket's stream.
        let has_data_rail = self.rails.iter().any(|rail| rail.works() && self.carries_data(rail));
        let rank = |rail: &Rail| match (rail.works() && has_data_rail, self.carries_data(rail)) {
            (false, _) => None,
            (true, true) => nearness
                .as_ref()
                .and_then(|near| near.rank(rail, data))
                .or(rail.can.stream.then_some(1000)),
            (true, false) => rail.can.stream.then_some(1001),
        };
        let (mut best_rank, mut count) = (u32::MAX, 0u64);
        for rank in self.rails.iter().filter_map(rank) {
            if rank < best_rank {
                (best_rank, count) = (rank, 0);
            }
            count += u64::from(rank == best_rank);
        }
        let native = best_rank < 1000;
        let left = data.replays.last().map_or(data.left, |&(_, bytes)| bytes);
        let halved = u32::from(!native && !small && self.schedule.courteous_ticks > 0);
        let budget = |rail: &Rail| {
            // Shares stay small beside the window, or a slow rail could never be given one.
            let share = (data.total / (2 * count)).min(rail.can.window / 16).max(SMALL);
            left.min((rail.can.chunk >> halved).max(1)).min(if count > 1 {
                share
            } else {
                u64::MAX
            })
        };
        let finish = |rail: &Rail| rail.pace.time_for(rail.backlog + budget(rail));
        let is_candidate = |rail: &Rail| rank(rail) == Some(best_rank);
        let soonest = match count {
            0 => return None,
            1 => f64::INFINITY,
            _ => self
                .rails
                .iter()
                .filter(|r| is_candidate(r))
                .map(finish)
                .fold(f64::INFINITY, f64::min),
        };
        let first = self.schedule.rotation.min(self.rails.len());
        let chosen = (first..self.rails.len()).chain(0..first).find(|&index| {
            let rail = &self.rails[index];
            is_candidate(rail)
                && has_room(rail, (rail.can.window >> halved).max(1), native, small)
                && (count == 1 || finish(rail) <= soonest * NEAR_ENOUGH)
        })?;
        let budget = budget(&self.rails[chosen]);

        self.schedule.rotation = chosen + 1;
        Some(Placement { rail: chosen, native, budget, timed: count > 1 && budget >= TIMED_FROM })
    }

    /// How the two regions lie to the ports, if a NIC can reach both.
    #[inline]
    fn nearness<'a>(&self, local: Option<&'a RegionCore>, data: &'a Data) -> Option<Nearness<'a>> {
        data.remote.description.key.as_ref()?;
        let provider = self.provider.as_ref()?;
        let lands_on_device = data.direction == Direction::Read && local?.memory.device.is_some();
        if lands_on_device && !provider.transport.confirms_device_reads() {
            return None;
        }
        let provider = provider.index;
        let remote = &data.remote.description.distances;
        match local {
            None => Some(Nearness { local: None, remote }),
            Some(local) => Some(Nearness {
                local: Some(local.distances.get()?.get(provider)?.as_ref()?),
                remote,
            }),
        }
    }

    /// Starts one chunk, and returns its bytes: 0 if the rail turned out to be full.
    #[inline]
    fn send_chunk(&mut self, index: usize, placement: &Placement) -> u64 {
        let (operation, rail) = (&mut self.operations[index], &mut self.rails[placement.rail]);
        let Some(data) = &mut operation.data else { return 0 };
        let at = data.replays.last().map_or(data.next, |&(at, _)| at);
        let mut slices = Slices::new(&data.blocks, at, placement.budget);
        let local = operation.local.as_ref();
        let pieces = if placement.native {
            let provider = self.provider.as_ref().map_or(0, |provider| provider.index);
            let posted = post(rail, provider, local.map(|local| &**local), data, &mut slices);
            rail.is_full = slices.budget() == placement.budget;
            if let Err(cause) = posted {
                rail.fail(cause);
                self.has_faults = true;
            }
            0
        } else {
            match frame(rail, local, data, &mut slices) {
                Ok(pieces) => pieces,
                Err(cause) => {
                    operation.failure = Some(Error::system("cannot read the local region", cause));
                    return 0;
                }
            }
        };
        let (bytes, next) = (placement.budget - slices.budget(), slices.position());
        if bytes == 0 {
            return 0;
        }
        match data.replays.pop() {
            Some((_, left)) if left > bytes => data.replays.push((next, left - bytes)),
            Some(_) => {}
            None => (data.next, data.left) = (next, data.left - bytes),
        }
        let (cost, started) =
            (bytes + (pieces * ENTRY) as u64, placement.timed.then(|| self.node.clock.now()));
        let frame_end = rail.outbox.end();
        let chunk = Request::Chunk(Chunk { operation: index, at, bytes, cost, frame_end, started });
        if placement.native { &mut rail.posts } else { &mut rail.requests }.push_back(chunk);
        rail.backlog += cost;
        rail.bytes += bytes;
        operation.outstanding += 1;
        self.work += 1;
        self.activity += 1;
        bytes
    }
}

struct Nearness<'a> {
    /// `None` for bytes that would have to go inline.
    local: Option<&'a Vec<u8>>,
    remote: &'a [u8],
}

impl Nearness<'_> {
    #[inline]
    fn rank(&self, rail: &Rail, data: &Data) -> Option<u32> {
        let route = rail.route.as_ref().filter(|_| rail.can.rma)?;
        let here = match self.local {
            Some(distances) => distances.get(route.local_port).copied().unwrap_or(0),
            None if data.bytes.len() <= rail.can.inline => 0,
            None => return None,
        };
        Some(u32::from(here) + u32::from(self.remote.get(route.remote_port).copied().unwrap_or(0)))
    }
}

#[inline]
fn has_room(rail: &Rail, window: u64, native: bool, small: bool) -> bool {
    let window = window + if small { SMALL_RESERVE } else { 0 };
    // Large chunks wait outside the outbox, where a small one can still pass them.
    let is_clear =
        if native { !rail.is_full } else { small || rail.outbox.bytes() < SMALL as usize };
    is_clear
        && rail.backlog < window
        && rail.requests.len() + rail.posts.len() < MOST_CHUNKS_ON_A_RAIL
}

#[inline]
fn post(
    rail: &mut Rail,
    provider: usize,
    local: Option<&RegionCore>,
    data: &Data,
    slices: &mut Slices<'_>,
) -> transport::Result<()> {
    let description = &data.remote.description;
    let remote = match rail.keys.entry(description.id) {
        std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
        std::collections::btree_map::Entry::Vacant(new) => {
            new.insert(rail.link.import_key(description.key.as_deref().unwrap_or_default())?)
        }
    };
    let registrations = local.map(|local| read(&local.registrations));
    let local = match &registrations {
        None => Local::Inline(&data.bytes),
        Some(all) => Local::Registered(
            all.get(provider)
                .and_then(Option::as_deref)
                .ok_or_else(|| transport::Error::failed("the local region is not registered"))?,
        ),
    };
    // SAFETY: the blocks are in range, and a closing region waits for its posts or drops the link.
    unsafe { rail.link.post(Post { direction: data.direction, local, remote }, slices) }
}

/// Puts a write or a read in a rail's outbox, and returns how many pieces it has.
#[inline]
fn frame(
    rail: &mut Rail,
    local: Option<&std::sync::Arc<RegionCore>>,
    data: &Data,
    slices: &mut Slices<'_>,
) -> transport::Result<usize> {
    let kind = if data.direction == Direction::Write { Kind::Write } else { Kind::Read };
    let mut draft = rail.outbox.begin(Header::new(kind));
    let here = slices.clone().take(MAX_PIECES).map(|block| (block.local, block.len));
    let there = slices.take(MAX_PIECES).map(|block| (block.remote, block.len));
    let size = Table::encode(data.remote.description.id, there, draft.buffer());
    match (kind, local) {
        // SAFETY: the blocks are in range, and an operation on a closing region is stopped.
        (Kind::Write, Some(local)) => unsafe {
            draft.finish_with(local, here, size, rail.can.copy_below)?
        },
        (Kind::Write, None) => {
            for (offset, len) in here {
                draft.buffer().extend_from_slice(&data.bytes[offset as usize..][..len as usize]);
            }
            draft.finish();
        }
        _ => draft.finish(),
    }
    Ok(size.0)
}
