//! Checking and merging the blocks of a batch.

use std::ops::Deref;
use std::sync::Arc;

use ferrywire_sys::Pages;

use ferrywire_transport::{Block, Position, Slices};

use super::local::{RegionCore, fits, out_of_range};
use super::runs::Runs;
use crate::error::{Error, Result};
use crate::wire::control::Description;

/// A longer list gets pages of its own. The allocator would keep them after the transfer, or fault
/// them in 4 KiB at a time.
const OWN_PAGES_FROM: usize = (4 << 20) / size_of::<Block>();

/// The non-empty blocks of a transfer, with adjacent ones merged.
pub(crate) enum Batch {
    One(Block),
    Many(Vec<Block>),
    /// The pages begin with this many blocks.
    Huge(Pages, usize),
    /// A plan's, which its transfers share.
    Runs(Arc<Runs>),
}

impl Batch {
    #[inline]
    pub fn one(block: Block) -> Self {
        if block.len > 0 { Self::One(block) } else { Self::Many(Vec::new()) }
    }

    #[inline]
    pub fn merged(blocks: &[Block]) -> Result<Self> {
        if let [block] = blocks { Ok(Self::one(*block)) } else { Self::many(blocks) }
    }

    fn many(blocks: &[Block]) -> Result<Self> {
        let no_room = || Error::out_of_memory(format!("a list of {} blocks", blocks.len()));
        if blocks.len() >= OWN_PAGES_FROM {
            let pages = Pages::new(size_of_val(blocks)).map_err(|_| no_room())?;
            pages.prefer_huge();
            let (first, mut count) = (pages.span().address.cast::<Block>(), 0);
            merge(blocks, |run| {
                // SAFETY: the pages are aligned, and there are no more runs than blocks.
                unsafe { first.add(count).write(run) };
                count += 1;
            });
            return Ok(Self::Huge(pages, count));
        }
        let mut runs = Vec::new();
        runs.try_reserve_exact(blocks.len()).map_err(|_| no_room())?;
        merge(blocks, |run| runs.push(run));
        Ok(Self::Many(runs))
    }

    /// Walks its rows from `at` on, for up to `budget` bytes.
    #[inline]
    pub fn slices(&self, at: Position, budget: u64) -> Slices<'_> {
        match self {
            Self::Runs(runs) => runs.slices(at, budget),
            _ => Slices::new(self, at, budget),
        }
    }

    /// How many contiguous pieces it has.
    #[inline]
    pub fn rows(&self) -> usize {
        if let Self::Runs(runs) = self { runs.rows() } else { self.len() }
    }

    pub fn try_clone(&self) -> Result<Self> {
        if let Self::Runs(runs) = self { Ok(Self::Runs(runs.clone())) } else { Self::merged(self) }
    }

    /// The memory that it takes beside itself.
    #[inline]
    pub fn footprint(&self) -> usize {
        match self {
            Self::One(_) | Self::Runs(_) => 0,
            Self::Many(blocks) => blocks.capacity() * size_of::<Block>(),
            Self::Huge(_, count) => count * size_of::<Block>(),
        }
    }
}

#[inline]
fn merge(blocks: &[Block], mut keep: impl FnMut(Block)) {
    let mut rest = blocks.iter().filter(|block| block.len > 0);
    let Some(&(mut run)) = rest.next() else { return };
    for block in rest {
        if run.local + run.len == block.local && run.remote + run.len == block.remote {
            run.len += block.len;
        } else {
            keep(std::mem::replace(&mut run, *block));
        }
    }
    keep(run);
}

/// Of a run, this shows only the first row. [`Batch::slices`] gives them all.
impl Deref for Batch {
    type Target = [Block];

    #[inline]
    fn deref(&self) -> &[Block] {
        match self {
            Self::One(block) => std::slice::from_ref(block),
            Self::Many(blocks) => blocks,
            Self::Runs(runs) => runs.first_rows(),
            // SAFETY: `merged` wrote that many, and nothing writes them again.
            Self::Huge(pages, count) => unsafe {
                std::slice::from_raw_parts(pages.span().address.cast(), *count)
            },
        }
    }
}

/// Checks that every block lies within both regions, and returns their bytes in all.
#[inline]
pub(crate) fn measure(blocks: &[Block], local: &RegionCore, remote: &Description) -> Result<u64> {
    let (here, there) = (local.memory.len, remote.len);
    let mut total = 0u128;
    for (index, block) in blocks.iter().enumerate() {
        if !(fits(block.local, block.len, here) && fits(block.remote, block.len, there)) {
            return Err(stray_block(index, block, local, remote));
        }
        total += u128::from(block.len);
    }
    total.try_into().map_err(|_| Error::invalid("the blocks add up to more than 2^64 bytes"))
}

#[cold]
fn stray_block(index: usize, block: &Block, local: &RegionCore, remote: &Description) -> Error {
    let (side, cause) = if fits(block.local, block.len, local.memory.len) {
        ("remote", out_of_range(block.remote, block.len, &remote.name, remote.len))
    } else {
        ("local", out_of_range(block.local, block.len, &local.name, local.memory.len))
    };
    Error::invalid(format!("block {index}, {side} side: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bytes(blocks: &[Block]) -> Vec<(u64, u64)> {
        blocks.iter().flat_map(|b| (0..b.len).map(|i| (b.local + i, b.remote + i))).collect()
    }

    #[test]
    fn a_list_with_pages_of_its_own_is_merged_alike() {
        let in_pairs = |index: u64| Block::new(index + index / 2, index, 1);
        let blocks: Vec<_> = (0..=2 * OWN_PAGES_FROM as u64).map(in_pairs).collect();
        let merged = Batch::merged(&blocks).unwrap();
        assert!(matches!(merged, Batch::Huge(_, count) if count == OWN_PAGES_FROM + 1));
        assert!(bytes(&merged) == bytes(&blocks));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn merging_moves_the_same_bytes_in_the_fewest_blocks(
            blocks in prop::collection::vec((0..4u64, 0..4u64, 0..3u64), 0..12),
        ) {
            let blocks: Vec<_> = blocks.iter().map(|&(l, r, len)| Block::new(l, r, len)).collect();
            let merged = Batch::merged(&blocks).unwrap();
            prop_assert_eq!(bytes(&merged), bytes(&blocks));
            prop_assert!(merged.iter().all(|block| block.len > 0));
            for pair in merged.windows(2) {
                let end = (pair[0].local + pair[0].len, pair[0].remote + pair[0].len);
                prop_assert_ne!(end, (pair[1].local, pair[1].remote));
            }
        }
    }
}
