// Teams, contexts, barriers and collectives.
#include "suite.hpp"

namespace {

// Makes the call by the first wave, or by the workgroup.
#define BY_WAVE_OR_WORKGROUP(scope, name, ...) \
    do { \
        __syncthreads(); \
        if (scope == WORKGROUP) name##_wg(__VA_ARGS__); \
        else if (threadIdx.x < unsigned(warpSize)) CHECK(name##_wave(__VA_ARGS__) == ROCSHMEM_SUCCESS); \
        __syncthreads(); \
    } while (false)

__global__ void teams(Bed bed) {
    __shared__ rocshmem_ctx_t ctx;
    bool is_member = bed.me % 2;
    int members = bed.n / 2, member = bed.me / 2;
    CHECK(rocshmem_my_pe() == bed.me && rocshmem_n_pes() == bed.n);
    CHECK(rocshmem_team_n_pes(ROCSHMEM_TEAM_WORLD) == bed.n);
    CHECK(is_member == (bed.odd_ranks != ROCSHMEM_TEAM_INVALID));
    CHECK(rocshmem_team_my_pe(bed.odd_ranks) == (is_member ? member : -1));
    CHECK(rocshmem_ptr(bed.heap, bed.me) == bed.heap && !rocshmem_ptr(bed.plain, bed.me));
    CHECK((rocshmem_wg_team_create_ctx(bed.odd_ranks, 0, &ctx) == 0) == is_member);
    CHECK(is_member == (ctx != ROCSHMEM_CTX_INVALID));
    if (!is_member) return;
    for (int pe = -1; pe <= bed.n; pe++) {
        int expected = pe > 0 && pe < bed.n && pe % 2 ? pe / 2 : -1;
        CHECK(rocshmem_team_translate_pe(ROCSHMEM_TEAM_WORLD, pe, bed.odd_ranks) == expected);
    }
    CHECK(rocshmem_team_translate_pe(bed.odd_ranks, member, ROCSHMEM_TEAM_WORLD) == bed.me);
    CHECK(rocshmem_ctx_my_pe(ctx) == member && rocshmem_ctx_n_pes(ctx) == members);
    // A team's context numbers PEs as the team does.
    int *words = reinterpret_cast<int *>(bed.heap);
    rocshmem_ctx_int_p(ctx, words + threadIdx.x, bed.me, (member + 1) % members);
    rocshmem_ctx_barrier_wg(ctx, bed.odd_ranks);
    CHECK(words[threadIdx.x] == (member + members - 1) % members * 2 + 1);
    rocshmem_wg_ctx_destroy(&ctx);
}

// No context is ever destroyed, and there are more than the pool holds.
__global__ void many_contexts(Bed bed) {
    __shared__ rocshmem_ctx_t ctx;
    for (int i = 0; i < 40; i++) {
        CHECK(rocshmem_wg_ctx_create(ROCSHMEM_CTX_WG_PRIVATE, &ctx) == 0);
        if (threadIdx.x == 0) CHECK(rocshmem_ctx_int_atomic_fetch_inc(ctx, reinterpret_cast<int *>(bed.heap), bed.next()) == i);
    }
}

// A barrier completes puts to every PE, though it signals only some.
__global__ void barriers(Bed bed, Scope scope) {
    if (threadIdx.x >= (scope == THREAD ? 1 : scope == WAVE ? warpSize : blockDim.x)) return;
    int *words = reinterpret_cast<int *>(bed.heap);
    for (int round = 1; round <= 4; round++) {
        for (int pe = 0; threadIdx.x == 0 && pe < bed.n; pe++) rocshmem_int_p(words + bed.me, round, pe);
        if (round % 2) IN_SCOPE(scope, rocshmem_barrier_all, );
        else IN_SCOPE(scope, rocshmem_ctx_barrier, ROCSHMEM_CTX_DEFAULT, ROCSHMEM_TEAM_WORLD);
        for (int pe = 0; pe < bed.n; pe++) CHECK(words[pe] == round);
        if (round % 2) IN_SCOPE(scope, rocshmem_ctx_sync, ROCSHMEM_CTX_DEFAULT, ROCSHMEM_TEAM_WORLD);
        else IN_SCOPE(scope, rocshmem_sync_all, );
    }
}

// The calls follow each other with no barrier, on the same buffers.
__global__ void moves(Bed bed, Scope scope, rocshmem_team_t team, int count) {
    int me = rocshmem_team_my_pe(team), n = rocshmem_team_n_pes(team);
    if (me < 0) return;
    int *dest = reinterpret_cast<int *>(bed.heap);
    int *source = reinterpret_cast<int *>(scope == WAVE ? bed.plain : bed.heap + HALF);
    SHARED_LOOP(i, count * n) source[i] = me * 10000 + i;
    BY_WAVE_OR_WORKGROUP(scope, rocshmem_int_alltoall, team, dest, source, count);
    SHARED_LOOP(i, count * n) CHECK(dest[i] == int(i / count * 10000 + me * count + i % count));
    BY_WAVE_OR_WORKGROUP(scope, rocshmem_ctx_int_fcollect, rocshmem_ctx_array[1], team, dest, source, count);
    SHARED_LOOP(i, count * n) CHECK(dest[i] == int(i / count * 10000 + i % count));
    BY_WAVE_OR_WORKGROUP(scope, rocshmem_broadcastmem, team, dest, source, count * sizeof(int), n - 1);
    SHARED_LOOP(i, count) CHECK(dest[i] == int((n - 1) * 10000 + i));
    CHECK(dest[count * n] == 0);
}

__global__ void sums(Bed bed, Scope scope, rocshmem_team_t team, int count, bool is_in_place) {
    int me = rocshmem_team_my_pe(team), n = rocshmem_team_n_pes(team), block = count / n;
    if (me < 0) return;
    double *dest = reinterpret_cast<double *>(bed.heap);
    double *source = is_in_place ? dest : reinterpret_cast<double *>(bed.heap + HALF);
    SHARED_LOOP(i, count) source[i] = me + i;
    BY_WAVE_OR_WORKGROUP(scope, rocshmem_ctx_double_sum_reduce, ROCSHMEM_CTX_DEFAULT, team, dest, source, count);
    SHARED_LOOP(i, count) CHECK(dest[i] == n * (n - 1) / 2 + n * i);
    CHECK(dest[count] == 0);
    SHARED_LOOP(i, count) source[i] = me * i;
    BY_WAVE_OR_WORKGROUP(scope, rocshmem_ctx_double_max_reduce_scatter, ROCSHMEM_CTX_DEFAULT, team, dest, source, block);
    SHARED_LOOP(i, block) CHECK(dest[i] == (n - 1) * (me * block + i));
}

#define REDUCE_ONE(op, start, step) \
    { \
        short expected = start; \
        for (short value = -1; value < 3 * bed.n - 1; value += 3) expected = step; \
        if (threadIdx.x == 0) words[0] = 3 * bed.me - 1; \
        CHECK(rocshmem_ctx_short_##op##_reduce_wg(ROCSHMEM_CTX_DEFAULT, ROCSHMEM_TEAM_WORLD, words + 1, words, 1) == 0); \
        CHECK(words[1] == expected); \
    }

__global__ void operators(Bed bed) {
    short *words = reinterpret_cast<short *>(bed.heap);
    REDUCE_ONE(prod, 1, expected * value)
    REDUCE_ONE(min, 99, value < expected ? value : expected)
    REDUCE_ONE(and, -1, expected & value)
    REDUCE_ONE(or, 0, expected | value)
    REDUCE_ONE(xor, 0, expected ^ value)
}

}  // namespace

CASE(teams) {
    RUN(teams, 1, bed);
    RUN(many_contexts, 1, bed);
}

CASE(barriers) {
    for (Scope scope : {THREAD, WAVE, WORKGROUP}) RUN(barriers, 1, bed, scope);
}

CASE(collectives) {
    RUN(moves, 1, bed, WORKGROUP, ROCSHMEM_TEAM_WORLD, 101);
    RUN(moves, 1, bed, WORKGROUP, bed.odd_ranks, 0);
    RUN(moves, 1, bed, WAVE, ROCSHMEM_TEAM_WORLD, 1);
    RUN(moves, 1, bed, WAVE, bed.odd_ranks, 101);
}

CASE(reductions) {
    // Enough to fill the team's scratch three times.
    RUN(sums, 1, bed, WORKGROUP, ROCSHMEM_TEAM_WORLD, 4203, true);
    RUN(sums, 1, bed, WAVE, bed.odd_ranks, 33, false);
    RUN(operators, 1, bed);
}
