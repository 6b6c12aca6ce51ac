// Atomics and waits.
#include "suite.hpp"

namespace {

// Each thread has a word of its own, so neighbours share an 8-byte word where theirs have 4.
#define EVERY_ATOMIC(name, T, row) \
    { \
        T *word = reinterpret_cast<T *>(bed.heap + row * 4096) + threadIdx.x, top = ~T(0); \
        rocshmem_##name##_atomic_set(word, top - 1, pe); \
        rocshmem_##name##_atomic_inc(word, pe); \
        CHECK(rocshmem_##name##_atomic_fetch_inc(word, pe) == top); \
        rocshmem_##name##_atomic_add(word, 10, pe); \
        CHECK(rocshmem_##name##_atomic_fetch_add(word, top, pe) == 10); \
        CHECK(rocshmem_##name##_atomic_compare_swap(word, 8, 1, pe) == 9); \
        CHECK(rocshmem_##name##_atomic_compare_swap(word, 9, top, pe) == 9); \
        rocshmem_##name##_atomic_and(word, top - 3, pe); \
        CHECK(rocshmem_##name##_atomic_fetch_and(word, 0xff, pe) == top - 3); \
        rocshmem_##name##_atomic_or(word, 0x105, pe); \
        CHECK(rocshmem_##name##_atomic_fetch_or(word, 0x201, pe) == 0x1fd); \
        rocshmem_##name##_atomic_xor(word, 0x003, pe); \
        CHECK(rocshmem_##name##_atomic_fetch_xor(word, 0x0f0, pe) == 0x3fe); \
        CHECK(rocshmem_##name##_atomic_swap(word, threadIdx.x, pe) == 0x30e); \
        CHECK(rocshmem_##name##_atomic_fetch(word, pe) == threadIdx.x); \
    }

__global__ void every_atomic(Bed bed) {
    int pe = (bed.me + threadIdx.x / 2) % bed.n;
    EVERY_ATOMIC(uint, unsigned, 0)
    EVERY_ATOMIC(uint64, uint64_t, 1)
    float *real = reinterpret_cast<float *>(bed.heap + 2 * 4096) + threadIdx.x;
    rocshmem_float_atomic_set(real, -1.5f, pe);
    CHECK(rocshmem_float_atomic_swap(real, 0.25f, pe) == -1.5f);
    CHECK(rocshmem_float_atomic_fetch(real, pe) == 0.25f);
}

// Every thread of the job draws tickets from rank 0, which does so itself, and marks each there.
__global__ void draw_tickets(Bed bed, int each) {
    long *counter = reinterpret_cast<long *>(bed.heap);
    int *marks = reinterpret_cast<int *>(counter + 1);
    for (int i = 0; i < each; i++) rocshmem_int_atomic_inc(marks + rocshmem_long_atomic_fetch_inc(counter, 0), 0);
    rocshmem_quiet();
}

__global__ void check_tickets(Bed bed, int each) {
    long *counter = reinterpret_cast<long *>(bed.heap), total = long(each) * bed.n * 2 * blockDim.x;
    if (bed.me != 0) return;
    CHECK(*counter == total);
    SHARED_LOOP(i, total) CHECK(reinterpret_cast<int *>(counter + 1)[i] == 1);
}

__global__ void comparisons(Bed bed) {
    short *word = reinterpret_cast<short *>(bed.heap) + threadIdx.x;
    *word = -2;
    // A row for each of EQ, NE, GT, GE, LT and LE, against -3, -2 and 1.
    const char *truth = "010" "101" "100" "110" "001" "011";
    short values[3] = {-3, -2, 1};
    for (int i = 0; i < 18; i++) CHECK(rocshmem_short_test(word, i / 3, values[i % 3]) == truth[i] - '0');
}

// The previous rank sets words 1 and 3, and word 2 only after this rank has waited for those.
__global__ void wait_sets(Bed bed) {
    if (threadIdx.x != 0) return;
    int *words = reinterpret_cast<int *>(bed.heap);
    int odd[4] = {1, 0, 1, 0}, only_last[4] = {1, 1, 1, 0}, none[4] = {1, 1, 1, 1}, values[4] = {0, 11, 12, 13};
    size_t found[4] = {};
    rocshmem_int_p(words + 1, 11, bed.next());
    rocshmem_int_p(words + 3, 13, bed.next());
    CHECK(rocshmem_int_wait_until_any(words, 4, only_last, ROCSHMEM_CMP_GT, 0) == 3);
    rocshmem_int_wait_until_all(words, 4, odd, ROCSHMEM_CMP_GT, 0);
    CHECK(words[1] == 11);
    CHECK(rocshmem_int_wait_until_some(words, 4, found, nullptr, ROCSHMEM_CMP_NE, 0) == 2);
    CHECK(found[0] == 1 && found[1] == 3);
    CHECK(rocshmem_int_wait_until_some_vector(words, 4, found, nullptr, ROCSHMEM_CMP_EQ, values) == 3);
    CHECK(rocshmem_int_wait_until_any_vector(words, 4, odd, ROCSHMEM_CMP_EQ, values) == 1);
    CHECK(rocshmem_int_wait_until_any(words, 4, none, ROCSHMEM_CMP_EQ, 99) == SIZE_MAX);
    CHECK(rocshmem_int_wait_until_some(words, 0, found, nullptr, ROCSHMEM_CMP_EQ, 99) == 0);
    rocshmem_sync_all();
    rocshmem_int_p(words + 2, 12, bed.next());
    rocshmem_int_wait_until_all_vector(words, 4, nullptr, ROCSHMEM_CMP_EQ, values);
    CHECK(words[2] == 12);
    rocshmem_quiet();
}

}  // namespace

CASE(atomics) {
    RUN(every_atomic, 1, bed);
    RUN(draw_tickets, 2, bed, 4);
    LAUNCH(check_tickets, 1, 2 * wave_lanes(), bed, 4);
    finish(bed);
}

CASE(waits) {
    RUN(comparisons, 1, bed);
    RUN(wait_sets, 1, bed);
}
