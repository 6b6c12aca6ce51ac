//! The symmetric heap.

use std::ptr::null_mut;

use ferrywire::{ErrorKind, Result};

use crate::collectives::barrier;
use crate::ending::{OrEnd, fail};
use crate::teams::TeamHandle;
use crate::{Call, life};

pub fn allocate(call: Call, align: usize, len: usize) -> *mut u8 {
    allocate_then(call, align, len, |_| Ok(()))
}

pub fn allocate_zeroed(call: Call, count: usize, size: usize) -> *mut u8 {
    let len = match life::pe(call).heap().array_len(count, size) {
        Ok(len) => len,
        Err(error) => return finish(call, Err(error)),
    };
    // SAFETY: the block has just been allocated with this length.
    allocate_then(call, 1, len, |block| unsafe { life::pe(call).zero(block, len) })
}

fn allocate_then(
    call: Call,
    align: usize,
    len: usize,
    prepare: impl FnOnce(*mut u8) -> Result<()>,
) -> *mut u8 {
    if len == 0 {
        return null_mut();
    }
    let block =
        life::pe(call).heap().allocate(len, align).inspect(|&block| prepare(block).or_end(call));
    finish(call, block)
}

pub fn resize(call: Call, block: *mut u8, len: usize) -> *mut u8 {
    if block.is_null() {
        return allocate(call, 1, len);
    }
    if len == 0 {
        free(call, block);
        return null_mut();
    }
    barrier_all(call);
    let pe = life::pe(call);
    match pe.heap().resize(block, len) {
        Ok((moved, kept)) => {
            // SAFETY: both are ranges of the heap, and the new block is the longer.
            unsafe { pe.copy(block, moved, kept) }.or_end(call);
            finish(call, Ok(moved))
        }
        Err(error) if error.kind() == ErrorKind::Invalid => fail(call, error),
        Err(error) => finish(call, Err(error)),
    }
}

fn finish(call: Call, block: Result<*mut u8>) -> *mut u8 {
    if let (Err(error), 0) = (&block, life::my_pe()) {
        tracing::warn!("{call} returns NULL: {error}");
    }
    barrier_all(call);
    block.unwrap_or(null_mut())
}

/// Destructors often run after `shmem_finalize`, when the whole heap has gone.
pub fn free(call: Call, block: *mut u8) {
    if !block.is_null() && !life::has_finalized() && !crate::ending::has_begun() {
        barrier_all(call);
        life::pe(call).heap().free(block).or_end(call);
    }
}

fn barrier_all(call: Call) {
    // SAFETY: the world team is always valid.
    unsafe { barrier(call, TeamHandle::WORLD) };
}

pub fn is_accessible(call: Call, address: *const u8, rank: i32) -> i32 {
    life::pe_accessible(rank) & i32::from(life::pe(call).is_symmetric(address, 1))
}

pub fn pointer(call: Call, address: *const u8, rank: i32) -> *mut u8 {
    life::pe(call).pointer(address, rank as usize).or_end(call).unwrap_or(null_mut())
}

pub unsafe fn team_pointer(
    call: Call,
    team: TeamHandle,
    address: *const u8,
    member: i32,
) -> *mut u8 {
    // SAFETY: as the caller vouches.
    let rank = unsafe { team.group(call) }.and_then(|team| team.members().rank_of(member as usize));
    rank.map_or(null_mut(), |rank| pointer(call, address, rank as i32))
}
