/* The program's own way to a heap on a GPU, and the cases that only such a heap has. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "suite.h"

static void *driver;
static int is_hip;
/* CUDA's, of the GPU that the cases use. */
static void *context;

#define CALL(name, ...) CHECK(((int (*)())dlsym(driver, name))(__VA_ARGS__) == 0)

int heap_is_on_gpu(void) {
    const char *memory = getenv("FERRYWIRE_SHMEM_HEAP");
    return memory && strcmp(memory, "gpu") == 0;
}

static void use_gpu(int gpu) {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    if ((is_hip = !driver)) {
        CHECK(driver = dlopen("libamdhip64.so", RTLD_NOW));
        CALL("hipSetDevice", gpu);
        return;
    }
    CALL("cuInit", 0);
    CALL("cuDevicePrimaryCtxRetain", &context, gpu);
    CALL("cuCtxSetCurrent", context);
}

void choose_gpu_before_init(void) {
    if (getenv("SUITE_GPU")) use_gpu(atoi(getenv("SUITE_GPU")));
}

void *copy_anywhere(void *to, const void *from, size_t len) {
    if (!heap_is_on_gpu() || len == 0) return memcpy(to, from, len);
    if (!driver) use_gpu(0);
    if (is_hip) CALL("hipMemcpy", to, from, len, 4 /* hipMemcpyDefault */);
    else CALL("cuMemcpy", to, from, len);
    return to;
}

static char *allocate_on(int gpu, size_t len) {
    char *block;
    use_gpu(gpu);
    CALL(is_hip ? "hipMalloc" : "cuMemAlloc_v2", &block, len);
    return block;
}

/* The heap is on GPU `parameter`. The local side of a call may be any memory of that GPU. */
CASE(gpu_buffers) {
    enum { LEN = 100000 };
    char *mine = allocate_on(parameter, 2 * LEN), *back = mine + LEN, *heap = shmem_calloc(1, LEN);
    long *word = shmem_calloc(1, sizeof *word);
    for (int step = 0; step < 2; step++) {
        int to = step ? next : me;
        for (size_t len = 8; len <= LEN; len *= 110) {
            fill(mine, len, me + len);
            shmem_putmem(heap, mine, len, to);
            shmem_quiet();
            shmem_getmem(back, heap, len, to);
            CHECK(is_filled(back, len, me + len));
        }
        shmem_atomic_fetch_add_nbi((long *)back, word, 5, to);
        shmem_barrier_all();
        CHECK(AT(*(long *)back) == 5 * step);
    }
    shmem_free(word);
    shmem_free(heap);
}

CASE(buffer_on_another_gpu) { shmem_putmem(shmem_malloc(8), allocate_on(parameter, 8), 8, next); }

/* Rank r's heap is on GPU r, as a put from any other would be refused. */
CASE(gpu_by_rank) {
    char *heap = shmem_malloc(8);
    shmem_putmem(heap, allocate_on(me, 8), 8, next);
    shmem_free(heap);
}

/* Under a name of the driver's, since a thread of the program would keep any wait alive. */
static void *end_kernel_late(void *write) {
    prctl(PR_SET_NAME, "cuda-kernel");
    sleep(5);
    ((void (*)(void *))dlsym(driver, "test_gpu_release_write"))(write);
    return NULL;
}

/* Three ranks, of which the last leaves. Rank 1's GPU ends its first wait, and nothing its second. */
CASE(waits_for_a_kernel_beside_a_leaver) {
    static const long one = 1;
    long *words = shmem_calloc(2, sizeof *words);
    if (me == 2) exit(0);
    if (me == 1) {
        pthread_t thread;
        use_gpu(1);
        void *(*create_stream)(int) = dlsym(driver, "test_gpu_create_stream");
        void *(*queue_write)(int, void *, void *, const void *, size_t) = dlsym(driver, "test_gpu_queue_write");
        pthread_create(&thread, NULL, end_kernel_late, queue_write(1, create_stream(1), words, &one, sizeof one));
        shmem_long_wait_until(&words[0], SHMEM_CMP_NE, 0);
        puts("satisfied");
    }
    shmem_long_wait_until(&words[1], SHMEM_CMP_NE, 0);
}
