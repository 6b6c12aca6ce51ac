// alltoallv.
#include "suite.hpp"

namespace {

constexpr int MOST_MEMBERS = 16;

// How many elements one member sends another. A third are 0, and in call 2 all are.
__device__ size_t count_of(int call, int from, int to, int most) {
    int mix = call + from * 2 + to * 7;
    return call == 2 || mix % 3 == 0 ? 0 : 1 + mix * 41 % most;
}

__device__ int element(int call, int from, int to, size_t index) { return ((call * 16 + from) * 16 + to) * 7 + index + 1; }

// The calls follow each other with no barrier, and each overwrites the last one's source.
__global__ void exchange(Bed bed, rocshmem_team_t team, char *landing, int calls, int most) {
    __shared__ size_t sent[MOST_MEMBERS], sent_at[MOST_MEMBERS], received[MOST_MEMBERS], received_at[MOST_MEMBERS];
    int me = rocshmem_team_my_pe(team), n = rocshmem_team_n_pes(team);
    if (me < 0) return;
    int *source = reinterpret_cast<int *>(bed.heap + HALF), *dest = reinterpret_cast<int *>(landing);
    for (int call = 0; call < calls; call++) {
        SHARED_LOOP(member, n) {
            sent[member] = count_of(call, me, member, most);
            received[member] = count_of(call, member, me, most);
            // In reverse and shifted by rank, so that no two members lay their blocks out alike.
            sent_at[member] = (n - 1 - member) * most + me;
            received_at[member] = member * (most + 1);
            dest[received_at[member] + received[member]] = -1;
        }
        __syncthreads();
        for (int to = 0; to < n; to++) SHARED_LOOP(i, sent[to]) source[sent_at[to] + i] = element(call, me, to, i);
        rocshmem_int_alltoallv_wg(team, dest, received, received_at, source, sent, sent_at);
        for (int from = 0; from < n; from++) {
            SHARED_LOOP(i, received[from]) CHECK(dest[received_at[from] + i] == element(call, from, me, i));
            CHECK(dest[received_at[from] + received[from]] == -1);
        }
        __syncthreads();
    }
}

// Rank 0 expects three bytes of rank 1, which sends two.
__global__ void disagree(Bed bed) {
    size_t sent[MOST_MEMBERS] = {}, received[MOST_MEMBERS] = {}, at[MOST_MEMBERS] = {};
    if (bed.me == 0) received[1] = 3;
    if (bed.me == 1) sent[0] = 2;
    rocshmem_char_alltoallv_wg(ROCSHMEM_TEAM_WORLD, bed.heap, received, at, bed.heap + HALF, sent, at);
}

}  // namespace

CASE(alltoallv) {
    RUN(exchange, 1, bed, ROCSHMEM_TEAM_WORLD, bed.heap, 6, 150);
    RUN(exchange, 1, bed, ROCSHMEM_TEAM_WORLD, bed.plain, 4, 150);
    RUN(exchange, 1, bed, bed.odd_ranks, bed.heap, 6, 150);
}

CASE(alltoallv_calls) {
    clear(bed);
    LAUNCH(exchange, 1, 1, bed, ROCSHMEM_TEAM_WORLD, bed.heap, bed.argument, 2);
    finish(bed);
}

CASE(counts_disagree) { RUN(disagree, 1, bed); }
