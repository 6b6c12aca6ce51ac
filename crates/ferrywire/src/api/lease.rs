//! Leases: an owner's permission for one transfer, which it can take back.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll};
use std::time::Duration;

use super::engine::{drive_peers, hand_back};
use super::{Engine, LeaseId};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Leased, Scope};
use crate::poll::poll_until;
use crate::random::random;
use crate::runtime::wait::{IDLE_SPIN, drive, park, thread_waker};
use crate::runtime::{Connection, Effort, Node};
use crate::wire::control::LeaseName;

/// How long a peer gets to stop a write that bypasses this engine, before it is fenced.
const SETTLE_GRACE: Duration = Duration::from_millis(250);

/// Permission for one transfer by a peer, until it is closed or dropped.
///
/// Make one for each write or read that is expected, and close it before the memory is used for
/// anything else. Wait for it, or await a reference to it, to learn that its transfer has succeeded.
///
/// ```
/// use ferrywire::{Access, Engine, ErrorKind, Settings, Then};
///
/// let (owner, writer) = (Engine::new(Settings::new())?, Engine::new(Settings::new())?);
/// let _cache = owner.register("kv", vec![0u8; 4096], Access::ReadWrite)?;
/// let peer = writer.connect(owner.address())?;
/// let remote = peer.region("kv")?;
///
/// let lease = owner.lease()?;
/// peer.put_then(b"pages", &remote, 0, Then::nothing().lease(lease.id()))?.wait()?;
/// assert_eq!(lease.wait()?, 5);
///
/// let aborted = owner.lease()?;
/// aborted.close()?;
/// let late = peer.put_then(b"stale", &remote, 0, Then::nothing().lease(aborted.id()))?;
/// assert_eq!(late.wait().unwrap_err().kind(), ErrorKind::Closed);
/// # Ok::<(), ferrywire::Error>(())
/// ```
#[must_use = "dropping a lease closes it"]
pub struct Lease {
    node: Arc<Node>,
    id: LeaseId,
    pub(super) leased: Arc<Leased<Connection>>,
}

impl Engine {
    /// Opens a lease. The first transfer that names it, from any peer, takes it.
    pub fn lease(&self) -> Result<Lease> {
        Lease::open(&self.node)
    }
}

impl Lease {
    pub(super) fn open(node: &Arc<Node>) -> Result<Self> {
        node.check_process()?;
        let name = random()?;
        let leased = node.leases.open(name, node.next_id());
        let lease = Self { node: node.clone(), id: LeaseId(name), leased };
        // Only now, as closing the engine ends just the leases that it finds.
        node.check_open().map(|()| lease)
    }

    /// What the peer passes to [`Then::lease`](crate::Then::lease).
    pub fn id(&self) -> LeaseId {
        self.id
    }

    /// Waits until its transfer has succeeded, and gives that transfer's length.
    ///
    /// # Errors
    /// [`Closed`](ErrorKind::Closed) if the lease, a region or the engine was closed first,
    /// [`Cancelled`](ErrorKind::Cancelled) if the transfer failed at the peer, and
    /// [`PeerLost`](ErrorKind::PeerLost). Even then, close it before the memory is reused.
    pub fn wait(&self) -> Result<u64> {
        self.wait_for(None)
    }

    /// As [`wait`](Self::wait), or [`Timeout`](ErrorKind::Timeout), which leaves the lease open.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<u64> {
        self.wait_for(Some(timeout))
    }

    /// What [`wait`](Self::wait) would give, if it would not wait.
    pub fn outcome(&self) -> Option<Result<u64>> {
        if let Err(inherited) = self.node.check_process() {
            return Some(Err(inherited));
        }
        self.leased.core.outcome()
    }

    /// Whether its transfer has succeeded. It makes progress, and does not wait.
    pub fn is_done(&self) -> bool {
        self.wait_timeout(Duration::ZERO).is_ok()
    }

    fn wait_for(&self, timeout: Option<Duration>) -> Result<u64> {
        self.catch_up();
        let effort =
            if timeout == Some(Duration::ZERO) { Effort::Polling } else { Effort::Waiting };
        let mut peers = self.node.peer_list();
        let turn = || drive_peers(&self.node, &mut peers, effort);
        let sleep = |left| {
            if self.leased.core.poll(&thread_waker()).is_none() {
                hand_back(&self.node);
                park(left);
            }
        };
        drive(timeout, IDLE_SPIN, || self.outcome(), turn, sleep).unwrap_or_else(|| {
            let timeout = timeout.unwrap_or_default();
            let message = format!("the lease's transfer did not end within {timeout:?}");
            Err(Error::new(ErrorKind::Timeout, message))
        })
    }

    /// Takes the memory back. Once this returns `Ok`, no byte of the lease's write lands, and its
    /// read cannot succeed with later bytes. The peer's other transfers go on.
    ///
    /// It needs no answer from the peer. One whose NIC or mapping is writing gets 250 ms to stop,
    /// and then loses its queue pairs, which are made again, or its mappings of those regions.
    ///
    /// # Errors
    /// [`Timeout`](ErrorKind::Timeout) if the peer maps the memory and is frozen inside a copy. Call
    /// again once it has moved on or exited.
    pub fn close(&self) -> Result<()> {
        self.catch_up();
        close_lease(&self.node, self.id.as_bytes(), &self.leased)
    }

    /// A transfer may succeed as soon as the word of that has been sent to this engine.
    fn catch_up(&self) {
        let holder = self.leased.holder.get().filter(|_| self.outcome().is_none());
        holder.and_then(|it| it.connection.upgrade()).inspect(Connection::catch_up);
    }
}

pub(super) fn close_lease(
    node: &Node,
    name: &LeaseName,
    leased: &Leased<Connection>,
) -> Result<()> {
    if node.is_inherited() {
        return Ok(());
    }
    node.end_lease(name, &leased.core);
    let is_settled = || leased.core.is_settled.load(Acquire);
    let Some(holder) = leased.holder.get().filter(|_| !is_settled()) else { return Ok(()) };
    let connection = holder.connection.upgrade();
    // The workers may have stopped, so this thread takes the news in itself.
    let wait = |limit, is_over: &dyn Fn() -> bool| {
        poll_until(limit, || {
            is_over() || {
                node.run_simulated_tasks();
                if let Some(connection) = &connection {
                    connection.turn(false);
                }
                is_over()
            }
        })
    };
    if let Some(connection) = &connection {
        connection.with(|session| session.recall(holder.claim));
        // Once one lease has fenced a frozen peer, the others have nothing to wait for.
        let has_stake = || {
            holder.mapped.iter().any(|&id| node.loans.is_open(id, holder.connection_id))
                || connection.inspect(|session| session.would_fence(holder.claim))
        };
        if node.clock.is_real() {
            wait(SETTLE_GRACE, &|| !has_stake() || is_settled());
        }
        connection.with(|session| session.fence_claim(holder.claim));
        wait(Duration::MAX, &|| connection.has_dropped_its_links());
    }
    // Only this process's own copies hold a view, each for one bounded piece of work.
    wait(Duration::MAX, &|| holder.views.iter().all(|view| view.strong_count() == 0));
    if !is_settled() {
        let connection = holder.connection_id;
        let loans = || holder.mapped.iter().map(|&region| Scope::Loan { region, connection });
        loans().for_each(|loan| node.loans.revoke(loan));
        loans().try_for_each(|loan| node.loans.recall(loan))?;
        leased.core.is_settled.store(true, Release);
    }
    Ok(())
}

impl Future for &Lease {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = self.outcome().or_else(|| self.leased.core.poll(context.waker()));
        if outcome.is_none() {
            hand_back(&self.node);
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!("{error}");
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("outcome", &self.outcome()).finish_non_exhaustive()
    }
}
