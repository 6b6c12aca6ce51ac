/* The one-sided contract beyond RCCL's suite. */
#include "host.h"

static buffer zeroed_window(rma_job job, size_t len) {
    buffer it = rma_window(job, len, memory);
    buffer_set(&it, 0);
    barrier();
    return it;
}

/* NCCL keeps 256 requests in flight to each rank, itself included, and takes a null one as fatal. */
static void every_rank_puts_to_every_rank_with_no_back_pressure(rma_job job) {
    enum { DEPTH = MAX_REQUESTS * MAX_RECVS + 1, BYTES = DEPTH * 8 };
    buffer from = rma_window(job, BYTES, memory), to = rma_window(job, ranks * BYTES, memory);
    buffer signals = zeroed_window(job, 8);
    buffer_fill(&from, 0, BYTES, rank);
    static void *requests[MAX_RANKS * DEPTH];
    for (int at = 0; at < ranks * DEPTH; at++) {
        size_t offset = at / ranks * 8;
        requests[at] = rma_put(job, (rma_operation){
            .context = at / ranks % 2, .rank = at % ranks, .len = 8, .from = &from, .to = &to,
            .from_offset = offset, .to_offset = rank * BYTES + offset,
            .signals = &signals, .op = SIGNAL_ADD, .value = 3, .is_weak = at % 3 == 0});
    }
    /* Progress alone must be enough for the signals to go. */
    for (; buffer_word(&signals, 0) != 3u * ranks * DEPTH; relax())
        OK(RMA_TABLE->rmaProgress(job.contexts));
    for (int other = 0; other < ranks; other++) CHECK(buffer_holds(&to, other * BYTES, BYTES, other));
    for (int at = 0; at < ranks * DEPTH; at++) OK(rma_await(job, requests[at]));
    bool has_error = true;
    OK(RMA_TABLE->queryLastError(job.contexts, &has_error));
    CHECK(!has_error);
    barrier();
    rma_window_free(job, &from), rma_window_free(job, &to), rma_window_free(job, &signals);
}

/* In odd rounds a weak signal has the data as its own put. In even ones a strong signal with a few
 * bytes follows a long put, which it would overtake if it could. */
static void a_signal_is_never_seen_before_its_data(rma_job job) {
    enum { TAIL = 8 };
    buffer from = rma_window(job, largest, memory), to = rma_window(job, largest, memory);
    buffer signals = zeroed_window(job, 8);
    for (unsigned round = 1; round <= (largest < MiB ? 4 : 20); round++) {
        rma_operation put = {.rank = 1, .from = &from, .to = &to, .len = largest}, last = put;
        last.signals = &signals, last.op = SIGNAL_INC, last.is_weak = round % 2;
        if (rank == 0) {
            buffer_fill(&from, 0, largest, round);
            if (!last.is_weak) put.len = last.from_offset = last.to_offset = largest - TAIL;
            last.len -= last.to_offset;
            void *first = last.is_weak ? NULL : rma_put(job, put);
            OK(rma_await(job, rma_put(job, last)));
            if (first) OK(rma_await(job, first));
        } else if (rank == 1) {
            while (buffer_word(&signals, 0) != round) relax();
            /* The end of the long put comes last, so it is looked at first. */
            uint64_t end = buffer_word(&to, largest - 2 * TAIL);
            CHECK(buffer_holds(&to, 0, largest, round) && end == buffer_word(&to, largest - 2 * TAIL));
        }
        barrier();
    }
    rma_window_free(job, &from), rma_window_free(job, &to), rma_window_free(job, &signals);
}

static void a_buffer_registered_again_keeps_its_window(rma_job job) {
    buffer it = rma_window(job, 64, memory), other = buffer_new(64, memory);
    int type = memory == HOST_MEMORY ? PTR_HOST : PTR_CUDA;
    void *again, *mixed;
    OK(RMA_TABLE->regMrSym(job.group, it.data, 32, type, 0, &again));
    CHECK(again == it.mr);
    /* Only if every rank gives that buffer. */
    OK(RMA_TABLE->regMrSym(job.group, rank ? other.data : it.data, 64, type, 0, &mixed));
    CHECK(mixed != it.mr);
    OK(RMA_TABLE->deregMrSym(job.group, again));
    other.mr = mixed;
    buffer_fill(&it, 0, 64, 9);
    if (rank == 0)
        OK(rma_await(job, rma_put(job, (rma_operation){.rank = 1, .from = &it, .to = &other, .len = 64})));
    barrier();
    if (rank == 1) CHECK(buffer_holds(&other, 0, 64, 9));
    rma_window_free(job, &it), rma_window_free(job, &other);
    EQUAL(RMA_TABLE->deregMrSym(job.group, again), INTERNAL_ERROR);
}

/* The host may have mapped that part anew. */
static void the_deregistered_part_of_a_window_does_not_serve_again(rma_job job) {
    buffer it = rma_window(job, 64, memory);
    int type = memory == HOST_MEMORY ? PTR_HOST : PTR_CUDA;
    void *start, *whole;
    OK(RMA_TABLE->regMrSym(job.group, it.data, 32, type, 0, &start));
    OK(RMA_TABLE->deregMrSym(job.group, it.mr));
    OK(RMA_TABLE->regMrSym(job.group, it.data, 64, type, 0, &whole));
    CHECK(whole != start);
    OK(RMA_TABLE->deregMrSym(job.group, start));
    it.mr = whole;
    rma_window_free(job, &it);
}

static void a_registration_that_fails_on_one_rank_fails_on_all(rma_job job) {
    char bytes[8];
    void *window;
    int result = rank == 1 ? RMA_TABLE->regMrSymDmaBuf(job.group, bytes, 8, PTR_CUDA, 0, -1, 0, &window)
                           : RMA_TABLE->regMrSym(job.group, bytes, 8, PTR_HOST, 0, &window);
    EQUAL(result, rank == 1 ? INVALID_ARGUMENT : REMOTE_ERROR);
    CHECK(!window && warned(rank == 1 ? "descriptor" : "rank 1"));
}

static void operations_out_of_range_are_refused_and_move_nothing(rma_job job) {
    buffer from = zeroed_window(job, 64), to = rma_window(job, 64, memory);
    const rma_operation good = {.rank = 1, .from = &from, .to = &to, .len = 8, .signals = &to, .op = SIGNAL_INC};
    rma_operation wrong[] = {good, good, good, good, good, good, good, good};
    wrong[0].to_offset = 57, wrong[1].from_offset = -4, wrong[2].len = 65, wrong[3].rank = ranks;
    wrong[4].context = 2, wrong[5].context = -1, wrong[6].signal_offset = 4, wrong[7].signal_offset = 64;
    for (int at = 0; at < COUNT(wrong); at++) {
        void *request;
        EQUAL(rma_try_put(job, wrong[at], &request), INVALID_ARGUMENT);
    }
    barrier();
    CHECK(buffer_untouched(&to, 0, 64));
    rma_window_free(job, &from), rma_window_free(job, &to);
}

static void one_sided_operations_keep_to_the_contract(void) {
    enum { GIN_PROXY = 2 };
    rma_job job = rma_open(2);
    properties_v12 properties;
    OK(RMA_TABLE->getProperties(0, &properties));
    CHECK(properties.netDeviceType == GIN_PROXY && properties.maxRecvs == MAX_RECVS);
    if (version >= 16) {
        rma_properties of_group = {.flushesAllPutsOnAnySignal = true};
        OK(((rma_v16 *)table)->getRmaProperties(job.group, &of_group));
        CHECK(!of_group.flushesAllPutsOnAnySignal);
    }
    operations_out_of_range_are_refused_and_move_nothing(job);
    a_registration_that_fails_on_one_rank_fails_on_all(job);
    a_buffer_registered_again_keeps_its_window(job);
    the_deregistered_part_of_a_window_does_not_serve_again(job);
    every_rank_puts_to_every_rank_with_no_back_pressure(job);
    a_signal_is_never_seen_before_its_data(job);
    rma_close(job);
}

static void move(rma_job job, void *(*start)(rma_job, rma_operation), const buffer *from, const buffer *to, size_t len) {
    OK(rma_await(job, start(job, (rma_operation){.rank = rank, .from = from, .to = to, .len = len})));
}

/* It passes where every copy by the driver fails, as only the NIC touches the two other windows. */
static void signals_need_no_copy_by_the_driver(void) {
    rma_job job = rma_open(1);
    buffer host = rma_window(job, largest, HOST_MEMORY);
    buffer from = rma_register(job, buffer_allocate(largest, memory));
    buffer to = rma_register(job, buffer_allocate(largest, memory));
    buffer signals = rma_register(job, buffer_allocate(8, memory));
    buffer_set(&host, 0);
    move(job, rma_put, &host, &signals, 8);
    const size_t lens[] = {8, 4 * KiB, 16 * KiB, largest, 0};
    for (int at = 0; at < COUNT(lens); at++) {
        buffer_fill(&host, 0, lens[at], at * ranks + rank);
        move(job, rma_put, &host, &from, lens[at]);
        barrier();
        OK(rma_await(job, rma_put(job, (rma_operation){
            .rank = (rank + 1) % ranks, .from = &from, .to = &to, .len = lens[at],
            .signals = &signals, .op = SIGNAL_ADD, .value = 7, .is_weak = at % 2})));
        barrier();
        move(job, rma_get, &to, &host, lens[at]);
        CHECK(buffer_holds(&host, 0, lens[at], at * ranks + (rank + ranks - 1) % ranks));
        move(job, rma_get, &signals, &host, 8);
        EQUAL(buffer_word(&host, 0), 7 * (at + 1));
    }
    barrier();
    rma_window_free(job, &host), rma_window_free(job, &from);
    rma_window_free(job, &to), rma_window_free(job, &signals);
    rma_close(job);
}

const test_case rma_cases[] = {
    CASE(one_sided_operations_keep_to_the_contract), CASE(signals_need_no_copy_by_the_driver), {0}};
