//! Ownership of the library's objects.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use super::library::{created, status};
use ferrywire_sys::fork;

/// An object that is destroyed on drop, except in a forked child, where it is the parent's.
///
/// Whoever holds one drops it before the objects it was made from.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    epoch: u64,
}

// SAFETY: libibverbs' objects may be used from any thread, and lock themselves.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a verb has just returned, or `errno` if that is null.
    ///
    /// # Safety
    /// `object` is null, or new and freed by `destroy`.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { object: created(object)?, destroy, epoch: fork::epoch() })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub fn fields(&self) -> &T {
        // SAFETY: the object lives, and the fields that are declared never change.
        unsafe { self.object.as_ref() }
    }

    pub fn is_inherited(&self) -> bool {
        self.epoch != fork::epoch()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        // SAFETY: the object is ours, and is not used again.
        if let Err(cause) = status(unsafe { (self.destroy)(self.as_ptr()) }) {
            tracing::error!(
                "the RDMA driver did not free a {}: {cause}",
                std::any::type_name::<T>()
            );
        }
    }
}
