//! A transfer whose blocks lie in several pairs of regions.

use std::collections::HashMap;

use ferrywire::{Block, Error, Part, Region, RemoteRegion, Result, Then};
use pyo3::prelude::*;

/// Up to this many bytes, submitting costs less than giving the GIL away.
const SMALL: u64 = 16 << 10;

/// Runs `work`, without the GIL unless it concerns few bytes.
#[inline]
pub fn sized<T: Send>(py: Python<'_>, bytes: u64, work: impl FnOnce() -> T + Send) -> T {
    if bytes <= SMALL { work() } else { py.detach(work) }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Write,
    Read,
}

fn then(notify: Option<&[u8]>) -> Then<'_> {
    notify.map_or_else(Then::nothing, Then::notify)
}

impl Direction {
    #[inline]
    pub fn start(
        self,
        peer: &ferrywire::Peer,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
        notify: Option<&[u8]>,
    ) -> Result<ferrywire::Transfer> {
        match self {
            Self::Write => peer.write_then(local, remote, blocks, then(notify)),
            Self::Read => peer.read_then(local, remote, blocks, then(notify)),
        }
    }
}

/// Sorts blocks by their pair of regions, and merges those that are adjacent on both sides.
#[derive(Default)]
pub struct Builder {
    parts: Vec<Part>,
    /// The part of each pair of region numbers, and the pair used last.
    index: HashMap<(usize, usize), usize>,
    last: Option<((usize, usize), usize)>,
    bytes: u64,
}

impl Builder {
    /// Adds a block that lies within its regions. The caller numbers each side's regions.
    #[inline]
    pub fn push(
        &mut self,
        local: (usize, &Region),
        remote: (usize, &RemoteRegion),
        block: Block,
    ) -> Result<()> {
        let pair = (local.0, remote.0);
        let part = match self.last {
            Some((last, part)) if last == pair => part,
            _ => self.switch_to(pair, local.1, remote.1),
        };
        let blocks = &mut self.parts[part].blocks;
        match blocks.last_mut() {
            Some(last)
                if last.local + last.len == block.local
                    && last.remote + last.len == block.remote =>
            {
                last.len += block.len;
            }
            _ => {
                blocks.try_reserve(1).map_err(|_| Error::out_of_memory("the transfer's blocks"))?;
                blocks.push(block);
            }
        }
        self.bytes += block.len;
        Ok(())
    }

    fn switch_to(&mut self, pair: (usize, usize), local: &Region, remote: &RemoteRegion) -> usize {
        // Most plans have one part, and so need no index.
        if let Some((last, part)) = self.last {
            self.index.insert(last, part);
        }
        let part = self.index.get(&pair).copied().unwrap_or_else(|| {
            let (local, remote) = (local.clone(), remote.clone());
            self.parts.push(Part { local, remote, blocks: Vec::new() });
            self.parts.len() - 1
        });
        self.last = Some((pair, part));
        part
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The number of blocks, after merging.
    pub fn blocks(&self) -> usize {
        self.parts.iter().map(|part| part.blocks.len()).sum()
    }

    pub fn start(
        &self,
        peer: &ferrywire::Peer,
        direction: Direction,
        notify: Option<&[u8]>,
    ) -> Result<ferrywire::Transfer> {
        let direction = match direction {
            Direction::Write => ferrywire::Direction::Write,
            Direction::Read => ferrywire::Direction::Read,
        };
        peer.transfer_parts(direction, &self.parts, then(notify))
    }
}
