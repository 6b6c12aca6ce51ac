// Waits and tests on this PE's own words.
#pragma once

#include "../device/operations.hpp"
#include "forms.hpp"

namespace rocshmem {
namespace detail {

template <class T> FERRYWIRE_HOST_DEVICE T read(const T *word) {
    u64 bits = 0;
    FERRYWIRE_EITHER(void(bits = device::load_word<device::Acquire>(word, sizeof(T))),
                     host::load(&bits, word, sizeof(T)));
    return from_bits<T>(bits);
}

// An unknown comparison is reported, and then holds, so that its wait ends.
template <class T> FERRYWIRE_HOST_DEVICE bool holds(T word, int cmp, T value) {
    switch (cmp) {
        case ROCSHMEM_CMP_EQ: return word == value;
        case ROCSHMEM_CMP_NE: return word != value;
        case ROCSHMEM_CMP_GT: return word > value;
        case ROCSHMEM_CMP_GE: return word >= value;
        case ROCSHMEM_CMP_LT: return word < value;
        case ROCSHMEM_CMP_LE: return word <= value;
    }
    FERRYWIRE_EITHER(device::fail(device::root_state(), device::Cause::BadArgument, -1, cmp),
                     host::bad_comparison(cmp));
    return true;
}

template <class Done> FERRYWIRE_DEVICE void wait_in_kernel(const void *word, Done done) {
    device::Watch watch(device::root_state(), -1, word);
    while (!done() && watch.keep_waiting()) {}
}

template <class Done> void wait_on_host(const void *word, u32 width, Done done) {
    host::wait(word, width, [](const void *, void *it) { return (*static_cast<Done *>(it))(); }, &done);
}

// Gives the word's value when the wait ended.
template <class T> FERRYWIRE_HOST_DEVICE T wait_until(const T *word, int cmp, T value) {
    T seen = 0;
    auto done = [&] { return holds(seen = read(word), cmp, value); };
    FERRYWIRE_EITHER(wait_in_kernel(word, done), wait_on_host(word, sizeof(T), done));
    return seen;
}

// Words to wait on. Word i is compared with `values[i * step]`, unless `status[i]` leaves it out.
template <class T> struct WaitSet {
    const T *words;
    size_t count;
    const int *status;
    int cmp;
    const T *values;
    size_t step;

    FERRYWIRE_HOST_DEVICE bool includes(size_t i) const { return !status || !status[i]; }

    FERRYWIRE_HOST_DEVICE void all() const {
        for (size_t i = 0; i < count; i++) {
            if (includes(i)) wait_until(words + i, cmp, values[i * step]);
        }
    }

    // Waits for at least one, and lists up to `most`.
    FERRYWIRE_HOST_DEVICE size_t some(size_t *indices, size_t most) const {
        size_t first = 0, found = 0;
        while (first < count && !includes(first)) first++;
        if (first == count) return 0;
        auto done = [&] {
            for (size_t i = first; i < count && found < most; i++) {
                if (includes(i) && holds(read(words + i), cmp, values[i * step])) indices[found++] = i;
            }
            return found > 0;
        };
        FERRYWIRE_EITHER(wait_in_kernel(words, done), wait_on_host(words, sizeof(T), done));
        return found;
    }

    FERRYWIRE_HOST_DEVICE size_t any() const {
        size_t index = ~size_t(0);
        some(&index, 1);
        return index;
    }
};

}  // namespace detail

#define FERRYWIRE_SET_WAITS(name, form, T, value_parameter, values, step) \
    FERRYWIRE_HOST_DEVICE void rocshmem_##name##_all##form(T *ivars, size_t nelems, const int *status, int cmp, \
                                                           value_parameter) { \
        detail::WaitSet<T>{ivars, nelems, status, cmp, values, step}.all(); \
    } \
    FERRYWIRE_HOST_DEVICE size_t rocshmem_##name##_any##form(T *ivars, size_t nelems, const int *status, int cmp, \
                                                             value_parameter) { \
        return detail::WaitSet<T>{ivars, nelems, status, cmp, values, step}.any(); \
    } \
    FERRYWIRE_HOST_DEVICE size_t rocshmem_##name##_some##form(T *ivars, size_t nelems, size_t *indices, \
                                                              const int *status, int cmp, value_parameter) { \
        return detail::WaitSet<T>{ivars, nelems, status, cmp, values, step}.some(indices, nelems); \
    }

#define FERRYWIRE_WAITS(name, T) \
    FERRYWIRE_HOST_DEVICE int rocshmem_##name##_test(T *ivars, int cmp, T val) { \
        return detail::holds(detail::read(ivars), cmp, val); \
    } \
    FERRYWIRE_HOST_DEVICE void rocshmem_##name##_wait_until(T *ivars, int cmp, T val) { \
        detail::wait_until(ivars, cmp, val); \
    } \
    FERRYWIRE_SET_WAITS(name##_wait_until, , T, T val, &val, 0) \
    FERRYWIRE_SET_WAITS(name##_wait_until, _vector, T, T *vals, vals, 1)

FERRYWIRE_ALL_TYPES(FERRYWIRE_WAITS)

FERRYWIRE_HOST_DEVICE uint64_t rocshmem_signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t cmp_value) {
    return detail::wait_until(sig_addr, cmp, cmp_value);
}

FERRYWIRE_HOST_DEVICE uint64_t rocshmem_signal_fetch(const uint64_t *sig_addr) { return detail::read(sig_addr); }

FERRYWIRE_DEVICE uint64_t rocshmem_signal_fetch_wave(const uint64_t *sig_addr) {
    return detail::device::fetch_signal(detail::device::Wave(), sig_addr);
}

FERRYWIRE_DEVICE uint64_t rocshmem_signal_fetch_wg(const uint64_t *sig_addr) {
    return detail::device::fetch_signal(detail::device::Workgroup(), sig_addr);
}

}  // namespace rocshmem
