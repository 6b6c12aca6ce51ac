//! Private memory straight from the kernel.

use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Span, fork};

/// Zeroed pages that share none with other data, and go back to the kernel when dropped.
pub struct Pages {
    span: Span,
    /// The process that has them, if forked children do not.
    fork_epoch: Option<u64>,
}

// SAFETY: it hands out only an address.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(len: usize) -> rustix::io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, wherever the kernel likes.
        let address = unsafe { mm::mmap_anonymous(null_mut(), len, rights, MapFlags::PRIVATE) }?;
        Ok(Self { span: Span { address: address.cast(), len }, fork_epoch: None })
    }

    /// Pages that a forked child does not get, so that a fork cannot move them from under a NIC.
    pub fn not_inherited(len: usize) -> rustix::io::Result<Self> {
        let mut pages = Self::new(len)?;
        // SAFETY: the range is this mapping, and its contents do not change.
        unsafe { mm::madvise(pages.span.address.cast(), len, Advice::LinuxDontFork) }?;
        pages.fork_epoch = Some(fork::epoch());
        Ok(pages)
    }

    /// For memory that is about to be filled: one fault then serves 512 pages.
    pub fn prefer_huge(&self) {
        // SAFETY: the range is this mapping, and its contents do not change.
        let _ =
            unsafe { mm::madvise(self.span.address.cast(), self.span.len, Advice::LinuxHugepage) };
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // In a child, something else may have been mapped at the address.
        if self.fork_epoch.is_some_and(|epoch| epoch != fork::epoch()) {
            return;
        }
        // SAFETY: the mapping is this value's.
        let _ = unsafe { mm::munmap(self.span.address.cast(), self.span.len) };
    }
}
