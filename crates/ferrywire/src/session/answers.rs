//! The peer's answers to this end's requests.

use ferrywire_transport::Direction;

use super::action::Action;
use super::ids::RailIndex;
use super::operations::{Rider, Role};
use super::ordered::{OnAnswer, remembered};
use super::rails::{Chunk, Request};
use super::state::{Phase, Session};
use crate::error::{Cause, Error, ErrorKind};
use crate::limits::UNREAD_LIMIT;
use crate::wire::control::{CLOSED_BY_CHOICE, Goodbye, OperationId, RailId};
use crate::wire::frame::{Kind, Refusal, Verdict, Violation};

impl Session {
    /// So many of a rail's posts have completed, oldest first.
    pub fn handle_posts_completed(&mut self, index: RailIndex, count: usize) {
        for _ in 0..count {
            let Some(rail) = self.rails.get_mut(index) else { return };
            rail.is_full = false;
            rail.liveness.has_completed = true;
            match self.rails.pop(index, true) {
                Some(Request::Chunk(chunk)) => self.chunk_ended(index, chunk, None),
                Some(Request::Addition(chunk)) => {
                    let operation = self.operations.id(chunk.operation);
                    self.actions.push_back(Action::TakeFetched(index, operation));
                }
                Some(_) => self.probe_answered(index),
                None => {}
            }
        }
        self.additions.wake();
        self.release_drained_keys();
    }

    /// A NIC has made an operation's addition, to a word that held `old`.
    pub fn handle_fetched(&mut self, id: OperationId, old: u64) {
        let Some(index) = self.operations.find(id) else { return };
        if matches!(self.operations[index].role, Role::Atomic) {
            self.operations[index].value = old;
        }
        self.operations.resolve(index, None);
    }

    /// Whether a turn has something to do though nothing has arrived.
    #[inline]
    pub fn has_late_acks(&self) -> bool {
        self.has_late_acks
    }

    /// Call on each turn, and before a close, so that what the peer has acknowledged succeeds.
    #[inline]
    pub fn handle_late_acks(&mut self) {
        if !std::mem::take(&mut self.has_late_acks) {
            return;
        }
        for index in (0..self.rails.span()).map(RailIndex) {
            if let Err(violation) = self.take_late_acks(index) {
                self.handle_violation(violation);
            }
        }
    }

    #[inline]
    pub(super) fn take_late_acks(&mut self, index: RailIndex) -> Result<(), Violation> {
        let late = self.rails.get_mut(index).map_or(0, |rail| std::mem::take(&mut rail.late_acks));
        (0..late).try_for_each(|_| self.answered(index, Ok(0)))
    }

    /// The oldest request on a rail has an answer that is not data.
    #[inline]
    pub(super) fn answered(&mut self, index: RailIndex, verdict: Verdict) -> Result<(), Violation> {
        let Some(rail) = self.rails.get_mut(index) else { return Ok(()) };
        rail.liveness.has_replied = true;
        match *rail.requests.front().ok_or("an answer to nothing")? {
            Request::Chunk(chunk) | Request::Addition(chunk) => {
                let is_read = self.operations[chunk.operation].direction() == Some(Direction::Read);
                if is_read && verdict.is_ok() {
                    return Err("no data for a read");
                }
                // The caller may free its memory once this ends, so the outbox must be done with it.
                if chunk.frame_end > rail.sent {
                    return Err("an answer to a request that it cannot have read");
                }
                self.rails.pop(index, false);
                let failure =
                    verdict.err().map(|why| self.operations.refused(chunk.operation, why));
                self.chunk_ended(index, chunk, failure);
            }
            Request::Ordered => {
                self.rails.pop(index, false);
                self.ordered_answered(verdict);
            }
            Request::Probe => {
                self.rails.pop(index, false);
                self.probe_answered(index);
            }
        }
        Ok(())
    }

    #[inline]
    fn chunk_ended(&mut self, index: RailIndex, chunk: Chunk, failure: Option<Error>) {
        self.chunk_left(index, &chunk);
        self.operations.resolve(chunk.operation, failure);
    }

    /// A chunk no longer takes room on its rail.
    #[inline]
    pub(super) fn chunk_left(&mut self, index: RailIndex, chunk: &Chunk) {
        let rail = &mut self.rails[index];
        rail.backlog -= chunk.cost;
        if let Some(started) = chunk.started {
            rail.pace.record(chunk.cost, started, self.now);
        }
        if rail.info.crosses_network {
            let round_trip = rail.pace.round_trip.unwrap_or_default();
            self.flows.arrived(chunk.cost, self.now, round_trip, self.rails.data_rails());
        }
    }

    #[inline]
    pub(super) fn release_drained_keys(&mut self) {
        if !self.regions.has_draining_keys() {
            return;
        }
        let remote_of = |chunk: Chunk| {
            Some(self.operations[chunk.operation].data.as_ref()?.remote.description.id)
        };
        let is_used = |region| {
            self.rails
                .iter()
                .flat_map(|rail| rail.posted_chunks())
                .any(|chunk| remote_of(chunk) == Some(region))
        };
        self.regions.release_keys(is_used, &mut self.ordered, &mut self.actions);
    }

    fn probe_answered(&mut self, index: RailIndex) {
        if !self.rails[index].is_up {
            self.with_dialler(|dialler, context| dialler.rail_proven(context, index));
        }
    }

    #[inline]
    fn ordered_answered(&mut self, verdict: Verdict) {
        let Some((kind, on_answer)) = self.ordered.answered() else { return };
        match on_answer {
            OnAnswer::Nothing | OnAnswer::Await(_) | OnAnswer::Received(_) => {}
            OnAnswer::Claimed(claim) => self.claim_answered(claim),
            OnAnswer::Settled(index) => self.settlement_answered(index, verdict),
            OnAnswer::Fenced(rail) => self.replay(rail),
            OnAnswer::Established => self.establish(),
            OnAnswer::Unreachable => self.give_up(),
            OnAnswer::Resolve(index) => {
                if self.operations[index].rider == Rider::Sent
                    && !self.rider_answered(index, verdict)
                {
                    return self.operations.resolve(index, None);
                }
                let operation = &mut self.operations[index];
                if let (Role::Atomic, Ok(old)) = (&operation.role, verdict) {
                    operation.value = old;
                }
                self.operations.counters.notifications_sent +=
                    u64::from(kind == Kind::Notify && verdict.is_ok());
                let failure = verdict.err().map(|refusal| match (kind, refusal) {
                    (Kind::Notify, Refusal::INBOX_FULL) => inbox_full(&self.peer),
                    _ => self.operations.refused(index, refusal),
                });
                self.operations.resolve(index, failure);
            }
        }
    }

    /// The peer has dropped its end of a rail, so what was on it may be sent again.
    fn replay(&mut self, rail: RailId) {
        self.actions.push_back(Action::CloseParked(rail));
        let (chunks, report) = self.failover.fenced(rail);
        if let Some(report) = report {
            self.operations.counters.failovers += 1;
            tracing::warn!("peer {}: {report}; its work moves to the other rails", self.peer);
        }
        for chunk in chunks.into_iter().rev() {
            if !self.operations.has_landed(chunk.operation) {
                self.requeue(&chunk);
            }
            self.operations.resolve(chunk.operation, None);
        }
    }

    pub(super) fn requeue(&mut self, chunk: &Chunk) {
        if let Some(data) = &mut self.operations[chunk.operation].data {
            data.replays.push((chunk.at, chunk.bytes));
        }
        self.scheduler.push(&mut self.operations, chunk.operation);
    }

    pub(super) fn establish(&mut self) {
        tracing::debug!("peer {}: connected over {}", self.peer, self.rails.active);
        self.actions
            .extend(self.transports.selected().map(|choice| Action::Established(choice.name)));
        if matches!(self.phase, Phase::Connecting) {
            self.phase = Phase::Open;
        }
    }

    /// The peer is alive, and no transport reaches it.
    fn give_up(&mut self) {
        let reasons = self.dialler.as_ref().map(|dialler| dialler.reasons()).unwrap_or_default();
        self.say_goodbye(&format!("no transport works ({reasons})"));
        let message = format!("no transport reaches peer {} ({reasons})", self.peer);
        self.end(Error::new(ErrorKind::Unsupported, message).because(Cause::NoPath));
    }

    /// The peer reads no more of an announced message.
    pub(super) fn message_finished(&mut self, send: OperationId, received: bool) {
        let Some(index) = self.operations.find(send) else { return };
        let operation = &self.operations[index];
        if !matches!(operation.role, Role::Announced { .. }) || operation.unsent.is_some() {
            return;
        }
        let failure = (!received).then(|| {
            operation.stopped.clone().unwrap_or_else(|| {
                let message = format!("peer {} gave up receiving the message", self.peer);
                Error::new(ErrorKind::Cancelled, message)
            })
        });
        self.operations.resolve(index, failure);
    }

    /// Takes the answers that a goodbye repeats, and ends.
    pub(super) fn accept_goodbye(&mut self, goodbye: Goodbye) {
        while let Some(oldest) = self.ordered.oldest_unanswered()
            && goodbye.expected.wrapping_sub(oldest) as i32 > 0
        {
            self.ordered_answered(remembered(&goodbye.verdicts, oldest));
        }
        goodbye.received.into_iter().for_each(|send| self.message_finished(send, true));
        self.failover.first_fault = None;
        let cause =
            if goodbye.reason == CLOSED_BY_CHOICE { Cause::PeerClosed } else { Cause::PeerGaveUp };
        let error = self.lost_error(cause, &goodbye.reason);
        tracing::debug!("{error}");
        self.end(error);
    }
}

#[cold]
fn inbox_full(peer: &str) -> Error {
    let message = format!(
        "peer {peer} has no room for the notification: it keeps at most {} MiB unread, and its \
         program must read them",
        UNREAD_LIMIT >> 20,
    );
    Error::new(ErrorKind::QueueFull, message)
}
