//! Writes, reads, atomics and notifications: checking them, and starting them on their route.

use std::sync::Arc;

use ferrywire_transport::{Block, Direction, Window};

use super::{Region, RemoteRegion, Transfer};
use crate::atomic::Atomic;
use crate::copier::{Interruption, copy_blocks};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_NOTIFICATION;
use crate::memory::{Batch, RegionCore, RemoteCore, check_alignment, measure, try_copy};
use crate::session::{self, EAGER_BYTES, Facts, FollowUp, Route, Session, Whole, route};
use crate::wire::frame::Table;

use super::Peer;
use super::then::{Next, Then};

/// The blocks of a transfer that lie in one pair of regions.
pub(super) struct Part {
    pub local: Region,
    pub remote: RemoteRegion,
    pub blocks: Vec<Block>,
}

impl Peer {
    /// Copies blocks from a local region into one of the peer's.
    #[inline]
    pub fn write(
        &self,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
    ) -> Result<Transfer> {
        self.write_then(local, remote, blocks, Then::nothing())
    }

    /// Copies blocks from one of the peer's regions into a local one.
    #[inline]
    pub fn read(
        &self,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
    ) -> Result<Transfer> {
        self.read_then(local, remote, blocks, Then::nothing())
    }

    /// [`write`](Self::write), followed by a notification or a signal.
    #[inline]
    pub fn write_then(
        &self,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
        then: Then<'_>,
    ) -> Result<Transfer> {
        self.transfer(Direction::Write, local, remote, blocks, then)
    }

    /// [`read`](Self::read), followed by a notification or a signal.
    #[inline]
    pub fn read_then(
        &self,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
        then: Then<'_>,
    ) -> Result<Transfer> {
        self.transfer(Direction::Read, local, remote, blocks, then)
    }

    /// Writes bytes from anywhere, such as the stack. They are copied before this returns.
    #[inline]
    pub fn put(&self, bytes: &[u8], remote: &RemoteRegion, offset: u64) -> Result<Transfer> {
        self.put_then(bytes, remote, offset, Then::nothing())
    }

    /// [`put`](Self::put), followed by a notification or a signal.
    #[inline]
    pub fn put_then(
        &self,
        bytes: &[u8],
        remote: &RemoteRegion,
        offset: u64,
        then: Then<'_>,
    ) -> Result<Transfer> {
        let remote = self.check_remote(remote)?;
        let total = bytes.len() as u64;
        remote.check_range(offset, total)?;
        remote.check_right(true)?;
        let has_file = remote.description.file.is_some();
        if has_file {
            check_files(None, remote, &[Block::new(0, offset, total)])?;
        }
        self.check_then(then)?;
        // SAFETY: `bytes` is readable, and the window checks the rest.
        let store = |window: &Window| unsafe { window.put(offset, bytes.as_ptr(), bytes.len()) };
        if then.lease.is_none() && remote.window.as_deref().is_some_and(store) {
            return self.after_direct(Direction::Write, total, then, false);
        }
        self.connection.expect_send();
        let follow_up = then.to_follow_up()?;
        let block = Block::new(0, offset, total);
        let mut part = session::Part {
            direction: Direction::Write,
            local: None,
            bytes: Vec::new(),
            remote: remote.clone(),
            blocks: Batch::one(block),
            total,
        };
        let facts = Facts {
            direction: Direction::Write,
            bytes: total,
            blocks: 1,
            has_follow_up: then.is_framed(),
            has_file,
            is_mapped: false,
            needs_staging: false,
            is_local_on_device: false,
            is_remote_on_device: remote.is_on_device(),
            is_registered: false,
            may_pack: false,
            is_same_host: false,
        };
        match follow_up {
            Some(follow_up) if route(facts) == Route::Fused && then.lease.is_none() => {
                self.submit(|session| {
                    session.check_open(None, Some(remote))?;
                    let mut write = begin_fused(session, remote, &[block], total);
                    write.extend_from_slice(bytes);
                    session.follow_up(total, follow_up, write)
                })
            }
            follow_up => {
                // The copier needs a region to copy from, and leased writes and files' go through it.
                if total <= EAGER_BYTES && then.lease.is_none() && !has_file {
                    part.bytes = bytes.to_vec();
                } else {
                    part.local = Some(RegionCore::copy_of(self.connection.node.next_id(), bytes)?);
                }
                self.submit(|session| match then.lease {
                    None => session.transfer(part, follow_up),
                    Some(lease) => {
                        let (direction, parts) = (Direction::Write, vec![part]);
                        let whole = Whole { direction, parts, copied: 0, follow_up, holds: 0 };
                        session.leased_transfer(
                            self.connection.node.clock.now(),
                            *lease.as_bytes(),
                            whole,
                        )
                    }
                })
            }
        }
    }

    /// Applies an atomic to an aligned word of the peer's. The transfer yields the old value.
    #[inline]
    pub fn atomic(&self, remote: &RemoteRegion, offset: u64, atomic: Atomic) -> Result<Transfer> {
        let remote = self.check_remote(remote)?;
        remote.check_word(offset, atomic)?;
        match remote.apply_mapped(offset, atomic) {
            Some(old) => {
                self.connection.count_direct(Direction::Write, 0, true);
                Ok(Transfer::done(old))
            }
            None => {
                self.connection.expect_send();
                self.submit(|session| session.atomic(remote, offset, atomic))
            }
        }
    }

    /// Sends a notification. Those sent this way keep their order, and wait for no transfer.
    pub fn notify(&self, data: &[u8]) -> Result<Transfer> {
        self.check_open()?;
        self.check_then(Then::notify(data))?;
        self.connection.expect_send();
        let notification = FollowUp::Notify(try_copy(data)?);
        self.submit(|session| session.follow_up(0, notification, Vec::new()))
    }

    #[inline]
    fn transfer(
        &self,
        direction: Direction,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
        then: Then<'_>,
    ) -> Result<Transfer> {
        let total = self.check_blocks(direction, local, remote, blocks)?;
        self.check_then(then)?;
        let checked =
            Checked { direction, local: &local.core, remote: &remote.core, blocks, total };
        self.start(checked, then, false)
    }

    #[inline]
    fn start(&self, checked: Checked<'_>, then: Then<'_>, is_timed: bool) -> Result<Transfer> {
        let Checked { direction, local, remote, blocks, total } = checked;
        if then.lease.is_some() || (self.stream.is_some() && local.memory.device.is_some()) {
            return self.start_parts(direction, &[checked], then);
        }
        let route = checked.route(then.is_framed());
        if route == Route::Direct && checked.copy_directly()? {
            return self.after_direct(direction, total, then, is_timed);
        }
        self.connection.expect_send();
        match then.to_follow_up()? {
            Some(follow_up) if route == Route::Fused => self.submit_timed(is_timed, |session| {
                session.check_open(Some(local), Some(remote))?;
                let mut write = begin_fused(session, remote, blocks, total);
                let pieces = blocks.iter().map(|block| (block.local, block.len));
                // SAFETY: the blocks are in range, and the region is open under the session's lock.
                unsafe { local.append(pieces, total, &mut write) }
                    .map_err(|cause| Error::system("cannot read the local region", cause))?;
                session.follow_up(total, follow_up, write)
            }),
            follow_up => {
                let part = checked.to_part()?;
                self.submit_timed(is_timed, |session| session.transfer(part, follow_up))
            }
        }
    }

    /// One transfer over several pairs of regions, with `then` behind them all. If this call
    /// fails, nothing of it is still running.
    pub(super) fn transfer_parts(
        &self,
        direction: Direction,
        parts: &[Part],
        then: Then<'_>,
    ) -> Result<Transfer> {
        self.check_open()?;
        self.check_then(then)?;
        if let [part] = parts {
            return self.start(self.check_part(direction, part)?, then, true);
        }
        let parts: Result<Vec<_>> =
            parts.iter().map(|part| self.check_part(direction, part)).collect();
        self.start_parts(direction, &parts?, then)
    }

    fn start_parts(
        &self,
        direction: Direction,
        parts: &[Checked<'_>],
        then: Then<'_>,
    ) -> Result<Transfer> {
        let events = self.record(parts.iter().map(|part| &**part.local))?;
        let awaits_stream = !events.is_empty();
        let may_copy = !awaits_stream && then.lease.is_none();
        let mut queued = Vec::new();
        let mut copied = 0;
        for part in parts {
            if may_copy && part.route(false) == Route::Direct && part.copy_directly()? {
                copied += part.total;
            } else {
                queued.push(part.to_part()?);
            }
        }
        if queued.is_empty() && then.lease.is_none() {
            return self.after_direct(direction, copied, then, true);
        }
        let follow_up = then.to_follow_up()?;
        let ((id, completion), _) = self.connection.submit(|session| {
            let holds = u8::from(awaits_stream);
            let whole = Whole { direction, parts: queued, copied, follow_up, holds };
            let ticket = match then.lease {
                Some(lease) => session.leased_transfer(
                    self.connection.node.clock.now(),
                    *lease.as_bytes(),
                    whole,
                )?,
                None => session.transfer_parts(whole)?,
            };
            session.time(ticket.0);
            Ok(ticket)
        })?;
        self.connection.release_after(id, events);
        Ok(Transfer::submitted(self.connection.clone(), id, completion))
    }

    #[inline]
    fn check_part<'a>(&self, direction: Direction, part: &'a Part) -> Result<Checked<'a>> {
        let Part { local, remote, blocks } = part;
        let total = self.check_blocks(direction, local, remote, blocks)?;
        Ok(Checked { direction, local: &local.core, remote: &remote.core, blocks, total })
    }

    /// Checks both regions, the ranges and the rights, and gives the bytes in all.
    #[inline]
    fn check_blocks(
        &self,
        direction: Direction,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
    ) -> Result<u64> {
        let there = self.check_remote(remote)?;
        self.check_local(local)?.check((0, 0), direction == Direction::Read)?;
        let total = measure(blocks, &local.core, &there.description)?;
        there.check_right(direction == Direction::Write)?;
        if local.core.file.is_some() || there.description.file.is_some() {
            check_files(Some(&local.core), there, blocks)?;
        }
        Ok(total)
    }

    /// The data went through a mapping, and what follows it may too.
    #[inline]
    fn after_direct(
        &self,
        direction: Direction,
        total: u64,
        then: Then<'_>,
        is_timed: bool,
    ) -> Result<Transfer> {
        let follow_up = match then.next {
            Next::Signal(region, offset, atomic)
                if region.core.apply_mapped(offset, atomic).is_some() =>
            {
                None
            }
            _ => then.to_follow_up()?,
        };
        self.connection.count_direct(direction, total, follow_up.is_none());
        match follow_up {
            None => Ok(Transfer::done(total)),
            Some(follow_up) => self
                .submit_timed(is_timed, |session| session.follow_up(total, follow_up, Vec::new())),
        }
    }

    #[inline]
    pub(super) fn check_remote<'a>(&self, remote: &'a RemoteRegion) -> Result<&'a Arc<RemoteCore>> {
        self.check_open()?;
        if remote.core.connection != self.connection.identity.id {
            return Err(stale(remote));
        }
        Ok(&remote.core)
    }

    #[inline]
    pub(super) fn check_then(&self, then: Then<'_>) -> Result<()> {
        match then.next {
            Next::Nothing => Ok(()),
            Next::Signal(region, offset, atomic) => {
                self.check_remote(region)?.check_word(offset, atomic)
            }
            Next::Notify(data) => self.check_notification(data.len()),
        }
    }

    fn check_notification(&self, len: usize) -> Result<()> {
        if len > MAX_NOTIFICATION {
            return Err(Error::invalid(format!(
                "a notification has at most {MAX_NOTIFICATION} bytes, not {len}"
            )));
        }
        if !self.connection.identity.takes_notifications {
            let message = format!("peer {} has notifications switched off", self.address());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}

/// Blocks that lie within both regions, with the rights that they need.
#[derive(Clone, Copy)]
struct Checked<'a> {
    direction: Direction,
    local: &'a Arc<RegionCore>,
    remote: &'a Arc<RemoteCore>,
    blocks: &'a [Block],
    total: u64,
}

impl Checked<'_> {
    #[inline]
    fn route(&self, has_follow_up: bool) -> Route {
        route(Facts {
            direction: self.direction,
            bytes: self.total,
            blocks: self.blocks.len(),
            has_follow_up,
            has_file: self.local.file.is_some() || self.remote.description.file.is_some(),
            is_mapped: self.remote.window.is_some(),
            needs_staging: self.local.needs_staging(),
            is_local_on_device: self.local.memory.device.is_some(),
            is_remote_on_device: self.remote.is_on_device(),
            is_registered: false,
            may_pack: false,
            is_same_host: false,
        })
    }

    /// False if the mapping has gone.
    #[inline]
    fn copy_directly(&self) -> Result<bool> {
        let Some(window) = &self.remote.window else { return Ok(false) };
        let blocks = self.blocks.iter().copied();
        // SAFETY: the blocks and both rights are checked, and the direct route has no GPU.
        match unsafe { copy_blocks(self.direction, self.local, window, blocks, self.total) } {
            Ok(()) => Ok(true),
            Err(Interruption::Unmapped) => Ok(false),
            Err(Interruption::Failed(error)) => Err(error),
        }
    }

    #[inline(always)]
    fn to_part(self) -> Result<session::Part> {
        Ok(session::Part {
            direction: self.direction,
            local: Some(self.local.clone()),
            bytes: Vec::new(),
            remote: self.remote.clone(),
            blocks: Batch::merged(self.blocks)?,
            total: self.total,
        })
    }
}

/// The table of a write that shares its frame with what follows it. The payload comes next.
#[inline]
fn begin_fused(
    session: &mut Session,
    remote: &RemoteCore,
    blocks: &[Block],
    total: u64,
) -> Vec<u8> {
    let mut body = session.new_body(total as usize + 128);
    Table::encode(
        remote.description.id,
        blocks.iter().map(|block| (block.remote, block.len)),
        &mut body,
    );
    body
}

#[cold]
fn check_files(local: Option<&RegionCore>, remote: &RemoteCore, blocks: &[Block]) -> Result<()> {
    if let Some((local, shape)) = local.and_then(|it| Some((it, it.file_shape()?))) {
        check_alignment((&local.name, shape), blocks, |block| block.local)?;
    }
    let Some(shape) = remote.description.file else { return Ok(()) };
    check_alignment((&remote.description.name, shape), blocks, |block| block.remote)
}

#[cold]
fn stale(remote: &RemoteRegion) -> Error {
    Error::invalid(format!(
        "the remote region {:?} is from another connection; look it up on this one",
        remote.name()
    ))
}
