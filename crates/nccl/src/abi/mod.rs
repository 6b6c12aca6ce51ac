//! The exported tables, and the slots that they share.
//!
//! # Safety
//! Every `unsafe extern "C"` function here is a slot. Its caller keeps to the header that declares
//! it: pointers are null or valid, objects are this plugin's and not yet closed, and registered
//! memory stays mapped. That promise is the reason for each unsafe block, given as "the contract".

/// A slot's type, from its arguments.
macro_rules! slot {
    ($($argument:ty),*) => { unsafe extern "C" fn($($argument),*) -> $crate::failure::Code };
}

mod flagcx;
mod net;
mod net_tables;
mod properties;
mod rma;
mod rma_tables;

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::BorrowedFd;

use crate::failure::{Failure, Result};
use crate::handle::{self, Handle};
use crate::plugin::{Family, Plugin};
use crate::registration::{Buffer, BufferKind};

type Ptr = *mut c_void;

/// An optional slot that is left null.
type Unused = Option<slot!()>;

const PTR_HOST: c_int = 1;
const PTR_CUDA: c_int = 2;
const PTR_DMABUF: c_int = 4;

/// Indexes into [`PLUGINS`]: the tables that have `finalize`, those before them, and FlagCX's.
const NCCL: usize = 0;
const EARLY_NCCL: usize = 1;
const FLAGCX: usize = 2;

static PLUGINS: [Plugin; 3] =
    [Plugin::new(Family::Nccl), Plugin::new(Family::EarlyNccl), Plugin::new(Family::FlagCx)];

/// A table's name, which `NCCL_NET` selects.
#[repr(transparent)]
struct Name(*const c_char);

// SAFETY: it points to a constant.
unsafe impl Sync for Name {}

const NAME: Name = Name(c"ferrywire".as_ptr());

/// Stores a result where the host asked for it.
///
/// # Safety
/// `out` is null or writable.
#[inline]
unsafe fn answer<T>(out: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { required(out)?.write(value) };
    Ok(())
}

#[inline]
fn required<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() { Err(Failure::misuse("an argument is null")) } else { Ok(pointer) }
}

/// # Safety
/// `bytes` is null or a handle.
unsafe fn read_handle(bytes: Ptr) -> Result<Handle> {
    // SAFETY: the caller's promise.
    Handle::decode(unsafe { &*required(bytes)?.cast::<[u8; handle::SIZE]>() })
}

/// The buffer that a registration slot was given.
///
/// # Safety
/// The memory stays valid while it is registered, and a descriptor stays open during the call.
unsafe fn buffer(
    data: Ptr,
    size: usize,
    kind: c_int,
    dma_buf: Option<(c_int, u64)>,
) -> Result<Buffer> {
    let kind = match (kind, dma_buf) {
        (PTR_HOST | PTR_CUDA, Some((fd, _))) if fd < 0 => {
            return Err(Failure::argument(format_args!("{fd} is not a dma-buf's descriptor")));
        }
        // A NIC reaches host memory as well by its address.
        (PTR_HOST, _) => BufferKind::Host,
        (PTR_CUDA, None) => BufferKind::Gpu,
        (PTR_CUDA, Some((fd, offset))) => {
            // SAFETY: the caller's promise.
            BufferKind::DmaBuf { fd: unsafe { BorrowedFd::borrow_raw(fd) }, offset }
        }
        _ => return Err(Failure::argument(format_args!("{kind} is not a type of memory"))),
    };
    // SAFETY: the caller's promise.
    unsafe { Buffer::new(data as usize, size as u64, kind) }
}
