// What the test kernels share. They are HIP, and run on either vendor's GPU or on fibres.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <rocshmem/rocshmem.hpp>

using namespace rocshmem;

constexpr size_t BED_BYTES = 512 << 10, HALF = BED_BYTES / 2;

// Every case starts with both blocks zeroed on all ranks.
struct Bed {
    char *heap;   // Symmetric
    char *plain;  // The GPU's, but outside the heap
    unsigned *failed_line;
    rocshmem_team_t odd_ranks;  // A strided team. It is invalid on even ranks.
    int me, n;
    long argument;  // What follows `=` in the case's name

    __host__ __device__ int next() const { return (me + 1) % n; }
    __host__ __device__ int previous() const { return (me + n - 1) % n; }
};

#define CHECK(condition) (void)((condition) || atomicExch(bed.failed_line, unsigned(__LINE__)))

// The same on the host.
#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)

// The byte that a sender puts at an index. It is never 0.
__host__ __device__ inline char pattern(int sender, size_t index) { return char(1 + (sender * 37 + index) % 251); }

// For a loop that a workgroup's threads share out.
#define SHARED_LOOP(i, count) for (size_t i = threadIdx.x; i < size_t(count); i += blockDim.x)

enum Scope { THREAD, WAVE, WORKGROUP };

// Makes the call that has this scope's suffix.
#define IN_SCOPE(scope, name, ...) \
    (scope == THREAD ? name(__VA_ARGS__) : scope == WAVE ? name##_wave(__VA_ARGS__) : name##_wg(__VA_ARGS__))

void check(hipError_t error);
int wave_lanes();

// Waits for the GPU, ends the job if a CHECK failed, and meets the other ranks.
void finish(const Bed &bed);

// Zeroes the bed again.
void clear(const Bed &bed);

#define LAUNCH(kernel, workgroups, threads, ...) hipLaunchKernelGGL(kernel, workgroups, threads, 0, 0, __VA_ARGS__)

// Runs a kernel on a clear bed, with two waves in each workgroup.
#define RUN(kernel, workgroups, ...) \
    do { \
        clear(bed); \
        LAUNCH(kernel, workgroups, 2 * wave_lanes(), __VA_ARGS__); \
        finish(bed); \
    } while (false)

bool add_case(const char *name, void (*run)(Bed));

#define CASE(name) \
    static void name##_case(Bed); \
    [[maybe_unused]] static const bool name##_added = add_case(#name, name##_case); \
    static void name##_case(Bed bed)
