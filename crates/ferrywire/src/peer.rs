//! A connection to another engine, and the operations on it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrywire_transport::Direction;
use ferrywire_transport::shm::Window;

use crate::batch::{Batch, measure};
use crate::connection::{Connection, EAGER, Follow, Job, Payload, Ticket};
use crate::driver::{Driver, Effort};
use crate::loans::Scope;
use crate::mapped::{Interruption, STEP_BYTES, copy_blocks};
use crate::memory::{RegionCore, try_copy};
use crate::remote::RemoteCore;
use crate::wait::nap_until;
use crate::{
    Atomic, Block, Error, ErrorKind, MAX_NOTIFICATION, PeerStats, Region, RemoteRegion, Result,
    Transfer,
};

/// What follows a transfer's data: once, and only if all of that has landed.
#[derive(Clone, Copy, Debug)]
pub struct Then<'a>(Next<'a>);

#[derive(Clone, Copy, Debug)]
enum Next<'a> {
    Nothing,
    Notify(&'a [u8]),
    Signal(&'a RemoteRegion, u64, Atomic),
}

impl<'a> Then<'a> {
    /// Nothing follows.
    pub const fn nothing() -> Self {
        Self(Next::Nothing)
    }

    /// The peer gets a notification of at most [`MAX_NOTIFICATION`] bytes.
    pub const fn notify(data: &'a [u8]) -> Self {
        Self(Next::Notify(data))
    }

    /// `atomic` is applied to the word at `offset` in one of the peer's regions.
    pub const fn signal(region: &'a RemoteRegion, offset: u64, atomic: Atomic) -> Self {
        Self(Next::Signal(region, offset, atomic))
    }

    #[inline]
    fn to_follow(self) -> Result<Option<Follow>> {
        Ok(match self.0 {
            Next::Nothing => None,
            Next::Notify(data) => Some(Follow::Notify(try_copy(data)?)),
            Next::Signal(region, offset, atomic) => {
                Some(Follow::Signal { remote: region.core.clone(), offset, atomic })
            }
        })
    }
}

/// The blocks of a transfer that lie in one pair of regions.
#[doc(hidden)]
pub struct Part {
    pub local: Region,
    pub remote: RemoteRegion,
    pub blocks: Vec<Block>,
}

/// One connection to another engine. Either end may start transfers.
///
/// No call that gives a [`Transfer`] blocks: the transfer waits its turn, and past the engine's
/// limit on queued work the call gives [`QueueFull`](ErrorKind::QueueFull).
/// Transfers, and the blocks of one, are not ordered. The connection stays open until either end
/// closes it, whatever handles are dropped.
#[derive(Clone)]
pub struct Peer {
    pub(crate) driver: Arc<Driver>,
}

impl Peer {
    /// The other engine's address.
    pub fn address(&self) -> &str {
        &self.driver.identity.address
    }

    /// The transport that was agreed, such as `"shm"`. [`stats`](Self::stats) shows a fall-back.
    pub fn transport(&self) -> &'static str {
        self.driver.transport.get().map_or("", |name| name)
    }

    /// Whether the connection has ended, at either end's wish or by loss.
    pub fn is_closed(&self) -> bool {
        self.check_open().is_err()
    }

    /// Asks the peer for a region.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) at once if it has none of that name, and
    /// [`PeerLost`](ErrorKind::PeerLost) if no answer comes within the engine's `timeout`.
    pub fn region(&self, name: &str) -> Result<RemoteRegion> {
        self.start_lookup(name)?.wait(None)
    }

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
        let (remote, total) = (self.check_remote(remote)?, bytes.len() as u64);
        remote.check_range(offset, total)?;
        remote.check_right(true)?;
        self.check_then(then)?;
        // SAFETY: `bytes` is readable, and the window checks the rest.
        let store = |window: &Window| unsafe { window.put(offset, bytes.as_ptr(), bytes.len()) };
        if remote.window.as_deref().is_some_and(store) {
            return self.after_direct(Direction::Write, total, then);
        }
        let (local, bytes) = if total <= EAGER {
            (None, bytes.to_vec())
        } else {
            (Some(RegionCore::copy_of(self.driver.node.next_id(), bytes)?), Vec::new())
        };
        let blocks = Batch::one(Block::new(0, offset, total));
        let job = Job {
            direction: Direction::Write,
            local,
            bytes,
            remote: remote.clone(),
            blocks,
            total,
        };
        let follow = then.to_follow()?;
        self.submit(|connection| connection.transfer(job, follow))
    }

    /// Applies an atomic to an aligned word of the peer's. The transfer yields the old value.
    #[inline]
    pub fn atomic(&self, remote: &RemoteRegion, offset: u64, atomic: Atomic) -> Result<Transfer> {
        let remote = self.check_remote(remote)?;
        remote.check_word(offset, atomic)?;
        match remote.apply_mapped(offset, atomic) {
            Some(old) => {
                self.driver.count_direct(Direction::Write, 0, true);
                Ok(Transfer::done(old))
            }
            None => self.submit(|connection| connection.atomic(remote, offset, atomic)),
        }
    }

    /// Sends a notification. Those sent this way keep their order, and wait for no transfer.
    pub fn notify(&self, data: &[u8]) -> Result<Transfer> {
        self.check_open()?;
        self.check_then(Then::notify(data))?;
        let notification = Follow::Notify(try_copy(data)?);
        self.submit(|connection| connection.follow(0, notification))
    }

    /// A transfer that ends when every earlier operation has, receives apart. It fails if one of
    /// those that are still running does.
    pub fn flush(&self) -> Result<Transfer> {
        self.check_open()?;
        self.submit(Connection::flush)
    }

    /// Sends part of a region to the peer's oldest [`receive`](Self::receive) with this tag.
    ///
    /// Up to 16 KiB go at once, and the send succeeds when the peer's engine holds them. More waits
    /// for the receive, and then moves with no copy.
    pub fn send(&self, tag: u64, local: &Region, offset: u64, len: u64) -> Result<Transfer> {
        self.check_open()?;
        self.check_local(local)?.check((offset, len), false)?;
        self.submit(|connection| {
            connection.send(tag, Payload::Range { region: &local.core, offset, len })
        })
    }

    /// As [`send`](Self::send), from bytes that are copied before this returns.
    pub fn send_bytes(&self, tag: u64, bytes: &[u8]) -> Result<Transfer> {
        self.check_open()?;
        self.submit(|connection| connection.send(tag, Payload::Bytes(bytes)))
    }

    /// Receives the peer's next message with this tag, of at most `len` bytes, and yields its length.
    pub fn receive(&self, tag: u64, local: &Region, offset: u64, len: u64) -> Result<Transfer> {
        self.driver.node.check_process()?;
        self.check_local(local)?.check((offset, len), true)?;
        self.submit(|connection| connection.receive_into(tag, &local.core, offset, len))
    }

    /// Its counters and rails.
    pub fn stats(&self) -> PeerStats {
        self.driver.stats()
    }

    /// Ends the connection for ever: once this returns `Ok`, nothing more from it lands here.
    /// Running transfers end with [`Closed`](ErrorKind::Closed).
    ///
    /// # Errors
    /// [`Timeout`](ErrorKind::Timeout) if the peer maps this engine's memory and is frozen inside a
    /// copy. Call again once it has moved on or exited.
    pub fn close(&self) -> Result<()> {
        let Driver { node, identity, .. } = &*self.driver;
        if node.is_inherited() {
            return Ok(());
        }
        self.disconnect();
        nap_until(Duration::MAX, || !self.driver.with(|connection| connection.is_copying()));
        node.loans.recall(Scope::Connection(identity.id))
    }

    /// Ends the connection, and waits for nothing. Until [`close`](Self::close) has returned, a
    /// copy that is under way may still land.
    pub fn disconnect(&self) {
        if !self.driver.node.is_inherited() {
            let why = Error::closed(format!("the connection to peer {} is closed", self.address()));
            self.driver.with(|connection| connection.close(why));
        }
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
        let Some(job) = copy_or_queue(direction, local, remote, blocks, total)? else {
            return self.after_direct(direction, total, then);
        };
        let follow = then.to_follow()?;
        self.submit(|connection| connection.transfer(job, follow))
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
        let total = measure(blocks, local, remote)?;
        there.check_right(direction == Direction::Write)?;
        Ok(total)
    }

    /// The data went through a mapping, and what follows it may too.
    #[inline]
    fn after_direct(&self, direction: Direction, total: u64, then: Then<'_>) -> Result<Transfer> {
        let follow = match then.0 {
            Next::Signal(region, offset, atomic)
                if region.core.apply_mapped(offset, atomic).is_some() =>
            {
                None
            }
            _ => then.to_follow()?,
        };
        self.driver.count_direct(direction, total, follow.is_none());
        match follow {
            None => Ok(Transfer::done(total)),
            Some(follow) => self.submit(|connection| connection.follow(total, follow)),
        }
    }

    #[inline]
    pub(crate) fn submit(
        &self,
        action: impl FnOnce(&mut Connection) -> Result<Ticket>,
    ) -> Result<Transfer> {
        let (id, completion) = self.driver.with(action)?;
        Ok(Transfer::submitted(self.driver.clone(), id, completion))
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        self.driver.node.check_process()?;
        self.driver.ended.get().map_or(Ok(()), |why| Err(why.clone()))
    }

    #[inline]
    fn check_local<'a>(&self, local: &'a Region) -> Result<&'a Region> {
        if !Arc::ptr_eq(&local.node, &self.driver.node) {
            return Err(Error::invalid(format!(
                "the region {:?} belongs to another engine",
                local.name()
            )));
        }
        Ok(local)
    }

    #[inline]
    fn check_remote<'a>(&self, remote: &'a RemoteRegion) -> Result<&'a Arc<RemoteCore>> {
        self.check_open()?;
        if remote.core.connection != self.driver.identity.id {
            return Err(stale(remote));
        }
        Ok(&remote.core)
    }

    #[inline]
    fn check_then(&self, then: Then<'_>) -> Result<()> {
        match then.0 {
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
        if !self.driver.identity.takes_notifications {
            let message = format!("peer {} has notifications switched off", self.address());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}

/// Copies a few checked blocks through the peer's mapping at once, or gives the job to queue.
#[inline]
fn copy_or_queue(
    direction: Direction,
    local: &Region,
    remote: &RemoteRegion,
    blocks: &[Block],
    total: u64,
) -> Result<Option<Job>> {
    if let Some(window) = remote.core.window.as_ref().filter(|_| total <= STEP_BYTES) {
        // SAFETY: the blocks and both rights are checked.
        match unsafe { copy_blocks(direction, &local.core, window, blocks.iter().copied(), total) }
        {
            Ok(()) => return Ok(None),
            Err(Interruption::Failed(error)) => return Err(error),
            Err(Interruption::Unmapped) => {}
        }
    }
    Ok(Some(Job {
        direction,
        local: Some(local.core.clone()),
        bytes: Vec::new(),
        remote: remote.core.clone(),
        blocks: Batch::merged(blocks)?,
        total,
    }))
}

#[cold]
fn stale(remote: &RemoteRegion) -> Error {
    Error::invalid(format!(
        "the remote region {:?} is from another connection; look it up on this one",
        remote.name()
    ))
}

/// What only faces need.
#[doc(hidden)]
impl Peer {
    /// As [`send`](Self::send), for a caller that only needs its buffer back. The flag says that
    /// the link has the message already; the transfer may end a millisecond or two later.
    pub fn send_unhurried(
        &self,
        tag: u64,
        local: &Region,
        offset: u64,
        len: u64,
    ) -> Result<(Transfer, bool)> {
        self.check_open()?;
        self.check_local(local)?.check((offset, len), false)?;
        let (payload, mut has_left) = (Payload::Range { region: &local.core, offset, len }, false);
        let transfer = self.submit(|connection| {
            let sent = connection.send_unhurried(tag, payload)?;
            has_left = sent.1;
            Ok(sent.0)
        })?;
        Ok((transfer, has_left))
    }

    /// One transfer over several pairs of regions, with `then` behind them all. If this call
    /// fails, nothing of it is still running.
    pub fn transfer_parts(
        &self,
        direction: Direction,
        parts: &[Part],
        then: Then<'_>,
    ) -> Result<Transfer> {
        if let [Part { local, remote, blocks }] = parts {
            return self.transfer(direction, local, remote, blocks, then);
        }
        self.check_open()?;
        self.check_then(then)?;
        let check =
            |part: &Part| self.check_blocks(direction, &part.local, &part.remote, &part.blocks);
        let totals = parts.iter().map(check).collect::<Result<Vec<_>>>()?;
        let mut jobs = Vec::new();
        let mut copied = 0;
        for (Part { local, remote, blocks }, total) in parts.iter().zip(totals) {
            match copy_or_queue(direction, local, remote, blocks, total)? {
                Some(job) => jobs.push(job),
                None => copied += total,
            }
        }
        if jobs.is_empty() {
            return self.after_direct(direction, copied, then);
        }
        let follow = then.to_follow()?;
        self.submit(|connection| connection.transfer_parts(direction, jobs, copied, follow))
    }

    /// The connection's, alike at both ends.
    pub fn id(&self) -> u128 {
        self.driver.identity.id
    }

    /// The dialler's, at both ends.
    pub fn label(&self) -> &[u8] {
        &self.driver.identity.label
    }

    pub fn is_inbound(&self) -> bool {
        self.driver.identity.is_inbound
    }

    /// Why the connection ended.
    pub fn error(&self) -> Option<Error> {
        self.check_open().err()
    }

    /// One turn of progress. True if it found work.
    #[inline]
    pub fn progress(&self) -> bool {
        !self.driver.node.is_inherited() && self.driver.progress(Effort::Polling)
    }

    /// Whether its transport writes natively.
    pub fn has_rma(&self) -> bool {
        !self.driver.node.is_inherited() && self.driver.with(|connection| connection.has_rma())
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.driver, &other.driver)
    }
}

impl Eq for Peer {}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer")
            .field("address", &self.address())
            .field("transport", &self.transport())
            .finish()
    }
}
