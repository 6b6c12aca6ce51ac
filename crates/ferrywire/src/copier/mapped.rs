//! Transfers to and from a same-host peer's mapped memory, which are plain copies.

use std::sync::Arc;
use std::time::Duration;

use ferrywire_sys::checked_copy::{self, Suspect};
use ferrywire_sys::copy::{copy, gather, stream};
use ferrywire_transport::{Block, Direction, Move, Window};

use super::stepped::{Claim, Copied, Interruption, StepSize, SteppedCopy};
use crate::error::Error;
use crate::memory::RegionCore;
use crate::poll::poll_until;

/// Smaller transfers are likely to be read from the cache; larger ones would only flush it.
const BYPASS_CACHE_FROM: u64 = 4 << 20;
const PREFETCH_FROM: u64 = 32 << 10;

/// A step takes a millisecond at most, as other copies and a close wait for its end.
pub(crate) fn step_size(copy: &SteppedCopy) -> StepSize {
    let on_cpu = |bytes| StepSize { bytes, blocks: 4096, copies: 1 };
    let on_gpu = |bytes| StepSize { bytes, blocks: 256 << 10, copies: usize::MAX };
    match (copy.local.memory.device.is_some(), copy.remote.is_on_device()) {
        (true, true) => on_gpu(256 << 20),
        (true, false) | (false, true) => on_gpu(32 << 20),
        _ if copy.local.is_file_backed => on_cpu(4 << 20),
        // Its thread serves other peers in between.
        _ => on_cpu(256 << 10),
    }
}

/// Makes one step, and gives each claim's outcome.
pub(crate) fn copy_claims(claims: &[Claim]) -> Vec<Copied> {
    let needs_gpu =
        |copy: &SteppedCopy| copy.local.memory.device.is_some() || copy.remote.is_on_device();
    if claims.iter().any(|claim| needs_gpu(&claim.copy)) {
        return super::device::copy_mapped(claims);
    }
    let copy_claim = |claim: &Claim| {
        let SteppedCopy { direction, local, remote, total, .. } = &*claim.copy;
        let window = remote.window.as_ref().ok_or(Interruption::Unmapped)?;
        // SAFETY: a stepped copy is in range and may write, and neither side is on a GPU.
        unsafe { copy_blocks(*direction, local, window, claim.blocks(), *total) }
    };
    claims.iter().map(copy_claim).collect()
}

/// Copies blocks, of a transfer of `total` bytes, between a region and a window.
///
/// # Safety
/// The blocks lie within both, the destination is writable, and neither is on a GPU.
#[inline]
pub(crate) unsafe fn copy_blocks(
    direction: Direction,
    local: &RegionCore,
    window: &Window,
    blocks: impl Iterator<Item = Block>,
    total: u64,
) -> Copied {
    let _here = local.gate().enter().ok_or_else(|| Interruption::Failed(local.closed_error()))?;
    let _there = window.gate().enter().ok_or(Interruption::Unmapped)?;
    let (here, there) = (local.memory.address, window.address().expose_provenance());
    let moves = blocks.map(|block| {
        let (here, there) = (here + block.local as usize, there + block.remote as usize);
        let (from, to) = if direction == Direction::Write { (here, there) } else { (there, here) };
        Move { from, to, len: block.len as usize }
    });
    if local.is_file_backed {
        let side =
            if direction == Direction::Write { Suspect::Source } else { Suspect::Destination };
        // SAFETY: the caller's contract, and both gates keep the memory alive.
        unsafe { checked_copy::copy(moves, side) }.map_err(|cause| {
            Interruption::Failed(Error::system("cannot copy the local region", cause))
        })?;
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
    confirm(direction, window)
}

/// Call after a copy. An owner that has lost its peer takes its send buffers back without waiting
/// for a reader.
#[inline]
pub(super) fn confirm(direction: Direction, window: &Window) -> Copied {
    if direction == Direction::Read {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        if window.gate().is_closed() {
            return Err(Interruption::Unmapped);
        }
    }
    Ok(())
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
