//! Atomics and locks.

use ferrywire::{Atomic, AtomicOp};

use crate::contexts::{self, ContextHandle};
use crate::ending::OrEnd;
use crate::numbers::Word;
use crate::{Call, life};

#[inline(always)]
fn sized<T>(op: AtomicOp) -> Atomic {
    if size_of::<T>() == 4 { Atomic::u32(op) } else { Atomic::u64(op) }
}

#[inline(never)]
pub unsafe fn fetch<T: Word>(
    call: Call,
    context: ContextHandle,
    word: *const T,
    op: AtomicOp,
    member: i32,
) -> T {
    let word = word.cast_mut().cast();
    let op = sized::<T>(op);
    // SAFETY: as the caller vouches.
    T::with_bits(unsafe {
        let (pe, _, rank) = context.aim(call, member);
        match pe.try_atomic(word, op, rank) {
            Some(old) => old,
            None => pe.fetch_atomic(word, op, rank).or_end(call),
        }
    })
}

#[inline(never)]
pub unsafe fn apply<T>(
    call: Call,
    context: ContextHandle,
    word: *mut T,
    op: AtomicOp,
    member: i32,
) {
    let word = word.cast();
    let op = sized::<T>(op);
    // SAFETY: as the caller vouches.
    unsafe {
        let (pe, context, rank) = context.aim(call, member);
        if pe.try_atomic(word, op, rank).is_none() {
            pe.atomic(context, word, op, rank).or_end(call);
        }
    }
}

#[inline(never)]
pub unsafe fn start_fetch<T>(
    call: Call,
    context: ContextHandle,
    fetch: *mut T,
    word: *const T,
    op: AtomicOp,
    member: i32,
) {
    let word = word.cast_mut().cast();
    let op = sized::<T>(op);
    // SAFETY: as the caller vouches.
    unsafe {
        let (pe, context, rank) = context.aim(call, member);
        pe.start_atomic(context, Some(fetch.cast()), word, op, rank).or_end(call);
    }
}

pub fn set_lock(call: Call, lock: *mut i64) {
    life::pe(call).set_lock(lock.cast()).or_end(call);
}

/// 0 if the lock is now held.
pub fn test_lock(call: Call, lock: *mut i64) -> i32 {
    (!life::pe(call).try_lock(lock.cast()).or_end(call)).into()
}

pub fn clear_lock(call: Call, lock: *mut i64) {
    let pe = life::pe(call);
    contexts::DEFAULT.quiet(pe).and_then(|()| pe.clear_lock(lock.cast())).or_end(call);
}
