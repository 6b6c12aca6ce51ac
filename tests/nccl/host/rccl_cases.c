/* The cases of RCCL's one-sided suite. Rank 0 acts and only ever tests; rank 1 makes no calls. */
#include "host.h"

enum { BLOCKS = 16, SIGNAL_BYTES = 256, SIGNAL_AT = 64 };

/* `source` holds BLOCKS patterns of `len` bytes, `target` is untouched, and `signals` is zero. */
static struct {
    rma_job job;
    int contexts;
    size_t len;
    buffer source, target, signals;
} it;

static unsigned seed(int owner, int block) { return owner * BLOCKS + block; }

static rma_operation block(int index) {
    return (rma_operation){.context = index % it.contexts, .rank = 1, .len = it.len,
                           .from = &it.source, .from_offset = index * it.len,
                           .to = &it.target, .to_offset = index * it.len};
}

static rma_operation signalled(rma_operation put, uint32_t op, uint64_t value) {
    put.signals = &it.signals, put.op = op, put.value = value;
    return put;
}

static void finish(void *request) { OK(rma_await(it.job, request)); }

static bool has_block(int index, int owner) {
    return buffer_holds(&it.target, index * it.len, it.len, seed(owner, index));
}

static void put_basic(void) {
    if (rank == 0) finish(rma_put(it.job, block(0)));
    barrier();
    if (rank == 1) CHECK(has_block(0, 0) && buffer_untouched(&it.target, it.len, it.len));
}

static void get_basic(void) {
    if (rank != 0) return;
    finish(rma_get(it.job, block(0)));
    CHECK(has_block(0, 1) && buffer_untouched(&it.target, it.len, it.len));
}

static void flush_after_get(void) {
    if (rank != 0) return;
    void *get = rma_get(it.job, block(0)), *flush;
    OK(RMA_TABLE->iflush(it.job.contexts, 0, it.target.mr, 1, &flush));
    CHECK(flush);
    finish(flush);
    CHECK(has_block(0, 1));
    finish(get);
}

static void put_signal(uint32_t op, uint64_t value, uint64_t wanted) {
    if (rank == 0) finish(rma_put(it.job, signalled(block(0), op, value)));
    barrier();
    if (rank == 1) CHECK(buffer_word(&it.signals, 0) == wanted && has_block(0, 0));
}

static void put_signal_inc(void) { put_signal(SIGNAL_INC, 99, 1); }
static void put_signal_add(void) { put_signal(SIGNAL_ADD, 42, 42); }

static void put_signal_at_offset(void) {
    size_t half = it.len / 2;
    buffer_set(&it.signals, UNTOUCHED);
    buffer_write(&it.signals, SIGNAL_AT, &(uint64_t){0}, 8);
    buffer_fill(&it.source, half, half, 77);
    barrier();
    rma_operation put = signalled(block(0), SIGNAL_INC, 0);
    put.from_offset = put.to_offset = put.len = half, put.signal_offset = SIGNAL_AT;
    if (rank == 0) finish(rma_put(it.job, put));
    barrier();
    buffer_fill(&it.source, 0, it.len, seed(rank, 0));
    if (rank != 1) return;
    CHECK(buffer_untouched(&it.target, 0, half) && buffer_holds(&it.target, half, half, 77));
    CHECK(buffer_untouched(&it.target, it.len, half));
    EQUAL(buffer_word(&it.signals, SIGNAL_AT), 1);
    CHECK(buffer_untouched(&it.signals, 0, SIGNAL_AT));
    CHECK(buffer_untouched(&it.signals, SIGNAL_AT + 8, SIGNAL_BYTES - SIGNAL_AT - 8));
}

static void many_in_flight(void *(*start)(rma_job, rma_operation), int reader) {
    void *requests[BLOCKS];
    for (int at = 0; rank == 0 && at < BLOCKS; at++) requests[at] = start(it.job, block(at));
    for (int at = 0; rank == 0 && at < BLOCKS; at++) finish(requests[BLOCKS - 1 - at]);
    barrier();
    for (int at = 0; rank == reader && at < BLOCKS; at++) CHECK(has_block(at, 1 - reader));
}

static void multiple_puts_in_flight(void) { many_in_flight(rma_put, 1); }
static void multiple_gets_in_flight(void) { many_in_flight(rma_get, 0); }

static void mixed_put_get_and_signal(void) {
    if (rank == 0) {
        void *put = rma_put(it.job, block(0)), *get = rma_get(it.job, block(1));
        void *signal = rma_put(it.job, signalled(block(2), SIGNAL_INC, 0));
        finish(put), finish(get), finish(signal);
        CHECK(has_block(1, 1));
    }
    barrier();
    if (rank == 1) CHECK(has_block(0, 0) && has_block(2, 0) && buffer_word(&it.signals, 0) == 1);
}

static void put_signal_of_no_bytes(void) {
    rma_operation bare = signalled((rma_operation){.rank = 1}, SIGNAL_INC, 0);
    if (rank == 0) finish(rma_put(it.job, bare));
    barrier();
    if (rank == 1) CHECK(buffer_word(&it.signals, 0) == 1 && buffer_untouched(&it.target, 0, it.len));
}

static void put_signal_with_an_unknown_operation(void) {
    void *request;
    if (rank == 0) EQUAL(rma_try_put(it.job, signalled(block(0), 0x99, 1), &request), INVALID_ARGUMENT);
    barrier();
    if (rank == 1) CHECK(buffer_word(&it.signals, 0) == 0 && buffer_untouched(&it.target, 0, it.len));
}

static void put_signal_stress(void) {
    enum { WINDOW = 16 };
    int total = largest < MiB ? 200 : 10000;
    void *requests[WINDOW];
    for (int at = 0; rank == 0 && at < total + WINDOW; at++) {
        if (at >= WINDOW) finish(requests[at % WINDOW]);
        rma_operation put = signalled(block(at % WINDOW), SIGNAL_INC, 0);
        if (at < total) requests[at % WINDOW] = rma_put(it.job, put);
    }
    barrier();
    if (rank == 1) EQUAL(buffer_word(&it.signals, 0), total);
    for (int at = 0; rank == 1 && at < WINDOW; at++) CHECK(has_block(at, 0));
}

static const test_case at_each_size[] = {
    CASE(put_basic),               CASE(get_basic),               CASE(flush_after_get),
    CASE(put_signal_inc),          CASE(put_signal_add),          CASE(put_signal_at_offset),
    CASE(multiple_puts_in_flight), CASE(multiple_gets_in_flight), CASE(mixed_put_get_and_signal),
    {0},
};
static const test_case at_one_size[] = {
    CASE(put_signal_of_no_bytes), CASE(put_signal_with_an_unknown_operation),
    CASE(put_signal_stress), {0},
};

static void run_all(const test_case *cases, size_t len) {
    it.len = len;
    it.source = rma_window(it.job, BLOCKS * len, memory);
    it.target = rma_window(it.job, BLOCKS * len, memory);
    it.signals = rma_window(it.job, SIGNAL_BYTES, memory);
    for (int at = 0; at < BLOCKS; at++) buffer_fill(&it.source, at * len, len, seed(rank, at));
    for (; cases->name; cases++) {
        buffer_set(&it.target, UNTOUCHED);
        buffer_set(&it.signals, 0);
        barrier();
        cases->run();
        barrier();
        if (rank == 0) printf("rccl %s: %d contexts, %zu bytes\n", cases->name, it.contexts, len);
    }
    rma_window_free(it.job, &it.source);
    rma_window_free(it.job, &it.target);
    rma_window_free(it.job, &it.signals);
}

/* Half of the suite: the host's -m chooses how memory is registered. */
static void rccl_suite(void) {
    const size_t lens[] = {4 * KiB, 64 * KiB, MiB};
    for (it.contexts = 1; it.contexts <= 2; it.contexts++) {
        it.job = rma_open(it.contexts);
        for (int at = 0; at < COUNT(lens) && lens[at] <= largest; at++) run_all(at_each_size, lens[at]);
        run_all(at_one_size, 256);
        rma_close(it.job);
    }
}

const test_case rccl_cases[] = {CASE(rccl_suite), {0}};
