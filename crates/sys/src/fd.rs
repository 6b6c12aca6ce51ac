//! Descriptors that stay with the process that opened them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use super::fork::{self, Descriptors};

/// An owned descriptor that a forked child loses at once, so that it cannot hide its parent's death.
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    epoch: u64,
}

impl Fd {
    /// Calls `open` while no thread can fork. It must not block, nor open or drop another `Fd`.
    pub fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        fork::hold(|table| Ok(Self::adopt(open()?, table)))
    }

    /// As [`Self::open`], for a call that yields several descriptors.
    pub fn open_many(open: impl FnOnce() -> io::Result<Vec<OwnedFd>>) -> io::Result<Vec<Self>> {
        fork::hold(|table| Ok(open()?.into_iter().map(|fd| Self::adopt(fd, table)).collect()))
    }

    /// Whether this process is a forked child of the one that opened it.
    pub fn is_inherited(&self) -> bool {
        self.epoch != fork::epoch()
    }

    fn adopt(fd: OwnedFd, table: &mut Descriptors) -> Self {
        let raw = fd.into_raw_fd();
        table.set(raw, true);
        Self { raw, epoch: fork::epoch() }
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number stays open until `drop`; in a child an inert file stands behind it.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl AsRawFd for Fd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.raw
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // A child may have closed every number and used this one again.
        if self.is_inherited() {
            return;
        }
        fork::hold(|table| {
            table.set(self.raw, false);
            // SAFETY: this is the only owner.
            unsafe { libc::close(self.raw) };
        });
    }
}
