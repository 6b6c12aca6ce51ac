//! What ferrywire needs of a GPU driver: calls that CUDA and HIP share, and a trait for the rest.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::device::{Device, Gpu};
use super::virtual_memory::VirtualCalls;
use crate::{Error, Move, Result};

/// The maker of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    /// Its driver is CUDA.
    Nvidia,
    /// Its driver is HIP.
    Amd,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Nvidia { "CUDA" } else { "HIP" })
    }
}

/// A driver's result code; 0 is success.
pub type Status = c_int;

// Both drivers give these the same values.
pub const INVALID_VALUE: Status = 1;
pub const NOT_FOUND: Status = 500;
pub const NOT_READY: Status = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: Status = 704;
pub const NOT_SUPPORTED: Status = 801;
pub const CAPTURE_IMPLICIT: Status = 906;

pub fn succeeded(status: Status) -> std::result::Result<(), Status> {
    if status == 0 { Ok(()) } else { Err(status) }
}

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
    pub pin: unsafe extern "C" fn(usize, usize, c_uint) -> Status,
    pub unpin: unsafe extern "C" fn(usize) -> Status,
    pub address_of_pinned: unsafe extern "C" fn(*mut usize, usize, c_uint) -> Status,
    pub allocation_of: unsafe extern "C" fn(*mut usize, *mut usize, usize) -> Status,
    pub fill: unsafe extern "C" fn(usize, u8, usize, Stream) -> Status,
    pub can_reach: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> Status,
    pub link_attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int, c_int) -> Status,
    pub create_stream: unsafe extern "C" fn(*mut Stream, c_uint, c_int) -> Status,
    pub query_stream: unsafe extern "C" fn(Stream) -> Status,
    pub is_capturing: unsafe extern "C" fn(Stream, *mut c_int) -> Status,
    pub finish_stream: unsafe extern "C" fn(Stream) -> Status,
    pub finish_device: unsafe extern "C" fn() -> Status,
    pub swap_capture_mode: unsafe extern "C" fn(*mut c_int) -> Status,
    pub create_event: unsafe extern "C" fn(*mut usize, c_uint) -> Status,
    pub record_event: unsafe extern "C" fn(usize, Stream) -> Status,
    pub finish_event: unsafe extern "C" fn(usize) -> Status,
    pub destroy_event: unsafe extern "C" fn(usize) -> Status,
    pub load_module: unsafe extern "C" fn(*mut usize, *const u8) -> Status,
    pub find_kernel: unsafe extern "C" fn(*mut usize, usize, *const c_char) -> Status,
    pub find_variable: unsafe extern "C" fn(*mut usize, *mut usize, usize, *const c_char) -> Status,
    pub launch: Launch,
    pub export: unsafe extern "C" fn(*mut IpcHandle, usize) -> Status,
    pub import: unsafe extern "C" fn(*mut usize, IpcHandle, c_uint) -> Status,
    pub close_import: unsafe extern "C" fn(usize) -> Status,
    pub virtual_memory: VirtualCalls,
}

pub type Launch = unsafe extern "C" fn(
    kernel: usize,
    blocks_x: c_uint,
    blocks_y: c_uint,
    blocks_z: c_uint,
    threads_x: c_uint,
    threads_y: c_uint,
    threads_z: c_uint,
    shared_bytes: c_uint,
    stream: Stream,
    arguments: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Status;

/// Tells the physical memory behind an address from any that is mapped there later.
pub type MappingId = [u64; 2];

/// What a GPU's virtual-memory allocations can do.
#[derive(Clone, Copy)]
pub struct VirtualSupport {
    /// Whether to ask for memory that a NIC can register.
    pub asks_for_rdma: bool,
}

/// Where the drivers differ in more than names. A `device` is the driver's handle for a GPU.
pub trait Dialect: Send + Sync {
    /// Words for a failure, which the driver then forgets.
    fn explain(&self, status: Status) -> String;

    /// Forgets a status that was expected, so that the application does not find it.
    fn forget_error(&self) {}

    fn initialise(&self) -> Status;

    /// Whether a failure to initialise only means that this host has no such GPU.
    fn means_no_gpu(&self, status: Status) -> bool;

    /// Whether the process has initialised the driver. Asking does not initialise it.
    fn is_running(&self) -> bool;

    /// The ordinal of the GPU whose memory holds `address`, on a running driver.
    fn owner(&self, address: usize) -> Result<Option<usize>>;

    /// Whether this process is known to work on the GPU. A first use takes hundreds of megabytes.
    fn is_in_use(&self, device: &Device) -> bool;

    /// Whether the application has chosen the GPU, even if ferrywire has seen none of its memory.
    fn is_chosen(&self, device: &Device) -> bool {
        self.is_in_use(device)
    }

    /// The GPU that this thread has selected.
    fn current(&self) -> Option<c_int>;

    /// Makes the GPU this thread's current one, and returns what `leave` needs to undo that.
    fn enter(&self, device: &Device) -> std::result::Result<c_int, Status>;

    /// As `enter`, for the GPU of a stream that the application created.
    fn enter_stream(&self, stream: Stream) -> std::result::Result<c_int, Status>;

    fn leave(&self, before: c_int);

    /// Lets the current GPU reach the plain allocations of `peer`.
    fn enable_peer_access(&self, peer: &Device) -> Status;

    /// What `link_attribute` is asked to learn whether atomics work between two GPUs.
    fn native_atomics_attribute(&self) -> c_int;

    /// Allocates memory that the current GPU does not cache. `None` if there is no need, because
    /// its cache sees other devices' writes.
    fn allocate_uncached(&self, _address: &mut usize, _len: usize) -> Option<Status> {
        None
    }

    /// The copy kernel, in the form that the driver loads.
    fn kernel_image(&self) -> &'static [u8];

    /// # Safety
    /// The source stays readable and the destination writable until `stream` is finished.
    unsafe fn start_copy(&self, copy: &Move, stream: Stream) -> Status;

    fn has_batch_call(&self) -> bool {
        false
    }

    /// Starts many copies with one call.
    ///
    /// # Safety
    /// As for `start_copy`.
    unsafe fn start_batch(&self, _copies: &mut dyn Iterator<Item = Move>, _: Stream) -> Status {
        NOT_SUPPORTED
    }

    /// Whether the application may put other memory behind `address` without freeing it. Such
    /// memory has no IPC handle.
    fn is_virtual(&self, address: usize, device: c_int) -> bool;

    /// `None` if nothing is mapped at `address`.
    fn mapping_id(&self, address: usize) -> Option<MappingId>;

    /// Whether the GPU can pin host memory that is mapped read-only. HIP ignores the flag for that.
    fn pins_read_only(&self, _device: c_int) -> bool {
        false
    }

    /// Whether the current GPU may read, and if asked write, the pinned host memory at `address`.
    fn allows_access(&self, _address: usize, _is_written: bool) -> bool {
        true
    }

    /// Whether a descriptor for virtual memory can be imported.
    fn imports_descriptors(&self) -> bool {
        true
    }

    /// `None` unless the GPU's virtual memory can be exported by descriptor, and can be registered
    /// with a NIC if its plain memory can.
    fn virtual_support(&self, device: &Device) -> Option<VirtualSupport>;

    fn supports_dmabuf(&self, device: c_int) -> bool;

    /// A dma-buf that covers the range, and the offset in it of the range's first byte.
    fn dmabuf(
        &self,
        address: usize,
        len: usize,
        by_pcie: bool,
    ) -> std::result::Result<(OwnedFd, u64), String>;

    /// Readies memory of the current GPU for a NIC.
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
