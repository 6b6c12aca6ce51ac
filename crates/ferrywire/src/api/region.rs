//! Regions of this process's memory.

use std::fmt;
use std::sync::Arc;

use ferrywire_gpu::Vendor;
use ferrywire_sys::Entered;
use ferrywire_transport::Direction;

use crate::atomic::{Atomic, AtomicOp};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Owner, RegionCore, fits, misaligned, out_of_range};
use crate::runtime::{Node, close_region};

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Peers read and write it.
    ReadWrite,
    /// Peers only read it.
    ReadOnly,
    /// Peers neither find nor reach it; it is only the local side of transfers. Its name need not
    /// be free of other local regions, and it closes when its last handle and transfer are gone.
    Local,
}

/// Memory, or a file, that transfers start from or land in, and that peers find by name.
///
/// Peers may write it at any time, so it is read and written by copying, never through a slice. A
/// copy that races with a write may see any mixture of old and new bytes.
///
/// It stays open until [`close`](Self::close) or the engine's end, whatever handles are dropped;
/// [`Engine::regions`](crate::Engine::regions) finds it again.
#[derive(Clone)]
pub struct Region {
    pub(crate) core: Arc<RegionCore>,
    pub(crate) node: Arc<Node>,
}

impl Region {
    /// The name by which peers find it.
    pub fn name(&self) -> &str {
        &self.core.name
    }

    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.core.memory.len
    }

    /// Whether its size is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its first byte. For memory that the engine holds, the pointer is valid while a handle
    /// lives, after `close` too. For a file it is null.
    pub fn as_ptr(&self) -> *mut u8 {
        if self.is_file() { std::ptr::null_mut() } else { self.core.at(0) }
    }

    /// Copies bytes out of the region.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let piece = (offset, into.len() as u64);
        if self.is_file() {
            // SAFETY: `into` is that long.
            return unsafe { self.copy_with_file(Direction::Read, into.as_mut_ptr(), piece) };
        }
        let _alive = self.reach(piece, false)?;
        // SAFETY: `reach` checked the range and keeps the memory alive.
        unsafe { self.core.gather([piece].into_iter(), into.as_mut_ptr()) }
            .map_err(|cause| Error::system("cannot read the region", cause))
    }

    /// Copies bytes into the region.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let piece = (offset, bytes.len() as u64);
        if self.is_file() {
            // SAFETY: `bytes` is that long, and is only read.
            return unsafe {
                self.copy_with_file(Direction::Write, bytes.as_ptr().cast_mut(), piece)
            };
        }
        let _alive = self.reach(piece, true)?;
        // SAFETY: `reach` checked the range and the right, and keeps the memory alive.
        unsafe { self.core.scatter([piece].into_iter(), bytes.as_ptr()) }
            .map_err(|cause| Error::system("cannot write the region", cause))
    }

    /// Reads an aligned 64-bit signal word. The data that a signal follows is visible after it.
    pub fn load(&self, offset: u64) -> Result<u64> {
        self.atomic(offset, Atomic::u64(AtomicOp::Load))
    }

    /// Whether it is GPU memory.
    pub fn is_on_device(&self) -> bool {
        self.core.memory.device.is_some()
    }

    /// The vendor of the GPU that it is on, and that GPU's number in this process.
    pub fn gpu(&self) -> Option<(Vendor, usize)> {
        self.core.memory.device.as_ref().map(|device| (device.vendor(), device.ordinal()))
    }

    /// Applies an atomic as a peer's would be applied, and returns the old value.
    pub fn atomic(&self, offset: u64, atomic: Atomic) -> Result<u64> {
        self.check_no_file("atomics")?;
        let _alive = self.reach((offset, atomic.width.into()), atomic.writes())?;
        if self.core.memory.nic_atomics && atomic.writes() {
            let name = self.name();
            let message =
                format!("a NIC applies the atomics of {name:?}, so a CPU may only load its words");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if !self.core.holds_word(offset, atomic) {
            return Err(misaligned(offset, atomic, self.name()));
        }
        // SAFETY: range, alignment and right are checked, and `reach` keeps the memory alive.
        unsafe { self.core.apply(offset, atomic) }
            .map_err(|cause| Error::system("cannot reach the word", cause))
    }

    /// Withdraws the region: once this returns `Ok`, nothing more lands in it, and its name is free.
    /// Transfers that use it end with [`Closed`](crate::ErrorKind::Closed).
    ///
    /// # Errors
    /// [`Timeout`](crate::ErrorKind::Timeout) if a peer that maps the memory is frozen inside a
    /// copy. Call again once that peer has moved on or exited.
    pub fn close(&self) -> Result<()> {
        if self.node.is_inherited() || self.name().is_empty() {
            return Ok(());
        }
        close_region(&self.node, &self.core)
    }

    /// Whether a NIC has it registered. If not, CPUs or a GPU's driver copy its bytes.
    #[doc(hidden)]
    pub fn is_on_nic(&self) -> bool {
        self.core.coverage.get().is_some_and(|all| all.iter().any(Option::is_some))
    }

    /// Registers it on every NIC now. A failover then needs no call to its GPU's driver.
    #[doc(hidden)]
    pub fn cover_every_port(&self) {
        for (provider, coverage) in self.core.coverage.get().into_iter().flatten().enumerate() {
            let ports = coverage.iter().flat_map(|coverage| coverage.untried_ports());
            ports.for_each(|port| self.core.extend(provider, port));
        }
    }

    /// Whether `close` has been called on it or on its engine.
    pub fn is_closed(&self) -> bool {
        self.core.gate().is_closed() || self.node.is_inherited()
    }

    /// Checks that it is this engine's, and that its memory is still there.
    #[inline]
    pub(super) fn check_engine(&self, node: &Arc<Node>) -> Result<()> {
        if !Arc::ptr_eq(&self.node, node) {
            let name = self.name();
            return Err(Error::invalid(format!("the region {name:?} belongs to another engine")));
        }
        self.core.check_mapping()
    }

    /// Checks a range for this process's own use.
    #[inline]
    pub(crate) fn check(&self, (offset, len): (u64, u64), writes: bool) -> Result<()> {
        if !fits(offset, len, self.len()) {
            return Err(out_of_range(offset, len, self.name(), self.len()));
        }
        if writes && !self.core.memory.locally_writable {
            let what = if self.is_file() { "the file" } else { "the memory of" };
            return Err(Error::invalid(format!("{what} {:?} is read-only", self.name())));
        }
        Ok(())
    }

    fn reach(&self, piece: (u64, u64), writes: bool) -> Result<Option<Entered<'_>>> {
        self.check(piece, writes)?;
        if self.core.memory.device.is_some() {
            self.node.check_process()?;
        }
        let inside = match self.core.owner {
            Owner::Engine(_) | Owner::Region(_) => None,
            Owner::Caller => {
                Some(self.core.gate().enter().ok_or_else(|| self.core.closed_error())?)
            }
        };
        self.core.check_mapping()?;
        Ok(inside)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("name", &self.name()).field("len", &self.len()).finish()
    }
}
