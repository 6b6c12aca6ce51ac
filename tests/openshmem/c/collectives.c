/* Teams, contexts and collectives. */
#include <complex.h>

#include "suite.h"

static shmem_team_t team;
static int member, members;

static void moves(void *memory) {
    char *dest = memory, source[9000];
    for (int root = 0; root < members; root++) {
        size_t len = root % 2 ? sizeof source : (size_t)root;
        fill(source, len, member == root ? root : -1);
        CHECK(shmem_broadcast(team, dest, source, len, root) == 0);
        CHECK(is_filled(dest, len, root));
    }
    for (size_t len = 0; len <= sizeof source; len = len * 90 + 1) {
        fill(source, len, member + len);
        CHECK(shmem_fcollectmem(team, dest, source, len) == 0);
        for (int from = 0; from < members; from++) CHECK(is_filled(dest + from * len, len, from + len));

        fill(source, member % 3 * len / 2, member);
        CHECK(shmem_collect(team, dest, source, member % 3 * len / 2) == 0);
        for (size_t from = 0, at = 0; from < (size_t)members; at += from++ % 3 * len / 2)
            CHECK(is_filled(dest + at, from % 3 * len / 2, from));
    }

    int *strided = memory, parts[members * 2 * 3];
    copy_anywhere(strided, memset(parts, 0, sizeof parts), sizeof parts);
    for (int at = 0; at < members * 2; at++) parts[at * 3] = member * 1000 + at;
    CHECK(shmem_alltoalls(team, strided, parts, 2, 3, 2) == 0);
    for (int at = 0; at < members * 2; at++)
        CHECK(AT(strided[at * 2]) == at / 2 * 1000 + member * 2 + at % 2 && !AT(strided[at * 2 + 1]));
}

/* Member m gives VALUE(m); the result must be what folding them in C gives. */
#define REDUCE(T, op, VALUE, fold)                                     \
    {                                                                  \
        T *dest = memory, source[2] = {VALUE(member), VALUE(0)};       \
        T a = VALUE(0), b;                                             \
        for (int m = 1; m < members; m++) b = VALUE(m), a = (fold);    \
        CHECK(shmem_##op##_reduce(team, dest, source, 2) == 0);        \
        CHECK(AT(dest[0]) == a);                                       \
    }
#define SCAN(T, VALUE)                                                 \
    {                                                                  \
        T *dest = memory, source[2] = {VALUE(member), 1}, before = 0;  \
        for (int m = 0; m < member; m++) before += VALUE(m);           \
        CHECK(shmem_sum_exscan(team, dest, source, 2) == 0);           \
        CHECK(AT(dest[0]) == before && AT(dest[1]) == (T)member);      \
        CHECK(shmem_sum_inscan(team, dest, source, 1) == 0);           \
        CHECK(AT(dest[0]) == before + source[0] && AT(dest[1]) == (T)member); \
    }
#define SMALL(m) ((m) < 3 ? (m) + 2 : 1)
#define SIGNED(m) ((m) % 3 - 1)
#define BITS(m) (0x41 | 2 << (m) % 5)
#define TURNS(m) ((m) % 2 ? I : 1 + I)
#define ORDERED(name, T)                                                   \
    REDUCE(T, sum, SMALL, a + b) REDUCE(T, prod, SMALL, a * b) SCAN(T, SMALL) \
    REDUCE(T, min, SIGNED, b < a ? b : a) REDUCE(T, max, SIGNED, b > a ? b : a)
#define BITWISE(name, T) \
    REDUCE(T, and, BITS, a & b) REDUCE(T, or, BITS, a | b) REDUCE(T, xor, BITS, a ^ b)

static void typed_reductions(void *memory) {
    RMA_TYPES(ORDERED) BITWISE_WORDS(BITWISE) SMALL_BITWISE(BITWISE)
    REDUCE(float complex, sum, TURNS, a + b) REDUCE(float complex, prod, TURNS, a * b)
    REDUCE(double complex, sum, TURNS, a + b) REDUCE(double complex, prod, TURNS, a * b)
    SCAN(float complex, TURNS) SCAN(double complex, TURNS)
}

/* In place. Member m gives m + 1 times each index, so a result is `weight` times the index. */
static void long_sum(int (*sum)(shmem_team_t, long *, const long *, size_t), long weight, long *array,
                     size_t count) {
    size_t len = (count + 1) * sizeof *array;
    long *values = malloc(len);
    for (size_t at = 0; at <= count; at++) values[at] = at * (member + 1);
    CHECK(sum(team, array, copy_anywhere(array, values, len), count) == 0);
    copy_anywhere(values, array, len);
    for (size_t at = 0; at < count; at++) CHECK(values[at] == (long)at * weight);
    CHECK(values[count] == (long)count * (member + 1));
    free(values);
}

static void long_reductions(long *array, size_t most) {
    for (size_t count = most; count > 0; count /= 7) {
        long_sum(shmem_long_sum_reduce, members * (members + 1) / 2, array, count);
        long_sum(shmem_long_sum_inscan, (member + 1) * (member + 2) / 2, array, count);
        long_sum(shmem_long_sum_exscan, member * (member + 1) / 2, array, count);
    }
    CHECK(shmem_long_sum_exscan(team, NULL, NULL, 0) == 0);
}

static void every_collective(void *memory) {
    if (team == SHMEM_TEAM_INVALID) return;
    member = shmem_team_my_pe(team);
    members = shmem_team_n_pes(team);
    moves(memory);
    if (team == SHMEM_TEAM_WORLD) typed_reductions(memory);
    long_reductions(memory, ARENA_BYTES / sizeof(long) - 1);
    CHECK(shmem_sync(team) == 0);
}

CASE(collectives) {
    team = SHMEM_TEAM_WORLD;
    on_each_kind_of_memory(every_collective);
    long *array = shmem_malloc(1 << 21);
    long_reductions(array, (1 << 21) / sizeof(long) - 2);
    shmem_free(array);
}

CASE(teams) {
    shmem_team_config_t config = {.num_contexts = 3}, got = {0};
    shmem_team_t world = SHMEM_TEAM_WORLD, row, column, none;
    shmem_ctx_t context;
    CHECK(shmem_team_split_strided(world, 0, 2, (ranks + 1) / 2, &config, SHMEM_TEAM_NUM_CONTEXTS, &team) == 0);
    CHECK(shmem_team_my_pe(team) == (me % 2 ? -1 : me / 2));
    CHECK(shmem_team_translate_pe(world, me, team) == shmem_team_my_pe(team));
    CHECK((shmem_team_get_config(team, SHMEM_TEAM_NUM_CONTEXTS, &got) != 0) == me % 2);
    CHECK(got.num_contexts == (me % 2 ? 0 : 3));
    CHECK((shmem_team_create_ctx(team, 0, &context) != 0) == me % 2);
    CHECK((shmem_ctx_get_team(context, &none) != 0) == me % 2 && none == team);

    /* A team's context numbers ranks as the team does, and is completed with the team's end. */
    static int inbox = -1;
    int last = (ranks - 1) / 2;
    if (me == 0) shmem_p(context, &inbox, 77, last);
    on_each_kind_of_memory(every_collective);
    shmem_team_destroy(team);
    shmem_barrier_all();
    CHECK(inbox == (me == last * 2 ? 77 : -1));

    CHECK(shmem_team_split_2d(world, 2, NULL, 0, &row, NULL, 0, &column) == 0);
    CHECK(shmem_team_my_pe(row) == me % 2 && shmem_team_my_pe(column) == me / 2);
    CHECK(shmem_team_translate_pe(column, 0, world) == me % 2);
    team = column;
    on_each_kind_of_memory(every_collective);
    shmem_team_destroy(row);
    shmem_team_destroy(column);

    CHECK(shmem_team_split_strided(world, ranks - 1, -1, ranks, NULL, 0, &team) == 0);
    CHECK(shmem_team_my_pe(team) == ranks - 1 - me && shmem_team_get_config(team, 0, NULL) == 0);
    on_each_kind_of_memory(every_collective);
    char *block = shmem_malloc(2);
    for (int rank = 0; rank < ranks; rank++)
        CHECK(shmem_team_ptr(team, block + 1, ranks - 1 - rank) == shmem_ptr(block + 1, rank));
    CHECK(shmem_team_ptr(world, block, me) == block && !shmem_team_ptr(SHMEM_TEAM_INVALID, block, 0));
    CHECK(!shmem_team_ptr(team, block, ranks) && !shmem_team_ptr(team, block, -1));
    shmem_free(block);
    shmem_team_destroy(team);
    CHECK(shmem_team_split_strided(world, ranks - 1, 0, 1, NULL, 0, &team) == 0);
    CHECK(shmem_team_n_pes(team) == (me == ranks - 1 ? 1 : -1));
    shmem_team_destroy(team);

    CHECK(shmem_team_split_strided(world, 0, 0, 2, NULL, 0, &none) != 0 && !none);
    CHECK(shmem_team_split_strided(world, 0, -1, 2, NULL, 0, &none) != 0 && !none);
    CHECK(shmem_team_split_strided(world, 0, 1, ranks + 1, NULL, 0, &none) != 0 && !none);
    CHECK(shmem_team_split_strided(SHMEM_TEAM_INVALID, 0, 1, 1, NULL, 0, &none) != 0 && !none);
    CHECK(shmem_team_split_2d(world, 0, NULL, 0, &row, NULL, 0, &column) != 0 && !row && !column);
    CHECK(shmem_ctx_create(1 << 20, &context) != 0 && context == SHMEM_CTX_INVALID);
    shmem_ctx_quiet(context);
    shmem_ctx_destroy(context);
}

CASE(teams_run_out_and_come_back) {
    shmem_team_t teams[300];
    for (int round = 0; round < 2; round++) {
        int made = 0;
        while (shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, ranks, NULL, 0, &teams[made]) == 0) made++;
        CHECK(made == 254);
        while (made > 0) shmem_team_destroy(teams[--made]);
    }
}

/* A pSync array may be on the heap too. */
CASE(active_set_on_the_heap) {
    long *sync = shmem_calloc(SHMEM_SYNC_SIZE + 2, sizeof *sync), *total = sync + SHMEM_SYNC_SIZE, one = 1;
    for (int round = 0; round < 3; round++) {
        shmem_barrier(0, 0, ranks, sync);
        shmem_long_sum_to_all(total, &one, 1, 0, 0, ranks, total + 1, sync);
        CHECK(AT(*total) == ranks);
    }
    shmem_barrier_all();
    for (int at = 0; at < SHMEM_SYNC_SIZE; at++) CHECK(AT(sync[at]) == SHMEM_SYNC_VALUE);
    shmem_free(sync);
}

CASE(deprecated) {
    static long sync[_SHMEM_REDUCE_SYNC_SIZE], word, dest[256];
    static double total, work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
    start_pes(0);
    CHECK(_my_pe() == me && _num_pes() == ranks);
    shfree(shrealloc(shmalloc(8), 800));
    CHECK(shmem_fadd(&word, 2, next) == 0 && shmem_long_finc(&word, next) == 2);
    CHECK(shmem_cswap(&word, 3, 4, next) == 3 && shmem_swap(&word, 5, next) == 4);
    shmem_wait(&word, 0);

    /* The even and the odd ranks are two sets, which share the array. */
    int first = me % 2, size = (ranks - first + 1) / 2, index = me / 2;
    long mine[size];
    for (int at = 0; at < size; at++) mine[at] = me * 100 + at;
    double half = 0.5;
    dest[0] = -1;
    shmem_barrier(first, 1, size, sync);
    shmem_broadcast64(dest, mine, 1, 0, first, 1, size, sync);
    CHECK(dest[0] == (index == 0 ? -1 : first * 100));
    shmem_fcollect64(dest, mine, 1, first, 1, size, sync);
    CHECK(dest[size - 1] == (first + 2 * (size - 1)) * 100);
    shmem_collect64(dest, mine, index == 0 ? 0 : 1, first, 1, size, sync);
    CHECK(size == 1 || dest[0] == (first + 2) * 100);
    shmem_alltoall64(dest, mine, 1, first, 1, size, sync);
    CHECK(dest[0] == first * 100 + index);
    shmem_double_sum_to_all(&total, &half, 1, first, 1, size, work, sync);
    CHECK(total == 0.5 * size);
    shmem_sync(first, 1, size, sync);
    for (int at = 0; at < SHMEM_SYNC_SIZE; at++) CHECK(sync[at] == SHMEM_SYNC_VALUE);
}
