/* Runs the library's kernel from its real source, one thread after another.
 *
 * That is sound because its threads never wait for each other. Every access is checked as a GPU
 * would: it must be aligned, and lie in memory that this GPU reaches. */
#include "model.h"

#include <setjmp.h>
#include <stdlib.h>

enum { WINDOWS = 4096, WINDOW_SHIFT = 16 };

/* An allocation that the kernel has touched, so that the next access needs no search. */
typedef struct {
    uintptr_t address;
    size_t len;
    char *bytes;
} window;

typedef struct {
    window windows[WINDOWS];
    int gpu;
    unsigned thread;
    uintptr_t list;
    bool has_touched_host;
    jmp_buf fault;
} run;

static __thread run *running;

__attribute__((noinline)) static void open_window(run *now, window *into, uintptr_t address, size_t len) {
    allocation found;
    wait_while_held(address);
    if (address % len || !find(address, len, &found) || !kernel_reaches(&found, now->gpu))
        longjmp(now->fault, 1);
    if (found.kind == PINNED_HOST && now->list - found.address >= found.len) now->has_touched_host = true;
    *into = (window){found.address, found.len, view(found.address)};
}

static inline __attribute__((always_inline)) char *reach(run *now, uintptr_t address, size_t len) {
    window *known = &now->windows[(address >> WINDOW_SHIFT) % WINDOWS];
    if (address % len || address < known->address || address + len > known->address + known->len)
        open_window(now, known, address, len);
    return known->bytes + (address - known->address);
}

/* It has one value for a whole launch, and saying so saves a look-up on each access. */
__attribute__((const, noinline)) static run *this_run(void) { return running; }

#define KERNEL __attribute__((noinline)) static
#define THREAD_IN_GRID (this_run()->thread)
#define AT(type, address) (*(type *)reach(this_run(), address, sizeof(type)))
#include "copy.c"

const unsigned most_threads = THREADS;

static void note_host_grid(uint64_t blocks) {
    pthread_mutex_lock(&mutex);
    if (blocks > counts[LARGEST_HOST_GRID]) counts[LARGEST_HOST_GRID] = blocks;
    pthread_mutex_unlock(&mutex);
}

int run_kernel(int gpu, unsigned blocks, unsigned threads, kernel_arguments given) {
    run *now = running = calloc(1, sizeof *now);
    now->gpu = gpu;
    now->list = given.list;
    if (setjmp(now->fault)) return free(running), ILLEGAL_ADDRESS;
    for (unsigned block = 0; block < blocks; block++) {
        for (unsigned thread = 0; thread < threads; thread++) {
            now->thread = block * THREADS + thread;
            ferrywire_copy(given.list, given.count, given.groups, given.lanes_log2);
        }
    }
    if (now->has_touched_host) note_host_grid(blocks);
    free(now);
    return OK;
}
