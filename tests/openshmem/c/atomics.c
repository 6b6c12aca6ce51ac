/* Atomics, locks, waits and tests. */
#include "suite.h"

/* Each rank works on the next one's words, and checks that the neighbouring word is untouched. */
#define EXTENDED(name, T)                                             \
    {                                                                 \
        T *word = (T *)(memory += 16), old = 0;                       \
        shmem_##name##_atomic_set(word, 5, next);                     \
        shmem_fence();                                                \
        CHECK(shmem_atomic_swap(word, (T)-3, next) == 5);             \
        CHECK(shmem_atomic_fetch((const T *)word, next) == (T)-3);    \
        shmem_atomic_swap_nbi(&old, word, 7, next);                   \
        shmem_quiet();                                                \
        CHECK(old == (T)-3);                                          \
        shmem_atomic_fetch_nbi(SHMEM_CTX_DEFAULT, &old, word, next);  \
        shmem_quiet();                                                \
        CHECK(old == 7 && shmem_g(word + 1, next) == 0);              \
    }

#define STANDARD(name, T)                                                     \
    {                                                                         \
        T *word = (T *)(memory += 16), old[3];                                \
        CHECK(shmem_##name##_atomic_fetch_add(word, (T)-1, next) == 0);       \
        CHECK(shmem_atomic_compare_swap(word, 1, 9, next) == (T)-1);          \
        CHECK(shmem_atomic_fetch_inc(word, next) == (T)-1);                   \
        CHECK(shmem_atomic_compare_swap(word, 0, 10, next) == 0);             \
        shmem_atomic_inc(word, next);                                         \
        shmem_atomic_add(SHMEM_CTX_DEFAULT, word, 4, next);                   \
        shmem_quiet();                                                        \
        shmem_atomic_compare_swap_nbi(&old[0], word, 15, 20, next);           \
        shmem_quiet();                                                        \
        shmem_atomic_fetch_inc_nbi(&old[1], word, next);                      \
        shmem_atomic_fetch_add_nbi(&old[2], word, 1, next);                   \
        shmem_quiet();                                                        \
        CHECK(old[0] == 15 && old[1] + old[2] == 41);                         \
        CHECK(shmem_g(word, next) == 22 && shmem_g(word + 1, next) == 0);     \
    }

#define BITWISE(name, T)                                                  \
    {                                                                     \
        T *word = (T *)(memory += 16), old[3];                            \
        CHECK(shmem_##name##_atomic_fetch_or(word, 0x3c, next) == 0);     \
        CHECK(shmem_atomic_fetch_and(word, 0x0f, next) == 0x3c);          \
        CHECK(shmem_atomic_fetch_xor(word, 0x05, next) == 0x0c);          \
        shmem_atomic_or(word, 0x31, next);                                \
        shmem_atomic_and(word, ~(T)0x08, next);                           \
        shmem_atomic_xor(word, 0x42, next);                               \
        shmem_quiet();                                                    \
        shmem_atomic_fetch_or_nbi(&old[0], word, 0x01, next);             \
        shmem_atomic_fetch_and_nbi(&old[1], word, 0xff, next);            \
        shmem_atomic_fetch_xor_nbi(&old[2], word, 0, next);               \
        shmem_quiet();                                                    \
        CHECK(old[0] == 0x73 && old[1] == 0x73 && old[2] == 0x73);        \
    }

static void every_atomic(void *arena) {
    char *memory = arena;
    WORDS(EXTENDED) FLOATS(EXTENDED) WORDS(STANDARD) BITWISE_WORDS(BITWISE)
}

CASE(atomics) { on_each_kind_of_memory(every_atomic); }

/* Every ticket is drawn exactly once: their sum shows it. */
static void draw_tickets(void *memory) {
    long *counter = memory, *sum = counter + 1, mine = 0, all = (long)parameter * ranks;
    long *finished = counter + 2, *extra = counter + 3, drawn = 0;
    for (size_t draw = 0; draw < parameter; draw++) mine += shmem_atomic_fetch_inc(counter, 0);
    shmem_atomic_inc(finished, 0);
    /* The quick ranks keep contending until the slow ones are done. */
    for (; shmem_atomic_fetch(finished, 0) < ranks; drawn++) mine += shmem_atomic_fetch_inc(counter, 0);
    shmem_atomic_add(sum, mine, 0);
    shmem_atomic_add(extra, drawn, 0);
    shmem_barrier_all();
    all += AT(*extra);
    CHECK(me != 0 || (AT(*counter) == all && AT(*sum) == all * (all - 1) / 2));
}

CASE(counter) { on_each_kind_of_memory(draw_tickets); }

static void contend(void *memory) {
    long *lock = memory, *guarded = lock + 1;
    if (me == 0) shmem_set_lock(lock);
    shmem_barrier_all();
    CHECK(shmem_test_lock(lock) == 1);
    shmem_barrier_all();
    if (me == 0) shmem_clear_lock(lock);
    for (int round = 0; round < 20; round++) {
        if (round % 4) shmem_set_lock(lock);
        else while (shmem_test_lock(lock)) {}
        shmem_p(guarded, shmem_g(guarded, ranks - 1) + 1, ranks - 1);
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    CHECK(shmem_g(guarded, ranks - 1) == 20 * ranks && AT(*lock) == 0);
}

CASE(locks) { on_each_kind_of_memory(contend); }

#define WAITS(name, T)                                                                  \
    {                                                                                   \
        T *words = (T *)(memory += 32), wanted[3] = {0, 5, 7};                          \
        const int not_first[3] = {1, 0, 0}, none[3] = {1, 1, 1};                        \
        size_t found[3];                                                                \
        CHECK(!shmem_##name##_test(words, SHMEM_CMP_NE, 0));                            \
        CHECK(shmem_test_any(words, 3, NULL, SHMEM_CMP_GT, 0) == SIZE_MAX);             \
        CHECK(shmem_test_some(words, 3, found, NULL, SHMEM_CMP_GT, 0) == 0);            \
        shmem_barrier_all();                                                            \
        shmem_p(words + 1, 5, next);                                                    \
        shmem_p(words + 2, 7, next);                                                    \
        CHECK(shmem_wait_until_any(words, 3, NULL, SHMEM_CMP_EQ, 7) == 2);              \
        shmem_wait_until_all(words, 3, not_first, SHMEM_CMP_GE, 5);                     \
        shmem_wait_until_all_vector(words, 3, NULL, SHMEM_CMP_EQ, wanted);              \
        shmem_wait_until(words + 1, SHMEM_CMP_LE, 5);                                   \
        CHECK(shmem_wait_until_some(words, 3, found, not_first, SHMEM_CMP_LT, 7) == 1); \
        CHECK(found[0] == 1 && !shmem_test_all(words, 3, NULL, SHMEM_CMP_NE, 0));       \
        CHECK(shmem_test_all_vector(words, 3, NULL, SHMEM_CMP_EQ, (const T *)wanted));  \
        CHECK(shmem_test_all(words, 3, none, SHMEM_CMP_EQ, 1));                         \
        CHECK(shmem_test(words, SHMEM_CMP_GT, (T)-1) == ((T)-1 < (T)1));                \
        CHECK(shmem_wait_until_any(words, 3, none, SHMEM_CMP_EQ, 1) == SIZE_MAX);       \
        CHECK(shmem_wait_until_some(words, 0, found, NULL, SHMEM_CMP_EQ, 1) == 0);      \
        wanted[2] = 6;                                                                  \
        CHECK(shmem_wait_until_any_vector(words, 3, NULL, SHMEM_CMP_NE, wanted) == 2);  \
        CHECK(shmem_test_any_vector(words, 3, not_first, SHMEM_CMP_EQ, wanted) == 1);   \
        CHECK(shmem_test_some_vector(words, 3, found, NULL, SHMEM_CMP_EQ, wanted) == 2); \
        CHECK(shmem_wait_until_some_vector(words, 3, found, NULL, SHMEM_CMP_GE, wanted) == 3); \
    }

static void every_wait(void *arena) {
    char *memory = arena;
    WORDS(WAITS) WAITS(short, short) WAITS(ushort, unsigned short)

    int seen = 0;
    for (int call = 0; call < 100; call++)
        seen |= 1 << shmem_wait_until_any((long *)arena, 4, NULL, SHMEM_CMP_EQ, 0);
    CHECK(seen == 0xf);
}

CASE(waits) { on_each_kind_of_memory(every_wait); }
