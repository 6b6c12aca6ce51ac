//! Copies that threads share step by step, and the queues in which those take turns.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ferrywire_sys::sync::lock;
use ferrywire_transport::{Direction, Position, Slices};

use crate::error::Error;
use crate::memory::{Batch, RegionCore, RemoteCore};
use crate::wire::control::OperationId;

/// Why a copy did not happen, or not all of it.
#[derive(Clone)]
pub(crate) enum Interruption {
    /// Its route is gone. Another gives the reason, or carries the transfer instead.
    Unmapped,
    Failed(Error),
}

pub(crate) type Copied = Result<(), Interruption>;

/// The blocks of one operation. They lie within both regions, and the destination is writable.
pub(crate) struct SteppedCopy {
    pub operation: OperationId,
    pub direction: Direction,
    pub local: Arc<RegionCore>,
    pub remote: Arc<RemoteCore>,
    /// How requests to the owner name that region: by its id, or by an alias under a lease.
    pub addressed: u64,
    pub blocks: Batch,
    pub total: u64,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    next: Position,
    claims: u32,
    interruption: Option<Interruption>,
}

/// The most for one step.
#[derive(Clone, Copy)]
pub(crate) struct StepSize {
    pub bytes: u64,
    pub blocks: usize,
    /// How many copies may share it.
    pub copies: usize,
}

/// A stretch of a copy that one thread is to move, and then to [`finish`](Self::finish).
pub(crate) struct Claim {
    pub copy: Arc<SteppedCopy>,
    at: Position,
    pub bytes: u64,
}

impl SteppedCopy {
    /// # Safety
    /// The blocks lie within both regions, and the destination is writable.
    pub unsafe fn new(
        operation: OperationId,
        direction: Direction,
        (local, remote, addressed): (Arc<RegionCore>, Arc<RemoteCore>, u64),
        blocks: Batch,
        total: u64,
    ) -> Self {
        let progress = Mutex::default();
        Self { operation, direction, local, remote, addressed, blocks, total, progress }
    }

    /// Starts no more steps. True if that ends the copy, as none is under way.
    pub fn stop(&self, why: &Error) -> bool {
        let mut progress = lock(&self.progress);
        if self.is_drained(&progress) {
            return false;
        }
        progress.interruption = Some(Interruption::Failed(why.clone()));
        progress.claims == 0
    }

    fn is_drained(&self, progress: &Progress) -> bool {
        progress.interruption.is_some() || progress.next.block == self.blocks.len()
    }

    /// Whether one driver call can move blocks of both.
    fn goes_with(&self, other: &Self) -> bool {
        let way = |copy: &Self| {
            let (local, remote) = (&copy.local.memory.device, &copy.remote.description);
            (
                copy.direction,
                local.as_ref().map(|it| it.gpu_id()),
                remote.gpu,
                copy.remote.is_on_device(),
            )
        };
        way(self) == way(other)
    }

    /// Takes the next stretch out of `room`. Also says whether any is left.
    pub fn claim(self: &Arc<Self>, room: &mut StepSize) -> Option<(Claim, bool)> {
        let mut progress = lock(&self.progress);
        if self.is_drained(&progress) {
            return None;
        }
        let at = progress.next;
        let mut slices = self.blocks.slices(at, room.bytes);
        room.blocks -= slices.by_ref().take(room.blocks).count();
        let bytes = std::mem::replace(&mut room.bytes, slices.budget()) - slices.budget();
        room.copies -= 1;
        progress.next = slices.position();
        progress.claims += 1;
        Some((Claim { copy: self.clone(), at, bytes }, !self.is_drained(&progress)))
    }
}

impl Claim {
    pub fn blocks(&self) -> Slices<'_> {
        self.copy.blocks.slices(self.at, self.bytes)
    }

    /// Cuts a step into passes of at most `bytes`. They only show its blocks, and are not finished.
    pub fn passes(step: &[Self], bytes: u64) -> Vec<Vec<Self>> {
        let (mut passes, mut room) = (Vec::<Vec<Self>>::new(), 0);
        for claim in step {
            let (mut at, mut left) = (claim.at, claim.bytes);
            while left > 0 {
                if room == 0 {
                    passes.push(Vec::new());
                    room = bytes;
                }
                let part = Self { copy: claim.copy.clone(), at, bytes: left.min(room) };
                left -= part.bytes;
                room -= part.bytes;
                if left > 0 {
                    let mut slices = part.blocks();
                    slices.by_ref().for_each(drop);
                    at = slices.position();
                }
                passes.last_mut().into_iter().zip([part]).for_each(|(pass, part)| pass.push(part));
            }
        }
        passes
    }

    /// Gives the whole copy's outcome if that has now ended. Exactly one caller of this or of
    /// [`SteppedCopy::stop`] learns of the end.
    pub fn finish(self, copied: Copied) -> Option<(OperationId, Copied)> {
        let mut progress = lock(&self.copy.progress);
        progress.claims -= 1;
        if let Err(interruption) = copied {
            progress.interruption.get_or_insert(interruption);
        }
        let has_ended = progress.claims == 0 && self.copy.is_drained(&progress);
        has_ended.then(|| (self.copy.operation, progress.interruption.clone().map_or(Ok(()), Err)))
    }
}

/// Copies with blocks to claim. They take turns, a step each, so that a small one never waits long.
#[derive(Default)]
pub(crate) struct CopyQueue(Mutex<VecDeque<Arc<SteppedCopy>>>);

impl CopyQueue {
    /// True if the queue was empty, so that no thread may be serving it.
    pub fn push(&self, copy: Arc<SteppedCopy>) -> bool {
        let mut copies = lock(&self.0);
        copies.push_back(copy);
        copies.len() == 1
    }

    /// The claims of the next step, whose size goes by its first copy. None if nothing is left.
    pub fn claim(&self, size_for: impl Fn(&SteppedCopy) -> StepSize) -> Vec<Claim> {
        let mut copies = lock(&self.0);
        let mut claims: Vec<Claim> = Vec::new();
        let mut room = StepSize { bytes: 0, blocks: 0, copies: 0 };
        while let Some(copy) = copies.pop_front_if(|next| {
            let has_room = room.bytes > 0 && room.blocks > 0 && room.copies > 0;
            claims.first().is_none_or(|first| has_room && first.copy.goes_with(next))
        }) {
            if claims.is_empty() {
                room = size_for(&copy);
            }
            if let Some((claim, has_more)) = copy.claim(&mut room) {
                claims.push(claim);
                copies.extend(has_more.then_some(copy));
            }
        }
        claims
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use ferrywire_transport::Block;
    use proptest::prelude::*;

    use super::*;
    use crate::wire::control::Description;

    fn copy(index: usize, lengths: &[u64]) -> Arc<SteppedCopy> {
        let blocks = lengths.iter().zip(0..).map(|(&len, n)| Block::new(n * 100, n * 100, len));
        let remote = RemoteCore::new(0, Description::default(), None);
        let regions = (RegionCore::copy_of(1, &[]).unwrap(), remote, 0);
        let (id, total) = (OperationId { index, serial: 1 }, lengths.iter().sum());
        let blocks = Batch::Many(blocks.collect());
        // SAFETY: nothing is copied.
        Arc::new(unsafe { SteppedCopy::new(id, Direction::Write, regions, blocks, total) })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn steps_keep_their_size_and_cover_each_copy_once(
            lists in prop::collection::vec(prop::collection::vec(1..50u64, 1..20), 1..8),
            (bytes, blocks, copies) in (1..300u64, 1..30usize, 1..5usize),
        ) {
            let queue = CopyQueue::default();
            lists.iter().enumerate().for_each(|(index, list)| _ = queue.push(copy(index, list)));
            let mut moved = vec![Vec::new(); lists.len()];
            let mut ends = vec![0; lists.len()];
            while !queue.is_empty() {
                let claims = queue.claim(|_| StepSize { bytes, blocks, copies });
                prop_assert!((1..=copies).contains(&claims.len()));
                prop_assert!(claims.iter().flat_map(Claim::blocks).count() <= blocks);
                prop_assert!(claims.iter().map(|claim| claim.bytes).sum::<u64>() <= bytes);
                for pass in Claim::passes(&claims, 37) {
                    prop_assert!(pass.iter().map(|part| part.bytes).sum::<u64>() <= 37);
                    for part in pass {
                        let offsets = part.blocks().flat_map(|it| it.local..it.local + it.len);
                        moved[part.copy.operation.index].extend(offsets);
                    }
                }
                for claim in claims {
                    claim.finish(Ok(())).into_iter().for_each(|(id, _)| ends[id.index] += 1);
                }
            }
            for (list, moved) in lists.iter().zip(moved) {
                let all = list.iter().zip(0..).flat_map(|(len, n)| n * 100..n * 100 + len);
                prop_assert_eq!(moved, all.collect::<Vec<u64>>());
            }
            prop_assert_eq!(ends, vec![1; lists.len()]);
        }
    }

    #[test]
    fn a_stopped_copy_ends_with_its_last_claim() {
        let (queue, copy) = (CopyQueue::default(), copy(0, &[40]));
        let size = |_: &_| StepSize { bytes: 10, blocks: 1, copies: 1 };
        queue.push(copy.clone());
        let claim = queue.claim(size).pop().unwrap();
        assert!(!copy.stop(&Error::closed("stop")));
        assert!(queue.claim(size).is_empty());
        assert!(matches!(claim.finish(Ok(())), Some((_, Err(Interruption::Failed(_))))));
    }
}
