//! Mapping the GPU memory of another process on this host.

use std::ffi::c_uint;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::driver::IpcHandle;
use super::range::{Range, Reach};
use super::{Gpu, Vendor, library};
use crate::{DeviceMemory, Error, ErrorKind, Export, Result};
use ferrywire_sys::fork;

pub(super) const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

#[derive(Serialize, Deserialize)]
struct Ticket {
    vendor: Vendor,
    /// Ordinals differ between processes.
    pci_address: Option<String>,
    /// It stands for a whole allocation, of which a tensor is usually a part.
    handle: Vec<u8>,
    offset: usize,
}

pub(super) fn export(range: &Range) -> Result<Option<Export>> {
    let gpu = range.gpu;
    let _entered = gpu.enter()?;
    let (start, len) = gpu.allocation_of(range.address)?;
    let offset = range.address - start;
    if offset != 0 || range.len != len {
        return Ok(None);
    }
    let mut handle = IpcHandle([0; 64]);
    // SAFETY: the call writes one handle.
    gpu.check("making an IPC handle", unsafe { (gpu.driver.calls.export)(&mut handle, start) })?;
    let (vendor, pci_address) = (gpu.vendor(), gpu.pci_address());
    postcard::to_stdvec(&Ticket { vendor, pci_address, handle: handle.0.to_vec(), offset })
        .map(|ticket| Some(Export { ticket, file: None }))
        .map_err(|cause| Error::failed(cause.to_string()))
}

/// Opens another process's [`DeviceMemory::export`] of `len` bytes, and gives its address here.
/// It is opened on a GPU that this process already uses, the owner's if possible.
pub fn import(
    handle: &[u8],
    _file: Option<BorrowedFd<'_>>,
    len: u64,
    near: Option<&dyn DeviceMemory>,
) -> Result<(usize, Arc<dyn DeviceMemory>)> {
    let malformed = || Error::failed("the peer's handle for GPU memory is malformed");
    let ticket: Ticket = postcard::from_bytes(handle).map_err(|_| malformed())?;
    let handle = IpcHandle(ticket.handle.as_slice().try_into().map_err(|_| malformed())?);
    let mut running = library::loaded().flatten().filter(|driver| driver.dialect.is_running());
    let gpus = running.find(|driver| driver.vendor == ticket.vendor).map(|driver| driver.gpus());
    let gpu = (gpus.transpose()?.into_iter().flatten())
        .filter(|gpu| gpu.driver.dialect.has_context(gpu.device.handle))
        .filter(|gpu| near.is_none_or(|near| near.pci_address() == gpu.pci_address()))
        .min_by_key(|gpu| gpu.pci_address() != ticket.pci_address)
        .ok_or_else(|| {
            Error::new(ErrorKind::Absent, format!("this process uses no {} GPU", ticket.vendor))
        })?;
    fork::watch();
    let _entered = gpu.enter()?;
    let mut start = 0;
    // SAFETY: the call writes one address, and the driver checks the handle.
    let status = unsafe { (gpu.driver.calls.import)(&mut start, handle, LAZY_ENABLE_PEER_ACCESS) };
    gpu.check("opening the peer's IPC handle", status)?;
    let import = Import { gpu, start, epoch: fork::epoch() };
    let len = len as usize;
    let (_, mapped) = gpu.allocation_of(start)?;
    if ticket.offset.checked_add(len).is_none_or(|end| end > mapped) {
        return Err(Error::failed("the peer's GPU memory is shorter than it claims"));
    }
    let address = start + ticket.offset;
    Ok((
        address,
        Arc::new(Range {
            gpu,
            address,
            len,
            reach: Reach::Usual,
            _import: Some(import),
            _buffer: None,
        }),
    ))
}

pub struct Import {
    gpu: Gpu,
    start: usize,
    epoch: u64,
}

impl Drop for Import {
    fn drop(&mut self) {
        // A forked child may not call its parent's driver.
        if self.epoch == fork::epoch()
            && let Ok(_entered) = self.gpu.enter()
        {
            // SAFETY: the address came from the call that opened the handle.
            unsafe { (self.gpu.driver.calls.close_import)(self.start) };
        }
    }
}
