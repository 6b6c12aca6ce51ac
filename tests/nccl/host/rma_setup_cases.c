/* How the one-sided tables start, or do not. Each case needs a setting of its own. */
#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "host.h"

static void the_one_sided_table_declines_and_leaves_nothing(void) {
    int threads = count_entries("/proc/self/task");
    void *context = NULL;
    EQUAL(RMA_TABLE->init(&context, 1, log_line), INVALID_USAGE);
    CHECK(!context);
    while (count_entries("/proc/self/task") > threads) relax();
}

/* It stands for a user who gives up, so it acts by the clock. */
static void *abort_after(void *milliseconds) {
    usleep((uintptr_t)milliseconds * 1000);
    abort_flag = 1;
    return NULL;
}

/* After a second, connect asks the missing rank whether it lives, and a frozen one never says. */
static void connect_ends_when_it_is_aborted(void) {
    const uintptr_t delays[] = {50, 2500};
    for (int at = 0; at < COUNT(delays); at++) {
        rma_job job;
        char handles[MAX_RANKS][HANDLE_BYTES];
        void *listener = rma_listen(&job, handles);
        if (rank == 0) {
            pthread_t user;
            signal_rank(1, SIGSTOP);
            time_t start = time(NULL);
            abort_flag = 0;
            OK(pthread_create(&user, NULL, abort_after, (void *)delays[at]));
            EQUAL(rma_connect(&job, listener, handles), INTERNAL_ERROR);
            CHECK(!job.group && warned("aborted") && time(NULL) - start < 60);
            OK(pthread_join(user, NULL));
            signal_rank(1, SIGCONT);
        }
        barrier();
        if (rank != 0) OK(RMA_TABLE->closeListen(listener));
        OK(RMA_TABLE->finalize(job.context));
    }
}

/* For a net table too, as NCCL reads both. */
static void print_how_devices_reach_gpus(void) {
    void *context;
    properties_v12 it;
    OK(version < 13 ? net_init() : RMA_TABLE->init(&context, 1, log_line));
    OK(version < 13 ? net_properties(1, &it) : RMA_TABLE->getProperties(1, &it));
    printf("v%d %s at %s, forceFlush %d\n", version, it.name, strrchr(it.pciPath, '/') + 1, it.forceFlush);
    if (version < 13) net_finalize();
    else OK(RMA_TABLE->finalize(context));
}

const test_case rma_setup_cases[] = {
    CASE(the_one_sided_table_declines_and_leaves_nothing), CASE(connect_ends_when_it_is_aborted),
    CASE(print_how_devices_reach_gpus), {0}};
