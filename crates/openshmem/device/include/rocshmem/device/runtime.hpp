// What host code needs from the GPU's runtime. Where there is one, FERRYWIRE_CAN_LAUNCH is defined,
// and so are:
//
//   Stream
//   FERRYWIRE_KERNEL                                                  goes before a kernel
//   FERRYWIRE_LAUNCH(kernel, workgroups, threads, stream, arguments...)
//   FERRYWIRE_SET_VARIABLE(variable, value)                           0 if it succeeded
#pragma once

#include "platform.hpp"

#if defined(__HIP__) && __has_include(<hip/hip_runtime.h>)

#include <hip/hip_runtime.h>
#define FERRYWIRE_CAN_LAUNCH
#define FERRYWIRE_KERNEL __global__
#define FERRYWIRE_LAUNCH(kernel, workgroups, threads, stream, ...) \
    kernel<<<workgroups, threads, 0, stream>>>(__VA_ARGS__)
#define FERRYWIRE_SET_VARIABLE(variable, value) \
    int(hipMemcpyToSymbol(HIP_SYMBOL(variable), &(value), sizeof(value)))

namespace ferrywire::device {
using Stream = hipStream_t;
}

#elif defined(__NVCC__)

#define FERRYWIRE_CAN_LAUNCH
#define FERRYWIRE_KERNEL __global__
#define FERRYWIRE_LAUNCH(kernel, workgroups, threads, stream, ...) \
    kernel<<<workgroups, threads, 0, stream>>>(__VA_ARGS__)
// The copy may return before it has landed, and a kernel on a non-blocking stream would not wait.
#define FERRYWIRE_SET_VARIABLE(variable, value) \
    int(cudaMemcpyToSymbol(variable, &(value), sizeof(value)) ? cudaGetLastError() : cudaStreamSynchronize(0))

namespace ferrywire::device {
using Stream = cudaStream_t;
}

#elif defined(FERRYWIRE_CPU_KERNELS)

#define FERRYWIRE_CAN_LAUNCH
#define FERRYWIRE_KERNEL
#define FERRYWIRE_LAUNCH(kernel, workgroups, threads, stream, ...) \
    ((void)(stream), ::ferrywire::device::launch(workgroups, threads, [&] { kernel(__VA_ARGS__); }))
#define FERRYWIRE_SET_VARIABLE(variable, value) (__builtin_memcpy(&(variable), &(value), sizeof(value)), 0)

namespace ferrywire::device {
using Stream = void *;
}

#endif
