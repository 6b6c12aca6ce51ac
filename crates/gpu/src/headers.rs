//! The bindings' constants and layouts against the vendors' headers, which `CPATH` may name.

use std::mem::offset_of;

use ferrywire_test_support::{constants, headers::check};

use super::cuda::*;
use super::device::{CAPTURE_RELAXED, PINNED_PORTABLE, STREAM_NON_BLOCKING};
use super::driver::IpcHandle;
use super::hip::*;
use super::ipc::LAZY_ENABLE_PEER_ACCESS;

const FLAGS: &[&str] =
    &["-D__HIP_PLATFORM_AMD__", "-I/usr/local/cuda/include", "-I/opt/rocm/include"];

#[test]
#[ignore = "needs a GPU toolkit's headers"]
fn cuda_bindings_match_the_header() {
    let checks = constants!(
        CUDA_ERROR_STUB_LIBRARY CUDA_ERROR_NO_DEVICE CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL CU_MEMORYTYPE_DEVICE
        CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        "CU_STREAM_NON_BLOCKING" = STREAM_NON_BLOCKING,
        "CU_MEMHOSTALLOC_PORTABLE" = PINNED_PORTABLE,
        "CU_STREAM_CAPTURE_MODE_RELAXED" = CAPTURE_RELAXED,
        "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS" = LAZY_ENABLE_PEER_ACCESS,
        "sizeof(CUipcMemHandle)" = size_of::<IpcHandle>(),
        "sizeof(CUdeviceptr)" = size_of::<usize>(),
    );
    check("the CUDA toolkit", &["cuda.h"], FLAGS, &checks);
}

#[test]
#[ignore = "needs a GPU toolkit's headers"]
fn hip_bindings_match_the_headers() {
    let checks = constants!(
        HSA_SYSTEM_INFO_VERSION_MAJOR HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED;
        "hipErrorNoDevice" = HIP_ERROR_NO_DEVICE,
        "hipErrorInvalidDevice" = HIP_ERROR_INVALID_DEVICE,
        "hipMemoryTypeDevice" = HIP_MEMORY_TYPE_DEVICE,
        "hipMemcpyDefault" = HIP_MEMCPY_DEFAULT,
        "hipStreamNonBlocking" = STREAM_NON_BLOCKING,
        "hipHostMallocPortable" = PINNED_PORTABLE,
        "hipStreamCaptureModeRelaxed" = CAPTURE_RELAXED,
        "hipIpcMemLazyEnablePeerAccess" = LAZY_ENABLE_PEER_ACCESS,
        "sizeof(hipIpcMemHandle_t)" = size_of::<IpcHandle>(),
        "sizeof(hipPointerAttribute_t)" = size_of::<PointerAttributes>(),
        "offsetof(hipPointerAttribute_t, type)" = offset_of!(PointerAttributes, kind),
        "offsetof(hipPointerAttribute_t, device)" = offset_of!(PointerAttributes, device),
    );
    check("ROCm", &["hip/hip_runtime_api.h", "hsa/hsa.h"], FLAGS, &checks);
}
