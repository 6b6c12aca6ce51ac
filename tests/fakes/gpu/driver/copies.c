/* The copy engines. */
#include "model.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct {
    uintptr_t to, from;
    size_t len;
} copy;

typedef struct {
    size_t count;
    copy copies[];
} batch;

typedef struct {
    uintptr_t to;
    size_t len;
    unsigned char bytes[]; /* one for a fill, and `len` for a write */
} store;

enum { ANY_GPU = -1 };

/* The driver takes a detour to another GPU's plain memory if it must. */
static bool engine_reaches(const allocation *memory, int gpu) {
    return gpu == ANY_GPU || memory->kind == PLAIN || is_host(memory) || kernel_reaches(memory, gpu);
}

static bool is_valid_side(int gpu, uintptr_t address, size_t len) {
    allocation found;
    bool is_pageable = !test_gpu_owns(address) && !find(address, 1, &found);
    return is_pageable || lies_in(address, len, engine_reaches, gpu);
}

static bool is_valid(int gpu, copy it) {
    return is_valid_side(gpu, it.to, it.len) && is_valid_side(gpu, it.from, it.len);
}

/* Backwards, as a batch has no order. */
static int run_batch(int gpu, void *work) {
    batch *all = work;
    for (size_t i = all->count; i--;) {
        copy it = all->copies[i];
        wait_while_held(it.to);
        wait_while_held(it.from);
        if (!is_valid(gpu, it)) return ILLEGAL_ADDRESS;
        memmove(view(it.to), view(it.from), it.len);
    }
    return OK;
}

int start_copies(int gpu, const uintptr_t *to, const uintptr_t *from, const size_t *lens, size_t count,
                 void *stream) {
    if (!enabled("TEST_GPU_COPIES")) return ILLEGAL_ADDRESS;
    batch *all = malloc(sizeof *all + count * sizeof(copy));
    all->count = count;
    for (size_t i = 0; i < count; i++) {
        all->copies[i] = (copy){to[i], from[i], lens[i]};
        if (!is_valid(gpu, all->copies[i])) return free(all), INVALID_VALUE;
    }
    counts[COPIES]++;
    counts[COPIES_ON + gpu]++;
    return enqueue(gpu, stream, run_batch, all);
}

int copy_now(uintptr_t to, uintptr_t from, size_t len) {
    if (!is_valid(ANY_GPU, (copy){to, from, len})) return INVALID_VALUE;
    memmove(view(to), view(from), len);
    return OK;
}

static store *new_store(uintptr_t to, size_t len, const void *bytes, size_t count) {
    store *made = malloc(sizeof *made + count);
    made->to = to;
    made->len = len;
    memcpy(made->bytes, bytes, count);
    return made;
}

static int run_fill(int gpu, void *work) {
    store *fill = work;
    if (!lies_in(fill->to, fill->len, kernel_reaches, gpu)) return ILLEGAL_ADDRESS;
    /* Dropping whole pages zeroes them at no cost. */
    bool can_drop = !fill->bytes[0] && (fill->to | fill->len) % BLOCK == 0;
    if (!can_drop || madvise(view(fill->to), fill->len, MADV_REMOVE))
        memset(view(fill->to), fill->bytes[0], fill->len);
    return OK;
}

int start_fill(int gpu, uintptr_t to, unsigned char byte, size_t len, void *stream) {
    if (!lies_in(to, len, kernel_reaches, gpu)) return INVALID_VALUE;
    return enqueue(gpu, stream, run_fill, new_store(to, len, &byte, 1));
}

static int run_write(int gpu, void *work) {
    (void)gpu;
    store *write = work;
    return copy_now(write->to, (uintptr_t)write->bytes, write->len) ? ILLEGAL_ADDRESS : OK;
}

void *test_gpu_queue_write(int gpu, void *stream, uintptr_t to, const void *bytes, size_t len) {
    if (initialise()) abort();
    return enqueue_held(gpu, stream, run_write, new_store(to, len, bytes, len));
}

void test_gpu_release_write(void *write) { release_held(write); }
