// The host's calls that take effect in a stream's order. Each launches one workgroup, which makes the
// call on the default context, so a graph can capture it. Include <rocshmem/rocshmem.hpp>.
#pragma once

#include "api/collectives.hpp"
#include "api/contexts.hpp"
#include "api/rma.hpp"
#include "api/waits.hpp"

#ifdef FERRYWIRE_CAN_LAUNCH

namespace rocshmem {
namespace detail {

constexpr unsigned COPYING_THREADS = 256;
// The collectives count in `int`s, so a longer buffer is passed as one element of its length.
constexpr int ONE_ELEMENT = 1;

// Templates, so that a program has only the kernels that it uses. They are static because each
// translation unit has its own device variables.

template <int> static FERRYWIRE_KERNEL void quiet_kernel(int) { rocshmem_quiet(); }
template <int> static FERRYWIRE_KERNEL void sync_kernel(bool completes) { sync_all<Workgroup>(completes); }

template <int> static FERRYWIRE_KERNEL void put_kernel(void *dest, const void *source, size_t bytes, int pe) {
    rocshmem_putmem_wg(dest, source, bytes, pe);
}

template <int> static FERRYWIRE_KERNEL void get_kernel(void *dest, const void *source, size_t bytes, int pe) {
    rocshmem_getmem_wg(dest, source, bytes, pe);
}

template <int>
static FERRYWIRE_KERNEL void put_signal_kernel(void *dest, const void *source, size_t bytes, uint64_t *word,
                                               uint64_t value, int sig_op, int pe) {
    rocshmem_putmem_signal_wg(dest, source, bytes, word, value, sig_op, pe);
}

template <int> static FERRYWIRE_KERNEL void wait_kernel(uint64_t *word, int cmp, uint64_t value) {
    rocshmem_signal_wait_until(word, cmp, value);
}

template <int>
static FERRYWIRE_KERNEL void alltoall_kernel(rocshmem_team_t team, void *dest, const void *source, size_t bytes) {
    by<Workgroup>(ROCSHMEM_CTX_DEFAULT, team).exchange(dest, source, ONE_ELEMENT, bytes, false);
}

template <int>
static FERRYWIRE_KERNEL void broadcast_kernel(rocshmem_team_t team, void *dest, const void *source, size_t bytes,
                                              int root) {
    by<Workgroup>(ROCSHMEM_CTX_DEFAULT, team).broadcast(dest, source, ONE_ELEMENT, bytes, root);
}

}  // namespace detail

// Asking for the symbols ends the job if the library is not running, which a kernel could not report.
#define FERRYWIRE_ON_STREAM(kernel, threads, ...) \
    ferrywire_rocshmem_symbols(); \
    FERRYWIRE_LAUNCH(detail::kernel<unused>, 1, threads, stream, __VA_ARGS__)

template <int unused = 0> static void rocshmem_quiet_on_stream(ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(quiet_kernel, 1, 0);
}

template <int unused = 0> static void rocshmem_barrier_all_on_stream(ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(sync_kernel, 1, true);
}

template <int unused = 0> static void rocshmem_sync_all_on_stream(ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(sync_kernel, 1, false);
}

template <int unused = 0>
static void rocshmem_putmem_on_stream(void *dest, const void *source, size_t nelems, int pe,
                                      ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(put_kernel, detail::COPYING_THREADS, dest, source, nelems, pe);
}

template <int unused = 0>
static void rocshmem_getmem_on_stream(void *dest, const void *source, size_t nelems, int pe,
                                      ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(get_kernel, detail::COPYING_THREADS, dest, source, nelems, pe);
}

template <int unused = 0>
static void rocshmem_putmem_signal_on_stream(void *dest, const void *source, size_t nelems, uint64_t *sig_addr,
                                             uint64_t signal, int sig_op, int pe, ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(put_signal_kernel, detail::COPYING_THREADS, dest, source, nelems, sig_addr, signal, sig_op, pe);
}

template <int unused = 0>
static void rocshmem_signal_wait_until_on_stream(uint64_t *sig_addr, int cmp, uint64_t cmp_value,
                                                 ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(wait_kernel, 1, sig_addr, cmp, cmp_value);
}

// `size` bytes go to each member.
template <int unused = 0>
static void rocshmem_alltoallmem_on_stream(rocshmem_team_t team, void *dest, const void *source, size_t size,
                                           ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(alltoall_kernel, detail::COPYING_THREADS, team, dest, source, size);
}

template <int unused = 0>
static void rocshmem_broadcastmem_on_stream(rocshmem_team_t team, void *dest, const void *source, size_t nelems,
                                            int pe_root, ferrywire::device::Stream stream) {
    FERRYWIRE_ON_STREAM(broadcast_kernel, detail::COPYING_THREADS, team, dest, source, nelems, pe_root);
}

#undef FERRYWIRE_ON_STREAM

}  // namespace rocshmem

#endif
