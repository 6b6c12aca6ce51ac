//! The bindings' constants and layouts against the vendors' headers, which `CPATH` may name.

use std::mem::offset_of;

use ferrywire_test_support::{constants, fields, headers::check};

use super::application::REGISTER_IO_MEMORY;
use super::copy::queue::STREAM_NON_BLOCKING;
use super::cuda::*;
use super::device::CAPTURE_RELAXED;
use super::driver::*;
use super::event::{EVENT_SLEEPING_AND_UNTIMED, STREAM_LEGACY, STREAM_PER_THREAD};
use super::hip::*;
use super::host::pin::{REGISTER_PORTABLE_AND_MAPPED, REGISTER_READ_ONLY};
use super::ipc::LAZY_ENABLE_PEER_ACCESS;
use super::pinned::PINNED_PORTABLE_AND_MAPPED;
use super::virtual_memory::*;

const FLAGS: &[&str] =
    &["-D__HIP_PLATFORM_AMD__", "-I/usr/local/cuda/include", "-I/opt/rocm/include"];

#[test]
#[ignore = "needs a GPU toolkit's headers"]
fn cuda_bindings_match_the_header() {
    let checks = constants!(
        CUDA_ERROR_STUB_LIBRARY CUDA_ERROR_NO_DEVICE CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL CU_MEMORYTYPE_DEVICE
        CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        CU_POINTER_ATTRIBUTE_BUFFER_ID CU_POINTER_ATTRIBUTE_IS_MANAGED CU_POINTER_ATTRIBUTE_MAPPED
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID
        CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED
        CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED CU_POINTER_ATTRIBUTE_ACCESS_FLAGS
        CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
        CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        CU_MEMCPY_SRC_ACCESS_ORDER_STREAM CU_CTX_SYNC_MEMOPS;
        "CU_MEMHOSTREGISTER_IOMEMORY" = REGISTER_IO_MEMORY,
        "CUDA_ERROR_NOT_FOUND" = NOT_FOUND,
        "CU_STREAM_NON_BLOCKING" = STREAM_NON_BLOCKING,
        "CUDA_ERROR_INVALID_VALUE" = INVALID_VALUE,
        "CUDA_ERROR_NOT_READY" = NOT_READY,
        "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED" = PEER_ACCESS_ALREADY_ENABLED,
        "CUDA_ERROR_NOT_SUPPORTED" = NOT_SUPPORTED,
        "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT" = CAPTURE_IMPLICIT,
        "CU_STREAM_LEGACY" = STREAM_LEGACY,
        "CU_STREAM_PER_THREAD" = STREAM_PER_THREAD,
        "CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING" = EVENT_SLEEPING_AND_UNTIMED,
        "CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP" = PINNED_PORTABLE_AND_MAPPED,
        "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP" = REGISTER_PORTABLE_AND_MAPPED,
        "CU_MEMHOSTREGISTER_READ_ONLY" = REGISTER_READ_ONLY,
        "CU_MEM_ALLOCATION_TYPE_PINNED" = ALLOCATION_PINNED,
        "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR" = HANDLE_DESCRIPTOR,
        "CU_MEM_LOCATION_TYPE_DEVICE" = LOCATION_DEVICE,
        "CU_MEM_ACCESS_FLAGS_PROT_READWRITE" = ACCESS_READ_WRITE,
        "CU_MEM_ALLOC_GRANULARITY_MINIMUM" = GRANULARITY_MINIMUM,
        "CU_STREAM_CAPTURE_STATUS_NONE" = 0,
        "CU_STREAM_CAPTURE_MODE_RELAXED" = CAPTURE_RELAXED,
        "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS" = LAZY_ENABLE_PEER_ACCESS,
        "sizeof(CUipcMemHandle)" = size_of::<IpcHandle>(),
        "sizeof(CUdeviceptr)" = size_of::<usize>(),
    );
    let layouts = fields! { "CUmem";
        Location [==] { kind = "type" id }
        Access as "AccessDesc" [==] { location rights = "flags" }
        Properties as "AllocationProp" [==] {
            kind = "type" handle_kinds = "requestedHandleTypes" location
            for_rdma = "allocFlags.gpuDirectRDMACapable"
        }
        CopyAttributes as "cpyAttributes" [==] {
            source_order = "srcAccessOrder" source_hint = "srcLocHint"
            destination_hint = "dstLocHint" flags
        }
    };
    check("the CUDA toolkit", &["cuda.h"], FLAGS, &(checks + &layouts));
}

#[test]
#[ignore = "needs a GPU toolkit's headers"]
fn hip_bindings_match_the_headers() {
    let checks = constants!(
        HSA_SYSTEM_INFO_VERSION_MAJOR HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED
        HIP_POINTER_ATTRIBUTE_BUFFER_ID;
        "hipErrorNoDevice" = HIP_ERROR_NO_DEVICE,
        "hipErrorInvalidDevice" = HIP_ERROR_INVALID_DEVICE,
        "hipMemoryTypeDevice" = HIP_MEMORY_TYPE_DEVICE,
        "hipMemcpyDefault" = HIP_MEMCPY_DEFAULT,
        "hipStreamNonBlocking" = STREAM_NON_BLOCKING,
        "hipErrorInvalidValue" = INVALID_VALUE,
        "hipDevP2PAttrNativeAtomicSupported" = HIP_P2P_NATIVE_ATOMIC_SUPPORTED,
        "hipDeviceMallocUncached" = HIP_MALLOC_UNCACHED,
        "hipErrorNotFound" = NOT_FOUND,
        "hipErrorNotReady" = NOT_READY,
        "hipErrorPeerAccessAlreadyEnabled" = PEER_ACCESS_ALREADY_ENABLED,
        "hipErrorNotSupported" = NOT_SUPPORTED,
        "hipErrorStreamCaptureImplicit" = CAPTURE_IMPLICIT,
        "hipStreamLegacy" = STREAM_LEGACY,
        "hipStreamPerThread" = STREAM_PER_THREAD,
        "hipEventBlockingSync | hipEventDisableTiming" = EVENT_SLEEPING_AND_UNTIMED,
        "hipHostMallocPortable | hipHostMallocMapped" = PINNED_PORTABLE_AND_MAPPED,
        "hipHostRegisterPortable | hipHostRegisterMapped" = REGISTER_PORTABLE_AND_MAPPED,
        "hipHostRegisterReadOnly" = REGISTER_READ_ONLY,
        "hipMemAllocationTypePinned" = ALLOCATION_PINNED,
        "hipMemHandleTypePosixFileDescriptor" = HANDLE_DESCRIPTOR,
        "hipMemLocationTypeDevice" = LOCATION_DEVICE,
        "hipMemAccessFlagsProtReadWrite" = ACCESS_READ_WRITE,
        "hipMemAllocationGranularityMinimum" = GRANULARITY_MINIMUM,
        "hipStreamCaptureStatusNone" = 0,
        "hipStreamCaptureModeRelaxed" = CAPTURE_RELAXED,
        "hipIpcMemLazyEnablePeerAccess" = LAZY_ENABLE_PEER_ACCESS,
        "sizeof(hipIpcMemHandle_t)" = size_of::<IpcHandle>(),
        "sizeof(hipPointerAttribute_t)" = size_of::<PointerAttributes>(),
        "offsetof(hipPointerAttribute_t, type)" = offset_of!(PointerAttributes, kind),
        "offsetof(hipPointerAttribute_t, device)" = offset_of!(PointerAttributes, device),
    );
    let layouts = fields! { "hipMem";
        Location [==] { kind = "type" id }
        Access as "AccessDesc" [==] { location rights = "flags" }
        Properties as "AllocationProp" [==] {
            kind = "type" handle_kinds = "requestedHandleType" location
            for_rdma = "allocFlags.gpuDirectRDMACapable"
        }
    };
    check("ROCm", &["hip/hip_runtime_api.h", "hsa/hsa.h"], FLAGS, &(checks + &layouts));
}
