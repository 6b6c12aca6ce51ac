/* Puts, gets, signals and their order. */
#include "suite.h"

static shmem_ctx_t context;

#define TYPED(name, T)                                                        \
    static void move_##name(void *memory) {                                   \
        T *array = memory, mine[3] = {1, (T)(me + 2), 3}, back[6] = {0};      \
        shmem_##name##_put(array, mine, 3, next);                             \
        shmem_put_nbi(context, array + 3, mine, 2, next);                     \
        shmem_p(array + 5, (T)(me + 7), next);                                \
        shmem_ctx_##name##_p(context, array + 6, 9, next);                    \
        shmem_iput(array + 7, mine, 3, 2, 2, next);                           \
        if (sizeof(T) > 2) shmem_ctx_quiet(context); /* else the barrier does */ \
        shmem_barrier_all();                                                  \
        T from = (T)previous;                                                 \
        T expected[] = {1, from + 2, 3, 1, from + 2, from + 7, 9, 1, 0, 0, 3, 0}; \
        for (int at = 0; at < 12; at++) CHECK(AT(array[at]) == expected[at]); \
        CHECK(shmem_g((const T *)array + 5, next) == (T)(me + 7));            \
        CHECK(shmem_g(context, array + 6, next) == 9);                        \
        shmem_get(back, array + 1, 1, next);                                  \
        shmem_##name##_get_nbi(back + 1, array + 2, 1, next);                 \
        shmem_iget(context, back + 2, array + 7, 2, 3, 2, next);              \
        shmem_quiet();                                                        \
        CHECK(back[0] == mine[1] && back[1] == 3 && back[2] == 1);            \
        CHECK(back[3] == 0 && back[4] == 3 && back[5] == 0);                  \
    }
RMA_TYPES(TYPED)

static void move_every_type(void *memory) {
#define CALL(name, T) move_##name(memory = (char *)memory + 256);
    RMA_TYPES(CALL)
}

static void move_sizes(void *memory) {
    static const size_t lengths[] = {0, 1, 7, 28, 29, 257, 4097, 40001, ARENA_BYTES - 2};
    char *bytes = memory, on_stack[ARENA_BYTES];
    for (size_t at = 0; at < sizeof lengths / sizeof *lengths; at++) {
        size_t len = lengths[at];
        fill(on_stack, len, me + at);
        shmem_putmem(bytes + 1, on_stack, len, next);
        memset(on_stack, 0, len);
        shmem_barrier_all();
        CHECK(is_filled(bytes + 1, len, previous + at) && !AT(bytes[0]) && !AT(bytes[len + 1]));
        shmem_getmem(on_stack, bytes + 1, len, next);
        CHECK(is_filled(on_stack, len, me + at));
        shmem_barrier_all();
    }
    shmem_putmem(NULL, NULL, 0, next);

    uint16_t up[3] = {1, 2, 3}, down[3];
    shmem_iput16(bytes + 4, up, -1, 1, 3, next);
    shmem_fence();
    shmem_put128(bytes + 6, "fifteen letters", 1, next);
    shmem_quiet();
    shmem_get16(down, bytes, 3, next);
    shmem_get64(on_stack, bytes + 6, 2, next);
    CHECK(down[0] == 3 && down[2] == 1 && strcmp(on_stack, "fifteen letters") == 0);
}

/* Three blocks of two elements: from every third element, to every fourth, and back to every second. */
#define BLOCKS(name, T)                                                              \
    {                                                                                \
        T *array = (T *)(memory += 256), back[7] = {0};                              \
        T mine[8] = {1, 2, 9, 3, 4, 9, 5, (T)(me + 6)};                              \
        T expected[11] = {1, 2, 0, 0, 3, 4, 0, 0, 5, (T)(previous + 6), 0};          \
        shmem_##name##_ibput(array, mine, 4, 3, 2, 3, next);                         \
        shmem_ibput(context, array, mine, 4, 3, 0, 3, next);                         \
        shmem_barrier_all();                                                         \
        for (int at = 0; at < 11; at++) CHECK(AT(array[at]) == expected[at]);        \
        shmem_ibget(context, back, array, 2, 4, 2, 3, next);                         \
        for (int at = 0; at < 7; at++) CHECK(back[at] == (at == 6 ? 0 : mine[at + at / 2])); \
    }

static void move_blocks(void *arena) {
    char *memory = arena;
    RMA_TYPES(BLOCKS)
}

/* More blocks than one transfer takes, between two symmetric arrays. */
static void move_many_blocks(void *memory) {
    enum { COUNT = 20000 };
    char *packed = memory, *spread = packed + 4 * COUNT, back[4 * COUNT];
    for (int step = 0; step < 2; step++) {
        int to = step ? next : me;
        fill(packed, sizeof back, me + step);
        shmem_ibput16(spread, packed, 3, 2, 2, COUNT, to);
        shmem_quiet();
        shmem_ctx_ibget8(context, back, spread, 4, 6, 4, COUNT, to);
        CHECK(is_filled(back, sizeof back, me + step) && shmem_g(spread + 4, to) == 0);
        shmem_barrier_all();
    }
}

CASE(rma) {
    CHECK(shmem_ctx_create(0, &context) == 0);
    on_each_kind_of_memory(move_every_type);
    on_each_kind_of_memory(move_sizes);
    on_each_kind_of_memory(move_blocks);
    shmem_ctx_destroy(context);
}

CASE(many_blocks) {
    context = SHMEM_CTX_DEFAULT;
    on_each_kind_of_memory(move_many_blocks);
}

/* Gets show completion, as their bytes are in this rank's own memory. */
CASE(quiet_of_some_ranks) {
    enum { LEN = 1 << 20 };
    char *source = shmem_malloc(LEN), *from_next = calloc(2, LEN), *from_previous = from_next + LEN;
    fill(source, LEN, me);
    shmem_barrier_all();
    shmem_getmem_nbi(from_previous, source, LEN, previous);
    shmem_getmem_nbi(from_next, source, LEN, next);
    shmem_pe_quiet(NULL, 0);
    shmem_pe_quiet(&next, 1);
    CHECK(is_filled(from_next, LEN, next));
    /* What was passed over is still the context's. */
    shmem_quiet();
    CHECK(is_filled(from_previous, LEN, previous));

    /* A team's context numbers the ranks as the team does. */
    shmem_team_t reversed;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, ranks - 1, -1, ranks, NULL, 0, &reversed) == 0);
    CHECK(shmem_team_create_ctx(reversed, 0, &context) == 0);
    int member = ranks - 1 - previous;
    shmem_ctx_getmem_nbi(context, from_next, source, LEN, member);
    shmem_ctx_pe_quiet(context, &member, 1);
    CHECK(is_filled(from_next, LEN, previous));
    shmem_ctx_pe_quiet(SHMEM_CTX_INVALID, &member, 1);
    shmem_team_destroy(reversed);
    shmem_free(source);
    free(from_next);
}

/* Sessions nest and end as the specification allows, and change no result. */
CASE(sessions) {
    long *counter = shmem_calloc(1, sizeof *counter);
    const shmem_ctx_session_config_t config = {.total_ops = 10};
    shmem_ctx_session_start(SHMEM_CTX_INVALID, 0, NULL, 0);
    shmem_ctx_session_start(SHMEM_CTX_DEFAULT, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    shmem_ctx_session_start(SHMEM_CTX_DEFAULT, 0, &config, SHMEM_CTX_SESSION_TOTAL_OPS);
    for (int call = 0; call < 20; call++) shmem_atomic_inc(counter, next);
    shmem_quiet();
    CHECK(shmem_atomic_fetch(counter, next) == 20);
    shmem_ctx_session_stop(SHMEM_CTX_DEFAULT);
    shmem_ctx_session_stop(SHMEM_CTX_DEFAULT);
    shmem_free(counter);
}

static uint64_t *signal_word;

static void signal_data(void *memory) {
    static const size_t lengths[] = {0, 8, 1000, 100000};
    char on_stack[100000];
    for (uint64_t round = 0; round < 8; round++) {
        size_t len = lengths[round / 2];
        uint64_t expected = shmem_signal_fetch(signal_word) + 5;
        fill(on_stack, len, me + round);
        shmem_barrier_all();
        if (round % 2)
            shmem_putmem_signal_nbi(memory, on_stack, len, signal_word, 5, SHMEM_SIGNAL_ADD, next);
        else
            shmem_put_signal((char *)memory, on_stack, len, signal_word, expected, SHMEM_SIGNAL_SET, next);
        CHECK(shmem_signal_wait_until(signal_word, SHMEM_CMP_GE, expected) == expected);
        CHECK(is_filled(memory, len, previous + round));
        shmem_quiet();
    }

    shmem_barrier_all();
    shmem_signal_set(signal_word, 1000, next);
    shmem_fence();
    shmem_signal_add(SHMEM_CTX_DEFAULT, signal_word, 1 + me, next);
    CHECK(shmem_signal_wait_until(signal_word, SHMEM_CMP_GT, 1000) == 1001u + previous);
    shmem_barrier_all();
    shmem_signal_set(SHMEM_CTX_DEFAULT, signal_word, 2, next);
    shmem_fence();
    shmem_signal_add(signal_word, 3, next);
    shmem_barrier_all();
    CHECK(shmem_signal_fetch(signal_word) == 5);
}

CASE(signals) {
    static uint64_t in_data;
    signal_word = &in_data;
    on_each_kind_of_memory(signal_data);
    signal_word = shmem_calloc(1, 8);
    on_each_kind_of_memory(signal_data);
    shmem_free(signal_word);
}

/* Every so often a round is long enough to be split over rails, so that later puts can overtake. */
static size_t round_length(size_t round) { return round % 64 ? 8 + round % 300 : 1 << 20; }

CASE(barrier_completes_puts) {
    char *buffers = shmem_malloc(3 << 20), *source = buffers + (2 << 20);
    for (size_t round = 0; round < parameter; round++) {
        char *inbox = buffers + (round % 2 << 20);
        fill(source, round_length(round), round + me);
        shmem_putmem_nbi(inbox, source, round_length(round), next);
        shmem_barrier_all();
        CHECK(is_filled(inbox, round_length(round), round + previous));
    }
    shmem_free(buffers);
}

CASE(fence_orders_puts) {
    static size_t flag;
    char *inbox = shmem_malloc(2 << 20), *source = inbox + (1 << 20);
    for (size_t round = 0; round < parameter; round++) {
        size_t len = round_length(round * 16);
        fill(source, len, round + me);
        shmem_putmem_nbi(inbox, source, len, next);
        shmem_fence();
        shmem_p(&flag, round + 1, next);
        shmem_wait_until(&flag, SHMEM_CMP_EQ, round + 1);
        CHECK(is_filled(inbox, len, round + previous));
        shmem_barrier_all();
    }
    shmem_free(inbox);
}
