// Atomics, and signals with no data.
#pragma once

#include "../device/operations.hpp"
#include "forms.hpp"

namespace rocshmem {
namespace detail {

using device::AtomicOp;

template <class T>
FERRYWIRE_HOST_DEVICE T atomic(rocshmem_ctx_t ctx, const T *address, AtomicOp op, T value, T compare, int pe,
                               bool fetches) {
    T *word = const_cast<T *>(address);
    return from_bits<T>(
        FERRYWIRE_EITHER(device::atomic(ctx, word, sizeof(T), op, to_bits(value), to_bits(compare), pe, fetches),
                         host::atomic(ctx, word, sizeof(T), op, to_bits(value), to_bits(compare), pe, fetches)));
}

}  // namespace detail

// An update that gives the old value, and its twin that does not wait for it.
#define FERRYWIRE_UPDATES(fetching_name, name, T, parameters, op, value) \
    FERRYWIRE_CALL(T, fetching_name, parameters, \
                   detail::atomic<T>(ctx, dest, detail::AtomicOp::op, value, 0, pe, true)) \
    FERRYWIRE_CALL(void, name, parameters, detail::atomic<T>(ctx, dest, detail::AtomicOp::op, value, 0, pe, false))

#define FERRYWIRE_EXTENDED_ATOMICS(name, T) \
    FERRYWIRE_CALL(T, name##_atomic_fetch, (T *source, int pe), \
                   detail::atomic<T>(ctx, source, detail::AtomicOp::Load, 0, 0, pe, true)) \
    FERRYWIRE_UPDATES(name##_atomic_swap, name##_atomic_set, T, (T *dest, T value, int pe), Swap, value)

#define FERRYWIRE_STANDARD_ATOMICS(name, T) \
    FERRYWIRE_CALL(T, name##_atomic_compare_swap, (T *dest, T cond, T value, int pe), \
                   detail::atomic<T>(ctx, dest, detail::AtomicOp::CompareSwap, value, cond, pe, true)) \
    FERRYWIRE_UPDATES(name##_atomic_fetch_inc, name##_atomic_inc, T, (T *dest, int pe), Add, 1) \
    FERRYWIRE_UPDATES(name##_atomic_fetch_add, name##_atomic_add, T, (T *dest, T value, int pe), Add, value)

#define FERRYWIRE_BITWISE_ATOMICS(name, T) \
    FERRYWIRE_UPDATES(name##_atomic_fetch_and, name##_atomic_and, T, (T *dest, T value, int pe), And, value) \
    FERRYWIRE_UPDATES(name##_atomic_fetch_or, name##_atomic_or, T, (T *dest, T value, int pe), Or, value) \
    FERRYWIRE_UPDATES(name##_atomic_fetch_xor, name##_atomic_xor, T, (T *dest, T value, int pe), Xor, value)

FERRYWIRE_FLOAT_TYPES(FERRYWIRE_EXTENDED_ATOMICS)
FERRYWIRE_ATOMIC_TYPES(FERRYWIRE_EXTENDED_ATOMICS)
FERRYWIRE_ATOMIC_TYPES(FERRYWIRE_STANDARD_ATOMICS)
FERRYWIRE_BITWISE_ATOMIC_TYPES(FERRYWIRE_BITWISE_ATOMICS)

FERRYWIRE_CALL(void, signal_set, (uint64_t *sig_addr, uint64_t signal, int pe),
               rocshmem_ctx_uint64_atomic_set(ctx, sig_addr, signal, pe))
FERRYWIRE_CALL(void, signal_add, (uint64_t *sig_addr, uint64_t signal, int pe),
               rocshmem_ctx_uint64_atomic_add(ctx, sig_addr, signal, pe))

}  // namespace rocshmem
