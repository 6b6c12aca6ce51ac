//! The symmetric heap.

use std::ptr::null_mut;

use ferrywire::{ErrorKind, Result};

use crate::collectives::barrier;
use crate::ending::{OrEnd, fail};
use crate::teams::TeamHandle;
use crate::{Call, life};

pub fn allocate(call: Call, align: usize, len: usize) -> *mut u8 {
    allocate_then(call, align, len, |_| ())
}

pub fn allocate_zeroed(call: Call, count: usize, size: usize) -> *mut u8 {
    let len = match life::pe(call).heap().array_len(count, size) {
        Ok(len) => len,
        Err(error) => return finish(call, Err(error)),
    };
    // SAFETY: the block has just been allocated with this length.
    allocate_then(call, 1, len, |block| unsafe { block.write_bytes(0, len) })
}

fn allocate_then(call: Call, align: usize, len: usize, prepare: impl FnOnce(*mut u8)) -> *mut u8 {
    if len == 0 {
        return null_mut();
    }
    let block = life::pe(call).heap().allocate(len, align).inspect(|&block| prepare(block));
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
    match life::pe(call).heap().resize(block, len) {
        Err(error) if error.kind() == ErrorKind::Invalid => fail(call, error),
        outcome => finish(call, outcome),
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
