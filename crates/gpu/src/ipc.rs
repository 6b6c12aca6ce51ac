//! Mapping the GPU memory of another process on this host.

use std::ffi::c_uint;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::device::Holder;
use super::driver::IpcHandle;
use super::range::{Backing, Range};
use super::virtual_memory::VirtualMemory;
use super::{Gpu, Vendor, library};
use crate::{DeviceMemory, Error, ErrorKind, Export, Result};

pub(super) const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

/// The drivers cut allocations from blocks of this size, and an IPC handle maps whole blocks.
pub(super) const BLOCK: usize = 2 << 20;

#[derive(Serialize, Deserialize)]
struct Owner {
    vendor: Vendor,
    /// Ordinals differ between processes.
    pci_address: Option<String>,
}

/// The ticket of an export with no file. Released versions read it, so it must not change.
#[derive(Serialize, Deserialize)]
struct HandleTicket {
    owner: Owner,
    handle: Vec<u8>,
    /// Where the range starts in the handle's allocation. Only older peers send more than 0.
    offset: usize,
}

#[derive(Serialize, Deserialize)]
struct FileTicket {
    owner: Owner,
    /// The length of the whole allocation, which the driver does not tell an importer.
    len: usize,
}

impl Owner {
    fn new(gpu: Gpu) -> Self {
        Self { vendor: gpu.vendor(), pci_address: gpu.pci_address() }
    }

    /// The GPU to open this owner's memory on.
    fn importer(&self, near: Option<&dyn DeviceMemory>) -> Result<Gpu> {
        let absent = |message: String| Error::new(ErrorKind::Absent, message);
        match near {
            Some(near) if near.vendor() == self.vendor => Gpu::of(near),
            Some(near) => {
                Err(absent(format!("{} cannot map {} memory", near.describe(), self.vendor)))
            }
            None => (library::running_gpus(self.vendor)?.into_iter())
                .filter(|gpu| gpu.driver.dialect.is_in_use(gpu.device))
                .max_by_key(|gpu| {
                    let is_ours = gpu.device.holds_our_memory.load(Ordering::Relaxed);
                    (gpu.pci_address() == self.pci_address, is_ours, -gpu.device.ordinal)
                })
                .ok_or_else(|| absent(format!("this process uses no {} GPU", self.vendor))),
        }
    }
}

fn encode(ticket: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(ticket).map_err(|cause| Error::failed(cause.to_string()))
}

/// Exports the application's memory, if a handle would stand for exactly the range.
pub(super) fn export_exactly(gpu: Gpu, address: usize, len: usize) -> Result<Option<Export>> {
    if !address.is_multiple_of(BLOCK) || !len.is_multiple_of(BLOCK) {
        return Ok(None);
    }
    let _entered = gpu.enter()?;
    // The application may remap virtual memory, and a peer would keep the old.
    if gpu.driver.dialect.is_virtual(address, gpu.device.handle)
        || gpu.allocation_of(address)? != (address, len)
    {
        return Ok(None);
    }
    export_handle(gpu, address).map(Some)
}

/// Exports the whole plain allocation that starts at `address`.
pub(super) fn export_handle(gpu: Gpu, address: usize) -> Result<Export> {
    let _entered = gpu.enter()?;
    let mut handle = IpcHandle([0; 64]);
    // SAFETY: the call writes one handle.
    gpu.check("making an IPC handle", unsafe { (gpu.driver.calls.export)(&mut handle, address) })?;
    let ticket = HandleTicket { owner: Owner::new(gpu), handle: handle.0.to_vec(), offset: 0 };
    Ok(Export { ticket: encode(&ticket)?, file: None })
}

/// Exports a whole allocation of virtual memory.
pub(super) fn export_file(gpu: Gpu, file: BorrowedFd<'_>, len: usize) -> Result<Export> {
    let file = file.try_clone_to_owned();
    let file = file.map_err(|cause| Error::os("duplicating a descriptor for GPU memory", cause))?;
    Ok(Export { ticket: encode(&FileTicket { owner: Owner::new(gpu), len })?, file: Some(file) })
}

/// Opens another process's [`DeviceMemory::export`] of `len` bytes, and gives its address here.
///
/// It is opened on `near`'s GPU, where the result then copies. With no `near`, that is a GPU which
/// this process already uses: the owner's if possible.
pub fn import(
    ticket: &[u8],
    file: Option<BorrowedFd<'_>>,
    len: u64,
    near: Option<&dyn DeviceMemory>,
) -> Result<(usize, Arc<dyn DeviceMemory>)> {
    let range = match file {
        None => import_handle(ticket, len as usize, near),
        Some(file) => import_file(ticket, file, len as usize, near),
    }?;
    Ok((range.address, Arc::new(range)))
}

fn malformed() -> Error {
    Error::failed("the peer's handle for GPU memory is malformed")
}

fn too_short() -> Error {
    Error::failed("the peer's GPU memory is shorter than it claims")
}

fn import_handle(ticket: &[u8], len: usize, near: Option<&dyn DeviceMemory>) -> Result<Range> {
    let ticket: HandleTicket = postcard::from_bytes(ticket).map_err(|_| malformed())?;
    let handle = IpcHandle(ticket.handle.as_slice().try_into().map_err(|_| malformed())?);
    let gpu = ticket.owner.importer(near)?;
    let _entered = gpu.enter()?;
    let mut start = 0;
    // SAFETY: the call writes one address, and the driver checks the handle.
    let status = unsafe { (gpu.driver.calls.import)(&mut start, handle, LAZY_ENABLE_PEER_ACCESS) };
    gpu.check("opening the peer's IPC handle", status)?;
    let opened = OpenHandle { holder: Holder::new(gpu), start };
    let (_, mapped) = gpu.allocation_of(start)?;
    if ticket.offset.checked_add(len).is_none_or(|end| end > mapped) {
        return Err(too_short());
    }
    Ok(Range::new(gpu, start + ticket.offset, len, Backing::Peer { _mapping: Box::new(opened) }))
}

fn import_file(
    ticket: &[u8],
    file: BorrowedFd<'_>,
    len: usize,
    near: Option<&dyn DeviceMemory>,
) -> Result<Range> {
    let ticket: FileTicket = postcard::from_bytes(ticket).map_err(|_| malformed())?;
    if ticket.len == 0 || !ticket.len.is_multiple_of(BLOCK) {
        return Err(malformed());
    }
    // CUDA checks the length when it maps. HIP does not, but its descriptor is a dma-buf.
    let is_short = ticket.owner.vendor == Vendor::Amd
        && !rustix::fs::fstat(file).is_ok_and(|file| file.st_size as usize >= ticket.len);
    if is_short || len > ticket.len {
        return Err(too_short());
    }
    let gpu = ticket.owner.importer(near)?;
    let memory = VirtualMemory::import(gpu, file, ticket.len)?;
    Ok(Range::new(gpu, memory.address, len, Backing::Peer { _mapping: Box::new(memory) }))
}

struct OpenHandle {
    holder: Holder,
    start: usize,
}

impl Drop for OpenHandle {
    fn drop(&mut self) {
        if let Some(_entered) = self.holder.enter_to_release() {
            // SAFETY: the address came from the call that opened the handle.
            unsafe { (self.holder.gpu.driver.calls.close_import)(self.start) };
        }
    }
}
