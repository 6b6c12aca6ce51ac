//! What a request moves, independent of the connection and the registrations.

use ferrywire::{Block, Error, ErrorKind, Plan, Region, RemoteRegion, Result};

use super::directory::{Directory, Found, is_open};
use super::local::{THIS_PROCESS, unregistered};
use super::runs::Pairing;
use super::table::Table;
use crate::integers::Batch;

/// The newest registration on each side that a request may use. A later one at the same address
/// may hold something else.
#[derive(Clone, Copy)]
pub struct Cutoff {
    pub local: usize,
    pub remote: usize,
}

impl Cutoff {
    pub const UNLIMITED: Self = Self { local: usize::MAX, remote: usize::MAX };
}

pub enum Work {
    /// Mooncake's blocks: two addresses and a length each.
    Addresses(Batch),
    /// NIXL's blocks, chosen from two descriptor lists.
    Chosen(Pairing),
    /// MORI-IO's blocks: offsets into one region on each side.
    Offsets { local: Region, remote: String, remote_len: u64, blocks: Batch },
    /// A notification alone.
    Notification,
    /// Checks only that the peer answers.
    Probe,
}

impl Work {
    /// The number of its blocks, before merging.
    pub fn len(&self) -> usize {
        match self {
            Self::Addresses(blocks) | Self::Offsets { blocks, .. } => blocks.iter().len(),
            Self::Chosen(pairing) => pairing.len(),
            Self::Notification | Self::Probe => 0,
        }
    }

    #[inline]
    fn for_each(&self, mut visit: impl FnMut(Block) -> Result<()>) -> Result<()> {
        match self {
            Self::Addresses(blocks) | Self::Offsets { blocks, .. } => {
                blocks.iter().try_for_each(visit)
            }
            Self::Chosen(pairing) => pairing.iter().try_for_each(|block| visit(block?)),
            Self::Notification | Self::Probe => Ok(()),
        }
    }

    /// Validates what it can without a connection, and gives the number of bytes.
    /// `remote` is the peer's table, if that has every region that the request may use.
    pub fn check(
        &self,
        local: &Table<Region>,
        remote: Option<&Table<Found>>,
        peer: &str,
    ) -> Result<u64> {
        let mut here = local.finder(|_| true);
        let mut there = remote.map(|table| table.finder(|_| true));
        let mut bytes = 0u64;
        self.for_each(|block| {
            bytes = bytes.saturating_add(block.len);
            if let Self::Offsets { local, remote_len, .. } = self {
                return check_offsets(block, local.len(), *remote_len);
            }
            if let Some(gap) = here.first_gap(block.local, block.len) {
                return Err(unregistered(gap, THIS_PROCESS));
            }
            let gap = there.as_mut().and_then(|there| there.first_gap(block.remote, block.len));
            gap.map_or(Ok(()), |gap| Err(unregistered(gap, peer)))
        })?;
        Ok(bytes)
    }

    /// Sorts its blocks into the regions that are open now.
    pub fn plan(
        &self,
        local: &Table<Region>,
        remote: &Directory,
        cutoff: Cutoff,
        peer: &str,
    ) -> Result<Plan> {
        let Self::Offsets { local, remote: name, .. } = self else {
            return self.plan_addresses(local, &remote.table, cutoff, peer);
        };
        let Some(remote) = remote.get(name).filter(|found| is_open(found)).and_then(Found::as_ref)
        else {
            let message = format!("the remote memory is not registered with {peer}");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        self.plan_offsets(local, remote)
    }

    fn plan_offsets(&self, local: &Region, remote: &RemoteRegion) -> Result<Plan> {
        let mut plan = Plan::new();
        self.for_each(|block| {
            check_offsets(block, local.len(), remote.len())?;
            plan.push(local, remote, block)
        })?;
        Ok(plan)
    }

    /// A block that crosses into a neighbouring region is split.
    fn plan_addresses(
        &self,
        local: &Table<Region>,
        remote: &Table<Found>,
        cutoff: Cutoff,
        peer: &str,
    ) -> Result<Plan> {
        let mut plan = Plan::new();
        let mut locals = local.finder(|it| it.span.id <= cutoff.local);
        let mut remotes = remote.finder(|it| it.span.id <= cutoff.remote && is_open(&it.region));
        self.for_each(|mut rest| {
            while rest.len > 0 {
                let Some(here) = locals.find(rest.local) else {
                    return Err(unregistered(rest.local, THIS_PROCESS));
                };
                let there = remotes.find(rest.remote);
                let Some((there, Some(region))) = there.map(|there| (there.span, &there.region))
                else {
                    return Err(unregistered(rest.remote, peer));
                };
                let len = rest.len.min(here.span.end - rest.local).min(there.end - rest.remote);
                let piece =
                    Block::new(rest.local - here.span.start, rest.remote - there.start, len);
                plan.push(&here.region, region, piece)?;
                rest = Block::new(rest.local + len, rest.remote + len, rest.len - len);
            }
            Ok(())
        })?;
        Ok(plan)
    }
}

#[inline]
fn check_offsets(block: Block, local_len: u64, remote_len: u64) -> Result<()> {
    let sides = [("local", block.local, local_len), ("remote", block.remote, remote_len)];
    for (side, offset, size) in sides {
        if offset.checked_add(block.len).is_none_or(|end| end > size) {
            let len = block.len;
            let message =
                format!("{len} bytes at offset {offset} do not fit the {side} memory of {size}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
    }
    Ok(())
}
