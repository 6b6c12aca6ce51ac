//! Regions of this process's memory.

use std::fmt;
use std::sync::Arc;

use ferrywire_gpu::{self as gpu, DeviceMemory};
use ferrywire_sys::Entered;
use ferrywire_sys::address_space::{self, Traits};
use ferrywire_transport::Memory;

use crate::memory::{Keeper, RegionCore, fits, host_memory};
use crate::node::Node;
use crate::{Atomic, AtomicOp, Error, Result};

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Peers read and write it.
    ReadWrite,
    /// Peers only read it.
    ReadOnly,
}

/// Memory given by address, for [`Engine::register_raw`](crate::Engine::register_raw).
#[doc(hidden)]
#[must_use]
pub struct RawMemory {
    memory: Memory,
    keeper: Keeper,
}

impl RawMemory {
    pub fn new(address: *mut u8, len: u64) -> Self {
        Self { memory: host_memory(address, len), keeper: Keeper::Caller }
    }

    /// This process may not write it either.
    pub fn read_only(mut self) -> Self {
        self.memory.locally_writable = false;
        self
    }

    /// What keeps the memory alive. It is dropped once the region is closed, its transfers have
    /// ended and its handles are gone: on any thread, perhaps under one of the engine's locks, so
    /// its `Drop` must neither block nor call the engine.
    pub fn owner(mut self, owner: Box<dyn Send + Sync>) -> Self {
        self.keeper = Keeper::Engine(owner);
        self
    }

    /// The GPU that it is on. If this is not given, the drivers are asked.
    pub fn device(mut self, device: Arc<dyn DeviceMemory>) -> Self {
        self.memory.device = Some(device);
        self
    }

    /// Finds out what the memory really is. Its owner may not know: a tensor over a read-only
    /// mapping looks like any other.
    pub(crate) fn locate(self, id: u64, name: &str) -> Result<RegionCore> {
        let Self { mut memory, keeper } = self;
        let (address, len) = (memory.address, memory.len);
        if (address == 0 && len > 0) || !fits(address as u64, len, u64::MAX) {
            return Err(Error::invalid(format!("{len} bytes at {address:#x} are not memory")));
        }
        if memory.device.is_none() && len > 0 {
            memory.device = gpu::locate(address, len)
                .map_err(|cause| Error::system("cannot tell whose memory this is", cause))?;
        }
        let mut is_file_backed = false;
        if memory.device.is_none() {
            let traits = inspect_host_memory(address, len)?;
            memory.locally_writable &= traits.is_writable;
            is_file_backed = traits.is_file_backed;
        }
        Ok(RegionCore { is_file_backed, ..RegionCore::new(id, name, memory, keeper) })
    }
}

/// Says what a range of host memory is. It is an error if some of it cannot even be read.
pub fn inspect_host_memory(address: usize, len: u64) -> Result<Traits> {
    let traits = address_space::inspect(address, len)
        .map_err(|cause| Error::system("cannot read this process's mappings", cause))?;
    traits.ok_or_else(|| {
        Error::invalid(format!(
            "the {len} bytes at {address:#x} are not all readable memory of this process, and no \
             GPU driver knows them"
        ))
    })
}

/// Memory that transfers start from or land in, and that peers find by name.
///
/// Peers may write it at any time, so it is read and written by copying, never through a slice.
/// It stays open until [`close`](Self::close) or the engine's end, whatever handles are dropped.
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

    /// Its first byte. The pointer is valid while a handle lives, after `close` too.
    pub fn as_ptr(&self) -> *mut u8 {
        self.core.at(0)
    }

    /// Copies bytes out of the region.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let piece = (offset, into.len() as u64);
        let _alive = self.reach(piece, false)?;
        // SAFETY: `reach` checked the range and keeps the memory alive.
        unsafe { self.core.gather([piece].into_iter(), into.as_mut_ptr()) }
            .map_err(|cause| Error::system("cannot read the region", cause))
    }

    /// Copies bytes into the region.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let piece = (offset, bytes.len() as u64);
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
    #[doc(hidden)]
    pub fn is_on_device(&self) -> bool {
        self.core.memory.device.is_some()
    }

    /// Applies an atomic as a peer's would be applied, and returns the old value.
    #[doc(hidden)]
    pub fn atomic(&self, offset: u64, atomic: Atomic) -> Result<u64> {
        let _alive = self.reach((offset, atomic.width.into()), atomic.writes())?;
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
        self.node.close_region(&self.core)
    }

    /// Whether `close` has been called on it or on its engine.
    pub fn is_closed(&self) -> bool {
        self.core.gate.is_closed() || self.node.is_inherited()
    }

    /// Checks a range for this process's own use.
    #[inline]
    pub(crate) fn check(&self, (offset, len): (u64, u64), writes: bool) -> Result<()> {
        if !fits(offset, len, self.len()) {
            return Err(out_of_range(offset, len, self.name(), self.len()));
        }
        if writes && !self.core.memory.locally_writable {
            return Err(Error::invalid(format!("the memory of {:?} is read-only", self.name())));
        }
        Ok(())
    }

    fn reach(&self, piece: (u64, u64), writes: bool) -> Result<Option<Entered<'_>>> {
        self.check(piece, writes)?;
        if self.core.memory.device.is_some() {
            self.node.check_process()?;
        }
        match self.core.keeper {
            Keeper::Engine(_) => Ok(None),
            Keeper::Caller => {
                self.core.gate.enter().map(Some).ok_or_else(|| self.core.closed_error())
            }
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("name", &self.name()).field("len", &self.len()).finish()
    }
}

#[cold]
pub(crate) fn out_of_range(offset: u64, len: u64, name: &str, size: u64) -> Error {
    Error::invalid(format!(
        "{len} bytes at offset {offset} are out of range for the region {name:?} of {size} bytes"
    ))
}

#[cold]
pub(crate) fn misaligned(offset: u64, atomic: Atomic, name: &str) -> Error {
    let width = atomic.width;
    Error::invalid(format!(
        "offset {offset} of the region {name:?} is not aligned to {width} bytes"
    ))
}
