//! Closing a region, a peer or the engine. Each returns once nothing more can land.
//!
//! Every step may be repeated, so a second caller waits for that too.

use std::sync::Arc;
use std::time::Duration;

use ferrywire_sys::sync::{lock, write};

use super::connection::{Connection, Node};
use super::wakers::wake_all;
use crate::error::{Error, Result};
use crate::memory::{RegionCore, Scope};
use crate::poll::poll_until;
use crate::session::Session;

/// How long peers get to finish with a region's key or GPU mapping before it is revoked under them.
const RELEASE_GRACE: Duration = Duration::from_millis(250);

pub(crate) fn close_region(node: &Node, region: &Arc<RegionCore>) -> Result<()> {
    withdraw(node, region);
    node.loans.recall(Scope::Region(region.id))
}

fn withdraw(node: &Node, region: &Arc<RegionCore>) {
    region.gate().close();
    lock(&node.regions).remove(region);
    node.storage.withdraw(region);

    let peers = node.peers();
    for peer in peers.iter() {
        let unobserved = peer.with(|session| session.withdraw_region(region));
        warn_of_dropped("a region", unobserved.unwrap_or(0), peer);
    }
    let mut busy = peers.to_vec();
    let may_use = |peer: &Arc<Connection>| peer.inspect(|session| session.nic_may_use(region.id));
    poll_until(if node.clock.is_real() { RELEASE_GRACE } else { Duration::ZERO }, || {
        busy.retain(may_use);
        busy.is_empty()
    });
    for peer in busy {
        peer.with(|session| session.take_region_back(region.id));
    }
    for peer in peers.iter() {
        if !peer.has_dropped_its_links() {
            node.run_simulated_tasks();
            poll_until(Duration::MAX, || peer.has_dropped_its_links());
        }
    }
    // Only this process's own threads pass this gate, each for one bounded copy.
    poll_until(Duration::MAX, || region.gate().is_empty());
    write(&region.registrations).clear();
    region.unpin();
    region.close_file();
}

pub(crate) fn close_peer(peer: &Arc<Connection>) -> Result<()> {
    let unobserved = peer.with(Session::close_by_choice);
    warn_of_dropped("a connection", unobserved.unwrap_or(0), peer);
    await_copies(peer);
    peer.node.loans.recall(Scope::Connection(peer.identity.id))
}

/// The workers may have stopped, so the caller takes the copies' ends in itself.
fn await_copies(peer: &Arc<Connection>) {
    poll_until(Duration::MAX, || {
        peer.node.run_simulated_tasks();
        peer.turn(false);
        !peer.is_copying()
    });
}

pub(crate) fn stop_workers(node: &Node) {
    node.mailboxes.iter().for_each(|mailbox| mailbox.stop());
    let threads = std::mem::take(&mut *lock(&node.threads));
    // A waker may drop the engine on a worker.
    let others = threads.into_iter().filter(|it| it.thread().id() != std::thread::current().id());
    others.for_each(|thread| drop(thread.join()));
}

/// Ends every peer and region.
pub(crate) fn close_engine(node: &Node, why: &Error) -> Result<()> {
    node.mark_closed();
    let peers = node.peers();
    for peer in peers.iter() {
        peer.with(Session::handle_late_acks);
        let running = peer.with(|session| {
            let running = session.running();
            session.close(why.clone());
            running
        });
        warn_of_dropped("the engine", running.unwrap_or(0), peer);
    }
    let regions: Vec<_> = lock(&node.regions).all().collect();
    regions.iter().for_each(|region| withdraw(node, region));
    node.inbox.close();
    node.blocking.close();
    peers.iter().chain(&node.departed_peers()).for_each(await_copies);
    node.copier.close();
    *lock(&node.providers) = Arc::default();
    wake_all(node.subscribers.take_wakers());
    node.loans.recall(Scope::All)
}

fn warn_of_dropped(what: &str, count: u64, peer: &Connection) {
    if count > 0 {
        tracing::warn!(
            "closing {what} cut short {count} running transfer(s) with peer {}; wait for \
             transfers before closing",
            peer.identity.address,
        );
    }
}
