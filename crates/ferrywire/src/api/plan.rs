//! Transfers over several pairs of regions.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use ferrywire_transport::{Block, Direction};

use super::one_sided::Part;
use super::{Peer, Region, RemoteRegion, Then, Transfer};
use crate::error::{Error, Result};

/// The addresses of a pair's shared state. Region ids would not do, as each engine has its own.
type PairKey = (usize, usize);

/// A reusable list of blocks over any number of pairs of regions, all for one peer.
///
/// [`Peer::write_plan`] and [`Peer::read_plan`] move it as one [`Transfer`], with one notification
/// or signal after the last block. A block that continues the previous one of its pair on both
/// sides is merged with it. The plan holds a handle on each of its regions.
///
/// ```
/// use ferrywire::{Access, Block, Engine, Plan, Settings, Then};
///
/// let (near, far) = (Engine::new(Settings::new())?, Engine::new(Settings::new())?);
/// let peer = near.connect(far.address())?;
/// let mut plan = Plan::new();
/// for name in ["keys", "values"] {
///     far.allocate(name, 4096, Access::ReadWrite)?;
///     let local = near.register(name, vec![7; 4096], Access::ReadOnly)?;
///     plan.push(&local, &peer.region(name)?, Block::new(0, 1024, 512))?;
/// }
/// assert_eq!(peer.write_plan(&plan, Then::notify(b"both"))?.wait()?, 1024);
/// assert_eq!(far.notification(None)?.data(), b"both");
/// # Ok::<(), ferrywire::Error>(())
/// ```
#[derive(Default)]
pub struct Plan {
    parts: Vec<Part>,
    /// Each pair's index in `parts`. The pair in `last` may be missing.
    index: HashMap<PairKey, usize>,
    last: Option<(PairKey, usize)>,
    bytes: u64,
}

impl Plan {
    /// An empty plan.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a block.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if it does not lie within both regions. The plan is
    /// then unchanged.
    #[inline]
    pub fn push(&mut self, local: &Region, remote: &RemoteRegion, block: Block) -> Result<()> {
        self.extend(local, remote, &[block])
    }

    /// Adds blocks of one pair of regions: all of them or, after an error, none.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    #[inline]
    pub fn extend(
        &mut self,
        local: &Region,
        remote: &RemoteRegion,
        blocks: &[Block],
    ) -> Result<()> {
        let mut bytes = self.bytes;
        for block in blocks {
            check_range("local", local.name(), local.len(), block.local, block.len)?;
            check_range("remote", remote.name(), remote.len(), block.remote, block.len)?;
            bytes = bytes.checked_add(block.len).ok_or_else(too_many_bytes)?;
        }
        let list = self.blocks_of(local, remote);
        list.try_reserve(blocks.len())
            .map_err(|_| Error::out_of_memory("the transfer's blocks"))?;
        for block in blocks {
            // No sum overflows, as every block ends within its regions.
            match list.last_mut() {
                Some(last)
                    if last.local + last.len == block.local
                        && last.remote + last.len == block.remote =>
                {
                    last.len += block.len;
                }
                _ => list.push(*block),
            }
        }
        self.bytes = bytes;
        Ok(())
    }

    /// The bytes that it moves.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The number of its blocks, after merging.
    pub fn blocks(&self) -> usize {
        self.parts.iter().map(|part| part.blocks.len()).sum()
    }

    #[inline]
    fn blocks_of(&mut self, local: &Region, remote: &RemoteRegion) -> &mut Vec<Block> {
        let key = (Arc::as_ptr(&local.core).addr(), Arc::as_ptr(&remote.core).addr());
        let part = match self.last {
            Some((last, part)) if last == key => part,
            _ => self.switch_to(key, local, remote),
        };
        &mut self.parts[part].blocks
    }

    fn switch_to(&mut self, key: PairKey, local: &Region, remote: &RemoteRegion) -> usize {
        // Most plans have one pair, and so never allocate the index.
        if let Some((last, part)) = self.last {
            self.index.insert(last, part);
        }
        let part = self.index.get(&key).copied().unwrap_or_else(|| {
            let part = Part { local: local.clone(), remote: remote.clone(), blocks: Vec::new() };
            self.parts.push(part);
            self.parts.len() - 1
        });
        self.last = Some((key, part));
        part
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("blocks", &self.blocks()).field("bytes", &self.bytes).finish()
    }
}

#[inline]
fn check_range(side: &str, name: &str, size: u64, offset: u64, len: u64) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(out_of_range(side, name, size, offset, len)),
    }
}

#[cold]
fn out_of_range(side: &str, name: &str, size: u64, offset: u64, len: u64) -> Error {
    Error::invalid(format!(
        "{len} bytes at offset {offset} are out of range for the {side} region {name:?} of {size} \
         bytes"
    ))
}

#[cold]
fn too_many_bytes() -> Error {
    Error::invalid("the blocks add up to more than 2^64 bytes")
}

impl Peer {
    /// Copies a plan's blocks from its local regions into the peer's, followed by `then`.
    ///
    /// Every region is checked before any byte moves. The plan may be changed, dropped or started
    /// again as soon as this returns.
    pub fn write_plan(&self, plan: &Plan, then: Then<'_>) -> Result<Transfer> {
        self.transfer_parts(Direction::Write, &plan.parts, then)
    }

    /// As [`write_plan`](Self::write_plan), from the peer's regions into the local ones.
    pub fn read_plan(&self, plan: &Plan, then: Then<'_>) -> Result<Transfer> {
        self.transfer_parts(Direction::Read, &plan.parts, then)
    }
}
