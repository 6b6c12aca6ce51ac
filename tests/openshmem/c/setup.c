/* Set-up, the heap, threads and profiling. */
#include <pshmem.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "suite.h"

static long initialised = 42;

CASE(setup) {
    int major, minor, level, on_stack;
    char name[SHMEM_MAX_NAME_LEN];
    shmem_info_get_version(&major, &minor);
    shmem_info_get_name(name);
    shmem_query_thread(&level);
    CHECK(major == SHMEM_MAJOR_VERSION && minor == SHMEM_MINOR_VERSION);
    CHECK(strcmp(name, SHMEM_VENDOR_STRING) == 0 && level == SHMEM_THREAD_MULTIPLE);
    CHECK(shmem_pe_accessible(next) && !shmem_pe_accessible(ranks) && !shmem_pe_accessible(-1));
    CHECK(shmem_addr_accessible(&initialised, next) && !shmem_addr_accessible(&on_stack, next));
    CHECK(shmem_g(&initialised, next) == 42);

    /* A child neither shares the variables nor finalizes for its parent. */
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        initialised = 0;
        exit(0);
    }
    CHECK(waitpid(child, &on_stack, 0) == child && on_stack == 0 && initialised == 42);
}

CASE(memory) {
    CHECK(!shmem_malloc(0) && !shmem_calloc(0, 8) && !shmem_align(64, 0));
    CHECK(!shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX / 2, 4) && !shmem_align(24, 8));
    shmem_free(NULL);

    char *block = shmem_malloc_with_hints(100, SHMEM_MALLOC_ATOMICS_REMOTE);
    char *aligned = shmem_align(1 << 16, 1), *wall = shmem_malloc(100);
    CHECK((uintptr_t)aligned % (1 << 16) == 0 && (uintptr_t)wall % _Alignof(max_align_t) == 0);
    fill(block, 100, me);
    CHECK(!shmem_realloc(block, SIZE_MAX / 2));
    char *moved = shmem_realloc(block, 1 << 17), theirs[100];
    shmem_getmem(theirs, moved, 100, next);
    CHECK(moved != block && is_filled(theirs, 100, next));
    CHECK(shmem_realloc(moved, 50) == moved && !shmem_realloc(moved, 0));
    char *zeroed = shmem_calloc(10, 10);
    CHECK(zeroed == block && memcmp(copy_anywhere(theirs, zeroed, 100), (char[100]){0}, 100) == 0);

    /* The shared team is exactly the ranks that shmem_ptr reaches. */
    SET(*wall, me);
    shmem_barrier_all();
    for (int rank = 0; rank < ranks; rank++) {
        char *there = shmem_ptr(wall, rank);
        int shared = shmem_team_translate_pe(SHMEM_TEAM_WORLD, rank, SHMEM_TEAM_SHARED) >= 0;
        CHECK(shared ? there && AT(*there) == rank : !there);
    }
    CHECK(shmem_ptr(&initialised, me) == &initialised && !shmem_ptr(theirs, me));
    shmem_free(zeroed);
    shmem_free(aligned);
    shmem_free(wall);
}

static int is_initialized(void) {
    int answer = -1;
    shmem_query_initialized(&answer);
    return answer;
}

/* Only the last finalize of a series ends the library, which can then start afresh. */
CASE(restarts) {
    static int inbox;
    for (int round = 1; round <= 2; round++) {
        int level, *block = shmem_malloc(sizeof *block);
        shmem_team_t team;
        shmem_ctx_t context;
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, ranks, NULL, 0, &team) == 0);
        CHECK(shmem_team_create_ctx(team, 0, &context) == 0);
        shmem_init();
        CHECK(shmem_init_thread(SHMEM_THREAD_SINGLE, &level) == 0);
        shmem_p(block, me, next);
        shmem_finalize();
        CHECK(is_initialized() && AT(*block) == previous);
        shmem_finalize();
        shmem_p(context, &inbox, round, next);
        shmem_finalize();
        CHECK(!is_initialized() && inbox == round);
        shmem_init();
        CHECK(is_initialized() && shmem_my_pe() == me && shmem_n_pes() == ranks);
    }
}

CASE(heap_holds) {
    void *block = shmem_malloc(parameter);
    CHECK(block && !shmem_malloc(8192));
    shmem_free(block);
}

CASE(shared_ranks) { CHECK(shmem_team_n_pes(SHMEM_TEAM_SHARED) == (int)parameter); }

enum { THREADS = 3, ROUNDS = 20 };
static long counter, lock, guarded, sums[THREADS];
static shmem_team_t parents[THREADS];

static void *thread_main(void *argument) {
    long index = (long)argument;
    shmem_ctx_t context;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &context) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        shmem_atomic_inc(round % 2 ? context : SHMEM_CTX_DEFAULT, &counter, 0);
        shmem_set_lock(&lock);
        shmem_p(&guarded, shmem_g(&guarded, 0) + 1, 0);
        shmem_clear_lock(&lock);

        shmem_team_t team;
        CHECK(shmem_team_split_strided(parents[index], 0, 1, ranks, NULL, 0, &team) == 0);
        long part = index + round;
        shmem_sum_reduce(team, &sums[index], &part, 1);
        CHECK(sums[index] == part * ranks);
        shmem_team_destroy(team);
    }
    shmem_ctx_destroy(context);
    return NULL;
}

CASE(threads) {
    pthread_t threads[THREADS];
    for (long index = 0; index < THREADS; index++)
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, ranks, NULL, 0, &parents[index]) == 0);
    for (long index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, thread_main, (void *)index) == 0);
    for (long index = 0; index < THREADS; index++) pthread_join(threads[index], NULL);
    shmem_barrier_all();
    CHECK(me != 0 || (counter == THREADS * ROUNDS * ranks && guarded == counter));
    for (long index = 0; index < THREADS; index++) shmem_team_destroy(parents[index]);
}

static int barriers_seen;

void shmem_barrier_all(void) {
    barriers_seen++;
    pshmem_barrier_all();
}

CASE(profiling) {
    int before = barriers_seen;
    shmem_pcontrol(2, "ignored", 1.5);
    shmem_free(shmem_malloc(8));
    shmem_barrier_all();
    CHECK(barriers_seen == before + 1);
}

/* The heap has `parameter` bytes, a power of two, and is empty. */
CASE(alignments) {
    for (size_t alignment = 8; alignment <= parameter; alignment *= 2) {
        char *before = alignment < parameter ? shmem_malloc(8) : NULL;
        int *block = shmem_align(alignment, sizeof *block);
        CHECK(block && (uintptr_t)block % alignment == 0);
        shmem_p(block, me, next);
        shmem_barrier_all();
        CHECK(AT(*block) == previous);
        shmem_free(block);
        shmem_free(before);
    }
}

CASE(refusals) {
    void *block = shmem_malloc(1024);
    CHECK(!shmem_malloc(1 << 30) && !shmem_calloc(SIZE_MAX, 2) && !shmem_realloc(block, 1 << 29));
    CHECK(!shmem_align(24, 8));
    shmem_free(block);
}
