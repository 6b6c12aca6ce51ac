// As much of HIP as the tests and the example use, on fibres. All memory is the host's, grids have
// one dimension, and a launch returns when the kernel has ended.
#pragma once

#include <cstdlib>
#include <cstring>
#include <rocshmem/device/runtime.hpp>

#include "../fibres.hpp"

#define __global__
#define __device__
#define __host__
#define __shared__ static thread_local

struct FibreIndex {
    unsigned x;
};
#define threadIdx FibreIndex{ferrywire::device::thread_index()}
#define blockDim FibreIndex{ferrywire::device::workgroup_size()}
#define blockIdx FibreIndex{fibres::workgroup_index()}
#define gridDim FibreIndex{fibres::workgroups()}
#define warpSize int(ferrywire::device::wave_size())
#define __syncthreads ferrywire::device::workgroup_barrier

template <class T> T atomicAdd(T *word, T value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
template <class T> T atomicExch(T *word, T value) { return __atomic_exchange_n(word, value, __ATOMIC_RELAXED); }

#define hipLaunchKernelGGL(kernel, workgroups, threads, shared_bytes, stream, ...) \
    FERRYWIRE_LAUNCH(kernel, workgroups, threads, stream, __VA_ARGS__)

enum hipError_t { hipSuccess, hipErrorOutOfMemory };
enum hipMemcpyKind { hipMemcpyDefault };
enum hipDeviceAttribute_t { hipDeviceAttributeWarpSize };

inline const char *hipGetErrorString(hipError_t) { return "out of memory"; }
inline hipError_t hipGetLastError() { return hipSuccess; }
inline hipError_t hipDeviceSynchronize() { return hipSuccess; }
inline hipError_t hipSetDevice(int) { return hipSuccess; }

inline hipError_t hipGetDeviceCount(int *count) {
    *count = 1;
    return hipSuccess;
}

inline hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t, int) {
    *value = warpSize;
    return hipSuccess;
}

template <class T> hipError_t hipMalloc(T **memory, size_t bytes) {
    *memory = static_cast<T *>(malloc(bytes));
    return *memory ? hipSuccess : hipErrorOutOfMemory;
}

inline hipError_t hipFree(void *memory) {
    free(memory);
    return hipSuccess;
}

inline hipError_t hipMemset(void *memory, int byte, size_t bytes) {
    memset(memory, byte, bytes);
    return hipSuccess;
}

inline hipError_t hipMemcpy(void *to, const void *from, size_t bytes, hipMemcpyKind) {
    memcpy(to, from, bytes);
    return hipSuccess;
}
