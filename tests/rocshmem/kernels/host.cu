// The calls that the host shares with kernels, made by the host.
#include "suite.hpp"

CASE(host) {
    clear(bed);
    int *words = reinterpret_cast<int *>(bed.heap), mine[3] = {bed.me, 5, 6}, got[3] = {};
    uint64_t *signal = reinterpret_cast<uint64_t *>(words + 64);
    rocshmem_int_put_signal(words, mine, 3, signal, 9, ROCSHMEM_SIGNAL_SET, bed.next());
    REQUIRE(rocshmem_signal_wait_until(signal, ROCSHMEM_CMP_NE, 0) == 9);
    REQUIRE(rocshmem_int_test(words, ROCSHMEM_CMP_EQ, bed.previous()));
    REQUIRE(rocshmem_int_wait_until_any(words + 1, 2, nullptr, ROCSHMEM_CMP_EQ, 6) == 1);
    rocshmem_int_p(words + 3, -7, bed.next());
    rocshmem_fence();
    REQUIRE(rocshmem_int_atomic_fetch_add(words + 3, 2, bed.next()) == -7);
    REQUIRE(rocshmem_int_g(words + 3, bed.next()) == -5);
    rocshmem_barrier_all();

    rocshmem_ctx_t ctx = ROCSHMEM_CTX_INVALID;
    REQUIRE(rocshmem_ctx_create(0, &ctx) == 0 && ctx != ROCSHMEM_CTX_INVALID);
    REQUIRE(rocshmem_ctx_int_sum_reduce(ctx, ROCSHMEM_TEAM_WORLD, words + 8, words, 2) == 0);
    rocshmem_ctx_int_broadcast(ctx, ROCSHMEM_TEAM_WORLD, words + 10, words, 1, 0);
    rocshmem_ctx_int_get(ctx, got, words + 8, 3, bed.me);
    REQUIRE(got[0] == bed.n * (bed.n - 1) / 2 && got[1] == 5 * bed.n && got[2] == bed.n - 1);
    rocshmem_ctx_destroy(ctx);
    rocshmem_barrier_all();
}
