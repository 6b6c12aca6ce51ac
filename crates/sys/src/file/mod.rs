//! Files that are read and written at offsets, with many requests in flight.

mod request;
mod ring;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

pub use request::{LONGEST, Request, Requests};
use rustix::fs::{AtFlags, FileType, OFlags, StatxFlags, fcntl_getfl, fstat, statx};

use crate::{Error, ErrorKind, Result};

/// `O_DSYNC`. The flag of that name in `rustix` waits for a file's times too.
pub const DATA_SYNC: OFlags = OFlags::from_bits_retain(libc::O_DSYNC as u32);
/// What `O_DIRECT` needs where the kernel does not say: the smallest sector.
const SECTOR: u32 = 512;
/// How many threads share one batch where `io_uring` is forbidden.
const THREADS: usize = 8;

/// An open regular file or block device.
pub struct File {
    fd: OwnedFd,
    /// The device that it is on, or that it is.
    pub disk: u64,
    /// When it was opened. Not known for a block device.
    pub size: Option<u64>,
    pub is_writable: bool,
    /// Of offsets, lengths and addresses. It is 1 without `O_DIRECT`.
    pub alignment: u32,
    is_direct: bool,
}

impl File {
    /// An error of the kind [`ErrorKind::Setting`] means that the descriptor is of the wrong sort.
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let unfit = |why: &str| Err(Error::new(ErrorKind::Setting, why));
        let status = fstat(&fd).map_err(|cause| Error::os("fstat", cause))?;
        let flags = fcntl_getfl(&fd).map_err(|cause| Error::os("fcntl", cause))?;
        let (disk, size) = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => (status.st_dev, Some(status.st_size as u64)),
            FileType::BlockDevice => (status.st_rdev, None),
            _ => return unfit("it is neither a regular file nor a block device"),
        };
        let is_writable = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        if is_writable && flags.contains(OFlags::APPEND) {
            return unfit("it is open for appending, so writes would ignore their offsets");
        }
        let is_direct = flags.contains(OFlags::DIRECT);
        let alignment = if is_direct { direct_alignment(&fd) } else { 1 };
        Ok(Self { fd, disk, size, is_writable, alignment, is_direct })
    }
}

fn direct_alignment(fd: impl AsFd) -> u32 {
    match statx(fd, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(status) if status.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
            status.stx_dio_offset_align.max(status.stx_dio_mem_align).max(1)
        }
        _ => SECTOR,
    }
}

/// Carries the requests out. None is running when it returns. A failure comes with the tag of its
/// request.
///
/// The thread keeps its ring, so it must not be one that forks.
///
/// # Safety
/// The requests' memory is alive, and may be written if they read.
pub unsafe fn run(requests: &mut [Request<'_>]) -> std::result::Result<(), (usize, Error)> {
    // The page cache takes a write at once, and the kernel would hand it to a thread of its own.
    let gains = requests.len() > 1 && !requests.iter().all(Request::is_cached_write);
    // SAFETY: the caller's contract.
    if gains && !unsafe { ring::attempt(requests) } {
        // SAFETY: as above.
        unsafe { attempt_on_threads(requests) };
    }
    // SAFETY: as above.
    requests.iter_mut().try_for_each(|it| unsafe { it.finish() }.map_err(|cause| (it.tag, cause)))
}

/// # Safety
/// As for [`run`].
unsafe fn attempt_on_threads(requests: &mut [Request<'_>]) {
    // SAFETY: the caller's contract.
    requests.iter_mut().for_each(|request| unsafe { request.read_what_is_cached() });
    let waiting = requests.iter_mut().filter(|request| !request.is_over());
    let waiting: Vec<_> = waiting.map(std::sync::Mutex::new).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(request) = waiting.get(next.fetch_add(1, Relaxed)) {
            // SAFETY: the caller's contract.
            unsafe { crate::sync::lock(request).attempt(0) };
        }
    };
    thread::scope(|scope| {
        for _ in 1..waiting.len().min(THREADS) {
            // With fewer threads it only takes longer.
            let _ = thread::Builder::new().name("ferrywire-disk".into()).spawn_scoped(scope, work);
        }
        work();
    });
}
