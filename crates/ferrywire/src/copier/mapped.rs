//! Transfers to and from a same-host peer's mapped memory, which are plain copies.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_sys::checked_copy::{self, Suspect};
use ferrywire_sys::copy::{copy, gather, stream};
use ferrywire_sys::sync::lock;
use ferrywire_transport::{Block, DeviceMemory, Direction, Move, Place, Position, Slices, Window};

use crate::error::Error;
use crate::memory::{Batch, RegionCore};
use crate::poll::poll_until;
use crate::wire::control::OperationId;

/// What a thread copies in one step, between which it serves other peers.
const STEP_BYTES: u64 = 256 << 10;
/// Each step on a GPU ends with a wait, and its thread serves nobody else.
const DEVICE_STEP_BYTES: u64 = 4 << 20;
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
    let _here = local.gate().enter().ok_or_else(|| Interruption::Failed(local.closed_error()))?;
    let _there = window.gate().enter().ok_or(Interruption::Unmapped)?;
    let imported = if window.is_on_device() { Some(import(window)?) } else { None };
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
        let place = |is_on_device| if is_on_device { Place::Device } else { Place::Pageable };
        let (here, there) = (place(local.memory.device.is_some()), place(window.is_on_device()));
        let (from, to) = if direction == Direction::Write { (here, there) } else { (there, here) };
        // SAFETY: as above.
        unsafe { device.copy(&moves, from, to) }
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

#[cold]
fn import(window: &Window) -> Result<(usize, Arc<dyn DeviceMemory>), Interruption> {
    window.open_device().map_err(|cause| {
        tracing::warn!("a peer's GPU memory cannot be mapped, so it is slower: {cause}");
        Interruption::Unmapped
    })
}

/// Lets go of a peer's memory when it is dropped, whatever handles the program still holds.
/// Freeing the last mapping of a large region takes seconds.
pub(crate) struct Unmapping(pub Vec<Arc<Window>>);

impl Drop for Unmapping {
    fn drop(&mut self) {
        // Only this process's threads should be inside, each for one step, but the peer can write
        // the count.
        poll_until(Duration::from_secs(1), || {
            self.0.retain(|window| !window.release());
            self.0.is_empty()
        });
    }
}

/// A large copy, which several threads share step by step.
pub(crate) struct MappedCopy {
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

enum Step {
    /// Nothing is left to start.
    Drained,
    Copied,
    /// This step was the last to finish. Exactly one caller of `step` or `stop` learns this.
    Ended(Result<(), Interruption>),
}

impl MappedCopy {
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

    /// Whether a step may wait for a GPU or a disk.
    pub fn is_slow(&self) -> bool {
        self.local.needs_staging() || self.window.is_on_device()
    }

    pub fn has_several_steps(&self) -> bool {
        self.total > DEVICE_STEP_BYTES || self.blocks.len() > STEP_BLOCKS
    }

    fn is_drained(&self, state: &JobState) -> bool {
        state.interruption.is_some() || state.next.block == self.blocks.len()
    }

    fn step(&self) -> Step {
        let mut state = lock(&self.state);
        if self.is_drained(&state) {
            return Step::Drained;
        }
        let most = if self.is_slow() { DEVICE_STEP_BYTES } else { STEP_BYTES };
        let claimed = Slices::new(&self.blocks, state.next, most);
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

/// Copies that take turns, a step each, so that a small one never waits long.
#[derive(Default)]
pub(crate) struct MappedQueue(Mutex<VecDeque<Arc<MappedCopy>>>);

type Ended = (OperationId, Result<(), Interruption>);

impl MappedQueue {
    pub fn push(&self, copy: Arc<MappedCopy>) {
        lock(&self.0).push_back(copy);
    }

    /// Takes one step, and gives the copy that this has ended. `None` if there is none to take.
    pub fn step(&self) -> Option<Option<Ended>> {
        loop {
            let mut copies = lock(&self.0);
            let copy = copies.pop_front()?;
            copies.push_back(copy.clone());
            drop(copies);
            let step = copy.step();
            if !matches!(step, Step::Copied) {
                let mut copies = lock(&self.0);
                let place = copies.iter().rposition(|known| Arc::ptr_eq(known, &copy));
                place.map(|place| copies.remove(place));
            }
            match step {
                Step::Drained => {}
                Step::Copied => return Some(None),
                Step::Ended(copied) => return Some(Some((copy.operation, copied))),
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }
}
