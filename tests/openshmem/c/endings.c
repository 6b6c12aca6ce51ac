/* Jobs that end early. The last rank is the one that does something; the others wait. */
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "suite.h"

static long never;

static int is_culprit(void) {
    printf("pid %d\n", (int)getpid());
    if (me == ranks - 1) fflush(stdout);
    shmem_barrier_all();
    return me == ranks - 1;
}

CASE(raises) {
    if (is_culprit()) raise((int)parameter);
}

CASE(exits) {
    if (is_culprit()) exit((int)parameter);
}

CASE(global_exit) {
    atexit(shmem_finalize);
    if (is_culprit()) shmem_global_exit((int)parameter);
    /* Not even a rank that never calls the library goes on. */
    if (me == 0) pause();
    shmem_long_wait_until(&never, SHMEM_CMP_NE, 0);
}

CASE(exits_with_a_lock) {
    if (me == ranks - 1) shmem_set_lock(&never);
    if (is_culprit()) exit(0);
    shmem_set_lock(&never);
}

/* The heap has 4 KiB. */
CASE(overruns_the_heap) {
    char *heap = shmem_malloc(4096);
    shmem_char_p(heap + 4095, 1, 0);
    if (is_culprit()) shmem_char_p(heap + 4096, 1, 0);
}

CASE(all_exit_without_finalizing) { exit(0); }

CASE(misuse) {
    long on_stack = 0, *heap = shmem_malloc(64);
    size_t counts[ranks], expected[ranks], places[ranks];
    for (int at = 0; at < ranks; at++) counts[at] = expected[at] = 1, places[at] = 0;
    if (is_culprit()) {
        fprintf(stderr, "stack %p\n", (void *)&on_stack);
        switch (parameter) {
        case 0: shmem_long_p(&on_stack, 1, 0); break;
        case 1: shmem_getmem(&on_stack, heap, SIZE_MAX, 0); break;
        case 2: shmem_long_atomic_inc(heap, ranks); break;
        case 3: shmem_long_atomic_inc((long *)((char *)heap + 4), 0); break;
        case 4: shmem_free(heap + 1); break;
        case 5: shmem_ctx_long_p(SHMEM_CTX_INVALID, heap, 1, 0); break;
        case 6: shmem_long_wait_until(heap, 99, 0); break;
        case 7: shmem_clear_lock(&never); break;
        case 8: counts[0] = 2; break;
        case 9: shmem_pe_quiet(&ranks, 1); break;
        case 10: shmem_long_ibput(heap, heap, 1, 1, SIZE_MAX / 4, 2, 0); break;
        case 11: shmem_team_destroy(SHMEM_TEAM_WORLD); break;
        }
    }
    if (parameter == 8) shmemx_alltoallvmem(SHMEM_TEAM_WORLD, heap, expected, places, heap + 4, counts, places);
}

/* The last rank leaves, and the others wait for a word in the way that `parameter` picks. */
static void *wait_in_vain(void *unused) {
    static uint64_t signal_word;
    size_t found;
    switch (parameter) {
    case 1: shmem_signal_wait_until(&signal_word, SHMEM_CMP_NE, 0); break;
    case 2: shmem_long_wait_until_some(&never, 1, &found, NULL, SHMEM_CMP_NE, 0); break;
    default: shmem_long_wait_until(&never, SHMEM_CMP_NE, 0);
    }
    return unused;
}

CASE(waits_for_a_leaver) {
    pthread_t thread;
    if (is_culprit()) exit(0);
    if (parameter < 3) wait_in_vain(NULL);
    pthread_create(&thread, NULL, wait_in_vain, NULL);
    pthread_join(thread, NULL);
}

static void *write_late(void *word) {
    sleep(4);
    shmem_long_atomic_set(word, 1, 0);
    return NULL;
}

/* Three ranks, of which the last leaves. Rank 0's word comes from rank 1, then from its own thread. */
CASE(waits_beside_a_leaver) {
    static long words[2];
    pthread_t thread;
    if (me == 1) write_late(&words[0]);
    if (me != 0) exit(0);
    shmem_long_wait_until(&words[0], SHMEM_CMP_NE, 0);
    pthread_create(&thread, NULL, write_late, &words[1]);
    shmem_long_wait_until(&words[1], SHMEM_CMP_NE, 0);
    puts("satisfied");
    exit(0);
}

static void save_slowly(void) {
    sleep(parameter);
    puts("saved");
}

CASE(saves_at_exit) {
    if (!is_culprit()) return;
    atexit(save_slowly);
    shmem_global_exit(0);
}
