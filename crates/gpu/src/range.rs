//! A range of one GPU's memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::ipc::{self, Import};
use super::{Gpu, RouteKind, library, route};
use crate::{DeviceMemory, DeviceRoute, Error, Export, Move, Place, Result, Staging};
use ferrywire_sys::Fd;

/// How NICs are to reach a range.
pub enum Reach {
    /// By its GPU's one route.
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

pub struct Range {
    pub gpu: Gpu,
    pub address: usize,
    pub len: usize,
    pub reach: Reach,
    /// Keeps another process's memory mapped.
    pub _import: Option<Import>,
    pub _buffer: Option<crate::Buffer>,
}

impl Range {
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
            let len = len as usize;
            let reach = Reach::Usual;
            return Ok(Some(Self { gpu, address, len, reach, _import: None, _buffer: None }));
        }
        Ok(None)
    }

    pub fn allocate(gpu: Gpu, len: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        let buffer = gpu.allocate(len)?;
        buffer.write(0, &vec![0; len as usize])?;
        let (address, len, reach) = (buffer.address() as usize, len as usize, Reach::Usual);
        let range = Self { gpu, address, len, reach, _import: None, _buffer: Some(buffer) };
        Ok((address, Arc::new(range)))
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

    fn vendor(&self) -> crate::Vendor {
        self.gpu.vendor()
    }

    fn ordinal(&self) -> usize {
        self.gpu.device.ordinal as usize
    }

    fn gpu_id(&self) -> usize {
        std::ptr::from_ref(self.gpu.device).addr()
    }

    fn allocate_beside(&self, len: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        Self::allocate(self.gpu, len)
    }

    unsafe fn copy(&self, moves: &[Move], _: Place, _: Place) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gpu.copy(moves) }
    }

    fn staging(&self, len: usize) -> Result<Box<dyn Staging>> {
        self.gpu.staging(len)
    }

    fn register(&self, attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()> {
        let _entered = self.gpu.enter()?;
        self.gpu.driver.dialect.expose(self.address);
        match self.reach {
            Reach::Forced(route) => self.try_route(route, attempt).map_err(|cause| {
                let message = format!("{}: registering by {route}: {cause}", self.describe());
                Error::new(cause.kind(), message)
            }),
            _ => route::keep_to_one(self.gpu, |route| self.try_route(route, attempt)),
        }
    }

    fn pcie_dmabuf(&self) -> Result<(OwnedFd, u64)> {
        let _entered = self.gpu.enter()?;
        let dialect = &self.gpu.driver.dialect;
        dialect.expose(self.address);
        let exported = dialect.dmabuf(self.address, self.len, true);
        exported.map_err(|cause| Error::failed(format!("mapping a dma-buf through PCIe: {cause}")))
    }

    fn export(&self) -> Result<Option<Export>> {
        ipc::export(self)
    }
}
