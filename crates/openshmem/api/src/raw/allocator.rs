//! Hands out offsets in the heap. It is deterministic, so equal calls give every rank equal blocks,
//! and its metadata is outside the heap, where a stray put cannot reach it.

use std::collections::BTreeMap;

/// Enough for any C type.
const GRAIN: usize = 16;
const CACHE_LINE: usize = 64;

pub struct Allocator {
    /// Lengths by offset. Free blocks never touch each other.
    free: BTreeMap<usize, usize>,
    used: BTreeMap<usize, usize>,
}

impl Allocator {
    pub fn new(len: usize) -> Self {
        Self { free: [(0, len)].into(), used: BTreeMap::new() }
    }

    /// First fit. `len` is above 0 and `align` a power of two.
    pub fn allocate(&mut self, len: usize, align: usize) -> Option<usize> {
        let len = len.checked_next_multiple_of(GRAIN)?;
        let align = align.max(if len < CACHE_LINE { GRAIN } else { CACHE_LINE });
        let (hole, start) = self.free.iter().find_map(|(&hole, &room)| {
            let start = hole.checked_next_multiple_of(align)?;
            (start.checked_add(len)? <= hole + room).then_some((hole, start))
        })?;
        self.occupy(hole, start, len);
        Some(start)
    }

    /// The lengths of the free blocks.
    pub fn holes(&self) -> impl Iterator<Item = usize> {
        self.free.values().copied()
    }

    pub fn len_of(&self, start: usize) -> Option<usize> {
        self.used.get(&start).copied()
    }

    /// Changes a block's length where it stands, if there is room.
    pub fn resize(&mut self, start: usize, len: usize) -> bool {
        let (Some(old), Some(len)) = (self.len_of(start), len.checked_next_multiple_of(GRAIN))
        else {
            return false;
        };
        let fits = len <= old + self.free.get(&(start + old)).unwrap_or(&0);
        if fits && let Some(hole) = self.free(start) {
            self.occupy(hole, start, len);
        }
        fits
    }

    /// Returns the start of the free block that it has become part of.
    pub fn free(&mut self, start: usize) -> Option<usize> {
        let mut end = start + self.used.remove(&start)?;
        end += self.free.remove(&end).unwrap_or(0);
        let before = self.free.range(..start).next_back();
        let hole =
            before.filter(|&(hole, room)| hole + room == start).map_or(start, |hole| *hole.0);
        self.free.insert(hole, end - hole);
        Some(hole)
    }

    fn occupy(&mut self, hole: usize, start: usize, len: usize) {
        let end = hole + self.free.remove(&hole).unwrap_or(0);
        let rests = [(hole, start - hole), (start + len, end - start - len)];
        self.free.extend(rests.into_iter().filter(|rest| rest.1 > 0));
        self.used.insert(start, len);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;

    use super::*;

    const LEN: usize = 1 << 14;

    proptest::proptest! {
        #[test]
        fn blocks_never_overlap_and_freeing_all_leaves_one_hole(
            steps in vec((0..4, 1_usize..3000, 0_usize..11), 1..80),
        ) {
            let mut heap = Allocator::new(LEN);
            let mut blocks: Vec<(usize, usize)> = Vec::new();
            for (action, len, pick) in steps {
                match action {
                    0 if pick < blocks.len() => assert!(heap.free(blocks.remove(pick).0).is_some()),
                    1 if pick < blocks.len() && heap.resize(blocks[pick].0, len) => blocks[pick].1 = len,
                    _ => blocks.extend(heap.allocate(len, 1 << pick).map(|start| {
                        assert_eq!(start % (1 << pick).max(GRAIN), 0);
                        (start, len)
                    })),
                }
                blocks.sort();
                assert!(blocks.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
                assert!(blocks.last().is_none_or(|last| last.0 + last.1 <= LEN));
            }
            assert_eq!(heap.allocate(usize::MAX, 1), None);
            for (start, _) in blocks {
                assert!(heap.free(start).is_some() && heap.free(start).is_none());
            }
            assert_eq!(heap.allocate(LEN, 1), Some(0));
        }
    }
}
