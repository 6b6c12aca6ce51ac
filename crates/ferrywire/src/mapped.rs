//! Transfers to and from a same-host peer's mapped memory, which are plain copies.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_sys::checked_copy::{self, Suspect};
use ferrywire_sys::copy::{copy, gather, stream};
use ferrywire_sys::sync::lock;
use ferrywire_transport::shm::Window;
use ferrywire_transport::{Direction, Move, Position, Slices};

use crate::batch::Batch;
use crate::connection::OperationId;
use crate::errands::Queue;
use crate::memory::RegionCore;
use crate::node::Node;
use crate::wait::nap_until;
use crate::{Block, Error};

/// The most that a submitting call copies itself, and that a thread copies in one step.
pub(crate) const STEP_BYTES: u64 = 256 << 10;
const STEP_BLOCKS: usize = 4096;
/// Smaller transfers are likely to be read from the cache; larger ones would only flush it.
const BYPASS_CACHE_FROM: u64 = 4 << 20;
const PREFETCH_FROM: u64 = 32 << 10;

/// Why a copy did not happen, or not all of it.
#[derive(Clone)]
pub(crate) enum Interruption {
    /// The mapping is withdrawn. The rails give the reason, or carry the transfer instead.
    Unmapped,
    Failed(Error),
}

/// Copies blocks, of a transfer of `total` bytes, between a region and a window.
///
/// # Safety
/// The blocks lie within both, and the destination is writable.
#[inline]
pub(crate) unsafe fn copy_blocks(
    direction: Direction,
    local: &RegionCore,
    window: &Window,
    blocks: impl Iterator<Item = Block>,
    total: u64,
) -> Result<(), Interruption> {
    let _here = local.gate.enter().ok_or_else(|| Interruption::Failed(local.closed_error()))?;
    let _there = window.gate().enter().ok_or(Interruption::Unmapped)?;
    let imported = window.is_on_device().then(|| window.open_device());
    let imported = imported.transpose().or(Err(Interruption::Unmapped))?;
    let here = local.memory.address;
    let there = imported.as_ref().map_or(window.address().expose_provenance(), |it| it.0);
    let moves = blocks.map(|block| {
        let (here, there) = (here + block.local as usize, there + block.remote as usize);
        let (from, to) = if direction == Direction::Write { (here, there) } else { (there, here) };
        Move { from, to, len: block.len as usize }
    });
    if local.is_file_backed {
        // A GPU's driver would touch the file's pages itself.
        if window.is_on_device() {
            return Err(Interruption::Unmapped);
        }
        let side =
            if direction == Direction::Write { Suspect::Source } else { Suspect::Destination };
        // SAFETY: the caller's contract, and both gates keep the memory alive.
        unsafe { checked_copy::copy(moves, side) }.map_err(|cause| {
            Interruption::Failed(Error::system("cannot copy the local region", cause))
        })?;
    } else if window.is_on_device() || local.memory.device.is_some() {
        let device = imported.map(|it| it.1).or_else(|| local.memory.device.clone());
        let device = device.ok_or(Interruption::Unmapped)?;
        let moves: Vec<_> = moves.filter(|piece| piece.len > 0).collect();
        // SAFETY: as above.
        unsafe { device.copy(&moves) }
            .map_err(|cause| Interruption::Failed(Error::system(&device.describe(), cause)))?;
    } else if total >= BYPASS_CACHE_FROM {
        // SAFETY: as above.
        unsafe { stream(moves) }
    } else if total >= PREFETCH_FROM {
        // SAFETY: as above.
        unsafe { gather(moves) }
    } else {
        for Move { from, to, len } in moves {
            let from = std::ptr::with_exposed_provenance(from);
            // SAFETY: as above.
            unsafe { copy(from, std::ptr::with_exposed_provenance_mut(to), len) }
        }
    }
    // An owner that has lost its peer takes its send buffers back without waiting for a reader.
    if direction == Direction::Read {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        if window.gate().is_closed() {
            return Err(Interruption::Unmapped);
        }
    }
    Ok(())
}

/// Releases its windows when dropped, so also if the engine closes before its turn has come.
struct Release(Vec<Arc<Window>>);

impl Drop for Release {
    fn drop(&mut self) {
        // Only this process's threads should be inside, each for one step, but the peer can write
        // the count.
        nap_until(Duration::from_secs(1), || {
            self.0.retain(|window| !window.release());
            self.0.is_empty()
        });
    }
}

/// Lets go of a peer's memory, whatever handles the program still holds. Freeing the last mapping
/// of a large region takes seconds, so another thread does it.
pub(crate) fn release_windows(node: &Node, windows: Vec<Arc<Window>>) {
    let release = Release(windows);
    node.errands.start(Queue::Unmapping, Box::new(move || drop(release)));
}

/// A large copy, which the waiting thread and the background thread share step by step.
pub(crate) struct CopyJob {
    pub operation: OperationId,
    direction: Direction,
    local: Arc<RegionCore>,
    window: Arc<Window>,
    pub blocks: Batch,
    total: u64,
    state: Mutex<JobState>,
}

#[derive(Default)]
struct JobState {
    next: Position,
    copiers: u32,
    interruption: Option<Interruption>,
}

pub(crate) enum Step {
    /// Nothing is left to start.
    Drained,
    Copied,
    /// This step was the last to finish. Exactly one caller of `step` or `stop` learns this.
    Ended(Result<(), Interruption>),
}

impl CopyJob {
    /// # Safety
    /// As for [`copy_blocks`].
    pub unsafe fn new(
        operation: OperationId,
        direction: Direction,
        local: Arc<RegionCore>,
        window: Arc<Window>,
        blocks: Batch,
        total: u64,
    ) -> Self {
        Self { operation, direction, local, window, blocks, total, state: Mutex::default() }
    }

    fn is_drained(&self, state: &JobState) -> bool {
        state.interruption.is_some() || state.next.block == self.blocks.len()
    }

    pub fn step(&self) -> Step {
        let mut state = lock(&self.state);
        if self.is_drained(&state) {
            return Step::Drained;
        }
        let claimed = Slices::new(&self.blocks, state.next, STEP_BYTES);
        let mut rest = claimed.clone();
        rest.by_ref().take(STEP_BLOCKS).for_each(drop);
        state.next = rest.position();
        state.copiers += 1;
        drop(state);

        let blocks = claimed.take(STEP_BLOCKS);
        // SAFETY: the contract of `new`.
        let copied =
            unsafe { copy_blocks(self.direction, &self.local, &self.window, blocks, self.total) };

        let mut state = lock(&self.state);
        state.copiers -= 1;
        if let Err(interruption) = copied {
            state.interruption.get_or_insert(interruption);
        }
        if state.copiers > 0 || !self.is_drained(&state) {
            return Step::Copied;
        }
        Step::Ended(state.interruption.clone().map_or(Ok(()), Err))
    }

    /// Starts no more steps. True if that ends the job, as none is under way.
    pub fn stop(&self, why: &Error) -> bool {
        let mut state = lock(&self.state);
        if self.is_drained(&state) {
            return false;
        }
        state.interruption = Some(Interruption::Failed(why.clone()));
        state.copiers == 0
    }
}
