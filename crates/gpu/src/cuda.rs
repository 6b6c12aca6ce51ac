//! NVIDIA's driver API, `libcuda.so.1`, from CUDA 11.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use super::device::Device;
use ferrywire_sys::library::Library;

use super::driver::{Calls, Dialect, Driver, Status, Stream, Vendor};
use crate::{Error, Move, Result};

pub(super) const CUDA_ERROR_STUB_LIBRARY: Status = 34;
pub(super) const CUDA_ERROR_NO_DEVICE: Status = 100;
pub(super) const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub(super) const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
pub(super) const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub(super) const CU_MEMORYTYPE_DEVICE: c_int = 2;
pub(super) const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_int = 124;
pub(super) const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
/// From CUDA 12.8. An older driver refuses it.
const CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE: u64 = 1;

struct Cuda {
    init: unsafe extern "C" fn(c_uint) -> Status,
    count: unsafe extern "C" fn(*mut c_int) -> Status,
    error_string: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
    device_attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> Status,
    context_state: unsafe extern "C" fn(c_int, *mut c_uint, *mut c_int) -> Status,
    retain_context: unsafe extern "C" fn(*mut usize, c_int) -> Status,
    push_context: unsafe extern "C" fn(usize) -> Status,
    pop_context: unsafe extern "C" fn(*mut usize) -> Status,
    attributes: unsafe extern "C" fn(c_uint, *mut c_int, *mut *mut c_void, usize) -> Status,
    set_attribute: unsafe extern "C" fn(*const c_void, c_int, usize) -> Status,
    copy: unsafe extern "C" fn(usize, usize, usize, Stream) -> Status,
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
            allocation_of: library.function("cuMemGetAddressRange_v2")?,
            create_stream: library.function("cuStreamCreate")?,
            finish_stream: library.function("cuStreamSynchronize")?,
            swap_capture_mode: library.function("cuThreadExchangeStreamCaptureMode")?,
            export: library.function("cuIpcGetMemHandle")?,
            import: library.function("cuIpcOpenMemHandle_v2")?,
            close_import: library.function("cuIpcCloseMemHandle")?,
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
            attributes: library.function("cuPointerGetAttributes")?,
            set_attribute: library.function("cuPointerSetAttribute")?,
            copy: library.function("cuMemcpyAsync")?,
            range_handle: library.function("cuMemGetHandleForAddressRange").ok(),
        };
        Ok(Driver::new(Vendor::Nvidia, calls, cuda))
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
        let mut asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let (mut kind, mut ordinal): (c_int, c_int) = (0, 0);
        let mut answers = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: both attributes are integers. Any address may be asked about.
        match unsafe { (self.attributes)(2, asked.as_mut_ptr(), answers.as_mut_ptr(), address) } {
            0 => Ok((kind == CU_MEMORYTYPE_DEVICE).then_some(ordinal as usize)),
            status => Err(Error::failed(format!(
                "CUDA: asking whose memory {address:#x} is: {}",
                self.explain(status)
            ))),
        }
    }

    fn has_context(&self, device: c_int) -> bool {
        let mut active = 0;
        // SAFETY: the call writes two integers.
        unsafe { (self.context_state)(device, &mut 0, &mut active) == 0 && active != 0 }
    }

    fn enter(&self, device: &Device) -> std::result::Result<c_int, Status> {
        let succeeded = |status| if status == 0 { Ok(0) } else { Err(status) };
        // The primary context is the one that the runtime API, and so PyTorch, uses.
        if device.context.get().is_none() {
            let mut context = 0;
            // SAFETY: the call writes one handle.
            succeeded(unsafe { (self.retain_context)(&mut context, device.handle) })?;
            device.context.get_or_init(|| context);
        }
        // SAFETY: the context is retained for the life of the process.
        succeeded(unsafe { (self.push_context)(*device.context.wait()) })
    }

    fn leave(&self, _before: c_int) {
        // SAFETY: the call writes one handle.
        unsafe { (self.pop_context)(&mut 0) };
    }

    unsafe fn start_copy(&self, copy: &Move, stream: Stream) -> Status {
        // SAFETY: the caller's promise.
        unsafe { (self.copy)(copy.to, copy.from, copy.len, stream) }
    }

    fn supports_dmabuf(&self, device: c_int) -> bool {
        let (mut yes, attribute) = (0, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
        // SAFETY: the call writes one integer.
        let status = unsafe { (self.device_attribute)(&mut yes, attribute, device) };
        status == 0 && yes != 0 && self.range_handle.is_some()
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

    /// Without this, `cuMemcpy` may return before its data is where a NIC would read it. Memory
    /// from `cuMemCreate` refuses the attribute, and can be registered all the same.
    fn expose(&self, address: usize) {
        let (on, attribute): (c_uint, _) = (1, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // SAFETY: the attribute is an integer.
        unsafe { (self.set_attribute)((&raw const on).cast(), attribute, address) };
    }
}
