//! Waiting, before a close, for the transfers that this side has started.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Engine, Peer, Region};
use crate::error::{Error, ErrorKind, Result};
use crate::poll::poll_until;
use crate::runtime::{Connection, Node};

/// The engine's transfers with its own files first, and then those with its peers.
fn drain_all(node: &Node, region: Option<u64>, limit: Option<Duration>) -> Result<()> {
    let began = Instant::now();
    let is_drained = || node.is_inherited() || node.storage.running(region).is_empty();
    if !poll_until(limit.unwrap_or(Duration::MAX), is_drained) {
        let message = format!("transfers with files are still running after {:?}", began.elapsed());
        return Err(Error::new(ErrorKind::Timeout, message));
    }
    drain(&node.peers(), region, limit.map(|limit| limit.saturating_sub(began.elapsed())))
}

fn drain(peers: &[Arc<Connection>], region: Option<u64>, limit: Option<Duration>) -> Result<()> {
    let mut busy: Vec<_> = peers.iter().filter(|peer| !peer.node.is_inherited()).collect();
    let limit = limit.unwrap_or(Duration::MAX);
    let is_drained = poll_until(limit, || {
        busy.retain(|peer| {
            let is_copying = peer.is_copying();
            peer.with(|session| session.is_draining(region, is_copying)) == Some(true)
        });
        busy.iter().for_each(|peer| peer.hand_back());
        busy.is_empty()
    });
    if is_drained {
        return Ok(());
    }
    let peer = &busy[0].identity.address;
    let message = format!("transfers with peer {peer} are still running after {limit:?}");
    Err(Error::new(ErrorKind::Timeout, message).about(peer))
}

impl Engine {
    /// Waits until every transfer that this engine has started has ended, receives apart. It gives
    /// up on those that have waited `timeout` for the other program to read or to receive.
    ///
    /// # Errors
    /// [`Timeout`](ErrorKind::Timeout) if some are still moving after `limit`.
    pub fn drain(&self, limit: Option<Duration>) -> Result<()> {
        drain_all(&self.node, None, limit)
    }
}

impl Peer {
    /// As [`Engine::drain`], for the transfers with this peer.
    pub fn drain(&self, limit: Option<Duration>) -> Result<()> {
        drain(std::slice::from_ref(&self.connection), None, limit)
    }
}

impl Region {
    /// As [`Engine::drain`], for the transfers that use this region.
    pub fn drain(&self, limit: Option<Duration>) -> Result<()> {
        drain_all(&self.node, Some(self.core.id), limit)
    }
}
