//! The handle on an operation.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::completion::{Answer, Completion};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::wait::block_on;
use crate::runtime::{Connection, Effort, FileTransfer, Node};
use crate::wire::control::OperationId;

/// An operation that has been submitted. Poll it, wait for it, or `.await` it on any executor.
///
/// Its value is the count of bytes moved, a received message's length, or an atomic's old value.
/// Dropping it lets the operation run on; the engine keeps its memory alive until it ends.
pub struct Transfer(State);

enum State {
    Done(u64),
    Submitted { connection: Arc<Connection>, id: OperationId, completion: Arc<Completion> },
    WithFiles(Arc<Node>, Arc<FileTransfer>),
}

impl Transfer {
    pub(crate) fn done(value: u64) -> Self {
        Self(State::Done(value))
    }

    pub(crate) fn submitted(
        connection: Arc<Connection>,
        id: OperationId,
        completion: Arc<Completion>,
    ) -> Self {
        Self(State::Submitted { connection, id, completion })
    }

    pub(crate) fn with_files(node: Arc<Node>, transfer: Arc<FileTransfer>) -> Self {
        Self(State::WithFiles(node, transfer))
    }

    /// Waits until it has ended, and gives its value if it succeeded.
    #[inline]
    pub fn wait(&self) -> Result<u64> {
        self.wait_for(None)
    }

    /// As [`wait`](Self::wait), but gives [`ErrorKind::Timeout`] if it is still running after `limit`.
    #[inline]
    pub fn wait_timeout(&self, limit: Duration) -> Result<u64> {
        self.wait_for(Some(limit))
    }

    /// Makes some progress, and gives the outcome if it has ended.
    #[inline]
    pub fn try_wait(&self) -> Option<Result<u64>> {
        self.outcome().or_else(|| {
            if let State::Submitted { connection, .. } = &self.0 {
                connection.progress(Effort::Polling);
            }
            self.outcome()
        })
    }

    /// Whether it has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.try_wait().is_some()
    }

    /// Starts no more of it, and returns at once. What has started drains; it then ends as
    /// succeeded, as [`Cancelled`](ErrorKind::Cancelled) or as [`PeerLost`](ErrorKind::PeerLost).
    pub fn cancel(&self) {
        match (&self.0, self.outcome()) {
            (State::Submitted { connection, id, .. }, None) => {
                connection.with(|session| session.cancel(*id));
            }
            (State::WithFiles(_, transfer), None) => {
                transfer.stop(Error::new(ErrorKind::Cancelled, "the transfer was cancelled"));
            }
            _ => {}
        }
    }

    /// Takes back a receive whose data has come another way. Unlike a cancelled one, it counts as
    /// a success, of no bytes. Does nothing once a message has matched, or to other operations.
    pub fn unpost(&self) {
        if let (State::Submitted { connection, id, .. }, None) = (&self.0, self.outcome()) {
            connection.with(|session| session.unpost(*id));
        }
    }

    /// The outcome if it has ended, without making progress.
    #[inline]
    pub fn outcome(&self) -> Option<Result<u64>> {
        match &self.0 {
            State::Done(value) => Some(Ok(*value)),
            State::Submitted { connection, completion, .. } => {
                completion.outcome().or_else(|| connection.node.check_process().err().map(Err))
            }
            State::WithFiles(node, transfer) => {
                transfer.completion.outcome().or_else(|| node.check_process().err().map(Err))
            }
        }
    }

    /// When a transfer of a [`Plan`](crate::Plan), or a store or load, ended. `None` while it runs, if it ended inside the
    /// call that started it, and for other operations.
    pub fn ended_at(&self) -> Option<Instant> {
        if let State::WithFiles(_, transfer) = &self.0 {
            return transfer.ended_at();
        }
        let State::Submitted { connection, completion, .. } = &self.0 else { return None };
        connection.node.clock.instant(completion.ended_at()?)
    }

    /// The version that a transfer of [`Tensors`](crate::Tensors) has moved, once it has succeeded.
    pub fn version(&self) -> Option<u64> {
        let State::Submitted { completion, .. } = &self.0 else { return None };
        completion.outcome()?.ok().and(completion.version())
    }

    pub(crate) fn answer(&self) -> Option<&Answer> {
        let State::Submitted { completion, .. } = &self.0 else { return None };
        completion.answer.get().map(|answer| &**answer)
    }

    #[inline]
    pub(crate) fn wait_for(&self, timeout: Option<Duration>) -> Result<u64> {
        match &self.0 {
            State::Done(value) => Ok(*value),
            State::Submitted { connection, id, .. } => self.drive(connection, *id, timeout),
            State::WithFiles(..) => self.wait_for_disks(timeout),
        }
    }

    /// The disks' threads do the work, so this one sleeps.
    fn wait_for_disks(&self, limit: Option<Duration>) -> Result<u64> {
        let poll = |waker: &_| Pin::new(&mut &*self).poll(&mut Context::from_waker(waker));
        block_on(limit, poll).unwrap_or_else(|| {
            let limit = limit.unwrap_or_default();
            let message = format!("the transfer with a file is still running after {limit:?}");
            Err(Error::new(ErrorKind::Timeout, message))
        })
    }

    fn drive(
        &self,
        connection: &Arc<Connection>,
        id: OperationId,
        limit: Option<Duration>,
    ) -> Result<u64> {
        connection.wait_for(id, limit, || self.outcome()).unwrap_or_else(|| {
            let peer = &connection.identity.address;
            let limit = limit.unwrap_or_default();
            let message = format!("the transfer with peer {peer} is still running after {limit:?}");
            Err(Error::new(ErrorKind::Timeout, message).about(peer))
        })
    }
}

impl Future for &Transfer {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<u64>> {
        match (&self.0, self.outcome()) {
            (State::Submitted { connection, id, .. }, None) => {
                connection.wake_at_end(*id, context.waker());
            }
            (State::WithFiles(_, transfer), None) => transfer.wake_at_end(context.waker()),
            _ => {}
        }
        self.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Future for Transfer {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<u64>> {
        Pin::new(&mut &*self).poll(context)
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("outcome", &self.outcome()).finish()
    }
}
