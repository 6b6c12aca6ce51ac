//! Tagged messages. A small one travels in its frame; a large one is announced, and then read.

use std::collections::HashMap;
use std::sync::Arc;

use ferrywire_transport::Direction;

use super::by_tag::ByTag;
use super::control::{self, Control};
use super::operation::Role;
use super::ordered::{CREDIT_STEP, Entry, Lane, OnAnswer, charge};
use super::wire::{Kind, UNHURRIED, Violation};
use super::{Connection, Job, OperationId, Ticket};
use crate::batch::Batch;
use crate::budget::{Account, Budget};
use crate::memory::{RegionCore, fits};
use crate::{Block, Error, ErrorKind, Result};

/// The largest message, or write with something behind it, that travels in one ordered frame.
pub const EAGER: u64 = 16 << 10;
/// Credit that eager messages leave for announcements, so that a receiver who wants a later
/// message first can still be told of it.
const ANNOUNCEMENT_RESERVE: u64 = 2 * CREDIT_STEP;

/// What a message holds. A range has been checked against its region.
pub enum Payload<'a> {
    Bytes(&'a [u8]),
    Range { region: &'a Arc<RegionCore>, offset: u64, len: u64 },
}

pub struct Announcement {
    pub send: OperationId,
    pub region: u64,
    pub offset: u64,
    pub len: u64,
}

enum Early {
    Whole(Vec<u8>),
    Announced(Announcement),
}

pub struct Messages {
    /// Receives that wait for a message.
    posted: ByTag<usize>,
    /// Messages that wait for a receive.
    early: ByTag<Early>,
    /// The tag and the key of each announced one among those.
    announced: HashMap<OperationId, (u64, u64)>,
    /// The memory that they take.
    account: Account,
    /// Credit freed and not yet reported.
    freed: u64,
}

impl Early {
    fn footprint(&self) -> usize {
        charge(if let Self::Whole(bytes) = self { bytes.len() } else { 0 }) as usize
    }
}

impl Messages {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self {
            posted: ByTag::default(),
            early: ByTag::default(),
            announced: HashMap::new(),
            account: Account::new(budget),
            freed: 0,
        }
    }

    pub fn unpost(&mut self, tag: u64, key: u64) {
        self.posted.remove(tag, key);
    }

    /// Keeps a message until its receive comes. Refusing just one would pair every later message
    /// with the wrong receive, so at the limit the connection ends.
    fn keep(&mut self, tag: u64, early: Early) -> std::result::Result<(), Violation> {
        let refusal = "a message when this engine had no room left for unmatched ones";
        self.account.charge(early.footprint()).or(Err(refusal))?;
        let send = if let Early::Announced(known) = &early { Some(known.send) } else { None };
        let key = self.early.push(tag, early);
        self.announced.extend(send.map(|send| (send, (tag, key))));
        Ok(())
    }

    #[inline]
    fn take_early(&mut self, tag: u64) -> Option<Early> {
        let early = self.early.pop(tag)?;
        if let Early::Announced(known) = &early {
            self.announced.remove(&known.send);
        }
        self.account.release(early.footprint());
        Some(early)
    }

    /// Forgets an announced message. False if a receive has taken it.
    fn retract(&mut self, send: OperationId) -> bool {
        let early = self.announced.remove(&send).and_then(|(tag, key)| self.early.remove(tag, key));
        early.inspect(|early| self.account.release(early.footprint())).is_some()
    }

    /// What has come whole can still be received after the connection's end.
    pub fn end(&mut self) {
        self.posted = ByTag::default();
        for send in self.announced.keys().copied().collect::<Vec<_>>() {
            self.retract(send);
        }
        self.announced = HashMap::new();
        self.account.trim();
    }
}

impl Connection {
    #[inline]
    pub fn send(&mut self, tag: u64, payload: Payload<'_>) -> Result<Ticket> {
        Ok(self.send_coded(tag, payload, 0)?.0)
    }

    /// As `send`, and says whether the link has taken the whole message.
    #[inline]
    pub fn send_unhurried(&mut self, tag: u64, payload: Payload<'_>) -> Result<(Ticket, bool)> {
        let (ticket, is_eager) = self.send_coded(tag, payload, UNHURRIED)?;
        let is_drained = self.rails.iter().all(|rail| rail.outbox.bytes() == 0);
        Ok((ticket, is_eager && is_drained && self.ordered.is_all_on_rail()))
    }

    /// Also says whether the message went in its frame.
    #[inline]
    fn send_coded(&mut self, tag: u64, payload: Payload<'_>, code: u8) -> Result<(Ticket, bool)> {
        let (local, len) = match payload {
            Payload::Bytes(bytes) => (None, bytes.len() as u64),
            Payload::Range { region, len, .. } => (Some(&**region), len),
        };
        self.check_open(local, None)?;
        let wanted = charge(len as usize) + ANNOUNCEMENT_RESERVE;
        let is_eager =
            len <= EAGER && (len <= 64 || self.ordered.has_credit(Lane::Messages, wanted));
        let (index, ticket) = if is_eager {
            self.send_eager(tag, &payload, len, code)?
        } else {
            self.announce(tag, &payload, len)?
        };
        let operation = &mut self.operations[index];
        (operation.value, operation.counts_as) = (len, Some(Direction::Write));
        self.transmit_submitted();
        Ok((ticket, is_eager))
    }

    #[inline]
    fn send_eager(
        &mut self,
        tag: u64,
        payload: &Payload<'_>,
        len: u64,
        code: u8,
    ) -> Result<(usize, Ticket)> {
        let mut body = self.ordered.new_body(8 + len as usize);
        body.extend_from_slice(&tag.to_le_bytes());
        match *payload {
            Payload::Bytes(bytes) => body.extend_from_slice(bytes),
            Payload::Range { region, offset, .. } => {
                // SAFETY: the range is checked, and the region was open under this same lock.
                unsafe { region.append([(offset, len)].into_iter(), len, &mut body) }
                    .map_err(|cause| Error::system("cannot read the local region", cause))?;
            }
        }
        let admitted = self.admit_operation(body.len())?;
        let on_answer = OnAnswer::Resolve(self.operations.next_index());
        let entry =
            Entry { kind: Kind::Message, code, body, charge: charge(len as usize), on_answer };
        let is_sent = self.send_ahead(Lane::Messages, &entry);
        self.schedule.note_small();
        let (index, ticket) = self.begin_admitted(Role::Transfer, admitted);
        if is_sent {
            self.operations[index].outstanding += 1;
            self.ordered.sent_ahead(entry);
        } else {
            self.enqueue(Lane::Messages, entry);
        }
        Ok((index, ticket))
    }

    fn announce(&mut self, tag: u64, payload: &Payload<'_>, len: u64) -> Result<(usize, Ticket)> {
        let (region, offset) = match *payload {
            Payload::Bytes(bytes) => (RegionCore::copy_of(self.node.next_id(), bytes)?, 0),
            // Unnamed memory is shown to the peer only as far as this message reaches.
            Payload::Range { region, offset, .. } if region.name.is_empty() => {
                (region.view(self.node.next_id(), offset, len), 0)
            }
            Payload::Range { region, offset, .. } => (region.clone(), offset),
        };
        let footprint = size_of::<RegionCore>() + if region.is_copy { len as usize } else { 0 };
        let (index, ticket) = self.begin(Role::Announced { region: region.id }, footprint)?;
        self.want_rails();
        self.describe_region(&region);
        let message = Control::Announce { send: ticket.0, tag, region: region.id, offset, len };
        let (body, on_answer) = (control::encode(&message), OnAnswer::Await(index));
        self.enqueue(
            Lane::Messages,
            Entry { kind: Kind::Control, code: 0, body, charge: charge(0), on_answer },
        );
        self.operations[index].local = Some(region);
        Ok((index, ticket))
    }

    /// Posts a receive into a checked range.
    #[inline]
    pub fn receive_into(
        &mut self,
        tag: u64,
        local: &Arc<RegionCore>,
        offset: u64,
        len: u64,
    ) -> Result<Ticket> {
        if local.gate.is_closed() {
            return Err(self.ended.clone().unwrap_or_else(|| local.closed_error()));
        }
        let early = self.messages.take_early(tag);
        // A receive that frees a message needs no room, and no connection if that came whole.
        let charge = if early.is_some() { 0 } else { self.admit_operation(0)? };
        let index = self.operations.next_index();
        let key = if early.is_some() { 0 } else { self.messages.posted.push(tag, index) };
        let (index, ticket) = self.begin_admitted(Role::Posted { tag, key, offset, len }, charge);
        let operation = &mut self.operations[index];
        (operation.local, operation.counts_as) = (Some(local.clone()), Some(Direction::Read));
        match early {
            None => return Ok(ticket),
            Some(Early::Whole(bytes)) => self.deliver(index, &bytes),
            Some(Early::Announced(announcement)) => self.fetch(index, &announcement),
        }
        self.activity += 1;
        self.transmit(false);
        Ok(ticket)
    }

    #[inline]
    pub(super) fn message_arrived(
        &mut self,
        tag: u64,
        bytes: &[u8],
    ) -> std::result::Result<(), Violation> {
        self.ordered.hold(Lane::Messages, charge(bytes.len()))?;
        match self.messages.posted.pop(tag) {
            Some(index) => self.deliver(index, bytes),
            None => self.messages.keep(tag, Early::Whole(bytes.to_vec()))?,
        }
        Ok(())
    }

    pub(super) fn message_announced(
        &mut self,
        tag: u64,
        announcement: Announcement,
    ) -> std::result::Result<(), Violation> {
        self.ordered.hold(Lane::Messages, charge(0))?;
        match self.messages.posted.pop(tag) {
            Some(index) => self.fetch(index, &announcement),
            None => self.messages.keep(tag, Early::Announced(announcement))?,
        }
        Ok(())
    }

    #[inline]
    fn free_message_credit(&mut self, len: usize) {
        self.messages.freed += charge(len);
        if self.messages.freed >= CREDIT_STEP && self.ended.is_none() {
            let freed = std::mem::take(&mut self.messages.freed);
            self.return_credit(Lane::Messages, freed);
        }
    }

    #[inline]
    fn deliver(&mut self, index: usize, bytes: &[u8]) {
        self.free_message_credit(bytes.len());
        let operation = &self.operations[index];
        let (&Role::Posted { offset, len, .. }, Some(local)) = (&operation.role, &operation.local)
        else {
            return;
        };
        let piece = (offset, len.min(bytes.len() as u64));
        // SAFETY: the range is checked, and a closing region ends its receives under this lock.
        let copied = unsafe { local.scatter([piece].into_iter(), bytes.as_ptr()) };
        let outcome = copied
            .map_err(|cause| Error::system("cannot write the local region", cause))
            .and_then(|()| self.check_fit(bytes.len() as u64, len));
        self.finish(index, outcome);
    }

    #[inline]
    fn check_fit(&self, len: u64, capacity: u64) -> Result<u64> {
        if len <= capacity {
            return Ok(len);
        }
        let peer = self.peer();
        let message =
            format!("peer {peer} sent a message of {len} bytes to a receive of {capacity}");
        Err(Error::new(ErrorKind::Truncated, message))
    }

    fn fetch(&mut self, index: usize, &Announcement { send, region, offset, len }: &Announcement) {
        self.free_message_credit(0);
        self.want_rails();
        let operation = &mut self.operations[index];
        let Role::Posted { offset: here, len: capacity, .. } = operation.role else { return };
        (operation.role, operation.value) = (Role::Fetching { send, capacity }, len);
        let local = operation.local.clone();
        let Some(remote) =
            self.regions.remote(region).filter(|remote| fits(offset, len, remote.description.len))
        else {
            let message =
                format!("peer {} closed the region of a message that it had sent", self.peer());
            return self.finish(index, Err(Error::closed(message)));
        };
        let total = len.min(capacity);
        let blocks = Batch::one(Block::new(here, offset, total));
        self.operations.note_regions(self.operations.id(index));
        self.start(
            index,
            Job { direction: Direction::Read, local, bytes: Vec::new(), remote, blocks, total },
        );
    }

    pub(super) fn end_fetch(
        &mut self,
        send: OperationId,
        capacity: u64,
        outcome: Result<u64>,
    ) -> Result<u64> {
        let on_answer = if outcome.is_ok() { OnAnswer::Received(send) } else { OnAnswer::Nothing };
        self.tell_then(&Control::Finish { send, received: outcome.is_ok() }, on_answer);
        self.check_fit(outcome?, capacity)
    }

    pub(super) fn end_announced(&mut self, region: u64, outcome: Result<u64>) -> Result<u64> {
        if self.regions.served(region, false).is_ok_and(|region| region.name.is_empty()) {
            self.stop_serving(region);
        }
        outcome
    }

    pub(super) fn retract(&mut self, send: OperationId) {
        self.tell(&Control::Retract { send });
    }

    pub(super) fn message_retracted(&mut self, send: OperationId) {
        if self.messages.retract(send) {
            self.free_message_credit(0);
            self.tell(&Control::Finish { send, received: false });
        }
    }

    pub(super) fn message_finished(&mut self, send: OperationId, received: bool) {
        let Some(index) = self.operations.find(send) else { return };
        let operation = &self.operations[index];
        if !matches!(operation.role, Role::Announced { .. }) || operation.unsent.is_some() {
            return;
        }
        let failure = (!received).then(|| {
            operation.stopped.clone().unwrap_or_else(|| {
                let message = format!("peer {} gave up receiving the message", self.peer());
                Error::new(ErrorKind::Cancelled, message)
            })
        });
        self.resolve(index, failure);
    }
}
