// The platform of a plain C++ compiler. A program that runs kernels on the CPU is built with
// FERRYWIRE_CPU_KERNELS, and defines the functions that are only declared here. Host code needs none.
#pragma once

#define FERRYWIRE_DEVICE inline
#define FERRYWIRE_OUT_OF_LINE inline
#define FERRYWIRE_HOST_DEVICE inline
#define FERRYWIRE_SHARED static thread_local
#define FERRYWIRE_VARIABLE inline
#define FERRYWIRE_CONSTANT constexpr

#ifdef FERRYWIRE_CPU_KERNELS
#define FERRYWIRE_EITHER(in_kernel, on_host) (::ferrywire::device::is_in_kernel() ? (in_kernel) : (on_host))
#else
#define FERRYWIRE_EITHER(device, host) (host)
#endif

namespace ferrywire::device {

// Returns when every thread has ended. Each workgroup needs a CPU thread, for its shared variables.
void launch(u32 workgroups, u32 threads, void (*kernel)(void *), void *argument);
bool is_in_kernel();
u32 thread_index();
u32 workgroup_size();
u32 wave_size();
Lanes active_lanes();
Lanes ballot(Lanes lanes, bool condition);
u64 broadcast_word(Lanes lanes, u64 value, u32 from);
void wave_barrier(Lanes lanes);
void workgroup_barrier();
void pause();

template <class Kernel> void launch(u32 workgroups, u32 threads, Kernel kernel) {
    launch(workgroups, threads, [](void *it) { (*static_cast<Kernel *>(it))(); }, &kernel);
}

inline u32 lane() { return thread_index() % wave_size(); }
inline u32 count_lanes(Lanes lanes) { return __builtin_popcountll(lanes); }
inline u32 first_lane(Lanes lanes) { return __builtin_ctzll(lanes); }
inline Lanes wave_lanes() { return active_lanes(); }

template <class T> T broadcast(Lanes lanes, T value, u32 from) {
    return T(broadcast_word(lanes, u64(value), from));
}

template <Order order, Scope> void fence() { __atomic_thread_fence(order); }
template <Order order, Scope, class T> T load(const T *word) { return __atomic_load_n(word, order); }

template <Order order, Scope, class T> void store(T *word, Operand<T> value) {
    __atomic_store_n(word, value, order);
}

template <Order order, Scope, class T> T compare_swap(T *word, Operand<T> expected, Operand<T> value) {
    __atomic_compare_exchange_n(word, &expected, value, false, order, WITHOUT_RELEASE<order>);
    return expected;
}

#define FERRYWIRE_UPDATE(name, builtin) \
    template <Order order, Scope, class T> T name(T *word, Operand<T> value) { \
        return builtin(word, value, order); \
    }
FERRYWIRE_UPDATE(exchange, __atomic_exchange_n)
FERRYWIRE_UPDATE(fetch_add, __atomic_fetch_add)
FERRYWIRE_UPDATE(fetch_and, __atomic_fetch_and)
FERRYWIRE_UPDATE(fetch_or, __atomic_fetch_or)
FERRYWIRE_UPDATE(fetch_xor, __atomic_fetch_xor)
#undef FERRYWIRE_UPDATE

}  // namespace ferrywire::device
