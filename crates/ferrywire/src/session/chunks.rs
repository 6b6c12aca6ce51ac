//! What a session has to put on its rails: ordered frames, and chunks of data.

use std::sync::Arc;

use ferrywire_transport::Position;

use super::additions::Addition;
use super::ids::RailIndex;
use super::operations::Data;
use super::rails::{Chunk, Request};
use super::route::Route;
use super::scheduler::{Assignment, Ways};
use super::state::Session;
use crate::error::Error;
use crate::limits::STAGED_BATCH;
use crate::memory::{CopyFailure, RegionCore};
use crate::wire::control::{OperationId, RailId};
use crate::wire::frame::{ENTRY, Header, Kind};

/// How much of an [`Assignment`] has been started.
pub struct Started {
    pub bytes: u64,
    /// Where the rest begins.
    pub next: Position,
    /// How many entries its table has.
    pub pieces: usize,
    /// Where its frame ends in the stream, if that points into its region.
    pub frame_end: u64,
}

impl Session {
    #[inline]
    pub fn has_ordered(&self) -> bool {
        self.ordered.has_unsent() || self.routed_for != self.rails.generation
    }

    /// The next ordered frame, which is to go into its rail's outbox now.
    #[inline(always)]
    pub fn poll_ordered(&mut self) -> Option<(RailIndex, Header, &[u8])> {
        if self.routed_for != self.rails.generation || self.ordered.is_moving() {
            self.routed_for = self.rails.generation;
            self.ordered.move_to(self.rails.best_stream(self.ordered.rail));
        }
        let frame = self.ordered.poll_send()?;
        if let Some(index) = frame.first_sending_of {
            self.operations[index].unsent = None;
        }
        if frame.header.kind == Kind::Control {
            self.rails[frame.rail].requests.push_back(Request::Ordered);
        } else {
            self.rails.push(frame.rail, Request::Ordered, false);
            self.rails[frame.rail].bytes += frame.body.len() as u64;
        }
        Some((frame.rail, frame.header, frame.body))
    }

    /// Whether every ordered frame has been given to a rail.
    #[inline]
    pub fn has_sent_all_ordered(&self) -> bool {
        self.ordered.is_all_on_rail()
    }

    /// How many ordered frames have been sent, and await their answers.
    #[inline]
    pub fn unanswered_frames(&self) -> usize {
        self.ordered.unanswered()
    }

    #[inline]
    pub fn has_chunks(&self) -> bool {
        !self.scheduler.is_idle()
    }

    /// Call before a round of [`Self::poll_chunk`], so that rails that were congested are tried.
    #[inline]
    pub fn begin_chunks(&mut self) {
        for rail in self.rails.iter_mut() {
            rail.is_congested = false;
            rail.is_busy = false;
            rail.batch_room = 0;
        }
    }

    /// The next chunk. Answer with `handle_chunk_*` or `handle_rail_congested`.
    #[inline(always)]
    pub fn poll_chunk(&mut self) -> Option<Assignment> {
        // Until a failed rail is dropped it counts as one for data, and a socket would stand in.
        if self.scheduler.is_idle() || self.rails.has_faults() {
            return None;
        }
        let transport = self.transports.selected()?;
        let ways = Ways {
            rails: &self.rails,
            transport,
            ordered: self.ordered.rail,
            is_behind_ordered: self.ordered.is_all_on_rail(),
        };
        self.scheduler.next(&mut self.operations, ways)
    }

    /// The local region and the blocks from which a chunk is cut.
    #[inline]
    pub fn source(&self, assignment: &Assignment) -> Option<(Option<&Arc<RegionCore>>, &Data)> {
        let operation = &self.operations[assignment.operation];
        Some((operation.local.as_ref(), operation.data.as_ref()?))
    }

    /// The rail takes no large chunk in this round.
    #[inline]
    pub fn handle_rail_congested(&mut self, index: RailIndex) {
        self.rails[index].is_congested = true;
    }

    /// The rail takes no chunk at all in this round.
    #[inline]
    pub fn handle_rail_busy(&mut self, index: RailIndex) {
        self.handle_rail_congested(index);
        self.rails[index].is_busy = true;
    }

    /// The chunk is on its rail. A post of no bytes is back-pressure.
    #[inline]
    pub fn handle_chunk_sent(&mut self, assignment: &Assignment, started: &Started) {
        let is_native = assignment.route == Route::Native;
        if started.bytes == 0 {
            return self.rails[assignment.rail].is_full = true;
        }
        let chunk = self.cut(assignment, started);
        self.put_on_rail(assignment.rail, chunk, is_native);
        if is_native {
            self.note_posted(assignment.operation, assignment.rail);
        }
        self.scheduler.started(&mut self.operations, assignment, started.bytes);
    }

    pub fn handle_chunk_failed(&mut self, assignment: &Assignment, failure: Error) {
        self.operations[assignment.operation].failure = Some(failure);
        self.scheduler.started(&mut self.operations, assignment, 0);
    }

    /// False is back-pressure.
    pub fn handle_addition_offered(
        &mut self,
        rail: RailIndex,
        addition: Addition,
        is_posted: bool,
    ) {
        self.additions.offered(&mut self.operations, &mut self.rails[rail], addition, is_posted);
    }

    /// The copier is gathering the chunk. Gives what `handle_chunk_gathered` needs.
    pub fn handle_chunk_gathering(
        &mut self,
        assignment: &Assignment,
        started: &Started,
    ) -> (OperationId, RailId, Chunk) {
        let chunk = self.cut(assignment, started);
        self.operations[assignment.operation].copies += 1;
        let rail = &mut self.rails[assignment.rail];
        rail.gathering += started.bytes;
        let ticket = (self.operations.id(assignment.operation), rail.info.id, chunk);
        self.scheduler.started(&mut self.operations, assignment, started.bytes);
        ticket
    }

    /// Gives the rail into whose outbox the chunk's frame is to go now, if it is still wanted.
    pub fn handle_chunk_gathered(
        &mut self,
        (id, rail, chunk): (OperationId, RailId, Chunk),
        failure: Option<CopyFailure>,
    ) -> Option<RailIndex> {
        let rail = self.rails.find(rail);
        rail.inspect(|&rail| self.rails[rail].gathering -= chunk.bytes);
        let index = self.operations.find(id)?;
        let operation = &mut self.operations[index];
        let is_wanted =
            failure.is_none() && operation.stopped.is_none() && operation.failure.is_none();
        if let Some(rail) = rail.filter(|&rail| is_wanted && self.rails[rail].works()) {
            operation.copies -= 1;
            self.put_on_rail(rail, chunk, false);
            return Some(rail);
        }
        self.requeue(&chunk);
        let failure = failure.map(|failure| self.operations.copy_failed(index, failure));
        self.operations.resolve_copy(index, failure);
        None
    }

    #[inline]
    fn cut(&mut self, assignment: &Assignment, started: &Started) -> Chunk {
        if assignment.is_batched {
            let rail = &mut self.rails[assignment.rail];
            let full = STAGED_BATCH.min(rail.info.can.window);
            let room = if rail.batch_room == 0 { full } else { rail.batch_room };
            rail.batch_room = room.saturating_sub(started.bytes);
        }
        let operation = &mut self.operations[assignment.operation];
        operation.outstanding += 1;
        operation.data.iter_mut().for_each(|data| data.advance(started.bytes, started.next));
        Chunk {
            operation: assignment.operation,
            at: assignment.at,
            bytes: started.bytes,
            cost: started.bytes + (started.pieces * ENTRY) as u64,
            frame_end: started.frame_end,
            started: assignment.started_at(self.now),
        }
    }

    #[inline]
    fn put_on_rail(&mut self, index: RailIndex, chunk: Chunk, is_native: bool) {
        self.rails.push(index, Request::Chunk(chunk), is_native);
        let rail = &mut self.rails[index];
        rail.backlog += chunk.cost;
        rail.bytes += chunk.bytes;
        if rail.info.crosses_network {
            self.flows.started(chunk.cost, self.now);
        }
    }
}
