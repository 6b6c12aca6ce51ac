//! A receiver, as its source knows it.

use std::sync::Arc;

use super::channel::{Channel, Relay, poll};
use super::relay::{Finding, find};
use super::share::Share;
use crate::api::Peer;
use crate::api::tensors::Layout;
use crate::error::Result;
use crate::text::split_address;
use crate::wire::hello::is_loopback;

pub(super) struct Member {
    pub channel: Channel,
    /// What it takes of each version.
    pub bytes: u64,
    /// `None` unless its program has agreed to relaying.
    pub relay: Option<Relay>,
    finding: Option<Finding>,
    /// Known only for a relay. Equal shares are one allocation.
    pub share: Option<Arc<Share>>,
    /// It left the last offer unanswered, and has said nothing since.
    pub is_absent: bool,
    /// It has left, or its connection has ended.
    pub is_gone: bool,
}

impl Member {
    pub fn new(peer: Peer, tag: u64, bytes: u64, relay: Option<Relay>) -> Result<Self> {
        let finding = relay.as_ref().map(|relay| find(&peer, &relay.tensors));
        let channel = Channel::new(peer, tag)?;
        Ok(Self { channel, bytes, relay, finding, share: None, is_absent: false, is_gone: false })
    }

    pub fn address(&self) -> &str {
        self.channel.peer.address()
    }

    pub fn host(&self) -> String {
        split_address(self.address()).map(|(host, _)| host).unwrap_or_default()
    }

    /// Looks a relay's tensors up. False until that is done. `known` has the distinct shares.
    pub fn learn_share(&mut self, source: &Layout, known: &mut Vec<Arc<Share>>) -> Result<bool> {
        let Some(finding) = &mut self.finding else { return Ok(true) };
        let Some(remote) = poll(finding) else { return Ok(false) };
        self.finding = None;
        let share = Share::of(remote?.layout(), source)?;
        known.retain(|it| Arc::strong_count(it) > 1);
        self.share = known.iter().find(|it| ***it == share).cloned().or_else(|| {
            known.push(Arc::new(share));
            known.last().cloned()
        });
        Ok(true)
    }

    /// Whether `other` can dial it. An engine that listens on loopback is reached only from its
    /// own host, and the source can tell that only if the host is its own.
    pub fn is_reached_by(&self, other: &Self) -> bool {
        self.relay.as_ref().is_some_and(|relay| {
            relay.address == self.address()
                && (!is_loopback(&relay.address) || is_loopback(other.address()))
        })
    }
}
