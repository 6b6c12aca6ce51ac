//! An operation from its start to its end.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ferrywire_transport::{Direction, Position};
use serde::{Deserialize, Serialize};

use super::Connection;
use super::ordered::Lane;
use super::wire::Refusal;
use crate::batch::Batch;
use crate::budget::Shortage;
use crate::inbox::UNREAD_LIMIT;
use crate::mapped::CopyJob;
use crate::memory::RegionCore;
use crate::node::QUEUED_LIMIT;
use crate::remote::RemoteCore;
use crate::transfer::Completion;
use crate::{Atomic, Error, ErrorKind, Result};

/// Names an operation. Once that has ended, it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OperationId {
    pub(super) index: usize,
    pub(super) serial: u64,
}

/// What a submitter gets.
pub type Ticket = (OperationId, Arc<Completion>);

/// What is sent once an operation's data has all landed.
pub enum Follow {
    Notify(Vec<u8>),
    Signal { remote: Arc<RemoteCore>, offset: u64, atomic: Atomic },
}

impl Follow {
    /// The memory that it takes beside itself.
    #[inline]
    pub fn footprint(&self) -> usize {
        if let Self::Notify(data) = self { data.len() } else { 0 }
    }
}

/// What an operation is, beyond its data.
#[derive(Default)]
pub enum Role {
    #[default]
    Transfer,
    /// Its value is the word's old one.
    Atomic,
    /// A question to the peer's engine.
    Query,
    /// Waits for every earlier operation.
    Flush,
    /// A transfer over several pairs of regions, which waits for these parts.
    Join(Vec<OperationId>),
    /// One of those parts.
    Part,
    /// A large message that the peer is to read, from the region with this id.
    Announced { region: u64 },
    /// A receive that no message has matched. `key` finds it among the others.
    Posted { tag: u64, key: u64, offset: u64, len: u64 },
    /// A receive that is reading an announced message.
    Fetching { send: OperationId, capacity: u64 },
}

/// The blocks that an operation has yet to move over rails.
pub struct Data {
    pub direction: Direction,
    pub remote: Arc<RemoteCore>,
    /// The source of a small write that has no local region.
    pub bytes: Vec<u8>,
    pub blocks: Batch,
    pub total: u64,
    pub next: Position,
    /// Bytes from `next` on.
    pub left: u64,
    /// Stretches that were on a rail when it failed.
    pub replays: Vec<(Position, u64)>,
}

impl Data {
    #[inline]
    pub fn has_more(&self) -> bool {
        self.left > 0 || !self.replays.is_empty()
    }
}

/// The serial of a place that holds no operation.
pub const VACANT: u64 = 0;
/// What the smallest operation takes: its record, its outcome and its place in a queue.
pub const RECORD: usize = size_of::<Operation>() + size_of::<Completion>() + 128;
/// One operation counts as no more than this, so that a batch of any size can run.
const LARGEST_CHARGE: usize = QUEUED_LIMIT / 4;

#[derive(Default)]
pub struct Operation {
    pub serial: u64,
    pub role: Role,
    pub completion: Arc<Completion>,
    pub wakers: Vec<Waker>,
    pub local: Option<Arc<RegionCore>>,
    pub data: Option<Data>,
    pub copy: Option<Arc<CopyJob>>,
    pub follow: Option<Follow>,
    /// How many things it waits for: chunks, ordered frames, answers, other operations.
    pub outstanding: usize,
    /// Where one of those, an ordered frame, waits to be sent.
    pub unsent: Option<(Lane, u64)>,
    pub is_scheduled: bool,
    /// It starts nothing more, and ends so unless it has nothing more to start.
    pub stopped: Option<Error>,
    pub failure: Option<Error>,
    pub value: u64,
    /// How its value is counted if it succeeds.
    pub counts_as: Option<Direction>,
    pub parent: Option<usize>,
    /// Its share of the engine's limit on queued work.
    pub charge: usize,
    /// Whether the time of its end is kept.
    pub is_timed: bool,
}

impl Role {
    /// Whether it is this side's work, which a flush waits for.
    pub fn is_flushable(&self) -> bool {
        matches!(self, Self::Transfer | Self::Atomic | Self::Join(_) | Self::Announced { .. })
    }

    /// Whether the counters see it.
    fn is_counted(&self) -> bool {
        !matches!(self, Self::Query | Self::Flush | Self::Part)
    }
}

impl Connection {
    /// Starts an operation that holds `footprint` bytes beside its record.
    #[inline]
    pub(super) fn begin(&mut self, role: Role, footprint: usize) -> Result<(usize, Ticket)> {
        let charge = self.admit_operation(footprint)?;
        Ok(self.begin_admitted(role, charge))
    }

    /// Takes room for an operation, and gives its charge.
    #[inline]
    pub(super) fn admit_operation(&mut self, footprint: usize) -> Result<usize> {
        if let Some(why) = &self.ended {
            return Err(why.clone());
        }
        let charge = (RECORD + footprint).min(LARGEST_CHARGE);
        self.queued.charge(charge).map_err(|shortage| self.queue_full(shortage))?;
        Ok(charge)
    }

    #[inline]
    pub(super) fn begin_admitted(&mut self, role: Role, charge: usize) -> (usize, Ticket) {
        self.counters.in_flight += u64::from(role.is_counted());
        let index = self.operations.occupy(role);
        let operation = &mut self.operations[index];
        operation.charge = charge;
        (index, (OperationId { index, serial: operation.serial }, operation.completion.clone()))
    }

    /// One thing that an operation waited for is over.
    #[inline]
    pub(super) fn resolve(&mut self, index: usize, failure: Option<Error>) {
        let operation = &mut self.operations[index];
        operation.outstanding -= 1;
        if failure.is_some() && operation.failure.is_none() {
            operation.failure = failure;
        }
        self.settle(index);
    }

    /// Moves an operation on to its next stage, if nothing is outstanding.
    #[inline]
    pub(super) fn settle(&mut self, index: usize) {
        let operation = &mut self.operations[index];
        if operation.outstanding > 0 {
            return;
        }
        if let Some(failure) = operation.failure.take() {
            return self.finish(index, Err(failure));
        }
        let has_data = operation.data.as_ref().is_some_and(Data::has_more);
        if !has_data && operation.follow.is_none() {
            let value = operation.value;
            return self.finish(index, Ok(value));
        }
        if let Some(why) = operation.stopped.take().or_else(|| self.ended.clone()) {
            return self.finish(index, Err(why));
        }
        if !has_data && let Some(follow) = operation.follow.take() {
            self.send_follow(index, follow, Vec::new());
        }
    }

    pub(super) fn finish(&mut self, index: usize, outcome: Result<u64>) {
        let operation = &mut self.operations[index];
        let (serial, role) =
            (std::mem::replace(&mut operation.serial, VACANT), std::mem::take(&mut operation.role));
        let outcome = match role {
            Role::Announced { region } => self.end_announced(region, outcome),
            Role::Fetching { send, capacity } => self.end_fetch(send, capacity, outcome),
            _ => outcome,
        };
        let operation = self.operations.ending(index);
        let (parent, counts_as) = (operation.parent, operation.counts_as);
        // The caller may free or reuse the memory the moment that it sees the outcome.
        (operation.local, operation.copy) = (None, None);
        let (value, failure) = (*outcome.as_ref().unwrap_or(&0), outcome.as_ref().err().cloned());
        let now = if operation.is_timed { self.node.clock.now() } else { Duration::ZERO };
        operation.completion.end(outcome, now);
        self.queued.release(operation.charge);
        if !operation.wakers.is_empty() {
            self.effects.get_or_insert_default().wakers.append(&mut operation.wakers);
        }
        self.operations.vacate(index, serial, &role);
        if role.is_counted() {
            self.count(counts_as, failure.is_none().then_some(value));
        }
        self.work += 1;
        if let Some(parent) = parent {
            self.operations[parent].value += value;
            self.resolve(parent, failure.clone());
        }
        if role.is_flushable() && !self.operations.flushes.is_empty() {
            self.advance_flushes(serial, failure);
        }
    }

    fn advance_flushes(&mut self, ended: u64, failure: Option<Error>) {
        if failure.is_some() {
            for flush in self.operations.flushes.operation_failed(ended) {
                self.operations[flush].failure = failure.clone();
            }
        }
        self.finish_ready_flushes();
    }

    pub(super) fn finish_ready_flushes(&mut self) {
        while let Some(flush) = self.operations.flushes.ready() {
            self.settle(flush);
        }
    }

    #[inline]
    fn count(&mut self, counts_as: Option<Direction>, success: Option<u64>) {
        let counters = &mut self.counters;
        counters.in_flight -= 1;
        let Some(value) = success else { return counters.failures += 1 };
        counters.transfers += 1;
        match counts_as {
            Some(Direction::Write) => counters.bytes_written += value,
            Some(Direction::Read) => counters.bytes_read += value,
            None => {}
        }
    }

    pub fn cancel(&mut self, id: OperationId) {
        self.stop(id, &Error::new(ErrorKind::Cancelled, "the transfer was cancelled"));
        self.transmit_submitted();
    }

    /// Starts no more of an operation. It ends with `why` once what has started has drained.
    pub(super) fn stop(&mut self, id: OperationId, why: &Error) {
        let Some(index) = self.operations.find(id) else { return };
        let operation = &mut self.operations[index];
        if operation.stopped.replace(why.clone()).is_some() {
            return;
        }
        if operation.copy.as_ref().is_some_and(|copy| copy.stop(why)) {
            return self.resolve(index, Some(why.clone()));
        }
        if let Some((lane, key)) = operation.unsent.take() {
            self.ordered.withdraw(lane, key);
            return self.resolve(index, Some(why.clone()));
        }
        match &operation.role {
            Role::Flush | Role::Query => self.finish(index, Err(why.clone())),
            Role::Join(parts) => parts.clone().into_iter().for_each(|part| self.stop(part, why)),
            Role::Announced { .. } => self.retract(id),
            &Role::Posted { tag, key, .. } => {
                self.messages.unpost(tag, key);
                self.finish(index, Err(why.clone()));
            }
            _ => self.settle(index),
        }
    }

    /// Asks for a wake-up when an operation ends. False if it has.
    pub fn wake_at_end(&mut self, id: OperationId, waker: &Waker) -> bool {
        let Some(index) = self.operations.find(id) else { return false };
        let wakers = &mut self.operations[index].wakers;
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        true
    }

    #[cold]
    fn queue_full(&self, shortage: Shortage) -> Error {
        let cause = match shortage {
            Shortage::Limit => format!("queued work is at its limit of {} MiB", QUEUED_LIMIT >> 20),
            Shortage::Memory => "this process has too little memory left to queue more".to_owned(),
        };
        let message = format!(
            "{cause}, and {} transfers to peer {} are running; wait for some, and submit again",
            self.counters.in_flight,
            self.peer(),
        );
        Error::new(ErrorKind::QueueFull, message)
    }

    #[cold]
    pub(super) fn inbox_full(&self) -> Error {
        let message = format!(
            "peer {} has no room for the notification: it keeps at most {} MiB unread, and its \
             program must read them",
            self.peer(),
            UNREAD_LIMIT >> 20,
        );
        Error::new(ErrorKind::QueueFull, message)
    }

    #[cold]
    pub(super) fn refused(&self, index: usize, refusal: Refusal) -> Error {
        let peer = self.peer();
        let region = match &self.operations[index].data {
            Some(data) => format!("the region {:?}", data.remote.description.name),
            None => "the region".to_owned(),
        };
        let (kind, message) = match refusal {
            Refusal::Closed => (ErrorKind::Closed, format!("peer {peer} has closed {region}")),
            Refusal::OutOfRange => {
                (ErrorKind::AccessDenied, format!("peer {peer} refused a range outside {region}"))
            }
            Refusal::ReadOnly => {
                (ErrorKind::AccessDenied, format!("peer {peer} does not let {region} be written"))
            }
            Refusal::CopyFailed => (
                ErrorKind::System,
                format!(
                    "peer {peer} cannot copy {region}: its GPU or its mapped file has failed, and its log has the cause"
                ),
            ),
        };
        Error::new(kind, message)
    }
}
