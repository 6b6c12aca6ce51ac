//! Looking over kernels' shoulders at their queues, whose rings are in host memory.
//!
//! A kernel reads completions only when it needs one. Meanwhile it may have ended, or be waiting
//! for an answer to the very request that failed.

use ferrywire_mlx5::format::{BLOCK, UNIT, UNITS_AT};
use ferrywire_mlx5::{CompletionRing, Outcome, SendLayout};
use ferrywire_transport::verbs::mlx5::{Layouts, explain};

/// It writes nothing. Blocks are counted in 16 bits, as the NIC counts them.
pub struct Watched {
    sends: SendLayout,
    completions: CompletionRing,
    /// The blocks that are complete. `None` after passing over entries, until the next comes. One
    /// will: a kernel releases entries only as it rings for another.
    completed: Option<u16>,
    failure: Option<String>,
}

// SAFETY: the pointers lead into a queue pair, which any thread may read.
unsafe impl Send for Watched {}

impl Watched {
    /// # Safety
    /// The queue pair is unused so far, and outlives the result.
    pub unsafe fn new(layouts: Layouts) -> Self {
        // SAFETY: as the caller vouches, and this only catches up and pops.
        let completions = unsafe { CompletionRing::new(layouts.completions) };
        Self { sends: layouts.sends, completions, completed: Some(0), failure: None }
    }

    /// The blocks that kernels have given the NIC.
    pub fn posted(&self) -> u16 {
        // SAFETY: the contract of `new`.
        u32::from_be(unsafe { self.sends.doorbell_record.read_volatile() }) as u16
    }

    /// Whether the blocks before an earlier answer of [`Self::posted`] are complete.
    pub fn has_completed(&mut self, posted: u16) -> bool {
        self.catch_up();
        // A queue that has run half the count further looks as if it were behind, until it is idle.
        let is_past = |completed: u16| completed.wrapping_sub(posted).cast_signed() >= 0;
        self.completed.is_some_and(|completed| is_past(completed) || completed == self.posted())
    }

    /// The cause of its first error.
    pub fn failure(&mut self) -> Option<String> {
        self.catch_up();
        self.failure.clone()
    }

    fn catch_up(&mut self) {
        if self.completions.catch_up() {
            self.completed = None;
        }
        while let Some(entry) = self.completions.pop() {
            if let Outcome::Failed { syndrome, vendor_syndrome, .. } = entry.outcome {
                self.failure.get_or_insert_with(|| explain(syndrome, vendor_syndrome));
            } else {
                self.completed = Some(entry.index.wrapping_add(self.blocks_at(entry.index)));
            }
        }
    }

    /// A request's length. If a kernel has reused its place, the answer may be one block too many,
    /// but that block is then complete too.
    fn blocks_at(&self, index: u16) -> u16 {
        let offset = (u32::from(index) & (self.sends.blocks - 1)) * BLOCK;
        // SAFETY: the contract of `new`, and the offset is within the ring.
        let units = unsafe { self.sends.ring.add(offset as usize + UNITS_AT).read_volatile() };
        u32::from(units).div_ceil(BLOCK / UNIT) as u16
    }
}
