//! The file route: steps through buffers in host memory, on threads that may wait for a disk.
//!
//! A file at this end is read into, or written from, a buffer of this end's. A file at the peer has
//! a buffer that the peer lends, and that the peer's disk fills or empties on request. Between the
//! two ends the bytes are then an ordinary transfer, by whatever route suits the memory.

use std::sync::Arc;
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{Block, Direction};

use super::copies::{contain, mark_step_thread};
use super::locked::Locked;
use super::state::{Connection, Input};
use crate::completion::Answer;
use crate::copier::{
    Claim, DiskQueue, FileBlocks, Interruption, StepSize, SteppedCopy, copy_with_files,
};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::FILE_BUFFER;
use crate::memory::{Batch, RegionCore, RemoteCore};
use crate::runtime::node::Queue;
use crate::session::{FileRequest, Part};
use crate::wire::control::FileFault;
use crate::wire::frame::{MAX_PIECES, Refusal};

/// Buffers that have not been used for this long are given back.
const KEPT_FOR: Duration = Duration::from_secs(2);

impl Connection {
    /// Each step queues the next before it starts, so steps overlap and transfers take turns.
    pub(super) fn queue_file_step(self: &Arc<Self>, copy: Arc<SteppedCopy>) {
        let (here, there) = (copy.local.file_shape(), copy.remote.description.file);
        let queue =
            DiskQueue::Started(self.serial, here.map(|it| it.disk), there.map(|it| it.disk));
        let connection = self.clone();
        self.node.copier.disks.start(queue, move || connection.file_step(copy));
    }

    fn file_step(self: &Arc<Self>, copy: Arc<SteppedCopy>) {
        let mut room = StepSize { bytes: FILE_BUFFER, blocks: MAX_PIECES, copies: 1 };
        let Some((claim, has_more)) = copy.claim(&mut room) else { return };
        if has_more {
            self.queue_file_step(copy);
        } else {
            drop(copy);
        }
        mark_step_thread();
        let step = || vec![self.move_file_step(&claim).map_err(Interruption::Failed)];
        let copied = contain(std::slice::from_ref(&claim), step).remove(0);
        if let Some(ended) = claim.finish(copied) {
            self.post(Input::MappedCopies(vec![ended]));
        }
    }

    fn move_file_step(self: &Arc<Self>, claim: &Claim) -> Result<()> {
        let SteppedCopy { local, remote, .. } = &*claim.copy;
        let ours = local.file_shape().map(|_| self.own_file_buffer()).transpose()?;
        let theirs = remote.description.file.map(|_| self.lent_file_buffer(remote)).transpose()?;
        let moved = self.move_through_buffers(claim, ours.as_ref(), theirs.as_ref());
        // Checked under the lock, as the connection's end clears the buffers.
        let mut idle = lock(&self.file_buffers.0);
        if self.ended.get().is_none() {
            let now = self.node.clock.now();
            idle.ours.extend(ours.map(|buffer| (buffer, now)));
            idle.theirs.extend(theirs.map(|buffer| (buffer, now)));
        }
        moved
    }

    fn move_through_buffers(
        self: &Arc<Self>,
        claim: &Claim,
        ours: Option<&Arc<RegionCore>>,
        theirs: Option<&Arc<RemoteCore>>,
    ) -> Result<()> {
        let &SteppedCopy { operation, direction, ref local, ref remote, .. } = &*claim.copy;
        // Each block, with its place in a buffer.
        let placed = || {
            claim.blocks().scan(0, |next, block| {
                *next += block.len;
                Some((block, *next - block.len))
            })
        };
        let disk_here = |direction| {
            let Some(buffer) = ours else { return Ok(()) };
            let blocks = placed().map(|(it, place)| Block::new(place, it.local, it.len)).collect();
            let part = FileBlocks { memory: buffer.clone(), file: local.clone(), blocks };
            // This thread may have been driving the connection.
            self.hand_back();
            // SAFETY: a stepped copy is in range and may write, and the buffer holds a step.
            unsafe { copy_with_files(&self.node.copier.staging, direction, &[part]) }
        };
        let cross = || {
            let between = |(block, place): (Block, u64)| {
                let (here, there) = (ours.map(|_| place), theirs.map(|_| place));
                Block::new(here.unwrap_or(block.local), there.unwrap_or(block.remote), block.len)
            };
            let part = Part {
                direction,
                local: Some(ours.unwrap_or(local).clone()),
                bytes: Vec::new(),
                remote: theirs.unwrap_or(remote).clone(),
                blocks: Batch::merged(&Vec::from_iter(placed().map(between)))?,
                total: claim.bytes,
            };
            self.run(|session| session.move_file_step(operation, part, theirs.is_some())).map(drop)
        };
        let disk_there = || {
            let Some(buffer) = theirs else { return Ok(()) };
            let pieces = claim.blocks().map(|block| (block.remote, block.len)).collect();
            self.run(|session| session.ask_disk(operation, direction, buffer, pieces)).map(drop)
        };
        if direction == Direction::Write {
            disk_here(Direction::Read)?;
            cross()?;
            disk_there()
        } else {
            disk_there()?;
            cross()?;
            disk_here(Direction::Write)
        }
    }

    fn own_file_buffer(&self) -> Result<Arc<RegionCore>> {
        let idle = lock(&self.file_buffers.0).ours.pop();
        idle.map_or_else(|| self.node.make_file_buffer(), |(buffer, _)| Ok(buffer))
    }

    fn lent_file_buffer(self: &Arc<Self>, file: &RemoteCore) -> Result<Arc<RemoteCore>> {
        if let Some((buffer, _)) = lock(&self.file_buffers.0).theirs.pop() {
            return Ok(buffer);
        }
        let answered = self.run(|session| session.ask_for_buffer(file, FILE_BUFFER))?;
        let peer = &self.identity.address;
        let Some(Answer::Region(buffer)) = answered.answer.get().map(|answer| &**answer) else {
            self.inspect(|session| session.check_open(None, Some(file)))?;
            let message =
                format!("peer {peer} has no buffer to spare for its file; try again later");
            return Err(Error::new(ErrorKind::QueueFull, message));
        };
        let lent = &buffer.description;
        if lent.len < FILE_BUFFER || !lent.writable || lent.file.is_some() {
            let message = format!("peer {peer} has lent a buffer that is of no use");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(buffer.clone())
    }
}

impl Locked<'_> {
    pub fn return_idle_file_buffers(&mut self, now: Duration) {
        let mut idle = lock(&self.connection.file_buffers.0);
        let ours = Vec::from_iter(idle.ours.extract_if(.., |(_, used)| now > *used + KEPT_FOR));
        for (buffer, _) in idle.theirs.extract_if(.., |(_, used)| now > *used + KEPT_FOR) {
            self.core.session.return_buffer(&buffer);
        }
        if !ours.is_empty() {
            self.connection.node.blocking.start(Queue::FileBuffers, || drop(ours));
        }
    }

    /// Carries out a peer's request, and has it answered when the disk is done.
    pub fn serve_file(&mut self, request: FileRequest) {
        let FileRequest { query, direction, buffer, file, blocks } = request;
        let connection = self.connection.clone();
        let disk = file.file_shape().unwrap_or_default().disk;
        let part = FileBlocks { memory: buffer, file, blocks };
        let serve = move |connection: &Arc<Connection>| {
            let is_wanted = connection.may_apply();
            let staging = &connection.node.copier.staging;
            // SAFETY: the session has checked the ranges and the rights, and the buffer holds it all.
            let copied = is_wanted.then(|| unsafe { copy_with_files(staging, direction, &[part]) });
            let fault = copied.map_or(Some(CLOSED), |copied| copied.err().map(fault_of));
            connection.post(Input::FileServed(query, fault));
        };
        self.core.copies += 1;
        self.defer(move || {
            let (node, queue) =
                (connection.node.clone(), DiskQueue::Served(connection.serial, disk));
            node.copier.disks.start(queue, move || serve(&connection));
        });
    }
}

const CLOSED: FileFault = FileFault::Refused(Refusal::Closed);

fn fault_of(error: Error) -> FileFault {
    if error.kind() == ErrorKind::Closed {
        return CLOSED;
    }
    tracing::warn!("a peer's transfer has failed: {error}");
    FileFault::Failed { errno: error.raw_os_error(), reason: error.to_string() }
}
