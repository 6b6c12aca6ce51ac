// What generates the typed calls: the lists of types, and the two forms of a call. Each is an
// ordinary function, so a program may take its address.
#pragma once

#include "../device/handles.hpp"

// Each list calls X(name, type).
#define FERRYWIRE_BITWISE_ATOMIC_TYPES(X) \
    X(uint, unsigned int) X(ulong, unsigned long) X(ulonglong, unsigned long long) \
    X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)

#define FERRYWIRE_ATOMIC_TYPES(X) \
    FERRYWIRE_BITWISE_ATOMIC_TYPES(X) \
    X(int, int) X(long, long) X(longlong, long long) X(size, size_t) X(ptrdiff, ptrdiff_t)

#define FERRYWIRE_INTEGER_TYPES(X) \
    FERRYWIRE_ATOMIC_TYPES(X) \
    X(char, char) X(schar, signed char) X(uchar, unsigned char) X(short, short) X(ushort, unsigned short) \
    X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)

#define FERRYWIRE_FLOAT_TYPES(X) X(float, float) X(double, double)

#define FERRYWIRE_ALL_TYPES(X) FERRYWIRE_INTEGER_TYPES(X) FERRYWIRE_FLOAT_TYPES(X)

#define FERRYWIRE_LIST(...) __VA_ARGS__

// Defines rocshmem_ctx_NAME, which takes `ctx` first, and rocshmem_NAME, where `ctx` is the default.
// The parameters are in brackets, and the expression follows them.
#define FERRYWIRE_WITH_AND_WITHOUT_CONTEXT(SIDE, Result, name, parameters, ...) \
    SIDE Result rocshmem_ctx_##name(rocshmem_ctx_t ctx, FERRYWIRE_LIST parameters) { return static_cast<Result>(__VA_ARGS__); } \
    SIDE Result rocshmem_##name parameters { \
        rocshmem_ctx_t ctx = detail::default_context(); \
        return static_cast<Result>(__VA_ARGS__); \
    }

#define FERRYWIRE_DEVICE_CALL(...) FERRYWIRE_WITH_AND_WITHOUT_CONTEXT(FERRYWIRE_DEVICE, __VA_ARGS__)

// nvcc cannot overload a name by side, so a call that the host has too is one function for both.
#define FERRYWIRE_CALL(...) FERRYWIRE_WITH_AND_WITHOUT_CONTEXT(FERRYWIRE_HOST_DEVICE, __VA_ARGS__)

namespace rocshmem::detail {

namespace device = ferrywire::device;
namespace host = ferrywire::host;
using device::bytes_of;
using device::u32;
using device::u64;

FERRYWIRE_HOST_DEVICE rocshmem_ctx_t default_context() {
    return FERRYWIRE_EITHER(ROCSHMEM_CTX_DEFAULT, host::default_ctx());
}

// A value as the low bytes of a word, and back.
template <class T> FERRYWIRE_HOST_DEVICE u64 to_bits(T value) {
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    return bits;
}

template <class T> FERRYWIRE_HOST_DEVICE T from_bits(u64 bits) {
    T value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace rocshmem::detail
