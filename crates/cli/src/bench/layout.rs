//! Where a case's blocks lie. Both ends work it out from the case and a seed.

use ferrywire::Block;
use ferrywire_verify::{GUARD, Pattern};

use super::case::Case;
use crate::Failure;

const PAGE: u64 = 4096;

/// Every pool starts with a page that holds no block. A target's ping-pong word is at its start.
pub const HEADER: u64 = PAGE;

/// Enough different requests that none is still in the cache, unless they are tiny.
const MAX_REQUESTS: u64 = 256;

/// Blocks run from `local` in the source pool to `remote` in the target pool, whoever holds those.
pub struct Layout {
    blocks: Vec<Block>,
    batch: usize,
    pub beside: Option<Block>,
    /// The length of either pool.
    pub len: u64,
}

impl Layout {
    /// Shuffled differently in the two pools, and never adjacent, so that nothing merges.
    pub fn new(case: &Case, seed: u64) -> Result<Self, Failure> {
        let too_large = || Failure::usage("--size times --batch is more than any memory holds");
        let gap = if case.size >= PAGE { PAGE } else { GUARD };
        let spaced = |size: u64, gap| size.checked_next_multiple_of(gap)?.checked_add(gap);
        let stride = spaced(case.size, gap).ok_or_else(too_large)?;
        let span = stride.checked_mul(case.batch).ok_or_else(too_large)?;
        let requests = if case.ping_pong { 1 } else { (case.pool / span).clamp(1, MAX_REQUESTS) };
        let end = (requests * span).checked_add(HEADER).and_then(|end| spaced(end, PAGE));
        let end = end.ok_or_else(too_large)?;
        let len = case.beside.map_or(Some(end), |size| spaced(size, PAGE)?.checked_add(end));
        let len = len.ok_or_else(too_large)?;
        super::pool::check_room(len)?;

        let places = |round| shuffled(requests * case.batch, Pattern::new(seed).in_round(round));
        let block =
            |(from, to)| Block::new(HEADER + from * stride, HEADER + to * stride, case.size);
        let blocks = places(1).into_iter().zip(places(2)).map(block).collect();
        let beside = case.beside.map(|size| Block::new(end, end, size));
        Ok(Self { blocks, batch: case.batch as usize, beside, len })
    }

    /// The requests of a round, without end.
    pub fn requests(&self) -> impl Iterator<Item = &[Block]> {
        self.blocks.chunks(self.batch).cycle()
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// The blocks that a round of this many requests moves.
    pub fn touched(&self, requests: u64) -> &[Block] {
        &self.blocks[..self.blocks.len().min((requests as usize).saturating_mul(self.batch))]
    }
}

fn shuffled(count: u64, random: Pattern) -> Vec<u64> {
    let mut order: Vec<u64> = (0..count).collect();
    for last in 1..count {
        order.swap(last as usize, (random.word(last) % (last + 1)) as usize);
    }
    order
}
