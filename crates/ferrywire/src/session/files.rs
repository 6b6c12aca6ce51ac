//! The requests of the file route, at both ends.
//!
//! A file's bytes never travel in a request's own frames, as those are answered in order and a slow
//! disk would hold up the rest. They go through a buffer, and the disk's answer comes when it comes.

use std::sync::Arc;

use ferrywire_transport::{Block, Direction};

use super::action::{Action, FileRequest};
use super::buffers::MOST_LENT;
use super::ids::OperationIndex;
use super::operations::{Role, Ticket};
use super::ordered::{Class, Entry, OnAnswer};
use super::state::Session;
use super::submit::Part;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::FILE_BUFFER;
use crate::memory::{RegionCore, RemoteCore, fits};
use crate::wire::control::{Control, FileFault, OperationId};
use crate::wire::frame::{MAX_PIECES, Piece, Refusal, Violation};

impl Session {
    /// Moves a step of a transfer to or from a buffer. `is_lent` says that the remote region is the
    /// buffer, and otherwise it is the transfer's own. No counter or flush sees it.
    pub fn move_file_step(&mut self, of: OperationId, part: Part, is_lent: bool) -> Result<Ticket> {
        self.check_open(part.local.as_deref(), Some(&part.remote))?;
        let own = self.address_for_step(of)?;
        let addressed = if is_lent { part.remote.description.id } else { own };
        let (index, ticket) = self.begin_step(of, Role::Part);
        self.start_addressed(index, part, addressed);
        Ok(ticket)
    }

    /// Has the peer write its buffer to pieces of a transfer's file, or read those into it.
    pub fn ask_disk(
        &mut self,
        of: OperationId,
        direction: Direction,
        buffer: &RemoteCore,
        pieces: Vec<Piece>,
    ) -> Result<Ticket> {
        self.check_open(None, Some(buffer))?;
        let (region, buffer) = (self.address_for_step(of)?, buffer.description.id);
        let (index, ticket) = self.begin_step(of, Role::Disk { of });
        self.operations[index].outstanding = 1;
        let writes = direction == Direction::Write;
        let request = Control::AskDisk { query: ticket.0, writes, buffer, region, pieces };
        self.enqueue(index, Class::Control, Entry::control(&request, 0, OnAnswer::Await(index)));
        Ok(ticket)
    }

    /// How a transfer names its remote region. It fails if that has been stopped: the step may have
    /// waited for a disk, and a lease may have been closed meanwhile.
    fn address_for_step(&self, of: OperationId) -> Result<u64> {
        let operation = self.operations.find(of).map(|index| &self.operations[index]);
        match operation.map(|it| (&it.stopped, &it.data)) {
            Some((None, Some(data))) => Ok(data.addressed),
            Some((Some(why), _)) => Err(why.clone()),
            _ => Err(Error::closed("the transfer has ended")),
        }
    }

    fn begin_step(&mut self, of: OperationId, role: Role) -> (OperationIndex, Ticket) {
        self.files.steps.retain(|&(_, step)| self.operations.find(step).is_some());
        let (index, ticket) = self.operations.begin_uncharged(role);
        self.files.steps.push((of, ticket.0));
        (index, ticket)
    }

    pub(super) fn stop_file_steps(&mut self, of: OperationId, why: &Error) {
        for (_, step) in self.files.steps.extract_if(.., |(owner, _)| *owner == of) {
            self.operations.stop(step, why);
        }
    }

    pub(super) fn disk_answered(&mut self, query: OperationId, fault: Option<FileFault>) {
        let Some(index) = self.operations.find(query) else { return };
        let (&Role::Disk { of }, None) =
            (&self.operations[index].role, self.operations[index].unsent)
        else {
            return;
        };
        let failure = fault.map(|fault| match fault {
            FileFault::Refused(refusal) => {
                self.operations.refused(self.operations.find(of).unwrap_or(index), refusal)
            }
            FileFault::Failed { errno, reason } => {
                Error::new(ErrorKind::System, format!("peer {}: {reason}", self.peer))
                    .with_errno(errno)
            }
        });
        self.operations.resolve(index, failure);
    }
}

/// The owner's side.
impl Session {
    pub(super) fn disk_asked(
        &mut self,
        query: OperationId,
        writes: bool,
        (buffer, region): (u64, u64),
        pieces: &[Piece],
    ) -> std::result::Result<(), Violation> {
        if pieces.len() > MAX_PIECES || self.files.serving >= MOST_LENT {
            return Err("more of a file at once than its buffers hold");
        }
        self.files.serving += 1;
        match self.admit_disk(writes, (buffer, region), pieces) {
            Ok((buffer, file)) => {
                let mut next = 0;
                let blocks = pieces.iter().map(|&(offset, len)| {
                    next += len;
                    Block::new(next - len, offset, len)
                });
                let direction = if writes { Direction::Write } else { Direction::Read };
                let request =
                    FileRequest { query, direction, buffer, file, blocks: blocks.collect() };
                self.actions.push_back(Action::ServeFile(request));
            }
            Err(refusal) => self.handle_file_served(query, Some(FileFault::Refused(refusal))),
        }
        Ok(())
    }

    /// The lent buffer and the open file of a request, if the peer may use them so.
    fn admit_disk(
        &self,
        writes: bool,
        (buffer, region): (u64, u64),
        pieces: &[Piece],
    ) -> std::result::Result<(Arc<RegionCore>, Arc<RegionCore>), Refusal> {
        let file = self.regions.served(region).ok_or(Refusal::Closed)?;
        if !self.buffers.is_lent(buffer) || self.pause.is_abandoned() {
            return Err(Refusal::Closed);
        }
        if writes && !file.memory.writable {
            return Err(Refusal::ReadOnly);
        }
        let total = pieces.iter().fold(0u64, |total, piece| total.saturating_add(piece.1));
        let is_within = pieces.iter().all(|&(offset, len)| fits(offset, len, file.memory.len));
        if file.file_shape().is_none() || !is_within || total > FILE_BUFFER {
            return Err(Refusal::OutOfRange);
        }
        Ok((self.regions.admit(buffer, total, true)?.clone(), file.clone()))
    }

    pub fn handle_file_served(&mut self, query: OperationId, fault: Option<FileFault>) {
        self.files.serving -= 1;
        self.ordered.tell(&Control::DiskAnswer { query, fault });
    }
}
