//! One context's unfinished commands to one rank that is not mapped.
//!
//! The engine's transfers are unordered, but its atomics keep their order, across a failover too.
//! So copies start at once, in batches, and an atomic is held until the copies before it are
//! complete. A lone batch takes the atomic along as its signal, which saves a round trip.

use std::collections::VecDeque;

use ferrywire::{Atomic, Block, Peer, Region, RemoteRegion, Result, Then, Transfer};

use super::ring::Ring;

/// A heap that the engine reaches.
pub struct Remote {
    pub peer: Peer,
    pub region: RemoteRegion,
    /// Where the heap starts in the region.
    pub offset: u64,
}

/// What the copies of one transfer have in common.
#[derive(Clone, Copy)]
pub enum Kind {
    FromHeap,
    FromRing,
    ToHeap,
    ToRing,
}

/// The local sides of transfers.
pub struct Regions {
    pub heap: Region,
    pub rings: Region,
}

#[derive(Default)]
pub struct Lane {
    /// Copies that have not started, by [`Kind`].
    blocks: [Vec<Block>; 4],
    /// The kinds that have any, each with its first ticket, oldest first.
    batches: Vec<(u64, Kind)>,
    /// Each with its first ticket, oldest first.
    copies: VecDeque<(u64, Transfer)>,
    held: VecDeque<Held>,
    atomics: VecDeque<(Held, Transfer)>,
}

#[derive(Clone, Copy)]
pub struct Held {
    pub ticket: u64,
    pub offset: u64,
    pub atomic: Atomic,
    pub fetches: bool,
}

impl Lane {
    #[inline]
    pub fn add_copy(&mut self, ticket: u64, kind: Kind, block: Block) {
        let blocks = &mut self.blocks[kind as usize];
        if blocks.is_empty() {
            self.batches.push((ticket, kind));
        }
        blocks.push(block);
    }

    pub fn add_atomic(&mut self, atomic: Held) {
        self.held.push_back(atomic);
    }

    /// The first ticket that is not complete.
    pub fn oldest(&self) -> Option<u64> {
        let copy = self.copies.front().map(|copy| copy.0);
        let atomic = self.atomics.front().map(|atomic| &atomic.0).or(self.held.front());
        copy.into_iter().chain(atomic.map(|atomic| atomic.ticket)).min()
    }

    /// Notes what has ended, and starts what may start. True if there was either.
    pub fn advance(&mut self, ring: &Ring, local: &Regions, remote: &Remote) -> Result<bool> {
        let mut has_moved = !self.batches.is_empty();
        while let Some(outcome) = self.copies.front().and_then(|copy| copy.1.outcome()) {
            outcome?;
            self.copies.pop_front();
            has_moved = true;
        }
        while let Some((atomic, transfer)) = self.atomics.front()
            && let Some(old) = transfer.outcome().transpose()?
        {
            if atomic.fetches {
                ring.reply(atomic.ticket, old);
            }
            self.atomics.pop_front();
            has_moved = true;
        }
        self.start_copies(local, remote)?;
        let first_copy = self.copies.front().map_or(u64::MAX, |copy| copy.0);
        while let Some(held) = self.held.pop_front_if(|held| held.ticket < first_copy) {
            let transfer = remote.peer.atomic(&remote.region, held.offset, held.atomic)?;
            self.atomics.push_back((held, transfer));
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn start_copies(&mut self, local: &Regions, remote: &Remote) -> Result<()> {
        let is_alone = self.batches.len() == 1 && self.copies.is_empty();
        for (first, kind) in self.batches.drain(..) {
            let signal = self.held.pop_front_if(|it| is_alone && !it.fetches && it.ticket > first);
            let then = match signal {
                Some(signal) => Then::signal(&remote.region, signal.offset, signal.atomic),
                None => Then::nothing(),
            };
            let (peer, there, blocks) =
                (&remote.peer, &remote.region, &mut self.blocks[kind as usize]);
            let transfer = match kind {
                Kind::FromHeap => peer.write_then(&local.heap, there, blocks, then),
                Kind::FromRing => peer.write_then(&local.rings, there, blocks, then),
                Kind::ToHeap => peer.read_then(&local.heap, there, blocks, then),
                Kind::ToRing => peer.read_then(&local.rings, there, blocks, then),
            };
            blocks.clear();
            self.copies.push_back((first, transfer?));
        }
        Ok(())
    }
}
