//! Cutting operations into chunks, and giving each to the rail that will finish it first.

use std::collections::VecDeque;
use std::time::Duration;

use ferrywire_transport::{Direction, Position, whole_lines};

use super::ids::{OperationIndex, RailIndex};
use super::operations::Operations;
use super::rails::{RailState, Rails};
use super::route::{Facts, Route, route};
use super::selection::{Candidate, Selection, Selector};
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
/// How many rails are compared at a time, so that a choice costs no more on a host with many.
const COMPARED: usize = 8;
/// A write up to this size keeps to the rail on which its notification can follow it.
const MOST_FOLLOWED: u64 = 256 << 10;
/// Larger chunks are cut at whole pages, so that aligned memory gives aligned requests.
const PAGE: u64 = 4096;
/// Smaller chunks tell more of a rail's delay than of its speed.
const TIMED_FROM: u64 = 32 << 10;
/// How many transfers are tried for one whose rails have room.
const LOOK_AHEAD: usize = 8;
/// For this many ticks after a small operation has met a large one, streams take half their window
/// and a quarter of their chunk. That costs some bandwidth, and shortens the wait behind them.
const LOW_LATENCY_TICKS: u8 = 10;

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
    /// Where the next search for a rail is to start.
    rotation: usize,
}

/// What chunks can travel on.
#[derive(Clone, Copy)]
pub struct Ways<'a> {
    pub rails: &'a Rails,
    pub transport: &'a Choice,
    /// The rail of the ordered frames.
    pub ordered: Option<RailIndex>,
    /// Every ordered frame is on that rail, so a chunk there would follow them all.
    pub is_behind_ordered: bool,
}

#[derive(Default)]
pub struct Scheduler {
    pub selector: Selector,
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
        self.selector.tick();
        self.low_latency_ticks = self.low_latency_ticks.saturating_sub(1);
        let paces =
            rails.iter().filter(|rail| rail.works_for_data()).map(|rail| rail.pace.time_for(1));
        let Some(best) = paces.reduce(f64::min) else { return };
        for rail in rails.iter_mut().filter(|rail| rail.backlog == 0) {
            rail.pace.decay(best.min(rail.pace.time_for(1)));
        }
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
    pub fn next(&mut self, operations: &mut Operations, ways: Ways<'_>) -> Option<Assignment> {
        let first_is_small = self.large.is_empty() || !self.was_small;
        for is_small in [first_is_small, !first_is_small] {
            if let Some(assignment) = self.next_of(is_small, operations, ways) {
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
        ways: Ways<'_>,
    ) -> Option<Assignment> {
        let mut place = 0;
        while let Some(&id) = self.queue(is_small).get(place) {
            let Some(index) = operations.find(id).filter(|&index| stays_queued(operations, index))
            else {
                self.queue(is_small).remove(place);
                continue;
            };
            if let Some(assignment) = self.assign(operations, index, ways) {
                return Some(Assignment { place, ..assignment });
            }
            place += 1;
            // With only streams and no copies, what stops one transfer stops them all.
            let is_plain = |rail: &RailState| rail.gathering == 0 && !rail.info.can.rma;
            if place == LOOK_AHEAD || ways.rails.iter().all(is_plain) {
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
        self.rotation = assignment.rotation;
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
        &mut self,
        operations: &Operations,
        index: OperationIndex,
        Ways { rails, transport, ordered, is_behind_ordered }: Ways<'_>,
    ) -> Option<Assignment> {
        let data = operations[index].data.as_ref().filter(|_| rails.data_rails() > 0)?;
        let selection =
            self.selector.select(operations[index].local.as_ref(), data, rails, transport)?;
        let local = operations[index].local.as_deref();
        let is_local_on_device = local.is_some_and(|local| local.memory.device.is_some());
        let is_remote_on_device = data.remote.description.gpu.is_some();
        let route = route(Facts {
            direction: data.direction,
            bytes: data.total,
            blocks: data.blocks.rows(),
            has_follow_up: false,
            has_file: false,
            is_mapped: false,
            needs_staging: local.is_some_and(RegionCore::needs_staging),
            is_local_on_device,
            is_remote_on_device,
            may_pack: false,
            is_same_host: transport.shares_memory,
            is_registered: selection.is_native,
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
        let budget = |rail: &RailState, shared_by: usize| {
            let can = &rail.info.can;
            // A GPU's chunk is only halved, as each costs a driver call.
            let chunk = match uses_gpu {
                true => can.chunk.max(STAGED_BATCH.min(can.window / 2)) >> halved,
                false => can.chunk >> (2 * halved),
            };
            left.min(longest_chunk(chunk, rail, data.total, shared_by as u64))
        };
        let has_room = |rail: &RailState| {
            let window = (rail.window() >> halved).max(1);
            has_room(rail, window, route, is_small) || (is_batched && has_room_in_batch(rail))
        };

        let first_lane = first_lane(selection, ordered).filter(|&lane| {
            let rail = &rails[lane];
            let is_followed = rail.info.stream_follows_writes && operations.may_be_followed(index);
            let room = match (is_followed, rail.is_for_messages) {
                (true, _) => MOST_FOLLOWED,
                (false, true) => SMALL,
                (false, false) => 0,
            };
            data.total <= room && rail.backlog + left <= room && has_room(rail)
        });
        let (rail, shared_by, rotation) = match (first_lane, &selection.bulk[..]) {
            (_, all) if !selection.is_native && operations.awaits_claim(index) => {
                let rail = ordered.filter(|&rail| {
                    is_behind_ordered
                        && all.iter().any(|it| it.index == rail)
                        && has_room(&rails[rail])
                });
                (rail?, all.len(), self.rotation)
            }
            (Some(rail), _) => (rail, 1, self.rotation),
            (None, [only]) => (has_room(&rails[only.index]).then_some(only.index)?, 1, 0),
            (None, all) => {
                let finish =
                    |rail: &RailState| rail.pace.time_for(rail.backlog + budget(rail, all.len()));
                let place = soonest(all, rails, self.rotation, finish, has_room)?;
                (all[place].index, all.len(), place + 1)
            }
        };
        let budget = budget(&rails[rail], shared_by);
        let is_timed = (shared_by > 1 || rails[rail].info.crosses_network) && budget >= TIMED_FROM;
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
            rotation,
        })
    }
}

/// The lane for what must not queue behind bulk: that of the ordered frames, if it will do.
#[inline]
fn first_lane(selection: &Selection, ordered: Option<RailIndex>) -> Option<RailIndex> {
    let first = *selection.first_lanes.first()?;
    Some(ordered.filter(|rail| selection.first_lanes.contains(rail)).unwrap_or(first))
}

/// The place of the first candidate from `start` on that has room, and that would finish about as
/// soon as any of its neighbours.
fn soonest(
    all: &[Candidate],
    rails: &Rails,
    start: usize,
    finish: impl Fn(&RailState) -> f64,
    has_room: impl Fn(&RailState) -> bool,
) -> Option<usize> {
    let rail = |place: usize| &rails[all[place].index];
    (start..start + all.len()).step_by(COMPARED).find_map(|first| {
        let group = (first..first + COMPARED.min(all.len())).map(|place| place % all.len());
        group.clone().find(|&place| has_room(rail(place)))?;
        // Only what the near NICs cannot keep up with crosses to the other socket.
        let is_light = group.clone().any(|place| !all[place].is_far && rail(place).backlog < SMALL);
        let places = group.filter(|&place| !(is_light && all[place].is_far));
        let mut finishes = [f64::INFINITY; COMPARED];
        finishes.iter_mut().zip(places.clone()).for_each(|(it, place)| *it = finish(rail(place)));
        let latest = finishes.into_iter().fold(f64::INFINITY, f64::min) * NEAR_ENOUGH;
        let mut timely = places.zip(finishes).filter(|&(_, finish)| finish <= latest);
        timely.find_map(|(place, _)| has_room(rail(place)).then_some(place))
    })
}

impl Assignment {
    #[inline]
    pub(super) fn started_at(&self, now: Duration) -> Option<Duration> {
        self.is_timed.then_some(now)
    }
}

/// The most for one chunk of a transfer of `total` bytes that `rails` rails share.
#[inline]
fn longest_chunk(chunk: u64, rail: &RailState, total: u64, rails: u64) -> u64 {
    if rails == 1 {
        return aligned(chunk);
    }
    // Shares stay small beside the window, or a slow rail could never be given one.
    let share = (total / (2 * rails)).min(rail.info.can.window / 16).min(rail.window() / 4);
    aligned(chunk.min(share.max(SMALL)))
}

#[inline]
fn aligned(limit: u64) -> u64 {
    if limit < SMALL { whole_lines(limit).max(1) } else { limit - limit % PAGE }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_cut_falls_between_lines_and_a_long_one_between_pages(limit in 128..(8u64 << 20)) {
            let unit = if limit < SMALL { 128 } else { PAGE };
            let cut = aligned(limit);
            prop_assert!(cut.is_multiple_of(unit) && limit - cut < unit);
        }
    }
}
