//! Sealed memory files, and mappings of them.

use std::ffi::CStr;
use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::{Fd, fork, headroom};
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// `MADV_COLLAPSE`, of Linux 6.1.
const COLLAPSE: libc::c_int = 25;

const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

/// Pages are reserved this many bytes at a time, as a signal undoes a whole call.
const RESERVE_STEP: usize = 8 * HUGE_PAGE;

/// A shared mapping of a memory file.
pub struct Mapping {
    address: *mut u8,
    len: usize,
    is_writable: bool,
    /// The fork epoch in which it exists, if children do not inherit it.
    only_in: Option<u64>,
}

// SAFETY: it hands out only an address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes a zeroed file of at least `len` bytes with all its pages reserved, and maps it for
    /// writing. Nobody can resize the file.
    pub fn create(name: &CStr, len: u64, others_may_write: bool) -> Result<(Self, Fd)> {
        Self::create_with(name, len, others_may_write, Self::reserve)
    }

    /// As [`Self::create`], but a page takes memory only once it is touched.
    pub fn create_sparse(name: &CStr, len: u64) -> Result<(Self, Fd)> {
        Self::create_with(name, len, true, |_, _| Ok(()))
    }

    fn create_with(
        name: &CStr,
        len: u64,
        others_may_write: bool,
        fill: impl FnOnce(&Self, &Fd) -> io::Result<()>,
    ) -> Result<(Self, Fd)> {
        let build = || {
            let size = file_size(len)?;
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = Fd::open(|| Ok(fs::memfd_create(name, flags)?))?;
            fs::ftruncate(&file, size as u64)?;
            let mapping = Self::map(&file, 0, size, true)?;
            fill(&mapping, &file)?;
            let mut seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
            seals.set(SealFlags::FUTURE_WRITE, !others_may_write);
            fs::fcntl_add_seals(&file, seals)?;
            io::Result::Ok((mapping, file))
        };
        build().map_err(|cause| {
            let free = cause.raw_os_error().and_then(|_| headroom::free_bytes());
            let free = free.map(|free| format!("; {free} bytes are free")).unwrap_or_default();
            Error::failed(format!("cannot allocate {len} bytes of shared memory: {cause}{free}"))
        })
    }

    /// Maps a file from another process, once sure that no access to it can fault.
    pub fn adopt(file: &Fd, len: u64, writable: bool) -> Result<Self> {
        Ok(Self::adopt_part(file, len, 0..len, writable)?.0)
    }

    /// As [`adopt`](Self::adopt), for part of a file of `len` bytes. Also gives the part's address.
    pub fn adopt_part(
        file: &Fd,
        len: u64,
        part: Range<u64>,
        writable: bool,
    ) -> Result<(Self, *mut u8)> {
        let seals = fs::fcntl_get_seals(file).unwrap_or(SealFlags::empty());
        // Huge-page files take seals too, but fault when their pool is empty.
        let is_plain = fs::fstatfs(file).is_ok_and(|about| about.f_type == TMPFS_MAGIC);
        if !is_plain || !seals.contains(SealFlags::SHRINK | SealFlags::GROW) {
            return Err(Error::failed("the peer's shared memory is not sealed against resizing"));
        }
        let found = fs::fstat(file).map_err(|cause| Error::os("fstat", cause))?.st_size;
        let size = whole_pages(len).filter(|&size| size as u64 == found as u64);
        let first = part.start - part.start % HUGE_PAGE as u64;
        let fits = size.is_some() && part.start <= part.end && part.end <= len;
        let Some(size) = fits.then(|| whole_pages(part.end - first)).flatten() else {
            return Err(Error::failed(format!(
                "the peer's shared memory has {found} bytes where {len} were announced"
            )));
        };
        let mapping = Self::map(file, first, size, writable)
            .map_err(|cause| Error::os("cannot map the peer's shared memory", cause))?;
        let address = mapping.address.wrapping_add((part.start - first) as usize);
        Ok((mapping, address))
    }

    fn map(file: &Fd, offset: u64, len: usize, writable: bool) -> rustix::io::Result<Self> {
        let mut rights = ProtFlags::READ;
        rights.set(ProtFlags::WRITE, writable);
        let mapping = Self::place(len, writable)?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces only the range that was just set aside.
        unsafe { mm::mmap(mapping.address.cast(), len, rights, flags, file, offset) }?;
        Ok(mapping)
    }

    /// Maps `part` of it again elsewhere, with the same rights, and hidden from forked children.
    /// `part` is in whole pages. It fails once the mapping is detached.
    pub fn alias(&self, part: Range<usize>) -> Result<Self> {
        assert!(part.start < part.end && part.end <= self.len);
        let failed = |cause: io::Error| Error::os("cannot map shared memory again", cause);
        let mut alias =
            Self::place(part.len(), self.is_writable).map_err(|it| failed(it.into()))?;
        let (from, to) = (self.address.wrapping_add(part.start).cast(), alias.address);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: an old length of 0 leaves this mapping as it is, and `to` was just set aside.
        if unsafe { libc::mremap(from, 0, alias.len, flags, to) } == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            // The call may have freed the range first, and another thread may have it by now.
            std::mem::forget(alias);
            return Err(failed(cause));
        }
        alias.hide_from_children();
        Ok(alias)
    }

    /// Sets addresses aside for a mapping.
    fn place(len: usize, is_writable: bool) -> rustix::io::Result<Self> {
        // Huge pages need an aligned address, which is cut from a larger reservation.
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        // SAFETY: the kernel picks the address, and every later call stays within that range.
        unsafe {
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let range = mm::mmap_anonymous(null_mut(), len + slack, ProtFlags::empty(), flags)?;
            let before = if slack > 0 { range.addr().wrapping_neg() % HUGE_PAGE } else { 0 };
            let address = range.byte_add(before);
            for (spare, len) in [(range, before), (address.byte_add(len), slack - before)] {
                if len > 0 {
                    let _ = mm::munmap(spare, len);
                }
            }
            Ok(Self { address: address.cast(), len, is_writable, only_in: None })
        }
    }

    /// Takes every page now, so that a shortage is an error here and not a SIGBUS later.
    fn reserve(&self, file: &Fd) -> io::Result<()> {
        let allocate = |start: usize, len: usize| {
            retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), start as u64, len as u64))
        };
        let mut huge = true;
        let mut claim = headroom::Claim::default();
        for start in (0..self.len).step_by(RESERVE_STEP) {
            claim.check((self.len - start) as u64)?;
            let len = (self.len - start).min(RESERVE_STEP);
            let whole = len - len % HUGE_PAGE;
            if huge && whole > 0 {
                // Collapsing works even where shared memory gets no huge pages by default, but
                // needs one small page in each to start from.
                for page in (start..start + whole).step_by(HUGE_PAGE) {
                    allocate(page, 1)?;
                    // SAFETY: the page is mapped and reserved, and nobody else has the file yet.
                    unsafe { self.address.add(page).write_volatile(0) };
                }
                // SAFETY: the range is within the mapping, and its contents do not change.
                huge =
                    unsafe { libc::madvise(self.address.add(start).cast(), whole, COLLAPSE) } == 0;
            }
            allocate(start, len)?;
        }
        self.advise(Advice::LinuxPopulateWrite);
        Ok(())
    }

    /// Fills the page tables, which is far cheaper than a fault for each page.
    pub fn prefault(&self) {
        self.advise(Advice::LinuxPopulateRead);
    }

    /// Keeps one touch from making the whole file resident.
    pub fn avoid_huge_pages(&self) {
        self.advise(Advice::LinuxNoHugepage);
    }

    /// Lets go of the file. The addresses stay valid, and hold zeros.
    pub fn detach(&self) {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the range is this mapping, to which no reference is ever made.
        let _ = unsafe { mm::mmap_anonymous(self.address.cast(), self.len, rights, flags) };
    }

    /// Keeps the mapping out of forked children.
    pub fn hide_from_children(&mut self) {
        if self.advise(Advice::LinuxDontFork) {
            self.only_in = Some(fork::epoch());
        }
    }

    fn advise(&self, advice: Advice) -> bool {
        // SAFETY: the range is this mapping, and no advice given here changes its contents.
        unsafe { mm::madvise(self.address.cast(), self.len, advice) }.is_ok()
    }

    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.address
    }

    /// Its bytes, which are whole pages.
    pub fn size(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.only_in.is_none_or(|epoch| epoch == fork::epoch()) {
            // SAFETY: this is the range that `place` made, and its owner is going.
            let _ = unsafe { mm::munmap(self.address.cast(), self.len) };
        }
    }
}

fn whole_pages(len: u64) -> Option<usize> {
    let size = usize::try_from(len.max(1)).ok()?.checked_next_multiple_of(page_size())?;
    (size <= isize::MAX as usize).then_some(size)
}

/// The size of a file for `len` bytes. Past the limit the kernel would not refuse, but send a signal.
fn file_size(len: u64) -> io::Result<usize> {
    let size = whole_pages(len).ok_or_else(|| io::Error::other("no address space is so large"))?;
    match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < size as u64 => {
            Err(io::Error::other(format!("files are limited to {limit} bytes; raise `ulimit -f`")))
        }
        _ => Ok(size),
    }
}
