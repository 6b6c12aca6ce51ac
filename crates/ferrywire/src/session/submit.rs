//! A caller's requests. Their arguments have been checked against their regions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::task::Waker;

use ferrywire_transport::{Block, Direction, Position};

use super::action::{Action, MappedTransfer};
use super::additions::Addition;
use super::ids::OperationIndex;
use super::messages::{self, Announcement, Early};
use super::operations::{Data, Event, FollowUp, RECORD, RegionId, Role, Ticket};
use super::ordered::{Class, Entry, OnAnswer};
use super::rails::{Fault, RailState};
use super::route::{AtomicRoute, Facts, Route, atomic_route, route};
use super::state::Session;
use crate::atomic::Atomic;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_NAME;
use crate::memory::{Batch, RegionCore, RemoteCore, fits};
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

    /// One transfer made of several parts, and of `copied` bytes that the caller has already moved.
    /// If it `awaits_stream`, nothing moves until [`Self::release`].
    pub fn transfer_parts(
        &mut self,
        direction: Direction,
        parts: Vec<Part>,
        copied: u64,
        follow_up: Option<FollowUp>,
        awaits_stream: bool,
    ) -> Result<Ticket> {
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
        let mut ids = Vec::with_capacity(parts.len());
        for part in parts {
            let (index, (id, _)) = self.operations.begin_uncharged(Role::Part);
            self.operations[index].parent = Some(whole);
            self.operations[index].value = part.total;
            ids.push(id);
            self.attach(index, part);
            if !awaits_stream {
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

    /// The GPU stream that a transfer was waiting for has passed, or has failed.
    pub fn release(&mut self, id: OperationId, waited: Result<()>) {
        let Some(whole) = self.operations.find(id) else { return };
        let Role::Whole(parts) = &self.operations[whole].role else { return };
        for part in parts.clone() {
            let Some(index) = self.operations.find(part) else { continue };
            self.operations[index].failure = waited.clone().err();
            self.launch(index);
        }
    }

    #[inline(always)]
    pub(super) fn start(&mut self, index: OperationIndex, part: Part) {
        self.attach(index, part);
        self.launch(index);
    }

    #[inline(always)]
    fn attach(&mut self, index: OperationIndex, part: Part) {
        let Part { direction, local, bytes, remote, blocks, total } = part;
        let (next, replays) = (Position::default(), Vec::new());
        let operation = &mut self.operations[index];
        operation.local = local;
        operation.data =
            Some(Data { direction, remote, bytes, blocks, total, next, left: total, replays });
    }

    /// Sets an operation's data moving: by the copier if it has a route for it, else over the rails.
    #[inline(always)]
    fn launch(&mut self, index: OperationIndex) {
        let is_reachable = |data: &Data| data.remote.window.is_some() || data.remote.is_on_device();
        if self.operations[index].data.as_ref().is_some_and(is_reachable) {
            self.offer_to_copier(index);
        }
        self.scheduler.push(&mut self.operations, index);
        self.operations.settle(index);
    }

    fn offer_to_copier(&mut self, index: OperationIndex) {
        let id = self.operations.id(index);
        let operation = &mut self.operations[index];
        let may_send = operation.may_send();
        let (Some(local), Some(data), Some(transport), true) =
            (&operation.local, &mut operation.data, self.transports.selected(), may_send)
        else {
            return;
        };
        let has_key = local.distances.get().and_then(|all| all.get(transport.provider)?.as_ref());
        let route = route(Facts {
            direction: data.direction,
            bytes: data.total,
            blocks: data.blocks.len(),
            has_follow_up: false,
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
            Route::Packed => Route::Packed,
            _ => return,
        };
        self.actions.push_back(Action::StartCopy(MappedTransfer {
            operation: id,
            route,
            direction: data.direction,
            local: local.clone(),
            remote: data.remote.clone(),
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
    fn send_follow_up(&mut self, index: OperationIndex, follow_up: FollowUp, mut body: Vec<u8>) {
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
                if let AtomicRoute::Native(value) = atomic_route(&remote, atomic) {
                    let id = self.operations.id(index);
                    return self.additions.push(Addition::new(id, remote, offset, value));
                }
                Word { region: remote.description.id, offset, atomic }.encode(&mut body);
                (Class::Atomics, Kind::Atomic, 0)
            }
        };
        self.enqueue(
            index,
            class,
            Entry { kind, code, body, charge, on_answer: OnAnswer::Resolve(index) },
        );
    }

    /// Queues the frame for which an operation has counted one as outstanding.
    #[inline]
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

    /// Whether a message is to travel in its frame.
    #[inline]
    pub fn is_eager(&self, len: u64) -> bool {
        messages::is_eager(len, &self.ordered)
    }

    /// `body` is the tag and the message.
    #[inline]
    pub fn send_eager(&mut self, body: Vec<u8>, code: u8) -> Result<Ticket> {
        let len = body.len() - size_of::<u64>();
        let (index, ticket) = self.begin_send(Role::Transfer, body.len(), len as u64)?;
        self.scheduler.note_small();
        let on_answer = OnAnswer::Resolve(index);
        let entry = Entry { kind: Kind::Message, code, body, charge: charge(len), on_answer };
        self.enqueue(index, Class::Messages, entry);
        Ok(ticket)
    }

    pub fn announce(
        &mut self,
        tag: u64,
        region: Arc<RegionCore>,
        offset: u64,
        len: u64,
    ) -> Result<Ticket> {
        let footprint = size_of::<RegionCore>() + if region.is_copy { len as usize } else { 0 };
        let (index, ticket) =
            self.begin_send(Role::Announced { region: region.id }, footprint, len)?;
        self.want_all_rails();
        if !self.serves(region.id) {
            self.actions.push_back(Action::Describe(region.clone()));
        }
        let message = Control::Announce { send: ticket.0, tag, region: region.id, offset, len };
        self.enqueue(
            index,
            Class::Messages,
            Entry::control(&message, charge(0), OnAnswer::Await(index)),
        );
        self.operations[index].local = Some(region);
        Ok(ticket)
    }

    #[inline]
    fn begin_send(
        &mut self,
        role: Role,
        footprint: usize,
        len: u64,
    ) -> Result<(OperationIndex, Ticket)> {
        let (index, ticket) = self.operations.begin(role, footprint)?;
        let operation = &mut self.operations[index];
        operation.value = len;
        operation.counts_as = Some(Direction::Write);
        operation.outstanding = 1;
        Ok((index, ticket))
    }

    #[inline]
    pub fn receive(
        &mut self,
        tag: u64,
        local: &Arc<RegionCore>,
        offset: u64,
        len: u64,
    ) -> Result<Ticket> {
        if local.gate().is_closed() {
            return Err(self.error().cloned().unwrap_or_else(|| local.closed_error()));
        }
        let early = self.messages.take_early(tag, &mut self.ordered);
        let role = Role::Posted { tag, key: 0, offset, len };
        // A receive that frees a message needs no room, and no connection if that came whole.
        let (index, ticket) = match early {
            Some(_) => self.operations.begin_uncharged(role),
            None => self.operations.begin(role, 0)?,
        };
        let operation = &mut self.operations[index];
        operation.local = Some(local.clone());
        operation.counts_as = Some(Direction::Read);
        match early {
            None => {
                operation.role =
                    Role::Posted { tag, key: self.messages.posted.push(tag, index), offset, len }
            }
            Some(Early::Whole(bytes)) => {
                self.begin_delivery(index, bytes.len());
                self.actions.push_back(Action::Deliver(ticket.0, bytes));
            }
            Some(Early::Announced(announcement)) => self.fetch(index, &announcement),
        }
        Ok(ticket)
    }

    #[inline]
    pub(super) fn begin_delivery(&mut self, index: OperationIndex, message_len: usize) {
        let operation = &mut self.operations[index];
        if let Role::Posted { offset, len, .. } = operation.role {
            operation.role = Role::Delivering { offset, len };
        }
        operation.value = message_len as u64;
        operation.outstanding = 1;
        operation.copies = 1;
    }

    /// Where a matched message goes: an open region, and a range within it that it may write.
    #[inline]
    pub fn destination(&self, id: OperationId) -> Option<(&Arc<RegionCore>, u64, u64)> {
        let operation = &self.operations[self.operations.find(id)?];
        let Role::Delivering { offset, len } = operation.role else { return None };
        Some((operation.local.as_ref()?, offset, len.min(operation.value)))
    }

    pub(super) fn fetch(&mut self, index: OperationIndex, announcement: &Announcement) {
        let &Announcement { send, region, offset, len } = announcement;
        self.want_all_rails();
        let operation = &mut self.operations[index];
        let Role::Posted { offset: here, len: capacity, .. } = operation.role else { return };
        operation.role = Role::Fetching { send, capacity };
        operation.value = len;
        let local = operation.local.clone();
        let remote = self.regions.remote(region);
        let Some(remote) = remote.filter(|remote| fits(offset, len, remote.description.len)) else {
            let message =
                format!("peer {} closed the region of a message that it had sent", self.peer);
            return self.operations.finish(index, Err(Error::closed(message)));
        };
        let total = len.min(capacity);
        let blocks = Batch::one(Block::new(here, offset, total));
        self.operations.table.note_regions(self.operations.id(index));
        self.start(
            index,
            Part { direction: Direction::Read, local, bytes: Vec::new(), remote, blocks, total },
        );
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

    pub fn serves(&self, region: u64) -> bool {
        self.regions.served(region).is_some()
    }

    /// Stops using a region that is closing. Gives how many transfers that cuts short with no
    /// handle left to tell of it.
    pub fn withdraw_region(&mut self, region: &RegionCore) -> u64 {
        let users = self.operations.table.users_of(RegionId::Local(region.id));
        let unobserved = self.operations.count_unobserved(&users);
        if users.is_empty() && !self.serves(region.id) {
            return 0;
        }
        let why = region.closed_error();
        for user in users {
            let view =
                self.operations.find(user).and_then(|index| match self.operations[index].role {
                    Role::Announced { region: view } if view != region.id => Some(view),
                    _ => None,
                });
            view.inspect(|&view| {
                self.regions.stop_serving(view, &mut self.ordered, &mut self.actions)
            });
            self.operations.stop(user, &why);
        }
        self.regions.stop_serving(region.id, &mut self.ordered, &mut self.actions);
        unobserved
    }

    pub fn nic_may_use(&self, region: u64) -> bool {
        self.regions.keyed.contains(&region)
            || self.rails.iter().any(|rail| self.has_posted_from(rail, region))
    }

    /// Stops waiting for NICs: this end's are fenced, and the peer's will find the key gone.
    pub fn take_region_back(&mut self, region: u64) {
        self.regions.keyed.remove(&region);
        for index in self.rails.indices(|rail| self.has_posted_from(rail, region)) {
            self.rails.fail(index, Fault::still_using_region());
        }
    }

    fn has_posted_from(&self, rail: &RailState, region: u64) -> bool {
        let mut locals = rail
            .posted_chunks()
            .filter_map(|chunk| self.operations[chunk.operation].local.as_ref());
        locals.any(|local| local.id == region)
    }

    /// Whether [`Self::poll_action`] may give anything.
    #[inline]
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
            || !self.operations.events.is_empty()
            || self.additions.is_due
            || self.dialler.as_ref().is_some_and(|dialler| dialler.is_due)
    }

    /// Actions come in order, and each is to be done before the next is asked for.
    pub fn poll_action(&mut self) -> Option<Action> {
        while let Some(event) = self.operations.events.pop_front() {
            self.operation_event(event);
        }
        if self.actions.is_empty() && self.dialler.as_ref().is_some_and(|dialler| dialler.is_due) {
            self.with_dialler(|dialler, context| dialler.run(context));
        }
        if self.actions.is_empty() && self.additions.is_due {
            let Self { additions, operations, rails, peer, timing, .. } = self;
            let (rail, addition) = additions.next(operations, rails, peer, timing.timeout)?;
            return Some(Action::FetchAdd(rail, addition));
        }
        self.actions.pop_front()
    }

    fn operation_event(&mut self, event: Event) {
        match event {
            Event::FollowUp(operation, FollowUp::Signal { remote, offset, atomic })
                if remote.is_mapped() =>
            {
                self.actions.push_back(Action::Signal { operation, remote, offset, atomic });
            }
            Event::FollowUp(id, follow_up) => self.handle_signalled(id, Some(follow_up)),
            Event::Unqueue(class, key) => self.ordered.withdraw(class, key),
            Event::Unpost { tag, key } => {
                self.messages.posted.remove(tag, key);
            }
            Event::Retract(send) => self.ordered.tell(&Control::Retract { send }),
            Event::StopCopy(id, why) => self.actions.push_back(Action::StopCopy(id, why)),
            Event::SendEnded { region } => {
                if self.regions.served(region).is_some_and(|region| !region.is_published) {
                    self.regions.stop_serving(region, &mut self.ordered, &mut self.actions);
                }
            }
            Event::FetchEnded { send, received } => {
                let on_answer = if received { OnAnswer::Received(send) } else { OnAnswer::Nothing };
                self.ordered.tell_then(&Control::Finish { send, received }, on_answer);
            }
        }
    }
}
