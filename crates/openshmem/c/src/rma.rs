//! Puts and gets. Each tries a mapped heap inline, and leaves the rest to code shared by all types.

use std::mem::MaybeUninit;

use ferrywire::AtomicOp;
use ferrywire_shmem::raw::{Return, Signal, Strides, invalid};

use crate::Call;
use crate::contexts::ContextHandle;
use crate::ending::{OrEnd, fail};

const SIGNAL_SET: i32 = 0;
const SIGNAL_ADD: i32 = 1;

/// An overflow gives a length that nothing symmetric has.
#[inline(always)]
fn bytes<T>(count: usize) -> usize {
    count.saturating_mul(size_of::<T>())
}

const fn returning(blocks: bool) -> Return {
    if blocks { Return::WhenReusable } else { Return::AtOnce }
}

#[inline(never)]
pub unsafe fn put<T, const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    to: *mut T,
    from: *const T,
    count: usize,
    member: i32,
) {
    // SAFETY: as the caller vouches.
    unsafe { put_bytes::<BLOCKS>(call, context, to.cast(), from.cast(), bytes::<T>(count), member) }
}

#[inline(never)]
pub unsafe fn put_one<T>(call: Call, context: ContextHandle, to: *mut T, value: T, member: i32) {
    let from = (&raw const value).cast();
    // SAFETY: as the caller vouches.
    unsafe { put_bytes::<true>(call, context, to.cast(), from, size_of::<T>(), member) }
}

#[inline(never)]
pub unsafe fn get<T, const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    to: *mut T,
    from: *const T,
    count: usize,
    member: i32,
) {
    // SAFETY: as the caller vouches.
    unsafe { get_bytes::<BLOCKS>(call, context, to.cast(), from.cast(), bytes::<T>(count), member) }
}

#[inline(never)]
pub unsafe fn get_one<T>(call: Call, context: ContextHandle, from: *const T, member: i32) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let to = value.as_mut_ptr().cast();
    // SAFETY: as the caller vouches; a get that returns has filled `value`.
    unsafe {
        get_bytes::<true>(call, context, to, from.cast(), size_of::<T>(), member);
        value.assume_init()
    }
}

macro_rules! contiguous {
    ($name:ident, $quick:ident, $general:ident) => {
        #[inline(always)]
        unsafe fn $name<const BLOCKS: bool>(
            call: Call,
            context: ContextHandle,
            to: *mut u8,
            from: *const u8,
            len: usize,
            member: i32,
        ) {
            #[inline(never)]
            unsafe fn general<const BLOCKS: bool>(
                call: Call,
                context: ContextHandle,
                to: *mut u8,
                from: *const u8,
                len: usize,
                member: i32,
            ) {
                // SAFETY: as the caller vouches.
                unsafe {
                    let (pe, context, rank) = context.aim(call, member);
                    pe.$general(context, to, from, len, rank, returning(BLOCKS)).or_end(call);
                }
            }
            // SAFETY: as the caller vouches.
            unsafe {
                let aim = context.try_aim(member);
                if !aim.is_some_and(|(pe, _, rank)| pe.$quick(to, from, len, rank)) {
                    general::<BLOCKS>(call, context, to, from, len, member);
                }
            }
        }
    };
}

contiguous!(put_bytes, try_put, put);
contiguous!(get_bytes, try_get, get);

macro_rules! strided {
    ($name:ident) => {
        #[inline(never)]
        pub unsafe fn $name<T>(
            call: Call,
            context: ContextHandle,
            to: *mut T,
            from: *const T,
            [dest, source]: [isize; 2],
            [block, count]: [usize; 2],
            member: i32,
        ) {
            let strides = Strides { dest, source, count, block, size: size_of::<T>() };
            // SAFETY: as the caller vouches.
            unsafe {
                let (pe, _, rank) = context.aim(call, member);
                pe.$name(to.cast(), from.cast(), strides, rank).or_end(call);
            }
        }
    };
}

strided!(put_strided);
strided!(get_strided);

#[inline(never)]
pub unsafe fn put_signal<T, const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    to: *mut T,
    from: *const T,
    count: usize,
    (word, value, op): (*mut u64, u64, i32),
    member: i32,
) {
    let signal = Signal { word: word.cast(), op: signal_op(call, op, value) };
    let len = bytes::<T>(count);
    let when = returning(BLOCKS);
    // SAFETY: as the caller vouches.
    unsafe {
        let (pe, context, rank) = context.aim(call, member);
        pe.put_signal(context, to.cast(), from.cast(), len, signal, rank, when).or_end(call);
    }
}

fn signal_op(call: Call, op: i32, value: u64) -> AtomicOp {
    match op {
        SIGNAL_SET => AtomicOp::Swap(value),
        SIGNAL_ADD => AtomicOp::Add(value),
        _ => fail(call, invalid(format!("{op} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD"))),
    }
}
