//! Cutting operations into chunks, and giving each to the rail that will finish it first.

use std::collections::VecDeque;
use std::time::Duration;

use ferrywire_transport::{Direction, Position, whole_lines};

use super::ids::{OperationIndex, RailIndex};
use super::operations::{Data, Operations};
use super::rails::{RailState, Rails};
use super::route::{Facts, Route, route};
use super::transports::Choice;
use crate::limits::STAGED_BATCH;
use crate::memory::RegionCore;
use crate::wire::control::OperationId;

/// A transfer up to this size takes one rail, and goes ahead of larger ones.
pub const SMALL: u64 = 64 << 10;
/// Room past a rail's window that only small transfers may use.
const SMALL_RESERVE: u64 = 256 << 10;
/// A large transfer moves this much before the next has its turn.
const QUANTUM: u64 = 2 << 20;
const MOST_CHUNKS_ON_A_RAIL: usize = 1024;
/// One batch is gathered while another is sent. Small transfers get twice as much.
const MOST_GATHERING: u64 = 2 * STAGED_BATCH;
/// Rails that would finish within this factor of the best take turns.
const NEAR_ENOUGH: f64 = 1.25;
/// Smaller chunks tell more of a rail's delay than of its speed.
const TIMED_FROM: u64 = 32 << 10;
/// How many transfers are tried for one whose rails have room.
const LOOK_AHEAD: usize = 8;
/// For this many ticks after a small operation has met a large one, streams take half their chunk
/// and window. That costs a tenth of the bandwidth, and halves the wait behind them.
const LOW_LATENCY_TICKS: u8 = 10;

/// Lower is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Native {
        distance: u16,
    },
    Stream,
    /// A socket's, while another transport carries the data.
    SpareStream,
}

/// Where and how an operation's next chunk is to go.
#[derive(Clone, Copy)]
pub struct Assignment {
    pub operation: OperationIndex,
    pub rail: RailIndex,
    pub route: Route,
    pub at: Position,
    /// The most that it may hold.
    pub budget: u64,
    pub is_small: bool,
    /// A GPU gathers it, here or at the peer. Such chunks go in batches that share a driver call.
    pub is_batched: bool,
    pub(super) is_timed: bool,
    /// The operation's place in its queue.
    place: usize,
}

#[derive(Default)]
pub struct Scheduler {
    small: VecDeque<OperationId>,
    large: VecDeque<OperationId>,
    /// The two queues take turns.
    was_small: bool,
    /// What the first large transfer has had of its quantum.
    spent: u64,
    /// Where the search for a rail starts.
    rotation: usize,
    low_latency_ticks: u8,
}

impl Scheduler {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.small.is_empty() && self.large.is_empty()
    }

    /// Call as a small operation starts.
    #[inline]
    pub fn note_small(&mut self) {
        if !self.large.is_empty() {
            self.low_latency_ticks = LOW_LATENCY_TICKS;
        }
    }

    pub fn tick(&mut self, rails: &mut Rails) {
        self.low_latency_ticks = self.low_latency_ticks.saturating_sub(1);
        let paces =
            rails.iter().filter(|rail| rail.works_for_data()).map(|rail| rail.pace.time_for(1));
        let Some(best) = paces.reduce(f64::min) else { return };
        rails.iter_mut().for_each(|rail| rail.pace.decay(best.min(rail.pace.time_for(1))));
    }

    /// Queues an operation, if it has blocks to move and is not queued yet.
    #[inline]
    pub fn push(&mut self, operations: &mut Operations, index: OperationIndex) {
        let operation = &mut operations[index];
        let Some(data) = operation.data.as_ref().filter(|data| data.has_more()) else { return };
        let is_small = data.total <= SMALL;
        if std::mem::replace(&mut operation.is_scheduled, true) {
            return;
        }
        if is_small {
            self.note_small();
        }
        let queue = self.queue(is_small);
        queue.push_back(operations.id(index));
        // A cancelled transfer stays in its queue, where those ahead of it may be stuck for long.
        if queue.len() > 2 * operations.table.len() {
            queue.retain(|&id| operations.find(id).is_some());
        }
    }

    #[inline]
    fn queue(&mut self, is_small: bool) -> &mut VecDeque<OperationId> {
        if is_small { &mut self.small } else { &mut self.large }
    }

    /// The next chunk that can go. Report what became of it with [`Self::started`].
    #[inline(always)]
    pub fn next(
        &mut self,
        operations: &mut Operations,
        rails: &Rails,
        transport: &Choice,
    ) -> Option<Assignment> {
        let first_is_small = self.large.is_empty() || !self.was_small;
        for is_small in [first_is_small, !first_is_small] {
            if let Some(assignment) = self.next_of(is_small, operations, rails, transport) {
                return Some(assignment);
            }
        }
        None
    }

    #[inline(always)]
    fn next_of(
        &mut self,
        is_small: bool,
        operations: &mut Operations,
        rails: &Rails,
        transport: &Choice,
    ) -> Option<Assignment> {
        let mut place = 0;
        while let Some(&id) = self.queue(is_small).get(place) {
            let Some(index) = operations.find(id).filter(|&index| stays_queued(operations, index))
            else {
                self.queue(is_small).remove(place);
                continue;
            };
            if let Some(assignment) = self.assign(operations, index, rails, transport) {
                return Some(Assignment { place, ..assignment });
            }
            place += 1;
            // With one port and no copies, what stops one transfer stops them all.
            if place == LOOK_AHEAD
                || (!rails.may_stripe() && rails.iter().all(|rail| rail.gathering == 0))
            {
                break;
            }
        }
        None
    }

    /// Call once the operation has been advanced by `bytes`, or has failed.
    #[inline]
    pub fn started(&mut self, operations: &mut Operations, assignment: &Assignment, bytes: u64) {
        let &Assignment { operation, is_small, place, .. } = assignment;
        self.was_small = is_small;
        self.rotation = assignment.rail.0 + 1;
        if !stays_queued(operations, operation) {
            let queue = self.queue(is_small);
            if place == 0 {
                queue.pop_front()
            } else {
                queue.remove(place)
            };
            if !is_small && place == 0 {
                self.spent = 0;
            }
            operations.settle(operation);
        } else if !is_small && place == 0 {
            self.spent += bytes;
            if self.spent >= QUANTUM {
                self.spent = 0;
                self.large.rotate_left(1);
            }
        }
    }

    /// Chooses the rail for an operation's next chunk. `None` means that it has to wait.
    #[inline(always)]
    fn assign(
        &self,
        operations: &Operations,
        index: OperationIndex,
        rails: &Rails,
        transport: &Choice,
    ) -> Option<Assignment> {
        let local = operations[index].local.as_deref();
        let data = operations[index].data.as_ref().filter(|_| rails.data_rails() > 0)?;
        let distances = Distances::of(local, data, transport);
        let rank = |rail: &RailState| {
            let stream = if rail.carries_data { Rank::Stream } else { Rank::SpareStream };
            let native = distances.as_ref().and_then(|distances| distances.rank(rail, data));
            native.or(rail.info.can.stream.then_some(stream)).filter(|_| rail.works())
        };
        let mut ranks = rails.iter().filter_map(rank);
        let (best, count) = ranks.next().map(|first| {
            ranks.fold((first, 1), |(best, count), rank| match rank < best {
                true => (rank, 1),
                false => (best, count + u64::from(rank == best)),
            })
        })?;
        let is_local_on_device = local.is_some_and(|local| local.memory.device.is_some());
        let is_remote_on_device = data.remote.description.gpu.is_some();
        let route = route(Facts {
            direction: data.direction,
            bytes: data.total,
            blocks: data.blocks.len(),
            has_follow_up: false,
            is_mapped: false,
            needs_staging: local.is_some_and(RegionCore::needs_staging),
            is_local_on_device,
            is_remote_on_device,
            may_pack: false,
            is_same_host: transport.shares_memory,
            is_registered: matches!(best, Rank::Native { .. }),
        });

        let (at, left) = data.front();
        let is_small = data.total <= SMALL;
        let halved = u32::from(route != Route::Native && !is_small && self.low_latency_ticks > 0);
        let uses_gpu = route != Route::Native && (is_local_on_device || is_remote_on_device);
        let is_batched = uses_gpu
            && if data.direction == Direction::Write {
                is_local_on_device
            } else {
                is_remote_on_device
            };
        let budget = |rail: &RailState| {
            let can = &rail.info.can;
            let chunk =
                if uses_gpu { can.chunk.max(STAGED_BATCH.min(can.window / 2)) } else { can.chunk };
            left.min(longest_chunk(chunk >> halved, can.window, data.total, count))
        };
        let finish = |rail: &RailState| rail.pace.time_for(rail.backlog + budget(rail));
        let is_candidate = |rail: &&RailState| rank(rail) == Some(best);
        let soonest = (count > 1)
            .then(|| rails.iter().filter(is_candidate).map(finish).fold(f64::INFINITY, f64::min));
        let is_suitable = |rail: &RailState| {
            let window = (rail.info.can.window >> halved).max(1);
            (has_room(rail, window, route, is_small) || (is_batched && has_room_in_batch(rail)))
                && soonest.is_none_or(|soonest| finish(rail) <= soonest * NEAR_ENOUGH)
        };
        let first = if count == 1 { 0 } else { self.rotation.min(rails.span()) };
        let mut order = (first..rails.span()).chain(0..first).map(RailIndex);
        let rail =
            order.find(|&index| rails.get(index).filter(is_candidate).is_some_and(is_suitable))?;
        let budget = budget(&rails[rail]);
        let is_timed = count > 1 && budget >= TIMED_FROM;
        Some(Assignment {
            operation: index,
            rail,
            route,
            at,
            budget,
            is_small,
            is_batched,
            is_timed,
            place: 0,
        })
    }
}

impl Assignment {
    #[inline]
    pub(super) fn started_at(&self, now: Duration) -> Option<Duration> {
        self.is_timed.then_some(now)
    }
}

/// The most for one chunk of a transfer of `total` bytes that `rails` rails share.
#[inline]
fn longest_chunk(chunk: u64, window: u64, total: u64, rails: u64) -> u64 {
    // Shares stay small beside the window, or a slow rail could never be given one.
    let share = if rails == 1 { chunk } else { (total / (2 * rails)).min(window / 16).max(SMALL) };
    whole_lines(chunk.min(share)).max(1)
}

/// Whether an operation has more to start. If not, it counts as out of its queue.
#[inline]
fn stays_queued(operations: &mut Operations, index: OperationIndex) -> bool {
    let operation = &mut operations[index];
    operation.is_scheduled = operation.may_send();
    operation.is_scheduled
}

#[inline]
fn has_room(rail: &RailState, window: u64, route: Route, is_small: bool) -> bool {
    let window = window + if is_small { SMALL_RESERVE } else { 0 };
    let is_clear = match route {
        Route::Native => !rail.is_full,
        Route::Staged => rail.gathering < MOST_GATHERING << u8::from(is_small),
        _ => true,
    };
    // Large chunks wait outside the outbox, where a small one can still pass them.
    is_clear
        && !rail.is_busy
        && (is_small || !rail.is_congested)
        && rail.backlog < window
        && rail.requests.len() + rail.posts.len() < MOST_CHUNKS_ON_A_RAIL
}

fn has_room_in_batch(rail: &RailState) -> bool {
    rail.batch_room > 0 && !rail.is_congested && rail.requests.len() < MOST_CHUNKS_ON_A_RAIL
}

/// How far two regions lie from each port.
struct Distances<'a> {
    /// `None` for bytes that would have to go inline.
    local: Option<&'a [u8]>,
    remote: &'a [u8],
}

impl<'a> Distances<'a> {
    /// `None` unless a NIC can reach both.
    #[inline]
    fn of(local: Option<&'a RegionCore>, data: &'a Data, transport: &Choice) -> Option<Self> {
        data.remote.description.key.as_ref()?;
        let lands_on_device = data.direction == Direction::Read && local?.memory.device.is_some();
        if lands_on_device && !transport.confirms_device_reads {
            return None;
        }
        let local = match local {
            Some(local) => Some(local.distances.get()?.get(transport.provider)?.as_deref()?),
            None => None,
        };
        Some(Self { local, remote: &data.remote.description.distances })
    }

    #[inline]
    fn rank(&self, rail: &RailState, data: &Data) -> Option<Rank> {
        let route = rail.info.route.as_ref().filter(|_| rail.carries_data && rail.info.can.rma)?;
        let at =
            |distances: &[u8], port: usize| u16::from(distances.get(port).copied().unwrap_or(0));
        let here = match self.local {
            Some(distances) => at(distances, route.local_port),
            None if data.bytes.len() <= rail.info.can.inline => 0,
            None => return None,
        };
        Some(Rank::Native { distance: here + at(self.remote, route.remote_port) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_cut_falls_between_lines_of_128_bytes(
            total in 1..(64u64 << 20),
            chunk in 128..(8u64 << 20),
        ) {
            for gigabits in [10, 25, 40, 50, 56, 100, 200, 400, 800] {
                // As `rc` sizes its window.
                let window = (gigabits * 25_000u64).clamp(1 << 20, 16 << 20);
                for rails in 1..=8 {
                    let longest = longest_chunk(chunk, window, total, rails);
                    prop_assert!(longest.is_multiple_of(128) && (128..=chunk).contains(&longest));
                }
            }
        }
    }
}
