//! Waiting, before a close, for the transfers that this side has started.

use std::sync::Arc;
use std::time::Duration;

use super::{Engine, Peer, Region};
use crate::error::{Error, ErrorKind, Result};
use crate::poll::poll_until;
use crate::runtime::Connection;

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
        drain(&self.node.peers(), None, limit)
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
        drain(&self.node.peers(), Some(self.core.id), limit)
    }
}
