/* Cases that need a job or an environment of their own, and so belong to no group. */
#include <signal.h>
#include <unistd.h>

#include "host.h"

/* Rank 1 is lost with a send to it and a receive from it unfinished. */
static void lose_a_peer(int signal) {
    OK(net_init());
    ring it = ring_open();
    pass_round(it, 8, 1);
    barrier();
    while (rank == 1) pause();
    buffer own = net_buffer(it.send, 2 * largest);
    void *receive = post_recv(it.recv, &own, 0, largest, 1);
    void *send = post_send(it.send, &own, largest, largest, 0);
    signal_rank(1, signal);
    EQUAL(await_result(receive, NULL), REMOTE_ERROR);
    CHECK(warned("127.0.0.1:") && warned("tag 1"));
    EQUAL(await_result(receive, NULL), REMOTE_ERROR);
    EQUAL(await_result(send, NULL), REMOTE_ERROR);
    EQUAL(await_result(post_send(it.send, &own, largest, largest, 0), NULL), REMOTE_ERROR);
    EQUAL(await_result(post_recv(it.recv, &own, 0, 8, 1), NULL), REMOTE_ERROR);
    net_buffer_free(it.send, &own);
    ring_close(it);
    net_finalize();
    if (signal != SIGKILL) signal_rank(1, SIGKILL);
}

static void a_killed_peer_fails_test(void) { lose_a_peer(SIGKILL); }
static void a_frozen_peer_fails_test(void) { lose_a_peer(SIGSTOP); }

/* Run with a timeout longer than the job may take. */
static void closing_never_waits_for_a_frozen_peer(void) {
    OK(net_init());
    ring it = ring_open();
    buffer own = net_buffer(it.send, 16 * largest);
    post_recv(it.recv, &own, 0, own.len, 0);
    barrier();
    while (rank == 1) pause();
    post_send(it.send, &own, 0, 8, 1);
    post_send(it.send, &own, 0, own.len, 0);
    signal_rank(1, SIGSTOP);
    net_buffer_free(it.send, &own);
    ring_close(it);
    net_finalize();
    signal_rank(1, SIGKILL);
}

static void a_killed_rank_fails_one_sided_calls_by_name(void) {
    rma_job job = rma_open(1);
    buffer it = rma_window(job, 64, memory);
    barrier();
    while (rank == 1) pause();
    signal_rank(1, SIGSTOP);
    rma_operation put = {.rank = 1, .from = &it, .to = &it, .len = 8, .signals = &it, .op = SIGNAL_INC};
    void *first = rma_put(job, put), *second = rma_put(job, put), *get = rma_get(job, put), *window;
    signal_rank(1, SIGKILL);
    EQUAL(rma_await(job, second), REMOTE_ERROR);
    CHECK(warned("rank 1"));
    EQUAL(rma_await(job, first), REMOTE_ERROR);
    EQUAL(rma_await(job, get), REMOTE_ERROR);
    bool has_error = false;
    OK(RMA_TABLE->queryLastError(job.contexts, &has_error));
    CHECK(has_error);
    EQUAL(RMA_TABLE->regMrSym(job.group, &window, 8, PTR_HOST, 0, &window), REMOTE_ERROR);
    CHECK(warned("regMrSym: rank 1"));
    put.rank = 0, put.signals = NULL, put.to_offset = 8;
    OK(rma_await(job, rma_put(job, put)));
    rma_window_free(job, &it);
    rma_close(job);
}

static void a_rank_that_dies_before_it_connects_fails_the_group(void) {
    rma_job job;
    char handles[MAX_RANKS][HANDLE_BYTES];
    void *listener = rma_listen(&job, handles);
    while (rank == 1) pause();
    signal_rank(1, SIGKILL);
    EQUAL(rma_connect(&job, listener, handles), REMOTE_ERROR);
    CHECK(!job.group && warned("rank 1"));
    OK(RMA_TABLE->finalize(job.context));
}

/* Runs the commands in BREAK_RAIL and MEND_RAIL between messages over a virtual device. */
static void messages_survive_the_loss_of_a_rail(void) {
    OK(net_init());
    use_a_virtual_device();
    ring it = ring_open();
    for (int round = 0; round < 6; round++) {
        if (rank == 0 && round == 2) OK(system(getenv("BREAK_RAIL")));
        pass_round(it, largest, round);
    }
    barrier();
    if (rank == 0) OK(system(getenv("MEND_RAIL")));
    ring_close(it);
    net_finalize();
}

/* Rank 0 insists on one protocol and rank 1 on the other. */
static void ends_that_insist_on_different_protocols_are_told(void) {
    setenv("FERRYWIRE_NCCL_PROTOCOL", rank ? "rdma" : "sendrecv", 1);
    OK(net_init());
    char own[HANDLE_BYTES] = {0}, handles[MAX_RANKS][HANDLE_BYTES];
    void *listener, *comm;
    OK(net_listen(own, &listener));
    share_handles(own, handles);
    EQUAL(net_connect(handles[1 - rank], &comm), INVALID_USAGE);
    CHECK(warned("FERRYWIRE_NCCL_PROTOCOL"));
    OK(net_close_listen(listener));
    net_finalize();
}

/* Prints what `init` makes of the environment. */
static void describe(void) {
    int result = net_init();
    printf("init: %d\n", result);
    if (result != SUCCESS) return;
    for (int dev = 0; dev < net_devices(); dev++) {
        properties_v12 it = {0};
        OK(net_properties(dev, &it));
        printf("device %s port %d speed %d guid %016llx rail %d plane %d pci %s\n", it.name, it.port,
               it.speed, (unsigned long long)it.guid, it.railId, it.planeId, it.pciPath ?: "none");
    }
    net_finalize();
}

const test_case fault_cases[] = {
    CASE(a_killed_peer_fails_test),
    CASE(a_frozen_peer_fails_test),
    CASE(closing_never_waits_for_a_frozen_peer),
    CASE(a_killed_rank_fails_one_sided_calls_by_name),
    CASE(a_rank_that_dies_before_it_connects_fails_the_group),
    CASE(messages_survive_the_loss_of_a_rail),
    CASE(ends_that_insist_on_different_protocols_are_told),
    CASE(describe),
    {0},
};
