//! A connection to another engine, and the operations on it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Region, Transfer};
use crate::error::{Error, Result};
use crate::runtime::{Connection, Effort, close_peer};
use crate::session::{Session, Ticket};
use crate::stats::PeerStats;

/// One connection to another engine. Either end may start transfers.
///
/// No call that gives a [`Transfer`] blocks: the transfer waits its turn, and past the engine's
/// limit on queued work the call gives [`QueueFull`](crate::ErrorKind::QueueFull). Only messages in GPU
/// memory may wait for their GPU.
/// Transfers, and the blocks of one, are not ordered. The connection stays open until either end
/// closes it, whatever handles are dropped.
#[derive(Clone)]
pub struct Peer {
    pub(crate) connection: Arc<Connection>,
    /// The GPU stream behind whose work its transfers start.
    pub(super) stream: Option<usize>,
}

impl Peer {
    pub(crate) fn new(connection: Arc<Connection>) -> Self {
        Self { connection, stream: None }
    }

    /// The other engine's address.
    pub fn address(&self) -> &str {
        &self.connection.identity.address
    }

    /// The transport that was agreed, such as `"shm"`. [`stats`](Self::stats) shows a fall-back.
    pub fn transport(&self) -> &'static str {
        self.connection.transport.get().map_or("", |name| name)
    }

    /// Whether the connection has ended, at either end's wish or by loss.
    pub fn is_closed(&self) -> bool {
        self.check_open().is_err()
    }

    /// A transfer that ends when every earlier operation has, receives apart. It fails if one of
    /// those that are still running does.
    pub fn flush(&self) -> Result<Transfer> {
        self.check_open()?;
        self.submit(Session::flush)
    }

    /// A transfer that ends when this peer's queue is short. Wait for it after
    /// [`QueueFull`](crate::ErrorKind::QueueFull), or before submitting, to keep pace with the link.
    pub fn ready(&self) -> Result<Transfer> {
        self.check_open()?;
        self.submit(Session::ready)
    }

    /// Its counters, latencies and rails.
    pub fn stats(&self) -> PeerStats {
        self.connection.stats()
    }

    /// Ends the connection for ever: once this returns `Ok`, nothing more from it lands here.
    /// Running transfers end with [`Closed`](crate::ErrorKind::Closed).
    ///
    /// # Errors
    /// [`Timeout`](crate::ErrorKind::Timeout) if the peer maps this engine's memory and is frozen inside a
    /// copy. Call again once it has moved on or exited.
    pub fn close(&self) -> Result<()> {
        if self.connection.node.is_inherited() { Ok(()) } else { close_peer(&self.connection) }
    }

    /// Ends the connection, and waits for nothing. Until [`close`](Self::close) has returned, a
    /// copy that is under way may still land. Unlike that, it logs no warning about the transfers
    /// that it cuts short.
    pub fn disconnect(&self) {
        if !self.connection.node.is_inherited() {
            self.connection.with(|session| session.close_by_choice());
        }
    }

    /// The connection's, alike at both ends.
    pub fn id(&self) -> u128 {
        self.connection.identity.id
    }

    /// What the dialling end gave as [`ConnectOptions::label`](crate::ConnectOptions::label).
    pub fn label(&self) -> &[u8] {
        &self.connection.identity.label
    }

    /// Whether the other end made the connection.
    pub fn is_inbound(&self) -> bool {
        self.connection.identity.is_inbound
    }

    /// The version of the wire protocol that the two engines agreed on.
    pub fn wire_version(&self) -> u16 {
        self.connection.identity.version
    }

    /// Why the connection ended, if it has.
    pub fn error(&self) -> Option<Error> {
        self.check_open().err()
    }

    /// As [`Engine::progress`](crate::Engine::progress), for this peer.
    #[inline]
    pub fn progress(&self) -> bool {
        !self.connection.node.is_inherited() && self.connection.progress(Effort::Polling)
    }

    /// Whether a NIC moves its data without the peer's CPU.
    pub fn has_rma(&self) -> bool {
        !self.connection.node.is_inherited() && self.connection.inspect(Session::has_rma)
    }

    #[inline(always)]
    pub(super) fn submit(
        &self,
        action: impl FnOnce(&mut Session) -> Result<Ticket>,
    ) -> Result<Transfer> {
        Ok(self.submit_and_tell(action)?.0)
    }

    #[inline(always)]
    pub(super) fn submit_timed(
        &self,
        is_timed: bool,
        action: impl FnOnce(&mut Session) -> Result<Ticket>,
    ) -> Result<Transfer> {
        self.submit(|session| {
            let ticket = action(session)?;
            if is_timed {
                session.time(ticket.0);
            }
            Ok(ticket)
        })
    }

    /// Also tells whether every frame has left.
    #[inline(always)]
    pub(super) fn submit_and_tell(
        &self,
        action: impl FnOnce(&mut Session) -> Result<Ticket>,
    ) -> Result<(Transfer, bool)> {
        let ((id, completion), has_left) = self.connection.submit(action)?;
        Ok((Transfer::submitted(self.connection.clone(), id, completion), has_left))
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        self.connection.node.check_process()?;
        self.connection.ended.get().map_or(Ok(()), |why| Err(why.clone()))
    }

    #[inline]
    pub(super) fn check_local<'a>(&self, local: &'a Region) -> Result<&'a Region> {
        local.check_engine(&self.connection.node)?;
        Ok(local)
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection, &other.connection)
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.connection).hash(state);
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer")
            .field("address", &self.address())
            .field("transport", &self.transport())
            .finish()
    }
}
