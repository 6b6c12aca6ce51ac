//! Operations from their start to their end.
//!
//! An operation counts what it waits for. When that reaches 0 it sends what follows its data, or
//! ends. What other parts must then do is left as an [`Event`], and the outcome stays unpublished
//! until [`Operations::drain_ended`], so that nothing uses the memory once the caller sees it.

mod flushes;
mod record;
mod table;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ferrywire_transport::Direction;
pub use record::{Claim, Data, FollowUp, Operation, Rider, Role};
pub use table::RegionId;

use self::table::Table;
use super::ids::{OperationIndex, RailIndex};
use super::ordered::Class;
use super::stopwatch::{Start, TransferWatch};
use crate::budget::{Account, Budget, Shortage};
use crate::completion::Completion;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::QUEUED_LIMIT;
use crate::memory::CopyFailure;
use crate::stats::Counters;
use crate::wire::control::{FIRST_ALIAS, OperationId};
use crate::wire::frame::Refusal;

/// What the smallest operation takes: its record, its outcome and its place in a queue.
pub const RECORD: usize = size_of::<Operation>() + size_of::<Completion>() + 128;
/// One operation counts as no more than this, so that a batch of any size can run.
const LARGEST_CHARGE: usize = QUEUED_LIMIT / 4;
/// A queue of this size has room even when other peers have taken all that they may.
const SHORT_QUEUE: usize = 512 << 10;
/// A notification that rides behind its write is copied, in case it has to be sent again.
const LARGEST_RIDER: usize = 4 << 10;

/// What a submitter gets.
pub type Ticket = (OperationId, Arc<Completion>);

pub enum Event {
    /// The operation waits until this has been sent and answered.
    FollowUp(OperationId, FollowUp),
    /// Its last chunk has been posted on this rail, where its follow-up may ride behind.
    Posted(OperationId, RailIndex),
    /// It moves nothing more, and waits for its lease to be settled.
    Settle(OperationId, Claim),
    /// Its frame, which has not been sent, is to be taken back.
    Unqueue(Class, u64),
    Unpost {
        tag: u64,
        key: u64,
    },
    Retract(OperationId),
    StopCopy(OperationId, Error),
    /// An announced message has ended, so its region may no longer be needed.
    SendEnded {
        region: u64,
    },
    FetchEnded {
        send: OperationId,
        received: bool,
    },
}

/// An outcome to publish.
pub struct Ended<'a> {
    pub completion: &'a Completion,
    pub outcome: Result<u64>,
    pub is_timed: bool,
    pub wakers: &'a mut Vec<Waker>,
}

pub struct Operations {
    pub table: Table,
    pub counters: Counters,
    pub watch: TransferWatch,
    pub events: VecDeque<Event>,
    ended: VecDeque<(OperationIndex, Result<u64>)>,
    account: Account,
    /// The operations that wait for room.
    ready: Vec<OperationIndex>,
    /// Why the connection ended.
    closed: Option<Error>,
    peer: String,
}

impl Operations {
    pub fn new(budget: &Arc<Budget>, peer: &str) -> Self {
        Self {
            table: Table::default(),
            counters: Counters::default(),
            watch: TransferWatch::default(),
            events: VecDeque::new(),
            ended: VecDeque::new(),
            account: Account::new(budget),
            ready: Vec::new(),
            closed: None,
            peer: peer.to_owned(),
        }
    }

    #[inline]
    pub fn find(&self, id: OperationId) -> Option<OperationIndex> {
        self.table.find(id)
    }

    #[inline]
    pub fn id(&self, index: OperationIndex) -> OperationId {
        self.table.id(index)
    }

    /// Starts an operation that holds `footprint` bytes beside its record.
    #[inline(always)]
    pub fn begin(&mut self, role: Role, footprint: usize) -> Result<(OperationIndex, Ticket)> {
        if let Some(why) = &self.closed {
            return Err(why.clone());
        }
        let charge = (RECORD + footprint).min(LARGEST_CHARGE);
        self.account.charge(charge).map_err(|shortage| self.queue_full(shortage))?;
        Ok(self.begin_with(role, charge))
    }

    /// Starts one whose room is counted elsewhere.
    #[inline]
    pub fn begin_uncharged(&mut self, role: Role) -> (OperationIndex, Ticket) {
        self.begin_with(role, 0)
    }

    #[inline(always)]
    fn begin_with(&mut self, role: Role, charge: usize) -> (OperationIndex, Ticket) {
        self.counters.in_flight += u64::from(role.is_counted());
        let is_transfer = role.is_flushable();
        let index = self.table.occupy(role);
        let ticket = self.ticket(index);
        let operation = &mut self.table[index];
        operation.charge = charge;
        if is_transfer {
            operation.start = self.watch.begin(ticket.0);
        }
        (index, ticket)
    }

    pub fn stamp(&mut self, now: Duration) {
        for (id, start) in self.watch.stamp(now) {
            if let Some(index) = self.table.find(id) {
                self.table[index].start = start;
            }
        }
    }

    /// When the transfer began that an operation belongs to. `None` if it is no transfer's.
    pub fn start_of(&self, index: OperationIndex) -> Option<Start> {
        let operation = self.table.get(index)?;
        match operation.parent {
            Some(parent) => self.start_of(parent),
            None => operation.role.is_flushable().then_some(operation.start),
        }
    }

    #[inline]
    fn ticket(&self, index: OperationIndex) -> Ticket {
        (self.id(index), self[index].completion.clone())
    }

    pub fn flush(&mut self) -> Result<Ticket> {
        let (_, ticket) = self.begin(Role::Flush, 0)?;
        self.finish_ready_flushes();
        Ok(ticket)
    }

    /// An operation that ends once the queue is short.
    pub fn ready(&mut self) -> Ticket {
        // One whose handle has gone serves again, so that asking in a loop takes no memory.
        let is_unobserved =
            |&&index: &&OperationIndex| Arc::strong_count(&self[index].completion) == 1;
        let index = self.ready.iter().find(is_unobserved).copied().unwrap_or_else(|| {
            let (index, _) = self.begin_uncharged(Role::Ready);
            self.ready.push(index);
            index
        });
        let ticket = self.ticket(index);
        self.finish_ready();
        ticket
    }

    fn finish_ready(&mut self) {
        if self.account.used() <= SHORT_QUEUE || self.table.running() == 0 {
            std::mem::take(&mut self.ready).into_iter().for_each(|index| self.finish(index, Ok(0)));
        }
    }

    /// One thing that an operation waited for is over.
    #[inline]
    pub fn resolve(&mut self, index: OperationIndex, failure: Option<Error>) {
        let operation = &mut self[index];
        operation.outstanding -= 1;
        if failure.is_some() && operation.failure.is_none() {
            operation.failure = failure;
        }
        self.settle(index);
    }

    /// As [`Self::resolve`], for a copy.
    #[inline]
    pub fn resolve_copy(&mut self, index: OperationIndex, failure: Option<Error>) {
        self[index].copies -= 1;
        self.resolve(index, failure);
    }

    /// Moves an operation on to its next stage, if nothing is outstanding.
    #[inline]
    pub fn settle(&mut self, index: OperationIndex) {
        let operation = &mut self.table[index];
        if operation.outstanding > 0 {
            return;
        }
        if let Some(claim) = operation.claim.take() {
            operation.outstanding += 1;
            return self.events.push_back(Event::Settle(self.id(index), claim));
        }
        if let Some(failure) = operation.failure.take() {
            return self.finish(index, Err(failure));
        }
        let has_data = operation.data.as_ref().is_some_and(Data::has_more);
        if !has_data && operation.follow_up.is_none() {
            let value = operation.value;
            return self.finish(index, Ok(value));
        }
        if let Some(why) = operation.stopped.take().or_else(|| self.closed.clone()) {
            return self.finish(index, Err(why));
        }
        if !has_data && let Some(follow_up) = operation.follow_up.take() {
            operation.outstanding += 1;
            self.events.push_back(Event::FollowUp(self.id(index), follow_up));
        }
    }

    #[inline]
    pub fn finish(&mut self, index: OperationIndex, mut outcome: Result<u64>) {
        let (serial, role) = self.table.retire(index);
        match role {
            Role::Announced { region } => self.events.push_back(Event::SendEnded { region }),
            Role::Fetching { send, capacity } => {
                self.events.push_back(Event::FetchEnded { send, received: outcome.is_ok() });
                outcome = outcome.and_then(|len| self.check_fit(len, capacity));
            }
            Role::Delivering { len: capacity, .. } => {
                outcome = outcome.and_then(|len| self.check_fit(len, capacity));
            }
            _ => {}
        }
        let operation = self.table.retired(index);
        let parent = operation.parent;
        self.account.release(operation.charge);
        if role.is_flushable() {
            self.watch.end(operation.start);
        }
        if role.is_counted() {
            count(&mut self.counters, operation.counts_as, &outcome);
        }
        let has_dependants = parent.is_some() || !self.table.flushes.is_empty();
        let shared = has_dependants.then(|| outcome.clone());
        self.ended.push_back((index, outcome));
        if let Some(outcome) = shared {
            self.tell_dependants(parent, role.is_flushable().then_some(serial), outcome);
        }
        if !self.ready.is_empty() {
            self.finish_ready();
        }
    }

    fn tell_dependants(
        &mut self,
        parent: Option<OperationIndex>,
        flushable: Option<u64>,
        outcome: Result<u64>,
    ) {
        if let Some(parent) = parent {
            self[parent].value += outcome.as_ref().unwrap_or(&0);
            return self.resolve(parent, outcome.err());
        }
        let Some(serial) = flushable else { return };
        if let Err(failure) = outcome {
            for flush in self.table.flushes.operation_failed(serial) {
                self[flush].failure = Some(failure.clone());
            }
        }
        self.finish_ready_flushes();
    }

    fn finish_ready_flushes(&mut self) {
        while let Some(flush) = self.table.flushes.ready() {
            self.settle(flush);
        }
    }

    /// Starts no more of an operation. It ends with `why` once what has started has drained.
    pub fn stop(&mut self, id: OperationId, why: &Error) {
        let Some(index) = self.find(id) else { return };
        let operation = &mut self.table[index];
        if operation.stopped.replace(why.clone()).is_some() {
            return;
        }
        if operation.copies > 0 {
            self.events.push_back(Event::StopCopy(id, why.clone()));
        }
        if let Some((class, key)) = operation.unsent.take() {
            self.events.push_back(Event::Unqueue(class, key));
            return self.resolve(index, Some(why.clone()));
        }
        match &operation.role {
            Role::Flush | Role::Query => self.finish(index, Err(why.clone())),
            Role::Ready => {
                self.ready.retain(|&waiting| waiting != index);
                self.finish(index, Err(why.clone()));
            }
            Role::Whole(parts) => parts.clone().into_iter().for_each(|part| self.stop(part, why)),
            Role::Announced { .. } => self.events.push_back(Event::Retract(id)),
            &Role::Posted { tag, key, .. } => {
                self.events.push_back(Event::Unpost { tag, key });
                self.finish(index, Err(why.clone()));
            }
            _ => self.settle(index),
        }
    }

    /// The connection has ended. Each operation ends now, or with its last copy.
    pub fn close(&mut self, why: &Error) {
        self.closed = Some(why.clone());
        for index in std::mem::take(&mut self.ready) {
            self.finish(index, Err(why.clone()));
        }
        for id in
            self.table.matching(|it| matches!(it.role, Role::Whole(_)) && it.rider == Rider::Sent)
        {
            // Its frame will have no answer, though its last part may still have to end.
            self.resolve(OperationIndex(id.index), Some(why.clone()));
        }
        // Flushes and wholes end with what they wait for, unless that is a frame behind the parts.
        let leaves = self.table.matching(|operation| match &operation.role {
            Role::Flush => false,
            Role::Whole(parts) => parts.iter().all(|&part| self.find(part).is_none()),
            _ => true,
        });
        for id in leaves {
            let Some(index) = self.find(id) else { continue };
            let has_landed = self.has_landed(index);
            let operation = &mut self.table[index];
            if operation.copies == 0 {
                let outcome = match has_landed {
                    true => operation.failure.take().map_or(Ok(operation.value), Err),
                    false => Err(why.clone()),
                };
                self.finish(index, outcome);
                continue;
            }
            if std::mem::replace(&mut operation.outstanding, operation.copies) > operation.copies {
                operation.failure.get_or_insert_with(|| why.clone());
            }
            self.events.push_back(Event::StopCopy(id, why.clone()));
        }
    }

    /// Gives up every record without trusting what it says, as after a panic.
    pub fn abandon(&mut self, why: &Error) -> Vec<Operation> {
        self.closed = Some(why.clone());
        self.ready.clear();
        self.events.clear();
        self.ended.clear();
        self.counters.failures += std::mem::take(&mut self.counters.in_flight);
        self.account.release(self.account.used());
        self.account.trim();
        std::mem::take(&mut self.table).into_records()
    }

    /// Shows each outcome once, and frees its record. True if there was any.
    #[inline]
    pub fn drain_ended(&mut self, mut publish: impl FnMut(Ended<'_>)) -> bool {
        let has_any = !self.ended.is_empty();
        while let Some((index, outcome)) = self.ended.pop_front() {
            let Operation { local, completion, wakers, is_timed, .. } = self.table.retired(index);
            // The caller may free or reuse the memory the moment that it sees the outcome.
            *local = None;
            publish(Ended { completion, outcome, is_timed: *is_timed, wakers });
            self.table.vacate(index);
        }
        if self.closed.is_some() || self.ended.capacity() > 4096 {
            self.ended = VecDeque::new();
            self.table.free_if_idle();
            self.account.trim();
        }
        has_any
    }

    /// Asks for a wake-up when an operation ends. False if it has.
    pub fn wake_at_end(&mut self, id: OperationId, waker: &Waker) -> bool {
        let Some(index) = self.find(id) else { return false };
        let wakers = &mut self[index].wakers;
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        true
    }

    /// The operation that its caller has a handle on.
    pub fn whole_of(&self, id: OperationId) -> &Operation {
        let operation = &self[OperationIndex(id.index)];
        operation.parent.map_or(operation, |parent| &self[parent])
    }

    /// Whether it is a sound write, and all that a follow-up still waits for.
    #[inline]
    pub fn may_be_followed(&self, index: OperationIndex) -> bool {
        let operation = &self[index];
        let whole = operation.parent.map_or(operation, |parent| &self[parent]);
        let is_sound = |it: &Operation| it.stopped.is_none() && it.failure.is_none();
        whole.follow_up.as_ref().is_some_and(|it| it.footprint() <= LARGEST_RIDER)
            && whole.rider == Rider::Untried
            && whole.claim.is_none()
            && (operation.parent.is_none() || whole.outstanding == 1)
            && operation.direction() == Some(Direction::Write)
            && is_sound(operation)
            && is_sound(whole)
    }

    /// Whether the owner of its lease may not know its aliases yet.
    #[inline]
    pub fn awaits_claim(&self, index: OperationIndex) -> bool {
        let claim = self[index].parent.and_then(|parent| self[parent].claim);
        claim.is_some_and(|claim| !claim.is_known)
    }

    /// Whether the peer has applied a frame that rode behind the last of its data.
    pub fn has_landed(&self, index: OperationIndex) -> bool {
        self.whole_of(self.id(index)).rider == Rider::Applied
    }

    /// How many transfers these belong to whose handles are gone, so that nobody sees them fail.
    pub fn count_unobserved(&self, operations: &[OperationId]) -> u64 {
        let is_unobserved = |whole: &&Operation| {
            whole.role.is_flushable() && Arc::strong_count(&whole.completion) == 1
        };
        let wholes = operations.iter().map(|&id| self.whole_of(id)).filter(is_unobserved);
        let mut serials: Vec<_> = wholes.map(|whole| whole.serial).collect();
        serials.sort_unstable();
        serials.dedup();
        serials.len() as u64
    }

    #[inline]
    fn check_fit(&self, len: u64, capacity: u64) -> Result<u64> {
        if len <= capacity {
            return Ok(len);
        }
        let peer = &self.peer;
        let message =
            format!("peer {peer} sent a message of {len} bytes to a receive of {capacity}");
        Err(Error::new(ErrorKind::Truncated, message))
    }

    #[cold]
    fn queue_full(&self, shortage: Shortage) -> Error {
        let cause = match shortage {
            Shortage::Limit => format!("queued work is at its limit of {} MiB", QUEUED_LIMIT >> 20),
            Shortage::Memory => "this process has too little memory left to queue more".to_owned(),
        };
        let message = format!(
            "{cause}, and {} transfers to peer {} are running; wait for some, and submit again",
            self.counters.in_flight, self.peer,
        );
        Error::new(ErrorKind::QueueFull, message)
    }

    /// The error of an operation that the peer has refused.
    #[cold]
    pub fn refused(&self, index: OperationIndex, refusal: Refusal) -> Error {
        let peer = &self.peer;
        let region = match &self[index].data {
            Some(data) if data.addressed >= FIRST_ALIAS && refusal == Refusal::Closed => {
                format!("the lease, or else the region {:?}", data.remote.description.name)
            }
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

    /// The error of an operation whose own region could not be copied.
    #[cold]
    pub fn copy_failed(&self, index: OperationIndex, failure: CopyFailure) -> Error {
        match (failure, &self[index].local) {
            (CopyFailure::Failed(cause), _) => Error::system("cannot copy the local region", cause),
            (CopyFailure::Closed, Some(local)) => local.closed_error(),
            (CopyFailure::Closed, None) => Error::closed("the local region is closed"),
        }
    }
}

#[inline]
fn count(counters: &mut Counters, counts_as: Option<Direction>, outcome: &Result<u64>) {
    counters.in_flight -= 1;
    let Ok(value) = outcome else { return counters.failures += 1 };
    counters.transfers += 1;
    match counts_as {
        Some(Direction::Write) => counters.bytes_written += value,
        Some(Direction::Read) => counters.bytes_read += value,
        None => {}
    }
}

impl Index<OperationIndex> for Operations {
    type Output = Operation;

    #[inline]
    fn index(&self, index: OperationIndex) -> &Operation {
        &self.table[index]
    }
}

impl IndexMut<OperationIndex> for Operations {
    #[inline]
    fn index_mut(&mut self, index: OperationIndex) -> &mut Operation {
        &mut self.table[index]
    }
}
