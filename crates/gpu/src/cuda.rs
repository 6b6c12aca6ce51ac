//! NVIDIA's driver API, `libcuda.so.1`, from CUDA 11.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use super::device::Device;
use ferrywire_sys::library::Library;

use super::driver::{
    Calls, Dialect, Driver, MappingId, NOT_SUPPORTED, Status, Stream, Vendor, VirtualSupport,
    succeeded,
};
use super::virtual_memory::{Location, VirtualCalls};
use crate::{Error, Move, Result};

pub(super) const CUDA_ERROR_STUB_LIBRARY: Status = 34;
pub(super) const CUDA_ERROR_NO_DEVICE: Status = 100;
pub(super) const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub(super) const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
pub(super) const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub(super) const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_int = 7;
pub(super) const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_int = 8;
pub(super) const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: c_int = 10;
pub(super) const CU_POINTER_ATTRIBUTE_MAPPED: c_int = 13;
pub(super) const CU_POINTER_ATTRIBUTE_ACCESS_FLAGS: c_int = 16;
pub(super) const CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ: c_uint = 1;
pub(super) const CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE: c_uint = 3;
pub(super) const CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: c_int = 20;
pub(super) const CU_MEMORYTYPE_DEVICE: c_int = 2;
pub(super) const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
pub(super) const CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: c_int = 103;
pub(super) const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_int = 110;
pub(super) const CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED: c_int = 113;
pub(super) const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: c_int = 116;
pub(super) const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_int = 124;
pub(super) const CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED: c_int = 3;
pub(super) const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
/// From CUDA 12.8. An older driver refuses it.
const CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE: u64 = 1;
pub(super) const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_int = 1;
pub(super) const CU_CTX_SYNC_MEMOPS: c_uint = 0x80;

/// The driver takes PTX as a C string.
static KERNEL: &str = concat!(include_str!("../kernel/copy.ptx"), "\0");

#[derive(Default)]
#[repr(C)]
pub(super) struct CopyAttributes {
    pub source_order: c_int,
    pub source_hint: Location,
    pub destination_hint: Location,
    pub flags: c_uint,
}

/// `cuMemcpyBatchAsync_v2`, from CUDA 13.
type Batch = unsafe extern "C" fn(
    to: *mut usize,
    from: *mut usize,
    lens: *mut usize,
    count: usize,
    attributes: *mut CopyAttributes,
    attribute_starts: *mut usize,
    attribute_count: usize,
    stream: Stream,
) -> Status;

/// `cuMemcpyBatchAsync`, from CUDA 12.8, which has one argument more.
type OldBatch = unsafe extern "C" fn(
    to: *mut usize,
    from: *mut usize,
    lens: *mut usize,
    count: usize,
    attributes: *mut CopyAttributes,
    attribute_starts: *mut usize,
    attribute_count: usize,
    failed_at: *mut usize,
    stream: Stream,
) -> Status;

struct Cuda {
    init: unsafe extern "C" fn(c_uint) -> Status,
    count: unsafe extern "C" fn(*mut c_int) -> Status,
    error_string: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
    device_attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> Status,
    context_state: unsafe extern "C" fn(c_int, *mut c_uint, *mut c_int) -> Status,
    retain_context: unsafe extern "C" fn(*mut usize, c_int) -> Status,
    push_context: unsafe extern "C" fn(usize) -> Status,
    pop_context: unsafe extern "C" fn(*mut usize) -> Status,
    context_device: unsafe extern "C" fn(*mut c_int) -> Status,
    context_flags: unsafe extern "C" fn(*mut c_uint) -> Status,
    /// From CUDA 12.1.
    set_context_flags: Option<unsafe extern "C" fn(c_uint) -> Status>,
    stream_context: unsafe extern "C" fn(Stream, *mut usize) -> Status,
    enable_peer_access: unsafe extern "C" fn(usize, c_uint) -> Status,
    attribute: unsafe extern "C" fn(*mut c_void, c_int, usize) -> Status,
    attributes: unsafe extern "C" fn(c_uint, *mut c_int, *mut *mut c_void, usize) -> Status,
    set_attribute: unsafe extern "C" fn(*const c_void, c_int, usize) -> Status,
    copy: unsafe extern "C" fn(usize, usize, usize, Stream) -> Status,
    batch: Option<Batch>,
    old_batch: Option<OldBatch>,
    /// From CUDA 11.7.
    range_handle: Option<unsafe extern "C" fn(*mut c_int, usize, usize, c_int, u64) -> Status>,
}

pub fn bind(library: &Library) -> Result<Driver> {
    // SAFETY: each field has the signature that `cuda.h` gives its symbol.
    unsafe {
        let calls = Calls {
            count: library.function("cuDeviceGetCount")?,
            device: library.function("cuDeviceGet")?,
            name: library.function("cuDeviceGetName")?,
            pci_address: library.function("cuDeviceGetPCIBusId")?,
            allocate: library.function("cuMemAlloc_v2")?,
            free: library.function("cuMemFree_v2")?,
            allocate_pinned: library.function("cuMemHostAlloc")?,
            pin: library.function("cuMemHostRegister_v2")?,
            unpin: library.function("cuMemHostUnregister")?,
            address_of_pinned: library.function("cuMemHostGetDevicePointer_v2")?,
            allocation_of: library.function("cuMemGetAddressRange_v2")?,
            fill: library.function("cuMemsetD8Async")?,
            can_reach: library.function("cuDeviceCanAccessPeer")?,
            link_attribute: library.function("cuDeviceGetP2PAttribute")?,
            create_stream: library.function("cuStreamCreateWithPriority")?,
            query_stream: library.function("cuStreamQuery")?,
            is_capturing: library.function("cuStreamIsCapturing")?,
            finish_stream: library.function("cuStreamSynchronize")?,
            finish_device: library.function("cuCtxSynchronize")?,
            swap_capture_mode: library.function("cuThreadExchangeStreamCaptureMode")?,
            create_event: library.function("cuEventCreate")?,
            record_event: library.function("cuEventRecord")?,
            finish_event: library.function("cuEventSynchronize")?,
            destroy_event: library.function("cuEventDestroy_v2")?,
            load_module: library.function("cuModuleLoadData")?,
            find_kernel: library.function("cuModuleGetFunction")?,
            find_variable: library.function("cuModuleGetGlobal_v2")?,
            launch: library.function("cuLaunchKernel")?,
            export: library.function("cuIpcGetMemHandle")?,
            import: library.function("cuIpcOpenMemHandle_v2")?,
            close_import: library.function("cuIpcCloseMemHandle")?,
            virtual_memory: VirtualCalls::bind(library, "cu")?,
        };
        let cuda = Cuda {
            init: library.function("cuInit")?,
            count: calls.count,
            error_string: library.function("cuGetErrorString")?,
            device_attribute: library.function("cuDeviceGetAttribute")?,
            context_state: library.function("cuDevicePrimaryCtxGetState")?,
            retain_context: library.function("cuDevicePrimaryCtxRetain")?,
            push_context: library.function("cuCtxPushCurrent_v2")?,
            pop_context: library.function("cuCtxPopCurrent_v2")?,
            context_device: library.function("cuCtxGetDevice")?,
            context_flags: library.function("cuCtxGetFlags")?,
            set_context_flags: library.function("cuCtxSetFlags").ok(),
            stream_context: library.function("cuStreamGetCtx")?,
            enable_peer_access: library.function("cuCtxEnablePeerAccess")?,
            attribute: library.function("cuPointerGetAttribute")?,
            attributes: library.function("cuPointerGetAttributes")?,
            set_attribute: library.function("cuPointerSetAttribute")?,
            copy: library.function("cuMemcpyAsync")?,
            batch: library.function("cuMemcpyBatchAsync_v2").ok(),
            old_batch: library.function("cuMemcpyBatchAsync").ok(),
            range_handle: library.function("cuMemGetHandleForAddressRange").ok(),
        };
        Ok(Driver::new(Vendor::Nvidia, calls, cuda))
    }
}

impl Cuda {
    /// The context that the runtime API, and so PyTorch, uses.
    fn primary_context(&self, device: &Device) -> std::result::Result<usize, Status> {
        if let Some(&context) = device.context.get() {
            return Ok(context);
        }
        let mut context = 0;
        // SAFETY: the call writes one handle.
        succeeded(unsafe { (self.retain_context)(&mut context, device.handle) })?;
        Ok(*device.context.get_or_init(|| context))
    }

    fn has(&self, device: c_int, attribute: c_int) -> bool {
        let mut yes = 0;
        // SAFETY: the call writes one integer.
        unsafe { (self.device_attribute)(&mut yes, attribute, device) == 0 && yes != 0 }
    }

    /// Attributes of an address, which are 0 if it is not the driver's.
    fn ask<const N: usize>(
        &self,
        mut attributes: [c_int; N],
        address: usize,
    ) -> std::result::Result<[u64; N], Status> {
        let mut values = [0u64; N];
        let mut answers = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let (asked, into) = (attributes.as_mut_ptr(), answers.as_mut_ptr());
        // SAFETY: no attribute is wider than 64 bits. Any address may be asked about.
        succeeded(unsafe { (self.attributes)(N as c_uint, asked, into, address) })?;
        Ok(values)
    }
}

impl Dialect for Cuda {
    fn explain(&self, status: Status) -> String {
        let mut words = std::ptr::null();
        // SAFETY: the call writes one pointer: null, or to a static C string.
        unsafe {
            (self.error_string)(status, &mut words);
            let words = if words.is_null() { c"unknown" } else { CStr::from_ptr(words) };
            format!("{} (error {status})", words.to_string_lossy())
        }
    }

    fn initialise(&self) -> Status {
        // SAFETY: it takes only flags.
        unsafe { (self.init)(0) }
    }

    fn means_no_gpu(&self, status: Status) -> bool {
        matches!(status, CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY)
    }

    fn is_running(&self) -> bool {
        // SAFETY: the call writes one integer, or fails if the driver is not initialised.
        unsafe { (self.count)(&mut 0) == 0 }
    }

    fn owner(&self, address: usize) -> Result<Option<usize>> {
        let asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        match self.ask(asked, address) {
            Ok([kind, ordinal]) => {
                Ok((kind == CU_MEMORYTYPE_DEVICE as u64).then_some(ordinal as usize))
            }
            Err(status) => Err(Error::failed(format!(
                "CUDA: asking whose memory {address:#x} is: {}",
                self.explain(status)
            ))),
        }
    }

    fn is_in_use(&self, device: &Device) -> bool {
        let mut active = 0;
        // SAFETY: the call writes two integers.
        unsafe { (self.context_state)(device.handle, &mut 0, &mut active) == 0 && active != 0 }
    }

    fn current(&self) -> Option<c_int> {
        let mut device = 0;
        // SAFETY: the call writes one integer, or fails if the thread has no context.
        (unsafe { (self.context_device)(&mut device) } == 0).then_some(device)
    }

    fn enter(&self, device: &Device) -> std::result::Result<c_int, Status> {
        let context = self.primary_context(device)?;
        // SAFETY: the context is retained for the life of the process.
        succeeded(unsafe { (self.push_context)(context) }).map(|()| 0)
    }

    fn enter_stream(&self, stream: Stream) -> std::result::Result<c_int, Status> {
        let mut context = 0;
        // SAFETY: the first call writes one handle, which lives as long as the stream.
        unsafe {
            succeeded((self.stream_context)(stream, &mut context))?;
            succeeded((self.push_context)(context)).map(|()| 0)
        }
    }

    fn leave(&self, _before: c_int) {
        // SAFETY: the call writes one handle.
        unsafe { (self.pop_context)(&mut 0) };
    }

    fn enable_peer_access(&self, peer: &Device) -> Status {
        match self.primary_context(peer) {
            // SAFETY: the context is retained for the life of the process.
            Ok(context) => unsafe { (self.enable_peer_access)(context, 0) },
            Err(status) => status,
        }
    }

    fn native_atomics_attribute(&self) -> c_int {
        CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    }

    fn kernel_image(&self) -> &'static [u8] {
        KERNEL.as_bytes()
    }

    unsafe fn start_copy(&self, copy: &Move, stream: Stream) -> Status {
        // SAFETY: the caller's promise.
        unsafe { (self.copy)(copy.to, copy.from, copy.len, stream) }
    }

    fn has_batch_call(&self) -> bool {
        self.batch.is_some() || self.old_batch.is_some()
    }

    unsafe fn start_batch(&self, copies: &mut dyn Iterator<Item = Move>, stream: Stream) -> Status {
        let (mut to, mut from, mut lens): (Vec<_>, Vec<_>, Vec<_>) =
            copies.map(|copy| (copy.to, copy.from, copy.len)).collect();
        let count = lens.len();
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        let source_order = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        let all = &mut CopyAttributes { source_order, ..CopyAttributes::default() };
        // SAFETY: the caller's promise. The driver reads the arrays before it returns.
        unsafe {
            match (self.batch, self.old_batch) {
                (Some(batch), _) => batch(to, from, lens, count, all, &mut 0, 1, stream),
                (_, Some(batch)) => batch(to, from, lens, count, all, &mut 0, 1, &mut 0, stream),
                (None, None) => NOT_SUPPORTED,
            }
        }
    }

    /// Memory from a stream-ordered pool counts too, as the pool maps and unmaps it.
    fn is_virtual(&self, address: usize, _device: c_int) -> bool {
        let asked =
            [CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_IS_MANAGED];
        self.ask(asked, address) == Ok([0, 0])
    }

    fn mapping_id(&self, address: usize) -> Option<MappingId> {
        let asked = [CU_POINTER_ATTRIBUTE_MAPPED, CU_POINTER_ATTRIBUTE_BUFFER_ID];
        let [is_mapped, buffer] = self.ask(asked, address).ok()?;
        // This one names the physical memory. It stays 0 on a driver that is too old for it.
        let (mut block, attribute) = (0u64, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID);
        // SAFETY: the attribute is a 64-bit integer.
        unsafe { (self.attribute)((&raw mut block).cast(), attribute, address) };
        (is_mapped != 0).then_some([buffer, block])
    }

    fn pins_read_only(&self, device: c_int) -> bool {
        self.has(device, CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)
    }

    fn allows_access(&self, address: usize, is_written: bool) -> bool {
        let (mut rights, attribute) = (0u64, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS);
        // SAFETY: the attribute is an integer of at most 64 bits.
        let status = unsafe { (self.attribute)((&raw mut rights).cast(), attribute, address) };
        match rights as c_uint {
            CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE => status == 0,
            CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ => status == 0 && !is_written,
            _ => false,
        }
    }

    fn virtual_support(&self, device: &Device) -> Option<VirtualSupport> {
        let has = |attribute| self.has(device.handle, attribute);
        let asks_for_rdma = has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let serves = has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
            && has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
            && (asks_for_rdma || !has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED));
        serves.then_some(VirtualSupport { asks_for_rdma })
    }

    fn supports_dmabuf(&self, device: c_int) -> bool {
        self.has(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) && self.range_handle.is_some()
    }

    fn dmabuf(
        &self,
        address: usize,
        len: usize,
        by_pcie: bool,
    ) -> std::result::Result<(OwnedFd, u64), String> {
        let export = self.range_handle.ok_or("the driver is older than CUDA 11.7")?;
        // The driver exports only whole host pages.
        let page = rustix::param::page_size();
        let offset = address % page;
        let start = address - offset;
        let len = (offset + len).next_multiple_of(page);
        let flags = if by_pcie { CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE } else { 0 };
        let mut fd = -1;
        // SAFETY: the call writes one descriptor, which is then this process's to close.
        unsafe {
            match export(&mut fd, start, len, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, flags) {
                0 => Ok((OwnedFd::from_raw_fd(fd), offset as u64)),
                status => Err(self.explain(status)),
            }
        }
    }

    /// Without this, `cuMemcpy` may return before its data is where a NIC would read it.
    fn expose(&self, address: usize) {
        let (on, attribute): (c_uint, _) = (1, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        let mut flags = 0;
        // SAFETY: the attribute and the flags are integers.
        unsafe {
            // Virtual memory refuses the attribute, so the whole context gets it.
            if (self.set_attribute)((&raw const on).cast(), attribute, address) != 0
                && let Some(set_flags) = self.set_context_flags
                && (self.context_flags)(&mut flags) == 0
                && flags & CU_CTX_SYNC_MEMOPS == 0
            {
                set_flags(flags | CU_CTX_SYNC_MEMOPS);
            }
        }
    }
}
