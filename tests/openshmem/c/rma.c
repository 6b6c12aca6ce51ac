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
        for (int at = 0; at < 12; at++) CHECK(array[at] == expected[at]);     \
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
        CHECK(is_filled(bytes + 1, len, previous + at) && !bytes[0] && !bytes[len + 1]);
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

CASE(rma) {
    CHECK(shmem_ctx_create(0, &context) == 0);
    on_each_kind_of_memory(move_every_type);
    on_each_kind_of_memory(move_sizes);
    shmem_ctx_destroy(context);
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
