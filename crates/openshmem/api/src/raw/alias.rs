//! A second view of the heap, at an address that suits any alignment which fits in it.
//!
//! Blocks have the same offset on every rank, so each rank's heap must begin as aligned as the
//! most aligned block. The engine aligns a region to 2 MiB only.

use std::ptr::null_mut;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE};

/// Unmapped when dropped.
pub struct Alias {
    pub address: usize,
    len: usize,
}

impl Alias {
    /// Maps `original` again, so that the byte at offset `start` has `alignment`. `None` if the
    /// system refuses, as under `ulimit -v` or Valgrind.
    ///
    /// # Safety
    /// `original` begins a shared mapping of `len` bytes. `len` and `start` are whole pages.
    pub unsafe fn of(
        original: *mut u8,
        len: usize,
        start: usize,
        alignment: usize,
    ) -> Option<Self> {
        // SAFETY: the kernel picks the range, and the fixed mapping lies within it. Dropping the
        // page tables of a shared mapping loses none of its bytes.
        unsafe {
            let room = len + alignment;
            let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            let range = libc::mmap(null_mut(), room, PROT_NONE, flags, -1, 0);
            if range == MAP_FAILED {
                return None;
            }
            let before = (range.addr() + start).wrapping_neg() % alignment;
            let address = range.byte_add(before);
            // An old length of 0 asks for a second mapping of the same pages.
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            if libc::mremap(original.cast(), 0, len, flags, address) == MAP_FAILED {
                libc::munmap(range, room);
                return None;
            }
            libc::munmap(range, before);
            libc::munmap(address.byte_add(len), alignment - before);
            // The program uses this view, and the heap must not count as resident twice.
            libc::madvise(original.cast(), len, libc::MADV_DONTNEED);
            libc::madvise(address, len, libc::MADV_POPULATE_WRITE);
            Some(Self { address: address as usize, len })
        }
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: this is the range that `of` kept, and the heap is going.
        unsafe { libc::munmap(self.address as *mut libc::c_void, self.len) };
    }
}
