// The platform of NVIDIA's GPUs, from sm_70 on.
#pragma once

#define FERRYWIRE_DEVICE __device__ inline
#define FERRYWIRE_HOST_DEVICE __host__ __device__ inline
#define FERRYWIRE_SHARED __shared__

// A relocatable function takes what registers it likes, and a kernel with launch bounds may then not
// call it.
#ifdef __CUDACC_RDC__
#define FERRYWIRE_OUT_OF_LINE __device__ __forceinline__
#else
#define FERRYWIRE_OUT_OF_LINE __device__ __noinline__ inline
#endif

// Without relocatable device code, nvcc keeps a device variable to its own translation unit.
#ifdef __CUDACC_RDC__
#define FERRYWIRE_VARIABLE inline __constant__
#else
#define FERRYWIRE_VARIABLE __constant__
#endif

#ifdef __CUDA_ARCH__
#define FERRYWIRE_CONSTANT __device__ constexpr
#define FERRYWIRE_EITHER(device, host) (device)
#else
#define FERRYWIRE_CONSTANT constexpr
#define FERRYWIRE_EITHER(device, host) (host)
#endif

namespace ferrywire::device {

FERRYWIRE_DEVICE u32 thread_index() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

FERRYWIRE_DEVICE u32 workgroup_size() { return blockDim.x * blockDim.y * blockDim.z; }
FERRYWIRE_DEVICE u32 wave_size() { return 32; }
FERRYWIRE_DEVICE u32 lane() { return thread_index() % wave_size(); }
FERRYWIRE_DEVICE u32 count_lanes(Lanes lanes) { return __popc(u32(lanes)); }
FERRYWIRE_DEVICE u32 first_lane(Lanes lanes) { return __ffs(u32(lanes)) - 1; }
FERRYWIRE_DEVICE Lanes active_lanes() { return __activemask(); }

// Lanes may arrive apart, so this is all that exist. A workgroup's last warp may be short.
FERRYWIRE_DEVICE Lanes wave_lanes() {
    u32 left = workgroup_size() - (thread_index() - lane());
    return left >= wave_size() ? ~0u : (1u << left) - 1;
}

FERRYWIRE_DEVICE Lanes ballot(Lanes lanes, bool condition) {
    return lanes & __ballot_sync(u32(lanes), condition);
}

template <class T> FERRYWIRE_DEVICE T broadcast(Lanes lanes, T value, u32 from) {
    return __shfl_sync(u32(lanes), value, from);
}

FERRYWIRE_DEVICE void wave_barrier(Lanes lanes) { __syncwarp(u32(lanes)); }
FERRYWIRE_DEVICE void workgroup_barrier() { __syncthreads(); }
FERRYWIRE_DEVICE void pause() { __nanosleep(32); }

// One instruction, with the enclosing template's order and scope between its name and the rest.
#define FERRYWIRE_SCOPED(name, ...) \
    if constexpr (scope == System) asm volatile(name ".sys" __VA_ARGS__ : "memory"); \
    else asm volatile(name ".gpu" __VA_ARGS__ : "memory");
#define FERRYWIRE_ORDERED(name, ...) \
    if constexpr (order == Relaxed) { FERRYWIRE_SCOPED(name ".relaxed", __VA_ARGS__) } \
    else if constexpr (order == Acquire) { FERRYWIRE_SCOPED(name ".acquire", __VA_ARGS__) } \
    else if constexpr (order == Release) { FERRYWIRE_SCOPED(name ".release", __VA_ARGS__) } \
    else { FERRYWIRE_SCOPED(name ".acq_rel", __VA_ARGS__) }

template <Order, Scope scope> FERRYWIRE_DEVICE void fence() { FERRYWIRE_SCOPED("fence.acq_rel", ";" : :) }

template <Order order, Scope scope, class T> FERRYWIRE_DEVICE T load(const T *word) {
    if constexpr (sizeof(T) == 8) {
        T value;
        FERRYWIRE_ORDERED("ld", ".u64 %0, [%1];" : "=l"(value) : "l"(word))
        return value;
    } else {
        u32 value;
        if constexpr (sizeof(T) == 4) { FERRYWIRE_ORDERED("ld", ".u32 %0, [%1];" : "=r"(value) : "l"(word)) }
        if constexpr (sizeof(T) == 2) { FERRYWIRE_ORDERED("ld", ".u16 %0, [%1];" : "=r"(value) : "l"(word)) }
        if constexpr (sizeof(T) == 1) { FERRYWIRE_ORDERED("ld", ".u8 %0, [%1];" : "=r"(value) : "l"(word)) }
        return T(value);
    }
}

template <Order order, Scope scope, class T> FERRYWIRE_DEVICE void store(T *word, Operand<T> value) {
    if constexpr (sizeof(T) == 8) { FERRYWIRE_ORDERED("st", ".u64 [%0], %1;" : : "l"(word), "l"(value)) }
    if constexpr (sizeof(T) == 4) { FERRYWIRE_ORDERED("st", ".u32 [%0], %1;" : : "l"(word), "r"(value)) }
    if constexpr (sizeof(T) == 2) { FERRYWIRE_ORDERED("st", ".u16 [%0], %1;" : : "l"(word), "r"(u32(value))) }
    if constexpr (sizeof(T) == 1) { FERRYWIRE_ORDERED("st", ".u8 [%0], %1;" : : "l"(word), "r"(u32(value))) }
}

template <Order order, Scope scope, class T>
FERRYWIRE_DEVICE T compare_swap(T *word, Operand<T> expected, Operand<T> value) {
    T old;
    if constexpr (sizeof(T) == 8) {
        FERRYWIRE_ORDERED("atom", ".cas.b64 %0, [%1], %2, %3;" : "=l"(old) : "l"(word), "l"(expected), "l"(value))
    } else {
        FERRYWIRE_ORDERED("atom", ".cas.b32 %0, [%1], %2, %3;" : "=r"(old) : "l"(word), "r"(expected), "r"(value))
    }
    return old;
}

#define FERRYWIRE_UPDATE(name, operation) \
    template <Order order, Scope scope, class T> FERRYWIRE_DEVICE T name(T *word, Operand<T> value) { \
        T old; \
        if constexpr (sizeof(T) == 8) { \
            FERRYWIRE_ORDERED("atom", operation "64 %0, [%1], %2;" : "=l"(old) : "l"(word), "l"(value)) \
        } else { \
            FERRYWIRE_ORDERED("atom", operation "32 %0, [%1], %2;" : "=r"(old) : "l"(word), "r"(value)) \
        } \
        return old; \
    }
FERRYWIRE_UPDATE(exchange, ".exch.b")
FERRYWIRE_UPDATE(fetch_add, ".add.u")
FERRYWIRE_UPDATE(fetch_and, ".and.b")
FERRYWIRE_UPDATE(fetch_or, ".or.b")
FERRYWIRE_UPDATE(fetch_xor, ".xor.b")
#undef FERRYWIRE_UPDATE
#undef FERRYWIRE_ORDERED
#undef FERRYWIRE_SCOPED

}  // namespace ferrywire::device
