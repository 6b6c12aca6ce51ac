//! A caller's sends and receives.

use std::sync::Arc;

use ferrywire_transport::{Block, Direction};

use super::action::Action;
use super::ids::OperationIndex;
use super::messages::{self, Announcement, Early};
use super::operations::{Role, Ticket};
use super::ordered::{Class, Entry, OnAnswer};
use super::state::Session;
use crate::error::{Error, Result};
use crate::memory::{Batch, RegionCore, fits};
use crate::wire::control::{Control, OperationId};
use crate::wire::frame::{Kind, charge};

use super::submit::Part;

impl Session {
    /// Whether a message is to travel in its frame.
    #[inline]
    pub fn is_eager(&self, len: u64) -> bool {
        messages::is_eager(len, &self.ordered)
    }

    /// `body` is the tag and the message.
    #[inline(always)]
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

    #[inline(always)]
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
}
