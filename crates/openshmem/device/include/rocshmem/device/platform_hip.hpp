// The platform of AMD's GPUs. It uses only clang's built-ins, so it needs none of ROCm's headers.
#pragma once

#define FERRYWIRE_DEVICE __attribute__((device)) inline
#define FERRYWIRE_OUT_OF_LINE __attribute__((device, noinline)) inline
#define FERRYWIRE_HOST_DEVICE __attribute__((host, device)) inline
#define FERRYWIRE_SHARED __attribute__((shared))
#define FERRYWIRE_CONSTANT constexpr

// Without relocatable device code, clang keeps a device variable to its own translation unit.
#ifdef __CLANG_RDC__
#define FERRYWIRE_VARIABLE __attribute__((constant, used)) inline
#else
#define FERRYWIRE_VARIABLE __attribute__((constant, used))
#endif

#ifdef __HIP_DEVICE_COMPILE__
#define FERRYWIRE_EITHER(device, host) (device)
#else
#define FERRYWIRE_EITHER(device, host) (host)
#endif

namespace ferrywire::device {

FERRYWIRE_DEVICE u32 thread_index() {
    u32 row = __builtin_amdgcn_workitem_id_z() * __builtin_amdgcn_workgroup_size_y() +
              __builtin_amdgcn_workitem_id_y();
    return row * __builtin_amdgcn_workgroup_size_x() + __builtin_amdgcn_workitem_id_x();
}

FERRYWIRE_DEVICE u32 workgroup_size() {
    return u32(__builtin_amdgcn_workgroup_size_x()) * __builtin_amdgcn_workgroup_size_y() *
           __builtin_amdgcn_workgroup_size_z();
}

FERRYWIRE_DEVICE u32 lane() { return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)); }
FERRYWIRE_DEVICE u32 wave_size() { return __builtin_amdgcn_wavefrontsize(); }
FERRYWIRE_DEVICE u32 count_lanes(Lanes lanes) { return __builtin_popcountll(lanes); }
FERRYWIRE_DEVICE u32 first_lane(Lanes lanes) { return __builtin_ctzll(lanes); }

// A wave runs in lock step, so the lanes that make a call together are the active ones.
FERRYWIRE_DEVICE Lanes active_lanes() { return __builtin_amdgcn_ballot_w64(true); }
FERRYWIRE_DEVICE Lanes wave_lanes() { return active_lanes(); }

FERRYWIRE_DEVICE Lanes ballot(Lanes lanes, bool condition) {
    return lanes & __builtin_amdgcn_ballot_w64(condition);
}

template <class T> FERRYWIRE_DEVICE T broadcast(Lanes, T value, u32 from) {
    u64 low = u32(__builtin_amdgcn_ds_bpermute(from * 4, u32(value)));
    if constexpr (sizeof(T) <= 4) return T(low);
    u64 high = u32(__builtin_amdgcn_ds_bpermute(from * 4, u32(u64(value) >> 32)));
    return T(high << 32 | low);
}

FERRYWIRE_DEVICE void wave_barrier(Lanes) {
    __builtin_amdgcn_fence(Release, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(Acquire, "wavefront");
}

FERRYWIRE_DEVICE void workgroup_barrier() {
    __builtin_amdgcn_fence(Release, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(Acquire, "workgroup");
}

FERRYWIRE_DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

template <Scope scope>
constexpr int HIP_SCOPE = scope == System ? __HIP_MEMORY_SCOPE_SYSTEM : __HIP_MEMORY_SCOPE_AGENT;

// The built-in takes no template argument, so every fence both acquires and releases, as CUDA's do.
template <Order, Scope scope> FERRYWIRE_DEVICE void fence() {
    if constexpr (scope == System) __builtin_amdgcn_fence(AcquireRelease, "");
    else __builtin_amdgcn_fence(AcquireRelease, "agent");
}

template <Order order, Scope scope, class T> FERRYWIRE_DEVICE T load(const T *word) {
    return __hip_atomic_load(word, order, HIP_SCOPE<scope>);
}

template <Order order, Scope scope, class T> FERRYWIRE_DEVICE void store(T *word, Operand<T> value) {
    __hip_atomic_store(word, value, order, HIP_SCOPE<scope>);
}

template <Order order, Scope scope, class T>
FERRYWIRE_DEVICE T compare_swap(T *word, Operand<T> expected, Operand<T> value) {
    __hip_atomic_compare_exchange_strong(word, &expected, value, order, WITHOUT_RELEASE<order>,
                                         HIP_SCOPE<scope>);
    return expected;
}

#define FERRYWIRE_UPDATE(name) \
    template <Order order, Scope scope, class T> FERRYWIRE_DEVICE T name(T *word, Operand<T> value) { \
        return __hip_atomic_##name(word, value, order, HIP_SCOPE<scope>); \
    }
FERRYWIRE_UPDATE(exchange)
FERRYWIRE_UPDATE(fetch_add)
FERRYWIRE_UPDATE(fetch_and)
FERRYWIRE_UPDATE(fetch_or)
FERRYWIRE_UPDATE(fetch_xor)
#undef FERRYWIRE_UPDATE

}  // namespace ferrywire::device
