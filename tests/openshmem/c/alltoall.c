/* alltoall and alltoallv. The parameter is the most bytes that a rank sends in one call. */
#include "suite.h"

enum { GUARD = 0x5a };

static uint64_t seed(int from, int to, size_t len) { return from * 131 + to + len * 7; }

/* 1, then steps that land on no round number, then the most. */
static size_t next_length(size_t len, size_t most) {
    return len == most ? 0 : len * 11 + 2 < most ? len * 11 + 2 : most;
}

CASE(alltoall) {
    char *source = shmem_malloc(parameter), *dest = shmem_malloc(parameter + 1);
    CHECK(source && dest);
    for (size_t len = 1; len > 0; len = next_length(len, parameter / ranks)) {
        for (int to = 0; to < ranks; to++) fill(source + to * len, len, seed(me, to, len));
        SET(dest[ranks * len], GUARD);
        CHECK(shmem_alltoallmem(SHMEM_TEAM_WORLD, dest, source, len) == 0);
        for (int from = 0; from < ranks; from++)
            CHECK(is_filled(dest + from * len, len, seed(from, me, len)));
        CHECK(AT(dest[ranks * len]) == GUARD);
    }
    shmem_free(dest);
    shmem_free(source);
}

/* Nothing, one byte, a part or all of `len`. */
static size_t uneven(int from, int to, size_t len, size_t round) {
    size_t choices[] = {len, 0, len / 3, len, 1};
    return choices[(from * 2 + to + round) % 5];
}

/* Shares arrive in reverse order, with a guard byte after each. */
static void exchange(char *dest, char *source, size_t len, size_t round) {
    size_t sent[ranks], sent_at[ranks], received[ranks], received_at[ranks], out = 0, in = 0;
    for (int to = 0, from = ranks - 1; to < ranks; to++, from--) {
        sent_at[to] = out;
        out += sent[to] = uneven(me, to, len, round);
        fill(source + sent_at[to], sent[to], seed(me, to, len + round));
        received_at[from] = in;
        in += received[from] = uneven(from, me, len, round);
        SET(dest[in], GUARD);
        in++;
    }
    CHECK(shmemx_alltoallv(SHMEM_TEAM_WORLD, dest, received, received_at, source, sent, sent_at) == 0);
    for (int from = 0; from < ranks; from++) {
        char *share = dest + received_at[from];
        CHECK(is_filled(share, received[from], seed(from, me, len + round)));
        CHECK(AT(share[received[from]]) == GUARD);
    }
}

CASE(alltoallv) {
    char *source = shmem_malloc(parameter), *dest = shmem_malloc(parameter + ranks);
    CHECK(source && dest);
    size_t round = 0;
    for (size_t len = 1; len > 0; len = next_length(len, parameter / ranks))
        exchange(dest, source, len, round++);

    /* Too large to go inline. Only some ranks send from the stack. */
    char on_stack[1 << 17];
    size_t room = parameter < sizeof on_stack ? parameter : sizeof on_stack;
    exchange(dest, on_stack, room / ranks, 0);
    exchange(dest, me % 2 ? on_stack : source, room / ranks, 3);

    /* Counts and displacements are in elements. */
    size_t ones[ranks], places[ranks];
    double *results = (double *)dest, values[ranks];
    for (int at = 0; at < ranks; at++) ones[at] = 1, places[at] = at, values[at] = me + at / 64.0;
    shmemx_double_alltoallv(SHMEM_TEAM_WORLD, results, ones, places, values, ones, places);
    for (int from = 0; from < ranks; from++) CHECK(AT(results[from]) == from + me / 64.0);
    shmem_free(dest);
    shmem_free(source);
}

CASE(alltoallv_calls) {
    char *source = shmem_malloc(ranks * 16), *dest = shmem_malloc(ranks * 17);
    for (size_t round = 0; round < parameter; round++) exchange(dest, source, 16, round);
    shmem_free(dest);
    shmem_free(source);
}
