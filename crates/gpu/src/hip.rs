//! AMD's HIP runtime, `libamdhip64.so`, and the HSA runtime below it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use super::device::Device;
use ferrywire_sys::library::Library;
use ferrywire_sys::sync::lock;

use super::driver::{
    Calls, Dialect, Driver, MappingId, Status, Stream, Vendor, VirtualSupport, succeeded,
};
use super::virtual_memory::{Location, VirtualCalls};
use crate::{Error, Move, Result, RouteKind};

pub(super) const HIP_ERROR_NO_DEVICE: Status = 100;
pub(super) const HIP_ERROR_INVALID_DEVICE: Status = 101;
pub(super) const HIP_MEMORY_TYPE_DEVICE: c_int = 2;
pub(super) const HIP_MEMCPY_DEFAULT: c_int = 4;
pub(super) const HIP_POINTER_ATTRIBUTE_BUFFER_ID: c_int = 7;
pub(super) const HIP_P2P_NATIVE_ATOMIC_SUPPORTED: c_int = 2;
pub(super) const HIP_MALLOC_UNCACHED: c_uint = 3;
pub(super) const HSA_SYSTEM_INFO_VERSION_MAJOR: c_int = 0;
pub(super) const HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED: c_int = 0x204;

/// HIP 6 renumbered the memory types, so an older one would pass GPU memory off as the host's.
const OLDEST_VERSION: c_int = 60_000_000;
/// Before HIP 7.1, an import takes a pointer to the descriptor, and crashes on the descriptor.
const DESCRIPTORS_FROM_VERSION: c_int = 70_100_000;

/// The runtime reads the bundle's headers in place.
#[repr(C, align(64))]
struct Aligned<T: ?Sized>(T);

static KERNEL: &Aligned<[u8]> = &Aligned(*include_bytes!("../kernel/copy.hipfb"));

#[derive(Default)]
#[repr(C)]
pub(super) struct PointerAttributes {
    pub kind: c_int,
    pub device: c_int,
    device_address: usize,
    host_address: usize,
    is_managed: c_int,
    flags: c_uint,
}

struct Hip {
    init: unsafe extern "C" fn(c_uint) -> Status,
    version: unsafe extern "C" fn(*mut c_int) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    take_error: unsafe extern "C" fn() -> Status,
    current_device: unsafe extern "C" fn(*mut c_int) -> Status,
    set_device: unsafe extern "C" fn(c_int) -> Status,
    stream_device: unsafe extern "C" fn(Stream, *mut c_int) -> Status,
    enable_peer_access: unsafe extern "C" fn(c_int, c_uint) -> Status,
    allocate_with_flags: unsafe extern "C" fn(*mut usize, usize, c_uint) -> Status,
    access: unsafe extern "C" fn(*mut u64, *const Location, usize) -> Status,
    attribute: unsafe extern "C" fn(*mut c_void, c_int, usize) -> Status,
    attributes: unsafe extern "C" fn(*mut PointerAttributes, usize) -> Status,
    copy: unsafe extern "C" fn(usize, usize, usize, c_int, Stream) -> Status,
    hsa: OnceLock<Hsa>,
}

struct Hsa {
    system_info: unsafe extern "C" fn(c_int, *mut c_void) -> Status,
    export_dmabuf: Option<unsafe extern "C" fn(usize, usize, *mut c_int, *mut u64) -> Status>,
}

impl Hsa {
    fn bind(library: &Library) -> Option<Self> {
        // SAFETY: each field has the signature that the HSA headers give its symbol.
        unsafe {
            Some(Self {
                system_info: library.function("hsa_system_get_info").ok()?,
                export_dmabuf: library.function("hsa_amd_portable_export_dmabuf").ok(),
            })
        }
    }
}

impl Hip {
    fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: the call writes one integer.
        unsafe { (self.version)(&mut version) };
        version
    }

    /// Whether a question that may well fail has been answered.
    fn answered(&self, status: Status) -> bool {
        if status != 0 {
            self.forget_error();
        }
        status == 0
    }

    /// Makes a GPU the current one, and returns the one that was.
    fn select(&self, device: c_int) -> std::result::Result<c_int, Status> {
        let mut before = device;
        // SAFETY: the first call writes one integer.
        unsafe {
            (self.current_device)(&mut before);
            succeeded((self.set_device)(device)).map(|()| before)
        }
    }

    /// A HIP that is not linked with HSA loads it when it starts.
    fn hsa(&self) -> Option<&Hsa> {
        self.hsa.get().or_else(|| {
            let hsa = Hsa::bind(&super::library::find_loaded("libhsa-runtime64")?)?;
            Some(self.hsa.get_or_init(|| hsa))
        })
    }
}

pub fn bind(library: &Library) -> Result<Driver> {
    // SAFETY: each field has the signature that the HIP header gives its symbol.
    unsafe {
        let calls = Calls {
            count: library.function("hipGetDeviceCount")?,
            device: library.function("hipDeviceGet")?,
            name: library.function("hipDeviceGetName")?,
            pci_address: library.function("hipDeviceGetPCIBusId")?,
            allocate: library.function("hipMalloc")?,
            free: library.function("hipFree")?,
            allocate_pinned: library.function("hipHostMalloc")?,
            pin: library.function("hipHostRegister")?,
            unpin: library.function("hipHostUnregister")?,
            address_of_pinned: library.function("hipHostGetDevicePointer")?,
            allocation_of: library.function("hipMemGetAddressRange")?,
            fill: library.function("hipMemsetD8Async")?,
            can_reach: library.function("hipDeviceCanAccessPeer")?,
            link_attribute: library.function("hipDeviceGetP2PAttribute")?,
            create_stream: library.function("hipStreamCreateWithPriority")?,
            query_stream: library.function("hipStreamQuery")?,
            is_capturing: library.function("hipStreamIsCapturing")?,
            finish_stream: library.function("hipStreamSynchronize")?,
            finish_device: library.function("hipDeviceSynchronize")?,
            swap_capture_mode: library.function("hipThreadExchangeStreamCaptureMode")?,
            create_event: library.function("hipEventCreateWithFlags")?,
            record_event: library.function("hipEventRecord")?,
            finish_event: library.function("hipEventSynchronize")?,
            destroy_event: library.function("hipEventDestroy")?,
            load_module: library.function("hipModuleLoadData")?,
            find_kernel: library.function("hipModuleGetFunction")?,
            find_variable: library.function("hipModuleGetGlobal")?,
            launch: library.function("hipModuleLaunchKernel")?,
            export: library.function("hipIpcGetMemHandle")?,
            import: library.function("hipIpcOpenMemHandle")?,
            close_import: library.function("hipIpcCloseMemHandle")?,
            virtual_memory: VirtualCalls::bind(library, "hip")?,
        };
        let hip = Hip {
            init: library.function("hipInit")?,
            version: library.function("hipRuntimeGetVersion")?,
            error_string: library.function("hipGetErrorString")?,
            take_error: library.function("hipGetLastError")?,
            current_device: library.function("hipGetDevice")?,
            set_device: library.function("hipSetDevice")?,
            stream_device: library.function("hipStreamGetDevice")?,
            enable_peer_access: library.function("hipDeviceEnablePeerAccess")?,
            allocate_with_flags: library.function("hipExtMallocWithFlags")?,
            access: library.function("hipMemGetAccess")?,
            attribute: library.function("hipPointerGetAttribute")?,
            attributes: library.function("hipPointerGetAttributes")?,
            copy: library.function("hipMemcpyAsync")?,
            // A look-up in HIP goes on to the copy of HSA that it is linked with.
            hsa: Hsa::bind(library).map(OnceLock::from).unwrap_or_default(),
        };
        Ok(Driver::new(Vendor::Amd, calls, hip))
    }
}

impl Dialect for Hip {
    fn explain(&self, status: Status) -> String {
        self.forget_error();
        // SAFETY: the words are a static C string.
        let words = unsafe { CStr::from_ptr((self.error_string)(status)) };
        format!("{} (error {status})", words.to_string_lossy())
    }

    /// Left in place, the error would surface in the application's next check.
    fn forget_error(&self) {
        // SAFETY: it takes nothing.
        unsafe { (self.take_error)() };
    }

    fn initialise(&self) -> Status {
        // SAFETY: it takes only flags.
        unsafe { (self.init)(0) }
    }

    fn means_no_gpu(&self, status: Status) -> bool {
        matches!(status, HIP_ERROR_NO_DEVICE | HIP_ERROR_INVALID_DEVICE)
    }

    /// Any HIP call would initialise HIP, so this asks HSA, which refuses until then.
    fn is_running(&self) -> bool {
        let mut major = 0u16;
        // SAFETY: the attribute is a 16-bit integer.
        self.hsa().is_none_or(|hsa| unsafe {
            (hsa.system_info)(HSA_SYSTEM_INFO_VERSION_MAJOR, (&raw mut major).cast()) == 0
        })
    }

    fn owner(&self, address: usize) -> Result<Option<usize>> {
        let mut found = PointerAttributes::default();
        // Some releases answer for plain host memory with an error.
        // SAFETY: the call writes a `hipPointerAttribute_t`.
        if !self.answered(unsafe { (self.attributes)(&mut found, address) }) {
            return Ok(None);
        }
        if self.version() < OLDEST_VERSION {
            return Err(Error::failed("HIP: memory from this runtime needs ROCm 6 or later"));
        }
        Ok((found.kind == HIP_MEMORY_TYPE_DEVICE).then_some(found.device as usize))
    }

    /// HIP does not tell, so this goes by the memory that ferrywire has seen.
    fn is_in_use(&self, device: &Device) -> bool {
        device.holds_our_memory.load(Ordering::Relaxed)
    }

    fn is_chosen(&self, device: &Device) -> bool {
        self.current() == Some(device.handle)
    }

    fn current(&self) -> Option<c_int> {
        let mut device = 0;
        // SAFETY: the call writes one integer.
        self.answered(unsafe { (self.current_device)(&mut device) }).then_some(device)
    }

    fn enter(&self, device: &Device) -> std::result::Result<c_int, Status> {
        self.select(device.handle)
    }

    fn enter_stream(&self, stream: Stream) -> std::result::Result<c_int, Status> {
        let mut device = 0;
        // SAFETY: the call writes one integer, and checks the handle.
        succeeded(unsafe { (self.stream_device)(stream, &mut device) })?;
        self.select(device)
    }

    fn leave(&self, before: c_int) {
        // SAFETY: it takes only an ordinal.
        unsafe { (self.set_device)(before) };
    }

    fn enable_peer_access(&self, peer: &Device) -> Status {
        // SAFETY: it takes only an ordinal and flags.
        unsafe { (self.enable_peer_access)(peer.handle, 0) }
    }

    fn native_atomics_attribute(&self) -> c_int {
        HIP_P2P_NATIVE_ATOMIC_SUPPORTED
    }

    fn allocate_uncached(&self, address: &mut usize, len: usize) -> Option<Status> {
        // SAFETY: the call writes one address.
        Some(unsafe { (self.allocate_with_flags)(address, len, HIP_MALLOC_UNCACHED) })
    }

    fn kernel_image(&self) -> &'static [u8] {
        &KERNEL.0
    }

    unsafe fn start_copy(&self, copy: &Move, stream: Stream) -> Status {
        // SAFETY: the caller's promise.
        unsafe { (self.copy)(copy.to, copy.from, copy.len, HIP_MEMCPY_DEFAULT, stream) }
    }

    /// Only virtual memory has access rights to ask about. The plainer question,
    /// `hipMemRetainAllocationHandle`, crashes HIP 6 on other memory.
    fn is_virtual(&self, address: usize, device: c_int) -> bool {
        // SAFETY: the call reads one location and writes one integer.
        self.answered(unsafe { (self.access)(&mut 0, &Location::of(device), address) })
    }

    fn mapping_id(&self, address: usize) -> Option<MappingId> {
        let (mut id, attribute) = (0u64, HIP_POINTER_ATTRIBUTE_BUFFER_ID);
        // SAFETY: the attribute is an integer of at most 64 bits.
        let status = unsafe { (self.attribute)((&raw mut id).cast(), attribute, address) };
        self.answered(status).then_some([id, 0])
    }

    fn imports_descriptors(&self) -> bool {
        self.version() >= DESCRIPTORS_FROM_VERSION
    }

    /// A NIC is given virtual memory by its descriptor, which is a dma-buf, so the GPU must be
    /// free to take that route.
    fn virtual_support(&self, device: &Device) -> Option<VirtualSupport> {
        let serves = self.imports_descriptors()
            && self.supports_dmabuf(device.handle)
            && *lock(&device.route) != Some(RouteKind::PeerMemory);
        serves.then_some(VirtualSupport { asks_for_rdma: false })
    }

    fn supports_dmabuf(&self, _device: c_int) -> bool {
        let Some(&Hsa { system_info: info, export_dmabuf: Some(_) }) = self.hsa() else {
            return false;
        };
        let mut yes = 0u8;
        // SAFETY: the attribute is a C `bool`.
        unsafe {
            info(HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED, (&raw mut yes).cast()) == 0 && yes != 0
        }
    }

    /// The buffer is the whole block that the allocation was cut from, so the offset is seldom 0.
    fn dmabuf(
        &self,
        address: usize,
        len: usize,
        by_pcie: bool,
    ) -> std::result::Result<(OwnedFd, u64), String> {
        if by_pcie {
            return Err("only NVIDIA's driver offers that choice".into());
        }
        let export = self.hsa().and_then(|hsa| hsa.export_dmabuf);
        let export = export.ok_or("the HSA runtime cannot export one")?;
        let mut fd = -1;
        let mut offset = 0;
        // SAFETY: the call writes an offset and a descriptor, which is then this process's to close.
        unsafe {
            match export(address, len, &mut fd, &mut offset) {
                0 => Ok((OwnedFd::from_raw_fd(fd), offset)),
                status => Err(format!("HSA status {status:#x}")),
            }
        }
    }
}
