//! The requests of the packed route, at both ends.

use std::sync::Arc;

use super::action::Action;
use super::operations::{Role, Ticket};
use super::ordered::{Class, Entry, OnAnswer};
use super::state::Session;
use super::submit::Part;
use crate::error::Result;
use crate::memory::{RegionCore, RemoteCore};
use crate::wire::control::{Control, OperationId};
use crate::wire::frame::{Kind, Piece, Refusal, Repacking};

/// Regions, each with pieces that lie within it.
type Parts = Vec<(Arc<RegionCore>, Vec<Piece>)>;

impl Session {
    /// Asks for a buffer for the GPU or file of `beside`. The operation's answer is absent if there is none.
    pub fn ask_for_buffer(&mut self, beside: &RemoteCore, len: u64) -> Result<Ticket> {
        self.ask(|query| Control::AskBuffer { query, beside: beside.description.id, len })
    }

    pub fn return_buffer(&mut self, buffer: &RemoteCore) {
        self.ordered.tell(&Control::ReturnBuffer { region: buffer.description.id });
    }

    /// Moves bytes between this end's buffer and the peer's. No counter or flush sees it.
    pub fn move_buffer(&mut self, part: Part) -> Result<Ticket> {
        self.check_open(part.local.as_deref(), Some(&part.remote))?;
        let (index, ticket) = self.operations.begin_uncharged(Role::Part);
        self.start(index, part);
        Ok(ticket)
    }

    /// Has the peer pack or unpack its buffer. `request` is a [`Repacking`].
    pub fn repack(&mut self, kind: Kind, request: Vec<u8>) -> Result<Ticket> {
        self.check_open(None, None)?;
        let (index, ticket) = self.operations.begin_uncharged(Role::Part);
        self.operations[index].outstanding = 1;
        let on_answer = OnAnswer::Resolve(index);
        self.enqueue(
            index,
            Class::Atomics,
            Entry { kind, code: 0, body: request, charge: 0, on_answer },
        );
        Ok(ticket)
    }

    pub(super) fn buffer_asked(&mut self, query: OperationId, beside: u64, len: u64) {
        let has_buffers = |it: &&Arc<RegionCore>| it.memory.device.is_some() || it.file.is_some();
        match self.regions.served(beside).filter(has_buffers) {
            Some(region) if self.buffers.promise(len) => {
                self.actions.push_back(Action::MakeBuffer { query, beside: region.clone(), len });
            }
            _ => self.handle_found(query, None),
        }
    }

    /// A buffer that has been made has been described.
    pub fn handle_buffer_made(&mut self, query: OperationId, buffer: Option<u64>) {
        self.buffers.made(buffer);
        self.handle_found(query, buffer);
    }

    pub(super) fn buffer_returned(&mut self, region: u64) {
        if self.buffers.take_back(region) {
            self.regions.stop_serving(region, &mut self.ordered, &mut self.actions);
            self.actions.push_back(Action::TakeBufferBack(region));
        }
    }

    /// The lent buffer and the open regions of a request, if the peer may use them so.
    pub fn admit_repacking(
        &mut self,
        request: &Repacking<'_>,
        writes: bool,
    ) -> std::result::Result<(Arc<RegionCore>, Parts), Refusal> {
        if !self.buffers.is_lent(request.buffer) {
            return Err(Refusal::Closed);
        }
        let total = request.tables().map(|table| table.total).sum();
        let buffer = self.regions.admit(request.buffer, total, true)?.clone();
        let parts = request
            .tables()
            .map(|table| Ok((self.admit(&table, writes)?.clone(), table.pieces().collect())));
        Ok((buffer, parts.collect::<std::result::Result<_, _>>()?))
    }
}
