//! Letting one receiver read the pieces that have landed here.

use std::collections::VecDeque;

use super::channel::{Channel, Message};
use crate::api::Lease;
use crate::error::Result;

/// How many pieces a feed runs ahead of what its reader has confirmed.
pub(super) const MOST_LEASES: usize = 64;

/// Once it is dropped, no read of its pieces can succeed with later bytes.
pub(super) struct Feed {
    /// The piece of the oldest lease.
    first: u64,
    leases: VecDeque<Lease>,
}

impl Feed {
    /// Starts a feed at the reader's first `Want`, and moves it on at later ones.
    pub fn want(feed: &mut Option<Self>, from: u64) {
        let feed = feed.get_or_insert_with(|| Self { first: from, leases: VecDeque::new() });
        while feed.first < from && feed.leases.pop_front().is_some() {
            feed.first += 1;
        }
    }

    /// Grants what it can of the first `landed` pieces.
    pub fn grant(&mut self, channel: &Channel, round: u64, landed: usize) -> Result<()> {
        let wanted = (landed as u64).saturating_sub(self.first).min(MOST_LEASES as u64) as usize;
        let mut leases = Vec::new();
        while self.leases.len() < wanted {
            let lease = Lease::open(&channel.peer.connection.node)?;
            leases.push(*lease.id().as_bytes());
            self.leases.push_back(lease);
        }
        if !leases.is_empty() {
            channel.send(round, Message::Have { leases })?;
        }
        Ok(())
    }
}
