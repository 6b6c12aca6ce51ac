//! A range of one GPU's memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::allocation::{Allocation, User};
use super::mappings::Mappings;
use super::pinned::Pinned;
use super::{Gpu, RouteKind, Vendor, copy, event, ipc, library, route, scratch};
use crate::{DeviceMemory, DeviceRoute, Error, Event, Export, Move, Place, Result, Staging};
use ferrywire_sys::Fd;

/// How NICs are to reach a range.
pub enum Reach {
    /// By the route that works, or that its GPU keeps to.
    Usual,
    /// The same, but with this dma-buf and offset in place of the driver's.
    Given(Fd, u64),
    Forced(RouteKind),
}

impl Reach {
    pub fn by_dmabuf(fd: BorrowedFd<'_>, offset: u64, len: u64) -> Result<Self> {
        let unusable = |cause| Error::os("the dma-buf descriptor is unusable", cause);
        let size = rustix::fs::fstat(fd).map_err(|cause| unusable(cause.into()))?.st_size as u64;
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(Error::failed(format!(
                "{len} bytes at offset {offset} do not fit the dma-buf, which has {size}"
            )));
        }
        Ok(Self::Given(Fd::open(|| fd.try_clone_to_owned()).map_err(unusable)?, offset))
    }
}

/// Whose memory a range is.
pub enum Backing {
    /// The application's, which keeps it alive.
    Borrowed,
    Own(Allocation),
    /// Another process's, until this is dropped.
    Peer {
        _mapping: Box<dyn Send + Sync>,
    },
}

pub struct Range {
    /// The GPU that copies. It holds the memory too, unless that is a peer's.
    pub gpu: Gpu,
    pub address: usize,
    len: usize,
    pub reach: Reach,
    backing: Backing,
    /// Set for virtual memory that is watched for remapping.
    pub mappings: Option<Mappings>,
}

impl Range {
    pub fn new(gpu: Gpu, address: usize, len: usize, backing: Backing) -> Self {
        Self { gpu, address, len, reach: Reach::Usual, backing, mappings: None }
    }

    pub fn find(address: usize, len: u64) -> Result<Option<Self>> {
        if len == 0 {
            return Ok(None);
        }
        for driver in library::loaded() {
            let driver = driver?;
            if !driver.dialect.is_running() {
                continue;
            }
            let Some(gpu) = driver.owner(address)? else { continue };
            let last = address.saturating_add(len as usize - 1);
            if driver.owner(last)? != Some(gpu) {
                return Err(Error::failed(format!(
                    "the {len} bytes at {address:#x} start in the memory of {} and run past it",
                    gpu.describe()
                )));
            }
            gpu.note_our_memory();
            return Ok(Some(Self::new(gpu, address, len as usize, Backing::Borrowed)));
        }
        Ok(None)
    }

    /// Notes what is mapped now, for [`DeviceMemory::check_mapping`].
    pub fn watched(self) -> Result<Self> {
        Ok(Self { mappings: Mappings::of(self.gpu, self.address, self.len)?, ..self })
    }

    pub fn allocate(gpu: Gpu, len: u64, user: User) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        Self::of_allocation(gpu, Allocation::new(gpu, len, user)?, len)
    }

    pub fn of_allocation(
        gpu: Gpu,
        allocation: Allocation,
        len: u64,
    ) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        let ((address, _), reach) = (allocation.extent(), allocation.reach(gpu)?);
        let range = Self::new(gpu, address, len as usize, Backing::Own(allocation));
        Ok((address, Arc::new(Self { reach, ..range })))
    }

    fn try_route(
        &self,
        route: RouteKind,
        attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>,
    ) -> Result<()> {
        match (route, &self.reach) {
            (RouteKind::PeerMemory, _) => attempt(DeviceRoute::PeerMemory),
            (RouteKind::DmaBuf, Reach::Given(fd, offset)) => {
                attempt(DeviceRoute::DmaBuf { fd: fd.as_fd(), offset: *offset })
            }
            (RouteKind::DmaBuf, _) if !self.gpu.supports_dmabuf() => {
                Err(Error::failed("the GPU's driver does not offer it"))
            }
            (RouteKind::DmaBuf, _) => {
                let exported = self.gpu.driver.dialect.dmabuf(self.address, self.len, false);
                let (fd, offset) =
                    exported.map_err(|cause| Error::failed(format!("exporting it: {cause}")))?;
                attempt(DeviceRoute::DmaBuf { fd: fd.as_fd(), offset })
            }
        }
    }
}

impl DeviceMemory for Range {
    fn describe(&self) -> String {
        self.gpu.describe()
    }

    fn pci_address(&self) -> Option<String> {
        self.gpu.pci_address()
    }

    fn vendor(&self) -> Vendor {
        self.gpu.vendor()
    }

    fn ordinal(&self) -> usize {
        self.gpu.device.ordinal as usize
    }

    fn gpu_id(&self) -> usize {
        self.gpu.id()
    }

    fn allocate_beside(&self, len: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        Self::allocate(self.gpu, len, User::Engine)
    }

    unsafe fn copy(&self, moves: &[Move], from: Place, to: Place) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy::copy(self.gpu, moves, from, to) }
    }

    fn staging(&self, len: usize) -> Result<Box<dyn Staging>> {
        Ok(Box::new(Pinned::take(self.gpu, len)?))
    }

    fn register(&self, attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()> {
        let _entered = self.gpu.enter()?;
        self.gpu.driver.dialect.expose(self.address);
        match self.reach {
            Reach::Forced(route) => self.try_route(route, attempt).map_err(|cause| {
                let message = format!("{}: registering by {route}: {cause}", self.describe());
                Error::new(cause.kind(), message)
            }),
            _ => route::choose(self.gpu, |route| self.try_route(route, attempt)),
        }
    }

    fn scratch_byte(&self) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        let forced = if let Reach::Forced(route) = self.reach { Some(route) } else { None };
        let address = scratch::address(self.gpu, forced)?;
        let mut byte = Self::new(self.gpu, address, 1, Backing::Borrowed);
        byte.reach = forced.map_or(Reach::Usual, Reach::Forced);
        Ok((address, Arc::new(byte)))
    }

    fn pcie_dmabuf(&self) -> Result<(OwnedFd, u64)> {
        if matches!(self.reach, Reach::Forced(RouteKind::PeerMemory)) {
            return Err(Error::failed("this memory is to go by peer memory"));
        }
        let _entered = self.gpu.enter()?;
        let dialect = &self.gpu.driver.dialect;
        dialect.expose(self.address);
        let exported = dialect.dmabuf(self.address, self.len, true);
        exported.map_err(|cause| Error::failed(format!("mapping a dma-buf through PCIe: {cause}")))
    }

    fn export(&self) -> Result<Option<Export>> {
        match &self.backing {
            Backing::Borrowed => ipc::export_exactly(self.gpu, self.address, self.len),
            Backing::Own(allocation) => allocation.export(self.gpu).map(Some),
            Backing::Peer { .. } => Ok(None),
        }
    }

    fn record(&self, stream: usize) -> Result<Option<Box<dyn Event>>> {
        event::record(self.gpu, stream)
    }

    fn check_mapping(&self) -> Result<()> {
        self.mappings.as_ref().map_or(Ok(()), Mappings::check)
    }
}
