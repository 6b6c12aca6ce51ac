//! What ferrywire needs of a GPU driver: calls that CUDA and HIP share, and a trait for the rest.

use std::ffi::{c_char, c_int, c_uint};
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::device::{Device, Gpu};
use crate::{Error, Move, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    Nvidia,
    Amd,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Nvidia { "CUDA" } else { "HIP" })
    }
}

/// A driver's result code; 0 is success.
pub type Status = c_int;

/// A stream, which like a context or a device address is one word.
pub type Stream = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// The calls that differ between the drivers in name alone.
pub struct Calls {
    pub count: unsafe extern "C" fn(*mut c_int) -> Status,
    pub device: unsafe extern "C" fn(*mut c_int, c_int) -> Status,
    pub name: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Status,
    pub pci_address: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Status,
    pub allocate: unsafe extern "C" fn(*mut usize, usize) -> Status,
    pub free: unsafe extern "C" fn(usize) -> Status,
    pub allocate_pinned: unsafe extern "C" fn(*mut usize, usize, c_uint) -> Status,
    pub allocation_of: unsafe extern "C" fn(*mut usize, *mut usize, usize) -> Status,
    pub create_stream: unsafe extern "C" fn(*mut Stream, c_uint) -> Status,
    pub finish_stream: unsafe extern "C" fn(Stream) -> Status,
    pub swap_capture_mode: unsafe extern "C" fn(*mut c_int) -> Status,
    pub export: unsafe extern "C" fn(*mut IpcHandle, usize) -> Status,
    pub import: unsafe extern "C" fn(*mut usize, IpcHandle, c_uint) -> Status,
    pub close_import: unsafe extern "C" fn(usize) -> Status,
}

/// Where the drivers differ in more than names. A `device` is the driver's handle for a GPU.
pub trait Dialect: Send + Sync {
    /// Words for a failure, which the driver then forgets.
    fn explain(&self, status: Status) -> String;

    fn initialise(&self) -> Status;

    /// Whether a failure to initialise only means that this host has no such GPU.
    fn means_no_gpu(&self, status: Status) -> bool;

    /// Whether the process has initialised the driver. Asking does not initialise it.
    fn is_running(&self) -> bool;

    /// The ordinal of the GPU whose memory holds `address`, on a running driver.
    fn owner(&self, address: usize) -> Result<Option<usize>>;

    /// Whether work on the GPU needs no new context, which takes hundreds of megabytes of it.
    fn has_context(&self, device: c_int) -> bool;

    /// Makes the GPU this thread's current one, and returns what `leave` needs to undo that.
    fn enter(&self, device: &Device) -> std::result::Result<c_int, Status>;

    fn leave(&self, before: c_int);

    /// # Safety
    /// The source stays readable and the destination writable until `stream` is finished.
    unsafe fn start_copy(&self, copy: &Move, stream: Stream) -> Status;

    fn supports_dmabuf(&self, device: c_int) -> bool;

    /// A dma-buf that covers the range, and the offset in it of the range's first byte.
    fn dmabuf(
        &self,
        address: usize,
        len: usize,
        by_pcie: bool,
    ) -> std::result::Result<(OwnedFd, u64), String>;

    /// Readies memory for a NIC.
    fn expose(&self, _address: usize) {}
}

pub struct Driver {
    pub vendor: Vendor,
    pub calls: Calls,
    pub dialect: Box<dyn Dialect>,
    devices: OnceLock<Vec<Device>>,
}

impl Driver {
    pub fn new(vendor: Vendor, calls: Calls, dialect: impl Dialect + 'static) -> Self {
        Self { vendor, calls, dialect: Box::new(dialect), devices: OnceLock::new() }
    }

    pub fn check(&self, doing: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        Err(Error::failed(format!("{}: {doing}: {}", self.vendor, self.dialect.explain(status))))
    }

    /// Initialises the driver. False if the host has no GPU for it.
    pub fn start(&self) -> Result<bool> {
        let status = self.dialect.initialise();
        if self.dialect.means_no_gpu(status) {
            return Ok(false);
        }
        self.check("initialising the driver", status).map(|()| true)
    }

    pub fn gpus(&'static self) -> Result<Vec<Gpu>> {
        Ok(self.devices()?.iter().map(|device| Gpu::new(self, device)).collect())
    }

    /// The GPU whose memory holds `address`.
    pub fn owner(&'static self, address: usize) -> Result<Option<Gpu>> {
        let Some(ordinal) = self.dialect.owner(address)? else { return Ok(None) };
        let unlisted = || Error::failed(format!("{} names an unknown GPU {ordinal}", self.vendor));
        Ok(Some(Gpu::new(self, self.devices()?.get(ordinal).ok_or_else(unlisted)?)))
    }

    fn devices(&self) -> Result<&[Device]> {
        if let Some(devices) = self.devices.get() {
            return Ok(devices);
        }
        let mut count = 0;
        // SAFETY: the call writes one integer.
        self.check("counting GPUs", unsafe { (self.calls.count)(&mut count) })?;
        let devices = (0..count).map(|ordinal| Device::query(self, ordinal));
        let devices = devices.collect::<Result<_>>()?;
        Ok(self.devices.get_or_init(|| devices))
    }
}
