// Puts, gets and signals.
#include "suite.hpp"

namespace {

// Two groups move a block each: two lanes of one wave, or two waves. A workgroup moves only one.
__device__ int groups(Scope scope) { return scope == WORKGROUP ? 1 : 2; }

__device__ int my_group(Scope scope) {
    if (scope == THREAD) return threadIdx.x == 1 ? 0 : threadIdx.x == 3 ? 1 : -1;
    return scope == WAVE ? threadIdx.x / warpSize : 0;
}

struct Shape {
    size_t bytes, source_shift, dest_shift;
};

// Around each limit: a value in the command, an inline send, a stage, and each width of copy.
constexpr int SHAPES = 10;
__device__ Shape shape(int index) {
    Shape all[SHAPES] = {{0, 0, 0},  {1, 3, 5},   {8, 8, 0},   {9, 0, 0},   {28, 4, 8},
                         {30, 2, 4}, {256, 8, 0}, {257, 1, 1}, {300, 3, 2}, {1350, 8, 8}};
    return all[index];
}

// Each shape and group has a block of its own, with zeroes round it.
constexpr size_t BLOCK = 1408, MARGIN = 16;
__device__ size_t block_at(int index, int group) { return (index * 2 + group) * BLOCK + MARGIN; }

__device__ void fill_blocks(Bed bed, Scope scope, char *base) {
    for (int index = 0; index < SHAPES; index++) {
        for (int group = 0; group < groups(scope); group++) {
            char *block = base + block_at(index, group) + shape(index).source_shift;
            SHARED_LOOP(i, shape(index).bytes) block[i] = pattern(bed.me + group, i);
        }
    }
}

__device__ void check_blocks(Bed bed, Scope scope, const char *base, int sender) {
    for (int index = 0; index < SHAPES; index++) {
        size_t bytes = shape(index).bytes;
        for (int group = 0; group < groups(scope); group++) {
            const char *block = base + block_at(index, group) + shape(index).dest_shift;
            SHARED_LOOP(i, bytes) CHECK(block[i] == pattern(sender + group, i));
            CHECK(block[-1] == 0 && block[bytes] == 0);
        }
    }
}

__device__ bool is_first_of_group(Scope scope) {
    return scope == THREAD || threadIdx.x % (scope == WAVE ? warpSize : blockDim.x) == 0;
}

__global__ void put_blocks(Bed bed, Scope scope, char *local, bool blocks) {
    fill_blocks(bed, scope, local);
    __syncthreads();
    int group = my_group(scope);
    for (int index = 0; group >= 0 && index < SHAPES; index++) {
        Shape it = shape(index);
        char *dest = bed.heap + block_at(index, group) + it.dest_shift;
        char *source = local + block_at(index, group) + it.source_shift;
        if (blocks) IN_SCOPE(scope, rocshmem_putmem, dest, source, it.bytes, bed.next());
        else IN_SCOPE(scope, rocshmem_putmem_nbi, dest, source, it.bytes, bed.next());
        // A blocking put has finished with its source.
        if (blocks && it.bytes && is_first_of_group(scope)) source[it.bytes - 1] = 0;
    }
    rocshmem_barrier_all_wg();
    check_blocks(bed, scope, bed.heap, bed.previous());
}

__global__ void get_blocks(Bed bed, Scope scope, char *local, bool blocks) {
    fill_blocks(bed, scope, bed.heap);
    rocshmem_sync_all_wg();
    int group = my_group(scope);
    for (int index = 0; group >= 0 && index < SHAPES; index++) {
        Shape it = shape(index);
        char *dest = local + block_at(index, group) + it.dest_shift;
        char *source = bed.heap + block_at(index, group) + it.source_shift;
        if (blocks) IN_SCOPE(scope, rocshmem_getmem, dest, source, it.bytes, bed.next());
        else IN_SCOPE(scope, rocshmem_getmem_nbi, dest, source, it.bytes, bed.next());
        if (blocks && it.bytes) CHECK(dest[it.bytes - 1] == pattern(bed.next() + group, it.bytes - 1));
    }
    __syncthreads();
    int pe = bed.next();
    if (threadIdx.x == 0) rocshmem_pe_quiet(&pe, 1);
    __syncthreads();
    check_blocks(bed, scope, local, bed.next());
}

// Neighbouring lanes send to different PEs.
#define PUT_VALUE(name, T, row) \
    rocshmem_##name##_p(reinterpret_cast<T *>(bed.heap + row * 4096) + threadIdx.x, T(-1 - int(threadIdx.x % 99)), to);
#define GET_VALUE(name, T, row) \
    CHECK(reinterpret_cast<T *>(bed.heap + row * 4096)[threadIdx.x] == T(-1 - int(threadIdx.x % 99))); \
    CHECK(rocshmem_##name##_g(reinterpret_cast<T *>(bed.heap + row * 4096) + (threadIdx.x ^ 1), to) == \
          T(-1 - int((threadIdx.x ^ 1) % 99)));
#define EACH_WIDTH(X) X(int8, int8_t, 0) X(short, short, 1) X(float, float, 2) X(long, long, 3)

__global__ void single_values(Bed bed) {
    int to = (bed.me + threadIdx.x) % bed.n;
    EACH_WIDTH(PUT_VALUE)
    rocshmem_barrier_all_wg();
    EACH_WIDTH(GET_VALUE)
}

// Typed calls count elements, and take buffers on a stack and in shared memory.
__global__ void typed_blocks(Bed bed) {
    __shared__ double shared[40];
    double *theirs = reinterpret_cast<double *>(bed.heap);
    SHARED_LOOP(i, 40) shared[i] = bed.me + i / 4.0;
    rocshmem_double_put_wg(theirs, shared, 40, bed.next());
    rocshmem_barrier_all_wg();
    SHARED_LOOP(i, 41) CHECK(theirs[i] == (i < 40 ? bed.previous() + i / 4.0 : 0));
    double stack[3] = {};
    rocshmem_double_get(stack, theirs + threadIdx.x % 8, 2, bed.next());
    CHECK(stack[1] == bed.me + (threadIdx.x % 8 + 1) / 4.0 && stack[2] == 0);
}

// The first workgroup sends. The second has nothing but the signal to tell it that the data is there.
__global__ void signalled_blocks(Bed bed, Scope scope, int to, int from) {
    constexpr size_t BYTES = 704;
    uint64_t *signals = reinterpret_cast<uint64_t *>(bed.heap + HALF);
    char *source = bed.heap + HALF + 64;
    int group = my_group(scope);
    if (blockIdx.x == 0) {
        SHARED_LOOP(i, BYTES) source[i] = pattern(bed.me, i);
        __syncthreads();
        if (group < 0) return;
        char *dest = bed.heap + group * BYTES;
        IN_SCOPE(scope, rocshmem_putmem_signal_nbi, dest, source, BYTES, signals, 5, ROCSHMEM_SIGNAL_ADD, to);
        IN_SCOPE(scope, rocshmem_putmem_signal, dest, source, 0, signals + 1, 7, ROCSHMEM_SIGNAL_SET, to);
        rocshmem_quiet();
    } else {
        uint64_t total = 5 * groups(scope);
        if (threadIdx.x == 0) CHECK(rocshmem_signal_wait_until(signals, ROCSHMEM_CMP_GE, total) == total);
        __syncthreads();
        SHARED_LOOP(i, BYTES * groups(scope)) CHECK(bed.heap[i] == pattern(from, i % BYTES));
        CHECK(IN_SCOPE(scope, rocshmem_signal_fetch, signals) == total);
        rocshmem_uint64_wait_until(signals + 1, ROCSHMEM_CMP_EQ, 7);
    }
}

// As DeepEP dispatches: waves put, and one lane then adds to a counter with no fence.
__global__ void atomics_follow_puts(Bed bed) {
    constexpr size_t ROUNDS = 6, BYTES = 1024;
    long *counters = reinterpret_cast<long *>(bed.heap + HALF);
    char *source = bed.heap + HALF + 4096;
    if (blockIdx.x == 0) SHARED_LOOP(i, 2 * BYTES) source[i] = pattern(bed.me, i);
    __syncthreads();
    for (size_t round = 0; round < ROUNDS; round++) {
        char *dest = bed.heap + round * 2 * BYTES;
        size_t mine = threadIdx.x / warpSize * BYTES;
        if (blockIdx.x == 0) rocshmem_putmem_nbi_wave(dest + mine, source + mine, BYTES, bed.next());
        else if (threadIdx.x == 0) rocshmem_long_wait_until(counters + round, ROCSHMEM_CMP_NE, 0);
        __syncthreads();
        // From the end, which lands last.
        if (blockIdx.x == 1) SHARED_LOOP(i, 128) CHECK(dest[2 * BYTES - 1 - i * 16] == pattern(bed.previous(), 2 * BYTES - 1 - i * 16));
        else if (threadIdx.x == 0) rocshmem_long_atomic_add(counters + round, 1, bed.next());
    }
    rocshmem_quiet();
}

__global__ void fences_order_puts(Bed bed) {
    int *words = reinterpret_cast<int *>(bed.heap);
    if (threadIdx.x == 0) {
        for (int round = 1; round <= 20; round++) {
            rocshmem_int_p(words + round, round, bed.next());
            if (round % 2) rocshmem_fence();
            else rocshmem_fence(bed.next());
            rocshmem_int_p(words, round, bed.next());
        }
        rocshmem_quiet();
    } else if (threadIdx.x == unsigned(warpSize)) {
        for (int round = 1; round <= 20; round++) {
            rocshmem_int_wait_until(words, ROCSHMEM_CMP_GE, round);
            CHECK(words[round] == round);
        }
    }
}

// More commands than a ring holds, from waves whose lanes take two contexts in opposite orders.
__global__ void flood(Bed bed, size_t count) {
    unsigned *words = reinterpret_cast<unsigned *>(bed.heap);
    rocshmem_ctx_t ctx = rocshmem_ctx_array[(threadIdx.x + threadIdx.x / warpSize) % 2];
    SHARED_LOOP(i, count) rocshmem_ctx_uint_p(ctx, words + i, i + bed.me, bed.next());
    rocshmem_ctx_quiet(ctx);
    rocshmem_sync_all_wg();
    SHARED_LOOP(i, count) CHECK(words[i] == i + bed.previous());
}

}  // namespace

CASE(puts) {
    for (Scope scope : {THREAD, WAVE, WORKGROUP}) {
        RUN(put_blocks, 1, bed, scope, bed.heap + HALF, true);
        RUN(put_blocks, 1, bed, scope, bed.heap + HALF, false);
        RUN(put_blocks, 1, bed, scope, bed.plain, scope == WAVE);
    }
}

CASE(gets) {
    for (Scope scope : {THREAD, WAVE, WORKGROUP}) {
        RUN(get_blocks, 1, bed, scope, bed.heap + HALF, true);
        RUN(get_blocks, 1, bed, scope, bed.heap + HALF, false);
        RUN(get_blocks, 1, bed, scope, bed.plain, scope == WAVE);
    }
}

CASE(values) {
    RUN(single_values, 1, bed);
    RUN(typed_blocks, 1, bed);
}

CASE(signals) {
    for (Scope scope : {THREAD, WAVE, WORKGROUP}) RUN(signalled_blocks, 2, bed, scope, bed.next(), bed.previous());
}

// With both ends in one process, ThreadSanitizer sees whether the signal really follows the data.
CASE(signals_to_self) {
    for (Scope scope : {THREAD, WAVE, WORKGROUP}) RUN(signalled_blocks, 2, bed, scope, bed.me, bed.me);
}

CASE(order) {
    RUN(atomics_follow_puts, 2, bed);
    RUN(fences_order_puts, 1, bed);
}

CASE(flood) { RUN(flood, 1, bed, bed.argument); }
