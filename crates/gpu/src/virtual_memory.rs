//! GPU memory that is mapped by hand, which other processes import by a file descriptor.
//!
//! Unlike an IPC handle, a descriptor works between containers, and stands for no other memory.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::device::Holder;
use crate::driver::{Status, VirtualSupport};
use crate::{Error, Gpu, Result};
use ferrywire_sys::Fd;
use ferrywire_sys::library::Library;

// Both drivers give these the same values, and the structures the same layouts.
pub(super) const ALLOCATION_PINNED: c_int = 1;
pub(super) const HANDLE_DESCRIPTOR: c_int = 1;
pub(super) const LOCATION_DEVICE: c_int = 1;
pub(super) const ACCESS_READ_WRITE: c_int = 3;
pub(super) const GRANULARITY_MINIMUM: c_int = 0;

#[derive(Default)]
#[repr(C)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

impl Location {
    pub fn of(device: c_int) -> Self {
        Self { kind: LOCATION_DEVICE, id: device }
    }
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Properties {
    pub kind: c_int,
    pub handle_kinds: c_int,
    pub location: Location,
    windows_only: usize,
    compression: u8,
    pub for_rdma: u8,
    reserved: [u8; 6],
}

#[repr(C)]
pub(super) struct Access {
    pub location: Location,
    pub rights: c_uint,
}

/// A `handle` stands for physical memory.
pub struct VirtualCalls {
    granularity: unsafe extern "C" fn(*mut usize, *const Properties, c_int) -> Status,
    create: unsafe extern "C" fn(*mut usize, usize, *const Properties, u64) -> Status,
    release: unsafe extern "C" fn(usize) -> Status,
    reserve: unsafe extern "C" fn(*mut usize, usize, usize, usize, u64) -> Status,
    unreserve: unsafe extern "C" fn(usize, usize) -> Status,
    map: unsafe extern "C" fn(usize, usize, usize, usize, u64) -> Status,
    unmap: unsafe extern "C" fn(usize, usize) -> Status,
    set_access: unsafe extern "C" fn(usize, usize, *const Access, usize) -> Status,
    export: unsafe extern "C" fn(*mut c_int, usize, c_int, u64) -> Status,
    import: unsafe extern "C" fn(*mut usize, usize, c_int) -> Status,
}

impl VirtualCalls {
    /// # Safety
    /// The library is CUDA's or HIP's, and `prefix` is how its names start.
    pub unsafe fn bind(library: &Library, prefix: &str) -> Result<Self> {
        let name = |rest| format!("{prefix}Mem{rest}");
        // SAFETY: each field has the signature that both headers give its symbol.
        unsafe {
            Ok(Self {
                granularity: library.function(&name("GetAllocationGranularity"))?,
                create: library.function(&name("Create"))?,
                release: library.function(&name("Release"))?,
                reserve: library.function(&name("AddressReserve"))?,
                unreserve: library.function(&name("AddressFree"))?,
                map: library.function(&name("Map"))?,
                unmap: library.function(&name("Unmap"))?,
                set_access: library.function(&name("SetAccess"))?,
                export: library.function(&name("ExportToShareableHandle"))?,
                import: library.function(&name("ImportFromShareableHandle"))?,
            })
        }
    }
}

/// Lets `gpu`, which is entered, read and write whole mappings.
pub fn grant_access(gpu: Gpu, address: usize, len: usize) -> Result<()> {
    let rights = ACCESS_READ_WRITE as c_uint;
    let access = Access { location: Location::of(gpu.device.handle), rights };
    // SAFETY: the call reads one structure, and checks the range.
    let status = unsafe { (gpu.driver.calls.virtual_memory.set_access)(address, len, &access, 1) };
    gpu.check("getting access to virtual memory", status)
}

/// One physical allocation, mapped whole for one GPU.
pub struct VirtualMemory {
    holder: Holder,
    handle: usize,
    /// 0 until addresses are reserved.
    pub address: usize,
    pub len: usize,
    is_mapped: bool,
    /// Whether dropping it waits for the GPU's queued work. Unlike freeing, unmapping does not.
    pub outlasts_kernels: bool,
}

impl VirtualMemory {
    /// At least `len` bytes, with whatever contents they had.
    pub fn create(gpu: Gpu, len: usize, support: VirtualSupport) -> Result<Self> {
        let _entered = gpu.enter()?;
        let calls = &gpu.driver.calls.virtual_memory;
        let properties = Properties {
            kind: ALLOCATION_PINNED,
            handle_kinds: HANDLE_DESCRIPTOR,
            location: Location::of(gpu.device.handle),
            for_rdma: support.asks_for_rdma.into(),
            ..Properties::default()
        };
        let (mut unit, mut handle) = (0, 0);
        // SAFETY: the call reads the properties and writes one word.
        let status = unsafe { (calls.granularity)(&mut unit, &properties, GRANULARITY_MINIMUM) };
        gpu.check("finding the unit of virtual memory", status)?;
        let len = len.checked_next_multiple_of(unit).unwrap_or(len);
        // SAFETY: as above.
        let status = unsafe { (calls.create)(&mut handle, len, &properties, 0) };
        gpu.check(&format!("allocating {len} bytes"), status)?;
        Self::map(gpu, handle, len)
    }

    /// Maps the `len` bytes that another process has exported as `file`.
    pub fn import(gpu: Gpu, file: BorrowedFd<'_>, len: usize) -> Result<Self> {
        if !gpu.driver.dialect.imports_descriptors() {
            let name = gpu.describe();
            return Err(Error::failed(format!(
                "{name}: the driver is too old to map a descriptor"
            )));
        }
        let _entered = gpu.enter()?;
        let (import, mut handle) = (gpu.driver.calls.virtual_memory.import, 0);
        // SAFETY: the call writes one handle, and checks the descriptor.
        let status = unsafe { import(&mut handle, file.as_raw_fd() as usize, HANDLE_DESCRIPTOR) };
        gpu.check("opening the peer's descriptor", status)?;
        Self::map(gpu, handle, len)
    }

    fn map(gpu: Gpu, handle: usize, len: usize) -> Result<Self> {
        let calls = &gpu.driver.calls.virtual_memory;
        let mut memory = Self {
            holder: Holder::new(gpu),
            handle,
            address: 0,
            len,
            is_mapped: false,
            outlasts_kernels: false,
        };
        let mut address = 0;
        // SAFETY: the call writes one address.
        gpu.check("reserving addresses", unsafe { (calls.reserve)(&mut address, len, 0, 0, 0) })?;
        memory.address = address;
        // SAFETY: the addresses and the handle are this value's own.
        gpu.check("mapping virtual memory", unsafe { (calls.map)(address, len, 0, handle, 0) })?;
        memory.is_mapped = true;
        grant_access(gpu, address, len).map(|()| memory)
    }

    /// Call it once and keep the result: some HIP releases hand out the same descriptor again,
    /// even after it has been closed.
    pub fn export(&self) -> Result<Fd> {
        let gpu = self.holder.gpu;
        let _entered = gpu.enter()?;
        let (export, mut fd) = (gpu.driver.calls.virtual_memory.export, -1);
        // SAFETY: the call writes one descriptor.
        let status = unsafe { export(&mut fd, self.handle, HANDLE_DESCRIPTOR, 0) };
        gpu.check("making a descriptor for GPU memory", status)?;
        // SAFETY: the descriptor is this process's to close.
        let file = unsafe { OwnedFd::from_raw_fd(fd) };
        let keep = || {
            rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)?;
            Ok(file)
        };
        Fd::open(keep).map_err(|cause| Error::os("keeping a descriptor for GPU memory", cause))
    }
}

impl Drop for VirtualMemory {
    fn drop(&mut self) {
        let Some(_entered) = self.holder.enter_to_release() else { return };
        let calls = &self.holder.gpu.driver.calls.virtual_memory;
        // SAFETY: each step that was taken is undone once.
        unsafe {
            if self.outlasts_kernels {
                (self.holder.gpu.driver.calls.finish_device)();
            }
            if self.is_mapped {
                (calls.unmap)(self.address, self.len);
            }
            if self.address != 0 {
                (calls.unreserve)(self.address, self.len);
            }
            (calls.release)(self.handle);
        }
    }
}
