//! Private memory straight from the kernel.

use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::Span;

/// Zeroed pages that share none with other data, and go back to the kernel when dropped.
pub struct Pages(Span);

// SAFETY: it hands out only an address.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(len: usize) -> rustix::io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, wherever the kernel likes.
        let address = unsafe { mm::mmap_anonymous(null_mut(), len, rights, MapFlags::PRIVATE) }?;
        Ok(Self(Span { address: address.cast(), len }))
    }

    /// For memory that is about to be filled: one fault then serves 512 pages.
    pub fn prefer_huge(&self) {
        // SAFETY: the range is this mapping, and its contents do not change.
        let _ = unsafe { mm::madvise(self.0.address.cast(), self.0.len, Advice::LinuxHugepage) };
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        let _ = unsafe { mm::munmap(self.0.address.cast(), self.0.len) };
    }
}
