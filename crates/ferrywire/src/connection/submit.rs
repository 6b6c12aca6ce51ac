//! Where operations enter a connection. Their arguments have been checked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use ferrywire_transport::{Direction, Position};

use super::operation::{Data, RECORD, Role};
use super::ordered::{Entry, Lane, OnAnswer, Ordered, charge};
use super::wire::{AFTER_WRITE, Kind, Table, Word};
use super::{Connection, EAGER, Follow, Ticket};
use crate::batch::Batch;
use crate::mapped::{CopyJob, Interruption};
use crate::memory::RegionCore;
use crate::remote::RemoteCore;
use crate::{Atomic, Error, Result};

/// The most blocks in a write that shares a frame with what follows it.
const FUSED_BLOCKS: usize = 256;

/// A write or a read whose blocks lie within both sides, with the rights that it needs.
pub struct Job {
    pub direction: Direction,
    /// `None` for a write of `bytes`.
    pub local: Option<Arc<RegionCore>>,
    pub bytes: Vec<u8>,
    pub remote: Arc<RemoteCore>,
    pub blocks: Batch,
    pub total: u64,
}

impl Job {
    /// The memory that it takes while it is queued.
    #[inline]
    fn footprint(&self) -> usize {
        let is_copy = self.local.as_ref().is_some_and(|local| local.is_copy);
        self.blocks.footprint() + self.bytes.len() + if is_copy { self.total as usize } else { 0 }
    }
}

impl Connection {
    #[inline]
    pub fn transfer(&mut self, job: Job, follow: Option<Follow>) -> Result<Ticket> {
        self.check_open(job.local.as_deref(), Some(&job.remote))?;
        let fits_one_frame = job.direction == Direction::Write
            && (1..=EAGER).contains(&job.total)
            && job.blocks.len() <= FUSED_BLOCKS;
        let packed = if fits_one_frame && follow.is_some() { job.total as usize } else { 0 };
        let footprint = job.footprint() + packed + follow.as_ref().map_or(0, Follow::footprint);
        let (index, ticket) = self.begin(Role::Transfer, footprint)?;
        let operation = &mut self.operations[index];
        operation.value = job.total;
        operation.counts_as = Some(job.direction);
        operation.is_timed = true;
        match follow {
            Some(follow) if fits_one_frame => match pack(&job, &mut self.ordered) {
                Ok(write) => {
                    self.schedule.note_small();
                    self.send_follow(index, follow, write);
                }
                Err(error) => self.finish(index, Err(error)),
            },
            follow => {
                operation.follow = follow;
                self.start(index, job);
            }
        }
        self.transmit_submitted();
        Ok(ticket)
    }

    /// Sends what follows the `value` bytes that the caller has already moved.
    #[inline]
    pub fn follow(&mut self, value: u64, follow: Follow) -> Result<Ticket> {
        let (index, ticket) = self.begin(Role::Transfer, follow.footprint())?;
        self.operations[index].value = value;
        self.operations[index].is_timed = true;
        self.schedule.note_small();
        self.send_follow(index, follow, Vec::new());
        self.transmit_submitted();
        Ok(ticket)
    }

    pub fn atomic(&mut self, remote: &RemoteCore, offset: u64, atomic: Atomic) -> Result<Ticket> {
        self.check_open(None, Some(remote))?;
        let (index, ticket) = self.begin(Role::Atomic, 0)?;
        self.schedule.note_small();
        self.send_atomic(index, Word { region: remote.description.id, offset, atomic }, Vec::new());
        self.transmit_submitted();
        Ok(ticket)
    }

    pub fn flush(&mut self) -> Result<Ticket> {
        let (_, ticket) = self.begin(Role::Flush, 0)?;
        self.finish_ready_flushes();
        Ok(ticket)
    }

    /// One transfer made of several jobs, and of `copied` bytes that the caller has already moved.
    pub fn transfer_parts(
        &mut self,
        direction: Direction,
        jobs: Vec<Job>,
        copied: u64,
        follow: Option<Follow>,
    ) -> Result<Ticket> {
        jobs.iter().try_for_each(|job| self.check_open(job.local.as_deref(), Some(&job.remote)))?;
        let footprint = jobs.iter().map(|job| RECORD + job.footprint()).sum::<usize>()
            + follow.as_ref().map_or(0, Follow::footprint);
        let (whole, ticket) = self.begin(Role::Join(Vec::new()), footprint)?;
        let operation = &mut self.operations[whole];
        // One more than the parts, as those may end while they are being started.
        operation.outstanding = jobs.len() + 1;
        operation.value = copied;
        operation.counts_as = Some(direction);
        operation.is_timed = true;
        operation.follow = follow;
        let mut parts = Vec::with_capacity(jobs.len());
        for job in jobs {
            let (index, (id, _)) = self.begin_admitted(Role::Part, 0);
            self.operations[index].parent = Some(whole);
            self.operations[index].value = job.total;
            parts.push(id);
            self.start(index, job);
        }
        self.operations[whole].role = Role::Join(parts);
        self.resolve(whole, None);
        self.transmit_submitted();
        Ok(ticket)
    }

    /// Under the lock, so that a region that closes later finds the operation.
    #[inline]
    pub(super) fn check_open(
        &self,
        local: Option<&RegionCore>,
        remote: Option<&RemoteCore>,
    ) -> Result<()> {
        if let Some(why) = &self.ended {
            return Err(why.clone());
        }
        if let Some(local) = local.filter(|local| local.gate.is_closed()) {
            return Err(local.closed_error());
        }
        match remote {
            Some(remote) if remote.closed.load(Acquire) => Err(remote.closed_error(self.peer())),
            _ => Ok(()),
        }
    }

    /// Sets an operation's data moving: through the mapping if there is one, else over the rails.
    #[inline]
    pub(super) fn start(&mut self, index: usize, job: Job) {
        let Job { direction, local, bytes, remote, mut blocks, total } = job;
        let id = self.operations.id(index);
        let window = remote.window.as_ref().filter(|window| !window.gate().is_closed());
        let mut copy = None;
        if let (Some(window), Some(local), 1..) = (window, &local, total) {
            let blocks = std::mem::replace(&mut blocks, Batch::Many(Vec::new()));
            // SAFETY: a job is in range, and the window has the described size and right.
            let job = unsafe {
                CopyJob::new(id, direction, local.clone(), window.clone(), blocks, total)
            };
            copy = Some(Arc::new(job));
            self.effects().copies.extend(copy.clone());
        }
        let operation = &mut self.operations[index];
        let (next, replays) = (Position::default(), Vec::new());
        let left = if copy.is_some() { 0 } else { total };
        operation.data =
            Some(Data { direction, remote, bytes, blocks, total, next, left, replays });
        operation.outstanding += usize::from(copy.is_some());
        (operation.local, operation.copy) = (local, copy);
        self.schedule(index);
        self.settle(index);
    }

    /// The last step of a mapped copy has finished.
    pub fn copy_ended(&mut self, job: Arc<CopyJob>, copied: std::result::Result<(), Interruption>) {
        let Some(index) = self.operations.find(job.operation) else { return };
        let operation = &mut self.operations[index];
        operation.copy = None;
        let failure = match (copied, &mut operation.data) {
            (Err(Interruption::Failed(error)), _) => Some(error),
            (Err(Interruption::Unmapped), Some(data)) => match Batch::merged(&job.blocks) {
                Ok(blocks) => {
                    data.blocks = blocks;
                    data.left = data.total;
                    self.schedule(index);
                    None
                }
                Err(error) => Some(error),
            },
            _ => None,
        };
        drop(job);
        self.resolve(index, failure);
        self.activity += 1;
        self.transmit(false);
    }

    /// Sends what follows an operation's data. `write`, if not empty, is that data.
    #[inline]
    pub(super) fn send_follow(&mut self, index: usize, follow: Follow, mut write: Vec<u8>) {
        match follow {
            Follow::Notify(note) => {
                let (charge, code) = (charge(note.len()), code_for(&write));
                let body = if write.is_empty() {
                    note
                } else {
                    write.extend_from_slice(&note);
                    write
                };
                let on_answer = OnAnswer::Resolve(index);
                self.enqueue(
                    Lane::Notifications,
                    Entry { kind: Kind::Notify, code, body, charge, on_answer },
                );
            }
            Follow::Signal { remote, offset, atomic } => {
                if write.is_empty() && remote.apply_mapped(offset, atomic).is_some() {
                    return self.settle(index);
                }
                self.send_atomic(
                    index,
                    Word { region: remote.description.id, offset, atomic },
                    write,
                );
            }
        }
    }

    fn send_atomic(&mut self, index: usize, word: Word, mut body: Vec<u8>) {
        let (code, on_answer) = (code_for(&body), OnAnswer::Resolve(index));
        body.reserve(40);
        word.encode(&mut body);
        self.enqueue(Lane::Atomics, Entry { kind: Kind::Atomic, code, body, charge: 0, on_answer });
    }
}

fn code_for(write: &[u8]) -> u8 {
    if write.is_empty() { 0 } else { AFTER_WRITE }
}

/// A small write as the first part of an ordered frame.
fn pack(job: &Job, ordered: &mut Ordered) -> Result<Vec<u8>> {
    let mut body = ordered.new_body(job.total as usize + 128);
    let pieces = job.blocks.iter().map(|block| (block.remote, block.len));
    Table::encode(job.remote.description.id, pieces, &mut body);
    let Some(local) = &job.local else {
        body.extend_from_slice(&job.bytes);
        return Ok(body);
    };
    let pieces = job.blocks.iter().map(|block| (block.local, block.len));
    // SAFETY: a job is in range, and the region was open under this same lock.
    unsafe { local.append(pieces, job.total, &mut body) }
        .map_err(|cause| Error::system("cannot read the local region", cause))?;
    Ok(body)
}
