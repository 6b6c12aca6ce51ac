// HIP's names for the CUDA calls that the test kernels use, so that nvcc builds them unchanged.
#pragma once

#define hipDeviceAttributeWarpSize cudaDevAttrWarpSize
#define hipDeviceGetAttribute cudaDeviceGetAttribute
#define hipDeviceSynchronize cudaDeviceSynchronize
#define hipError_t cudaError_t
#define hipGetErrorString cudaGetErrorString
#define hipGetLastError cudaGetLastError
#define hipMalloc cudaMalloc
#define hipMemcpy cudaMemcpy
#define hipMemcpyDefault cudaMemcpyDefault
#define hipMemset cudaMemset
#define hipSuccess cudaSuccess

#define hipLaunchKernelGGL(kernel, workgroups, threads, shared_bytes, stream, ...) \
    kernel<<<workgroups, threads, shared_bytes, stream>>>(__VA_ARGS__)
