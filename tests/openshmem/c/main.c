/* suite CASE[=NUMBER]...: runs the cases in order, and prints "ok RANK" if all pass. */
#include "suite.h"

int me, ranks, next, previous;
size_t parameter;

static struct {
    const char *name;
    void (*run)(void);
} cases[64];
static int case_count;

void add_case(const char *name, void (*run)(void)) {
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: on rank %d of %d: %s is false\n", file, line, me, ranks, condition);
    shmem_global_exit(99);
}

void on_each_kind_of_memory(void (*body)(void *)) {
    static _Alignas(16) char arena[ARENA_BYTES];
    void *heap = shmem_calloc(1, ARENA_BYTES);
    body(heap);
    shmem_free(heap);
    memset(arena, 0, sizeof arena);
    shmem_barrier_all();
    body(arena);
    shmem_barrier_all();
}

static uint64_t word_at(size_t position, uint64_t seed) {
    uint64_t word = (position + 1 + (seed << 32)) * 0x9e3779b97f4a7c15u;
    return word ^ word >> 32;
}

static void fill_on_host(void *bytes, size_t len, uint64_t seed) {
    size_t at = 0;
    for (; at + 8 <= len; at += 8) {
        uint64_t word = word_at(at, seed);
        memcpy((char *)bytes + at, &word, 8);
    }
    uint64_t rest = word_at(at, seed);
    memcpy((char *)bytes + at, &rest, len - at);
}

static int is_filled_on_host(const void *bytes, size_t len, uint64_t seed) {
    size_t at = 0;
    for (uint64_t word; at + 8 <= len; at += 8) {
        memcpy(&word, (const char *)bytes + at, 8);
        if (word != word_at(at, seed)) return 0;
    }
    uint64_t rest = word_at(at, seed);
    return memcmp((const char *)bytes + at, &rest, len - at) == 0;
}

void fill(void *bytes, size_t len, uint64_t seed) {
    void *on_host = heap_is_on_gpu() ? malloc(len) : bytes;
    fill_on_host(on_host, len, seed);
    if (on_host == bytes) return;
    copy_anywhere(bytes, on_host, len);
    free(on_host);
}

int is_filled(const void *bytes, size_t len, uint64_t seed) {
    if (!heap_is_on_gpu()) return is_filled_on_host(bytes, len, seed);
    void *on_host = copy_anywhere(malloc(len), bytes, len);
    int verdict = is_filled_on_host(on_host, len, seed);
    free(on_host);
    return verdict;
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "before_init") == 0) shmem_barrier_all();
    choose_gpu_before_init();
    shmem_init();
    me = shmem_my_pe();
    ranks = shmem_n_pes();
    next = (me + 1) % ranks;
    previous = (me + ranks - 1) % ranks;
    for (int word = 1; word < argc; word++) {
        char *number = argv[word], *name = strsep(&number, "=");
        parameter = number ? strtoull(number, NULL, 10) : 0;
        int at = 0;
        while (at < case_count && strcmp(cases[at].name, name) != 0) at++;
        CHECK(at < case_count);
        /* Shows where a job that runs out of time has got to. */
        if (me == 0) printf("case %s\n", name);
        cases[at].run();
        shmem_barrier_all();
    }
    shmem_finalize();
    printf("ok %d\n", me);
    return 0;
}
