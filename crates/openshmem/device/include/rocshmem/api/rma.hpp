// Puts, gets and signals.
#pragma once

#include "../device/operations.hpp"
#include "forms.hpp"

namespace rocshmem {
namespace detail {

FERRYWIRE_HOST_DEVICE void put(rocshmem_ctx_t ctx, void *dest, const void *source, u64 bytes, int pe, bool blocks) {
    FERRYWIRE_EITHER(device::put(device::Thread(), ctx, dest, source, bytes, pe, blocks),
                     host::put(ctx, dest, source, bytes, pe, blocks));
}

FERRYWIRE_HOST_DEVICE void get(rocshmem_ctx_t ctx, void *dest, const void *source, u64 bytes, int pe, bool blocks) {
    FERRYWIRE_EITHER(device::get(device::Thread(), ctx, dest, source, bytes, pe, blocks),
                     host::get(ctx, dest, source, bytes, pe, blocks));
}

FERRYWIRE_HOST_DEVICE void put_signal(rocshmem_ctx_t ctx, void *dest, const void *source, u64 bytes,
                                      uint64_t *signal, u64 value, int op, int pe, bool blocks) {
    FERRYWIRE_EITHER(device::put_signal(device::Thread(), ctx, dest, source, bytes, signal, value, op, pe, blocks),
                     host::put_signal(ctx, dest, source, bytes, signal, value, op, pe, blocks));
}

FERRYWIRE_HOST_DEVICE void put_value(rocshmem_ctx_t ctx, void *dest, u32 width, u64 value, int pe) {
    FERRYWIRE_EITHER(device::put_value(ctx, dest, width, value, pe), host::put(ctx, dest, &value, width, pe, true));
}

FERRYWIRE_HOST_DEVICE u64 get_value(rocshmem_ctx_t ctx, const void *source, u32 width, int pe) {
    u64 value = 0;
    FERRYWIRE_EITHER(void(value = device::get_value(ctx, source, width, pe)),
                     host::get(ctx, &value, source, width, pe, true));
    return value;
}

}  // namespace detail

// A call by a thread, a wave and a workgroup.
#define FERRYWIRE_IN_EACH_SCOPE(name, parameters, operation, ...) \
    FERRYWIRE_CALL(void, name, parameters, detail::operation(ctx, __VA_ARGS__)) \
    FERRYWIRE_DEVICE_CALL(void, name##_wave, parameters, \
                          detail::device::operation(detail::device::Wave(), ctx, __VA_ARGS__)) \
    FERRYWIRE_DEVICE_CALL(void, name##_wg, parameters, \
                          detail::device::operation(detail::device::Workgroup(), ctx, __VA_ARGS__))

#define FERRYWIRE_BLOCKING_AND_NOT(name, parameters, operation, ...) \
    FERRYWIRE_IN_EACH_SCOPE(name, parameters, operation, __VA_ARGS__, true) \
    FERRYWIRE_IN_EACH_SCOPE(name##_nbi, parameters, operation, __VA_ARGS__, false)

#define FERRYWIRE_TRANSFERS(put_name, get_name, T, bytes) \
    FERRYWIRE_BLOCKING_AND_NOT(put_name, (T *dest, const T *source, size_t nelems, int pe), \
                               put, dest, source, bytes, pe) \
    FERRYWIRE_BLOCKING_AND_NOT(get_name, (T *dest, const T *source, size_t nelems, int pe), \
                               get, dest, source, bytes, pe) \
    FERRYWIRE_BLOCKING_AND_NOT(put_name##_signal, \
                               (T *dest, const T *source, size_t nelems, uint64_t *sig_addr, uint64_t signal, \
                                int sig_op, int pe), \
                               put_signal, dest, source, bytes, sig_addr, signal, sig_op, pe)

#define FERRYWIRE_RMA(name, T) \
    FERRYWIRE_TRANSFERS(name##_put, name##_get, T, detail::bytes_of<T>(nelems)) \
    FERRYWIRE_CALL(void, name##_p, (T *dest, T value, int pe), \
                   detail::put_value(ctx, dest, sizeof(T), detail::to_bits(value), pe)) \
    FERRYWIRE_CALL(T, name##_g, (const T *source, int pe), \
                   detail::from_bits<T>(detail::get_value(ctx, source, sizeof(T), pe)))

FERRYWIRE_TRANSFERS(putmem, getmem, void, nelems)
FERRYWIRE_ALL_TYPES(FERRYWIRE_RMA)

}  // namespace rocshmem
