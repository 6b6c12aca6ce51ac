//! A link's own registered memory, which no peer has a right to.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::device::Device;
use super::object::Owned;
use super::{diagnosis, sys};
use crate::{Error, Result};
use ferrywire_sys::fork;

/// Equal slots. Drop it after the queue pair that was told of them.
pub(super) struct Buffers {
    registration: Owned<sys::Mr>,
    pages: Pages,
    slot_len: usize,
    _device: Arc<Device>,
}

impl Buffers {
    pub fn new(device: &Arc<Device>, slots: usize, slot_len: usize) -> Result<Self> {
        let len = slots * slot_len;
        let pages = Pages::new(len).map_err(|cause| Error::os("mapping message buffers", cause))?;
        let (library, start) = (&device.library, pages.start.as_ptr());
        // SAFETY: the pages and the domain outlive the registration.
        let registration = unsafe {
            let (domain, access) = (device.domain.as_ptr(), sys::ACCESS_LOCAL_WRITE);
            let made = (library.reg_mr_iova2)(domain, start.cast(), len, start as u64, access);
            Owned::new(made, library.dereg_mr)
        }
        .map_err(|cause| {
            let doing = format!("registering message buffers with {}", device.name);
            diagnosis::locking(&doing, len as u64, cause)
        })?;
        Ok(Self { registration, pages, slot_len, _device: device.clone() })
    }

    pub fn slot_len(&self) -> usize {
        self.slot_len
    }

    #[inline]
    pub fn slot(&self, slot: usize) -> *mut u8 {
        let offset = slot * self.slot_len;
        assert!(offset < self.pages.len);
        self.pages.start.as_ptr().wrapping_add(offset)
    }

    /// The first `len` bytes of a slot, as the NIC addresses them.
    #[inline]
    pub fn segment(&self, slot: usize, len: usize) -> sys::Sge {
        let lkey = self.registration.fields().lkey;
        sys::Sge { addr: self.slot(slot) as u64, length: len as u32, lkey }
    }
}

/// Zeroed pages that a forked child does not get.
struct Pages {
    start: NonNull<u8>,
    len: usize,
    epoch: u64,
}

// SAFETY: the pages are owned, and only raw pointers to them are given out.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(len: usize) -> rustix::io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice, which is never null.
        unsafe {
            let start = mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE)?;
            let pages =
                Self { start: NonNull::new_unchecked(start.cast()), len, epoch: fork::epoch() };
            madvise(start, len, Advice::LinuxDontFork)?;
            Ok(pages)
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.epoch == fork::epoch() {
            // SAFETY: the mapping is ours, and is not used again.
            let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
