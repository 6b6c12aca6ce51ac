// put_bandwidth BYTES WORKGROUPS THREADS, on two ranks: times rank 0's puts to rank 1, in turns with
// a plain copy kernel, and prints the best GB/s of each. Rank 1 checks every word after each turn.
#include <hip/hip_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <rocshmem/rocshmem.hpp>
#include <vector>

using namespace rocshmem;

constexpr size_t TOKEN_BYTES = 7 << 10, BLOCK_BYTES = 8 * TOKEN_BYTES;
constexpr int TURNS = 3, LAUNCHES = 5;

struct alignas(16) Wide {
    unsigned words[4];
};

__global__ void plain_copy(char *dest, const char *source, size_t bytes) {
    size_t step = size_t(gridDim.x) * blockDim.x;
    for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < bytes / sizeof(Wide); i += step) {
        reinterpret_cast<Wide *>(dest)[i] = reinterpret_cast<const Wide *>(source)[i];
    }
}

__global__ void put_blocks(char *dest, const char *source, size_t bytes) {
    for (size_t at = blockIdx.x * BLOCK_BYTES; at < bytes; at += gridDim.x * BLOCK_BYTES) {
        rocshmem_putmem_nbi_wg(dest + at, source + at, BLOCK_BYTES, 1);
    }
}

__global__ void put_tokens(char *dest, const char *source, size_t bytes) {
    size_t waves = blockDim.x / warpSize, wave = blockIdx.x * waves + threadIdx.x / warpSize;
    for (size_t at = wave * TOKEN_BYTES; at < bytes; at += gridDim.x * waves * TOKEN_BYTES) {
        rocshmem_putmem_nbi_wave(dest + at, source + at, TOKEN_BYTES, 1);
    }
}

__global__ void quiet(int) { rocshmem_quiet(); }

void require(bool condition, const char *otherwise) {
    if (condition) return;
    fprintf(stderr, "put_bandwidth: %s\n", otherwise);
    exit(1);
}

void check(hipError_t error) { require(error == hipSuccess, hipGetErrorString(error)); }

struct Contender {
    const char *name;
    void (*kernel)(char *, const char *, size_t);
    double best = 0;
};

// In GB/s.
double measure(const Contender &contender, char *dest, char *source, size_t bytes, int workgroups, int threads) {
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < LAUNCHES; i++) {
        hipLaunchKernelGGL(contender.kernel, workgroups, threads, 0, 0, dest, source, bytes);
    }
    if (contender.kernel != plain_copy) hipLaunchKernelGGL(quiet, 1, 1, 0, 0, 0);
    check(hipGetLastError());
    check(hipDeviceSynchronize());
    std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    return LAUNCHES * bytes / taken.count();
}

int main(int argc, char **argv) {
    require(argc == 4, "usage: put_bandwidth BYTES WORKGROUPS THREADS");
    size_t bytes = atol(argv[1]) / BLOCK_BYTES * BLOCK_BYTES;
    rocshmem_init();
    char *source = static_cast<char *>(rocshmem_malloc(bytes)), *dest = static_cast<char *>(rocshmem_malloc(bytes));
    require(source && dest && rocshmem_n_pes() == 2, "it needs two ranks, and a heap of twice BYTES");
    std::vector<size_t> words(bytes / sizeof(size_t)), landed(words.size());
    for (size_t i = 0; i < words.size(); i++) words[i] = i + 1;
    check(hipMemcpy(source, words.data(), bytes, hipMemcpyDefault));

    // The copy stays in rank 0's own heap, which is the same kind of memory.
    Contender contenders[] = {{"copy", plain_copy}, {"workgroup", put_blocks}, {"wave", put_tokens}};
    for (int turn = 0; turn < TURNS; turn++) {
        for (Contender &it : contenders) {
            check(hipMemset(dest, 0, bytes));
            check(hipDeviceSynchronize());
            rocshmem_barrier_all();
            if (rocshmem_my_pe() == 0) {
                it.best = std::max(it.best, measure(it, dest, source, bytes, atoi(argv[2]), atoi(argv[3])));
            }
            rocshmem_barrier_all();
            if (rocshmem_my_pe() != (it.kernel == plain_copy ? 0 : 1)) continue;
            check(hipMemcpy(landed.data(), dest, bytes, hipMemcpyDefault));
            require(landed == words, "wrong bytes");
        }
    }
    for (Contender &it : contenders) {
        if (rocshmem_my_pe() == 0) printf("bandwidth %s %f\n", it.name, it.best);
    }
    rocshmem_finalize();
}
