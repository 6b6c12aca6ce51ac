//! The bindings' constants and layouts against the vendors' headers, which `CPATH` may name.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::cuda::*;
use super::device::{CAPTURE_RELAXED, PINNED_PORTABLE, STREAM_NON_BLOCKING};
use super::driver::IpcHandle;
use super::hip::*;
use super::ipc::LAZY_ENABLE_PEER_ACCESS;

/// Pairs each C expression with the value here, which by default has the same name.
macro_rules! values {
    ($($same:ident),*; $($c:literal = $rust:expr),* $(,)?) => {
        &[$((stringify!($same), $same as i64),)* $(($c, $rust as i64)),*]
    };
}

fn check(includes: &[&str], values: &[(&str, i64)]) {
    let includes = includes.iter().map(|header| format!("#include <{header}>\n"));
    let checks =
        values.iter().map(|(c, value)| format!("_Static_assert({c} == {value}, \"{c}\");\n"));
    let mut compiler = Command::new("cc")
        .args(["-xc", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-"])
        .args(["-I/usr/local/cuda/include", "-I/opt/rocm/include"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let source: String = includes.chain(checks).collect();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

#[test]
#[ignore = "needs a GPU toolkit's headers"]
fn cuda_bindings_match_the_header() {
    let values = values!(
        CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_MEMORYTYPE_DEVICE,
        CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        "CU_STREAM_NON_BLOCKING" = STREAM_NON_BLOCKING,
        "CU_MEMHOSTALLOC_PORTABLE" = PINNED_PORTABLE,
        "CU_STREAM_CAPTURE_MODE_RELAXED" = CAPTURE_RELAXED,
        "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS" = LAZY_ENABLE_PEER_ACCESS,
        "sizeof(CUipcMemHandle)" = size_of::<IpcHandle>(),
        "sizeof(CUdeviceptr)" = size_of::<usize>(),
    );
    check(&["cuda.h"], values);
}

#[test]
#[ignore = "needs a GPU toolkit's headers"]
fn hip_bindings_match_the_headers() {
    let values = values!(
        HSA_SYSTEM_INFO_VERSION_MAJOR, HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED;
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
    check(&["stddef.h", "hip/hip_runtime_api.h", "hsa/hsa.h"], values);
}
