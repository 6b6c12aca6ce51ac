//! Making a list of copies with as few driver calls as will do.

mod kernel;
mod moves;
mod pageable;
pub mod queue;

use std::sync::{Condvar, Mutex, OnceLock, PoisonError};

use crate::driver::Stream;
use crate::{Gpu, Move, Place, Result};
use ferrywire_sys::sync::lock;
use kernel::Kernel;
use moves::merged;
use queue::{Path, Queue};

/// How many lists a GPU works on at once. Each holds pinned memory, so this bounds the pool.
const MOST_LISTS: usize = 16;

/// What a GPU keeps for its copies.
#[derive(Default)]
pub struct CopyState {
    idle_streams: Mutex<Vec<Stream>>,
    /// `None` inside if it cannot be loaded.
    kernel: OnceLock<Option<Kernel>>,
    lists: Mutex<usize>,
    list_ended: Condvar,
}

/// Leave to work on one list.
struct Turn(&'static CopyState);

impl Turn {
    fn wait(state: &'static CopyState) -> Self {
        let lists = state.list_ended.wait_while(lock(&state.lists), |lists| *lists >= MOST_LISTS);
        *lists.unwrap_or_else(PoisonError::into_inner) += 1;
        Self(state)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *lock(&self.0.lists) -= 1;
        self.0.list_ended.notify_one();
    }
}

/// # Safety
/// As for [`crate::DeviceMemory::copy`].
pub unsafe fn copy(gpu: Gpu, moves: &[Move], from: Place, to: Place) -> Result<()> {
    if from != Place::Device && to != Place::Device {
        // SAFETY: the caller's promise, and both sides are the host's.
        unsafe { moves::copy_on_host(moves) };
        return Ok(());
    }
    let mut runs = merged(moves);
    let Some(first) = runs.next() else { return Ok(()) };
    let _entered = gpu.enter()?;
    // Declared first, so that it ends after the queue has given its list back.
    let _turn;
    let mut queue = Queue::take(gpu)?;
    // One run needs no list, and the driver stages pageable memory for it.
    // SAFETY: the caller's promise, until the queue is finished.
    if runs.next().is_none() && unsafe { queue.try_calls([first].into_iter(), moves) }? {
        return queue.finish();
    }
    _turn = Turn::wait(&gpu.device.copies);
    let path = if from == to { Path::BetweenGpus } else { Path::WithHost };
    // SAFETY: as above.
    unsafe {
        if from == Place::Pageable || to == Place::Pageable {
            return pageable::copy(&mut queue, moves, from == Place::Pageable);
        }
        queue.start(moves, path)?;
    }
    queue.finish()
}

/// # Safety
/// The range is writable memory of `gpu`.
pub unsafe fn zero(gpu: Gpu, address: usize, len: usize) -> Result<()> {
    let _entered = gpu.enter()?;
    let mut queue = Queue::take(gpu)?;
    // SAFETY: the caller's promise, until the queue is finished.
    unsafe { queue.start_zeroing(address, len) }?;
    queue.finish()
}
