// Barriers and collectives. A team runs one at a time, by one group of each member.
#pragma once

#include "../device/collectives.hpp"
#include "constants.hpp"
#include "forms.hpp"

namespace rocshmem {
namespace detail {

using device::Reduction;
using device::Thread;
using device::Wave;
using device::Workgroup;

template <class Group> FERRYWIRE_DEVICE device::Collective<Group> by(rocshmem_ctx_t ctx, rocshmem_team_t team) {
    return {ctx, device::team_of(team)};
}

template <class Group> FERRYWIRE_DEVICE void sync_all(bool completes_first) {
    device::Collective<Group>(ROCSHMEM_CTX_DEFAULT, device::root_state()->all).sync(completes_first);
}

template <Reduction op, class T> void combine_on_host(void *into, const void *from, size_t count) {
    T *results = static_cast<T *>(into);
    for (size_t i = 0; i < count; i++) results[i] = device::combine(op, results[i], static_cast<const T *>(from)[i]);
}

}  // namespace detail

FERRYWIRE_HOST_DEVICE void rocshmem_barrier_all() {
    FERRYWIRE_EITHER(detail::sync_all<detail::Thread>(true), detail::host::barrier_all());
}

FERRYWIRE_HOST_DEVICE void rocshmem_sync_all() {
    FERRYWIRE_EITHER(detail::sync_all<detail::Thread>(false), detail::host::sync_all());
}

FERRYWIRE_DEVICE void rocshmem_barrier_all_wave() { detail::sync_all<detail::Wave>(true); }
FERRYWIRE_DEVICE void rocshmem_barrier_all_wg() { detail::sync_all<detail::Workgroup>(true); }
FERRYWIRE_DEVICE void rocshmem_sync_all_wave() { detail::sync_all<detail::Wave>(false); }
FERRYWIRE_DEVICE void rocshmem_sync_all_wg() { detail::sync_all<detail::Workgroup>(false); }

#define FERRYWIRE_BARRIERS(scope, Group) \
    FERRYWIRE_DEVICE void rocshmem_ctx_barrier##scope(rocshmem_ctx_t ctx, rocshmem_team_t team) { \
        detail::by<detail::Group>(ctx, team).sync(true); \
    } \
    FERRYWIRE_DEVICE void rocshmem_ctx_sync##scope(rocshmem_ctx_t ctx, rocshmem_team_t team) { \
        detail::by<detail::Group>(ctx, team).sync(false); \
    } \
    FERRYWIRE_DEVICE void rocshmem_barrier##scope() { \
        rocshmem_ctx_barrier##scope(ROCSHMEM_CTX_DEFAULT, ROCSHMEM_TEAM_WORLD); \
    }

FERRYWIRE_BARRIERS(, Thread)
FERRYWIRE_BARRIERS(_wave, Wave)
FERRYWIRE_BARRIERS(_wg, Workgroup)

// A call by a wave, which gives a status, and by a workgroup, which gives `Result`.
#define FERRYWIRE_COLLECTIVE(Result, name, parameters, ...) \
    FERRYWIRE_DEVICE_CALL(int, name##_wave, parameters, detail::by<detail::Wave>(ctx, team).__VA_ARGS__) \
    FERRYWIRE_DEVICE_CALL(Result, name##_wg, parameters, detail::by<detail::Workgroup>(ctx, team).__VA_ARGS__)

#define FERRYWIRE_MOVES(alltoall_name, fcollect_name, broadcast_name, T, width) \
    FERRYWIRE_COLLECTIVE(void, alltoall_name, (rocshmem_team_t team, T *dest, const T *source, int nelems), \
                         exchange(dest, source, nelems, width, false)) \
    FERRYWIRE_COLLECTIVE(void, fcollect_name, (rocshmem_team_t team, T *dest, const T *source, int nelems), \
                         exchange(dest, source, nelems, width, true)) \
    FERRYWIRE_COLLECTIVE(void, broadcast_name, \
                         (rocshmem_team_t team, T *dest, const T *source, int nelems, int pe_root), \
                         broadcast(dest, source, nelems, width, pe_root))

#define FERRYWIRE_REDUCTION(name, T, op) \
    FERRYWIRE_COLLECTIVE(int, name##_reduce, (rocshmem_team_t team, T *dest, const T *source, int nreduce), \
                         reduce(detail::Reduction::op, dest, source, nreduce)) \
    FERRYWIRE_COLLECTIVE(int, name##_reduce_scatter, (rocshmem_team_t team, T *dest, const T *source, int nreduce), \
                         reduce_scatter(detail::Reduction::op, dest, source, nreduce)) \
    inline int rocshmem_ctx_##name##_reduce(rocshmem_ctx_t, rocshmem_team_t team, T *dest, const T *source, \
                                            int nreduce) { \
        auto combine = detail::combine_on_host<detail::Reduction::op, T>; \
        return detail::host::reduce(team, dest, source, nreduce, sizeof(T), combine); \
    }

#define FERRYWIRE_COLLECTIVES(name, T) \
    FERRYWIRE_MOVES(name##_alltoall, name##_fcollect, name##_broadcast, T, sizeof(T)) \
    FERRYWIRE_DEVICE_CALL(void, name##_alltoallv_wg, \
                          (rocshmem_team_t team, T *dest, const size_t dest_nelems[], const size_t dest_displs[], \
                           T *source, const size_t source_nelems[], const size_t source_displs[]), \
                          detail::by<detail::Workgroup>(ctx, team) \
                              .alltoallv(dest, dest_nelems, dest_displs, source, source_nelems, source_displs)) \
    inline void rocshmem_ctx_##name##_broadcast(rocshmem_ctx_t, rocshmem_team_t team, T *dest, const T *source, \
                                                int nelems, int pe_root) { \
        detail::host::broadcast(team, dest, source, detail::bytes_of<T>(nelems), pe_root); \
    } \
    FERRYWIRE_REDUCTION(name##_sum, T, Sum) \
    FERRYWIRE_REDUCTION(name##_prod, T, Prod) \
    FERRYWIRE_REDUCTION(name##_min, T, Min) \
    FERRYWIRE_REDUCTION(name##_max, T, Max)

#define FERRYWIRE_BITWISE_REDUCTIONS(name, T) \
    FERRYWIRE_REDUCTION(name##_and, T, And) \
    FERRYWIRE_REDUCTION(name##_or, T, Or) \
    FERRYWIRE_REDUCTION(name##_xor, T, Xor)

FERRYWIRE_MOVES(alltoallmem, fcollectmem, broadcastmem, void, 1)
FERRYWIRE_ALL_TYPES(FERRYWIRE_COLLECTIVES)
FERRYWIRE_INTEGER_TYPES(FERRYWIRE_BITWISE_REDUCTIONS)

}  // namespace rocshmem
