// Compiles only if each of rocSHMEM's device calls is one real function, of the type that its manual
// gives. The lists here are the manual's, and share nothing with the library's.
#include <rocshmem/rocshmem.hpp>
#include <rocshmem/rocshmem_RMA_X.hpp>

using namespace rocshmem;
using Ctx = rocshmem_ctx_t;
using Team = rocshmem_team_t;

#define IS(Result, name, ...) static_assert(__is_same(decltype(rocshmem_##name), Result(__VA_ARGS__)), #name);
#define TWINS(Result, name, ...) IS(Result, name, __VA_ARGS__) IS(Result, ctx_##name, Ctx, __VA_ARGS__)
#define SCOPES(name, ...) \
    TWINS(void, name, __VA_ARGS__) TWINS(void, name##_wave, __VA_ARGS__) TWINS(void, name##_wg, __VA_ARGS__)

#define TRANSFERS(put, get, T) \
    SCOPES(put, T *, const T *, size_t, int) \
    SCOPES(put##_nbi, T *, const T *, size_t, int) \
    SCOPES(get, T *, const T *, size_t, int) \
    SCOPES(get##_nbi, T *, const T *, size_t, int) \
    SCOPES(put##_signal, T *, const T *, size_t, uint64_t *, uint64_t, int, int) \
    SCOPES(put##_signal_nbi, T *, const T *, size_t, uint64_t *, uint64_t, int, int)

#define MOVE(name, ...) TWINS(void, name##_wg, Team, __VA_ARGS__) TWINS(int, name##_wave, Team, __VA_ARGS__)

#define REDUCE(name, T) \
    IS(int, ctx_##name##_reduce_wg, Ctx, Team, T *, const T *, int) \
    IS(int, ctx_##name##_reduce_wave, Ctx, Team, T *, const T *, int) \
    IS(int, ctx_##name##_reduce_scatter_wg, Ctx, Team, T *, const T *, int) \
    IS(int, ctx_##name##_reduce_scatter_wave, Ctx, Team, T *, const T *, int)

#define BASIC(name, T) \
    TRANSFERS(name##_put, name##_get, T) \
    TWINS(void, name##_p, T *, T, int) \
    TWINS(T, name##_g, const T *, int) \
    IS(int, name##_test, T *, int, T) \
    IS(void, name##_wait_until, T *, int, T) \
    IS(void, name##_wait_until_all, T *, size_t, const int *, int, T) \
    IS(size_t, name##_wait_until_any, T *, size_t, const int *, int, T) \
    IS(size_t, name##_wait_until_some, T *, size_t, size_t *, const int *, int, T) \
    IS(void, name##_wait_until_all_vector, T *, size_t, const int *, int, T *) \
    IS(size_t, name##_wait_until_any_vector, T *, size_t, const int *, int, T *) \
    IS(size_t, name##_wait_until_some_vector, T *, size_t, size_t *, const int *, int, T *) \
    MOVE(name##_alltoall, T *, const T *, int) \
    MOVE(name##_fcollect, T *, const T *, int) \
    MOVE(name##_broadcast, T *, const T *, int, int) \
    IS(void, name##_alltoallv_wg, Team, T *, const size_t *, const size_t *, T *, const size_t *, const size_t *) \
    REDUCE(name##_sum, T) REDUCE(name##_prod, T) REDUCE(name##_min, T) REDUCE(name##_max, T)

#define INTEGER(name, T) BASIC(name, T) REDUCE(name##_and, T) REDUCE(name##_or, T) REDUCE(name##_xor, T)

#define SWAPPED(name, T) \
    TWINS(T, name##_atomic_fetch, T *, int) \
    TWINS(void, name##_atomic_set, T *, T, int) \
    TWINS(T, name##_atomic_swap, T *, T, int)

#define UPDATE(name, op, T) \
    TWINS(void, name##_atomic_##op, T *, T, int) TWINS(T, name##_atomic_fetch_##op, T *, T, int)

#define ADDED(name, T) \
    INTEGER(name, T) SWAPPED(name, T) UPDATE(name, add, T) \
    TWINS(T, name##_atomic_compare_swap, T *, T, T, int) \
    TWINS(void, name##_atomic_inc, T *, int) \
    TWINS(T, name##_atomic_fetch_inc, T *, int)

#define BITWISE(name, T) ADDED(name, T) UPDATE(name, and, T) UPDATE(name, or, T) UPDATE(name, xor, T)

BASIC(float, float) SWAPPED(float, float) BASIC(double, double) SWAPPED(double, double)
INTEGER(char, char) INTEGER(schar, signed char) INTEGER(uchar, unsigned char)
INTEGER(short, short) INTEGER(ushort, unsigned short)
ADDED(int, int) ADDED(long, long) ADDED(longlong, long long) ADDED(size, size_t) ADDED(ptrdiff, ptrdiff_t)
BITWISE(uint, unsigned) BITWISE(ulong, unsigned long) BITWISE(ulonglong, unsigned long long)
BITWISE(int32, int32_t) BITWISE(int64, int64_t) BITWISE(uint32, uint32_t) BITWISE(uint64, uint64_t)
TRANSFERS(putmem, getmem, void)

#define BARRIERS(scope) \
    IS(void, barrier_all##scope, ) IS(void, sync_all##scope, ) \
    IS(void, ctx_barrier##scope, Ctx, Team) IS(void, ctx_sync##scope, Ctx, Team) \
    IS(uint64_t, signal_fetch##scope, const uint64_t *)
BARRIERS() BARRIERS(_wave) BARRIERS(_wg)

TWINS(void, pe_quiet, const int *, size_t)
IS(void, quiet, ) IS(void, ctx_quiet, Ctx) IS(void, threadfence_system, ) IS(void, ctx_threadfence_system, Ctx)
IS(int, my_pe, ) IS(int, n_pes, ) IS(int, ctx_my_pe, Ctx) IS(int, ctx_n_pes, Ctx) IS(void *, ptr, const void *, int)
IS(int, team_my_pe, Team) IS(int, team_n_pes, Team) IS(int, team_translate_pe, Team, int, Team)
IS(int, wg_team_create_ctx, Team, long, Ctx *) IS(void, wg_ctx_destroy, Ctx *)

// DeepEP binds references to the names, even to one that is overloaded, and calls through them.
#ifdef __HIP__
static inline const auto &bound_fence = rocshmem::rocshmem_fence;
static inline const auto &bound_put = rocshmem::rocshmem_ctx_schar_put_nbi_wave;

__attribute__((device, used)) void call_through_references(signed char *data) {
    bound_put(rocshmem::rocshmem_ctx_array[1], data, data, 1, 0);
    bound_fence();
}
#endif
