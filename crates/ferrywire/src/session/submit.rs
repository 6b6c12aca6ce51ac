//! A caller's requests. Their arguments have been checked against their regions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::task::Waker;

use ferrywire_transport::{Direction, Position};

use super::action::{Action, MappedTransfer};
use super::additions::Addition;
use super::ids::OperationIndex;
use super::operations::{Claim, Data, FollowUp, RECORD, Role, Ticket};
use super::ordered::{Class, Entry, OnAnswer};
use super::route::{AtomicRoute, Facts, Route, atomic_route, route};
use super::state::Session;
use crate::atomic::Atomic;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_NAME;
use crate::memory::{Batch, RegionCore, RemoteCore};
use crate::wire::control::{Control, OperationId};
use crate::wire::frame::{AFTER_WRITE, Kind, Word, charge};

/// Blocks that lie within one pair of regions, with the rights that they need.
pub struct Part {
    pub direction: Direction,
    /// `None` for a write of `bytes`.
    pub local: Option<Arc<RegionCore>>,
    pub bytes: Vec<u8>,
    pub remote: Arc<RemoteCore>,
    pub blocks: Batch,
    pub total: u64,
}

impl Part {
    /// The memory that it takes while it is queued.
    #[inline]
    fn footprint(&self) -> usize {
        let is_copy = self.local.as_ref().is_some_and(|local| local.is_copy);
        self.blocks.footprint() + self.bytes.len() + if is_copy { self.total as usize } else { 0 }
    }
}

/// One transfer made of several parts.
pub struct Whole {
    pub direction: Direction,
    pub parts: Vec<Part>,
    /// The bytes that the caller has already moved.
    pub copied: u64,
    pub follow_up: Option<FollowUp>,
    /// Nothing moves until so many calls of [`Session::release`].
    pub holds: u8,
}

impl Session {
    /// A region that closes after this has passed finds the operation.
    #[inline]
    pub fn check_open(
        &self,
        local: Option<&RegionCore>,
        remote: Option<&RemoteCore>,
    ) -> Result<()> {
        if let Some(why) = self.error() {
            return Err(why.clone());
        }
        if let Some(local) = local.filter(|local| local.gate().is_closed()) {
            return Err(local.closed_error());
        }
        match remote {
            Some(remote) if remote.closed.load(Acquire) => Err(remote.closed_error(&self.peer)),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub fn transfer(&mut self, part: Part, follow_up: Option<FollowUp>) -> Result<Ticket> {
        self.check_open(part.local.as_deref(), Some(&part.remote))?;
        let footprint = part.footprint() + follow_up.as_ref().map_or(0, FollowUp::footprint);
        let (index, ticket) = self.operations.begin(Role::Transfer, footprint)?;
        let operation = &mut self.operations[index];
        operation.value = part.total;
        operation.counts_as = Some(part.direction);
        operation.follow_up = follow_up;
        self.start(index, part);
        Ok(ticket)
    }

    pub fn transfer_parts(&mut self, whole: Whole) -> Result<Ticket> {
        self.start_whole(whole, None)
    }

    pub(super) fn start_whole(&mut self, whole: Whole, claim: Option<Claim>) -> Result<Ticket> {
        let Whole { direction, parts, copied, follow_up, holds } = whole;
        parts
            .iter()
            .try_for_each(|part| self.check_open(part.local.as_deref(), Some(&part.remote)))?;
        let footprint = parts.iter().map(|part| RECORD + part.footprint()).sum::<usize>()
            + follow_up.as_ref().map_or(0, FollowUp::footprint);
        let (whole, ticket) = self.operations.begin(Role::Whole(Vec::new()), footprint)?;
        let operation = &mut self.operations[whole];
        // One more than the parts, as those may end while they are being started.
        operation.outstanding = parts.len() + 1;
        operation.value = copied;
        operation.counts_as = Some(direction);
        operation.follow_up = follow_up;
        operation.claim = claim;
        operation.holds = holds;
        let mut ids = Vec::with_capacity(parts.len());
        for (place, part) in (0..).zip(parts) {
            let (index, (id, _)) = self.operations.begin_uncharged(Role::Part);
            self.operations[index].parent = Some(whole);
            self.operations[index].value = part.total;
            ids.push(id);
            let addressed = claim.map_or(part.remote.description.id, |it| it.number + place);
            self.attach(index, part, addressed);
            if holds == 0 {
                self.launch(index);
            }
        }
        self.operations[whole].role = Role::Whole(ids);
        self.operations.resolve(whole, None);
        Ok(ticket)
    }

    /// Has the time of an operation's end kept.
    pub fn time(&mut self, id: OperationId) {
        if let Some(index) = self.operations.find(id) {
            self.operations[index].is_timed = true;
        }
    }

    /// Something that a transfer was waiting for has passed, or has failed.
    pub fn release(&mut self, id: OperationId, waited: Result<()>) {
        let Some(whole) = self.operations.find(id) else { return };
        let operation = &mut self.operations[whole];
        let (Role::Whole(parts), 1..) = (&operation.role, operation.holds) else { return };
        let parts = parts.clone();
        operation.holds = if waited.is_ok() { operation.holds - 1 } else { 0 };
        if operation.holds > 0 {
            return;
        }
        for part in parts {
            let Some(index) = self.operations.find(part) else { continue };
            self.operations[index].failure = waited.clone().err();
            self.launch(index);
        }
    }

    #[inline(always)]
    pub(super) fn start(&mut self, index: OperationIndex, part: Part) {
        let addressed = part.remote.description.id;
        self.start_addressed(index, part, addressed);
    }

    #[inline(always)]
    pub(super) fn start_addressed(&mut self, index: OperationIndex, part: Part, addressed: u64) {
        self.attach(index, part, addressed);
        self.launch(index);
    }

    #[inline(always)]
    fn attach(&mut self, index: OperationIndex, part: Part, addressed: u64) {
        let Part { direction, local, bytes, remote, blocks, total } = part;
        let (next, replays) = (Position::default(), Vec::new());
        let operation = &mut self.operations[index];
        operation.local = local;
        operation.data = Some(Data {
            direction,
            remote,
            addressed,
            bytes,
            blocks,
            total,
            next,
            left: total,
            replays,
        });
    }

    /// Sets an operation's data moving: by the copier if it has a route for it, else over the rails.
    #[inline(always)]
    fn launch(&mut self, index: OperationIndex) {
        let is_reachable = |data: &Data| data.remote.window.is_some() || data.remote.is_on_device();
        let operation = &self.operations[index];
        if operation.data.as_ref().is_some_and(is_reachable) || operation.has_file() {
            self.offer_to_copier(index);
        }
        self.scheduler.push(&mut self.operations, index);
        self.operations.settle(index);
    }

    fn offer_to_copier(&mut self, index: OperationIndex) {
        let id = self.operations.id(index);
        let operation = &mut self.operations[index];
        let (may_send, has_file) = (operation.may_send(), operation.has_file());
        let (Some(local), Some(data), Some(transport), true) =
            (&operation.local, &mut operation.data, self.transports.selected(), may_send)
        else {
            return;
        };
        let has_key = local.coverage(transport.provider);
        let route = route(Facts {
            direction: data.direction,
            bytes: data.total,
            blocks: data.blocks.rows(),
            has_follow_up: false,
            has_file,
            is_mapped: data.remote.is_mapped() && operation.copied_by.is_none(),
            needs_staging: local.needs_staging(),
            is_local_on_device: local.memory.device.is_some(),
            is_remote_on_device: data.remote.is_on_device(),
            is_registered: has_key.is_some() && data.remote.description.key.is_some(),
            may_pack: data.remote.description.gpu.is_some()
                && operation.copied_by != Some(Route::Packed),
            is_same_host: transport.shares_memory,
        });
        let route = match route {
            Route::Direct | Route::Mapped => Route::Mapped,
            Route::Packed | Route::File => route,
            _ => return,
        };
        self.actions.push_back(Action::StartCopy(MappedTransfer {
            operation: id,
            route,
            direction: data.direction,
            local: local.clone(),
            remote: data.remote.clone(),
            addressed: data.addressed,
            blocks: std::mem::replace(&mut data.blocks, Batch::Many(Vec::new())),
            total: data.total,
        }));
        data.left = 0;
        operation.copied_by = Some(route);
        operation.outstanding += 1;
        operation.copies += 1;
    }

    /// `Ok(Some(blocks))` means that the route is gone, and leaves those blocks to the next.
    pub fn handle_mapped_copy_ended(&mut self, id: OperationId, outcome: Result<Option<Batch>>) {
        let Some(index) = self.operations.find(id) else { return };
        let failure = outcome.as_ref().err().cloned();
        if let (Ok(Some(blocks)), Some(data)) = (outcome, &mut self.operations[index].data) {
            data.blocks = blocks;
            data.left = data.total;
            self.launch(index);
        }
        self.operations.resolve_copy(index, failure);
    }

    /// An empty buffer for the body of an ordered frame.
    #[inline]
    pub fn new_body(&mut self, len: usize) -> Vec<u8> {
        self.ordered.new_body(len)
    }

    /// Sends what follows `total` bytes. `write` is their table and payload if they are to travel
    /// in the same frame, and is empty if the caller has moved them.
    #[inline]
    pub fn follow_up(&mut self, total: u64, follow_up: FollowUp, write: Vec<u8>) -> Result<Ticket> {
        let (index, ticket) =
            self.operations.begin(Role::Transfer, follow_up.footprint() + write.len())?;
        let operation = &mut self.operations[index];
        operation.value = total;
        operation.counts_as = (!write.is_empty()).then_some(Direction::Write);
        operation.outstanding = 1;
        self.scheduler.note_small();
        self.send_follow_up(index, follow_up, write);
        Ok(ticket)
    }

    #[inline]
    fn send_follow_up(&mut self, index: OperationIndex, follow_up: FollowUp, write: Vec<u8>) {
        if let FollowUp::Signal { remote, offset, atomic } = &follow_up
            && let AtomicRoute::Native(value) = atomic_route(remote, *atomic)
        {
            let id = self.operations.id(index);
            return self.additions.push(Addition::new(id, remote.clone(), *offset, value));
        }
        let (class, entry) = follow_up_frame(index, follow_up, write);
        self.enqueue(index, class, entry);
    }

    /// Queues the frame for which an operation has counted one as outstanding.
    #[inline(always)]
    pub(super) fn enqueue(&mut self, index: OperationIndex, class: Class, entry: Entry) {
        self.operations[index].unsent = Some((class, self.ordered.enqueue(class, entry)));
    }

    /// `unapplied` is the signal, if its mapping has gone.
    pub fn handle_signalled(&mut self, id: OperationId, unapplied: Option<FollowUp>) {
        let Some(index) = self.operations.find(id) else { return };
        match unapplied {
            Some(signal) => self.send_follow_up(index, signal, Vec::new()),
            None => self.operations.resolve(index, None),
        }
    }

    #[inline]
    pub fn atomic(
        &mut self,
        remote: &Arc<RemoteCore>,
        offset: u64,
        atomic: Atomic,
    ) -> Result<Ticket> {
        self.check_open(None, Some(remote))?;
        let (index, ticket) = self.operations.begin(Role::Atomic, 0)?;
        self.operations[index].outstanding = 1;
        self.scheduler.note_small();
        if let AtomicRoute::Native(value) = atomic_route(remote, atomic) {
            self.additions.push(Addition::new(ticket.0, remote.clone(), offset, value));
            return Ok(ticket);
        }
        let mut body = self.ordered.new_body(40);
        Word { region: remote.description.id, offset, atomic }.encode(&mut body);
        let on_answer = OnAnswer::Resolve(index);
        self.enqueue(
            index,
            Class::Atomics,
            Entry { kind: Kind::Atomic, code: 0, body, charge: 0, on_answer },
        );
        Ok(ticket)
    }

    pub fn flush(&mut self) -> Result<Ticket> {
        self.operations.flush()
    }

    pub fn ready(&mut self) -> Result<Ticket> {
        self.check_open(None, None)?;
        Ok(self.operations.ready())
    }

    /// Asks for a region by name. The operation's answer is absent if there is none.
    pub fn lookup(&mut self, name: &str) -> Result<Ticket> {
        self.want_all_rails();
        self.ask(|query| Control::Lookup { query, name: name.to_owned() })
    }

    /// Asks for the next few names after `after`.
    pub fn list(&mut self, after: &str) -> Result<Ticket> {
        self.ask(|query| Control::List { query, after: after.to_owned() })
    }

    pub(super) fn ask(&mut self, question: impl FnOnce(OperationId) -> Control) -> Result<Ticket> {
        let (index, ticket) = self.operations.begin(Role::Query, 2 * MAX_NAME)?;
        self.operations[index].outstanding = 1;
        self.queries.asked(ticket.0);
        self.enqueue(
            index,
            Class::Control,
            Entry::control(&question(ticket.0), 0, OnAnswer::Await(index)),
        );
        Ok(ticket)
    }

    pub(super) fn want_all_rails(&mut self) {
        self.dialler.iter_mut().for_each(|dialler| dialler.want_all_rails());
    }

    pub fn cancel(&mut self, id: OperationId) {
        self.operations.stop(id, &Error::new(ErrorKind::Cancelled, "the transfer was cancelled"));
    }

    /// Ends a receive that no message has matched, as a success.
    pub fn unpost(&mut self, id: OperationId) {
        let Some(index) = self.operations.find(id) else { return };
        if let Role::Posted { tag, key, .. } = self.operations[index].role {
            self.messages.posted.remove(tag, key);
            self.operations.finish(index, Ok(0));
        }
    }

    /// Asks for a wake-up when an operation ends. False if it has.
    pub fn wake_at_end(&mut self, id: OperationId, waker: &Waker) -> bool {
        self.operations.wake_at_end(id, waker)
    }

    /// A reader has freed this much of the room for notifications.
    pub fn return_notification_credit(&mut self, amount: u64) {
        self.ordered.return_credit(Class::Notifications, amount);
    }
}

/// The frame of an operation's follow-up. `body` holds any write that travels in it.
#[inline]
pub(super) fn follow_up_frame(
    index: OperationIndex,
    follow_up: FollowUp,
    mut body: Vec<u8>,
) -> (Class, Entry) {
    let code = if body.is_empty() { 0 } else { AFTER_WRITE };
    let (class, kind, charge) = match follow_up {
        FollowUp::Notify(data) => {
            let charge = charge(data.len());
            if body.is_empty() {
                body = data
            } else {
                body.extend_from_slice(&data)
            }
            (Class::Notifications, Kind::Notify, charge)
        }
        FollowUp::Signal { remote, offset, atomic } => {
            Word { region: remote.description.id, offset, atomic }.encode(&mut body);
            (Class::Atomics, Kind::Atomic, 0)
        }
    };
    (class, Entry { kind, code, body, charge, on_answer: OnAnswer::Resolve(index) })
}
