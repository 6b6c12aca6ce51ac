// Expert-parallel dispatch and combine from inside kernels, with rocSHMEM's calls. Each rank sends
// its tokens to the experts that their gate chose, and sums the weighted answers.
//
//     FERRYWIRE_CC=hipcc ferrywire cc -O2 examples/moe_kernels.cu -o moe                 # AMD
//     FERRYWIRE_CC="nvcc -arch=sm_90" ferrywire cc -O2 examples/moe_kernels.cu -o moe    # NVIDIA
//     ferrywire run -n 4 ./moe [TOKENS [WIDTH]]
#ifdef __NVCC__
#define GPU(name) cuda##name
#define LAUNCH(kernel, workgroups, ...) kernel<<<workgroups, THREADS>>>(__VA_ARGS__)
#else
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#define LAUNCH(kernel, workgroups, ...) hipLaunchKernelGGL(kernel, workgroups, THREADS, 0, 0, __VA_ARGS__)
#endif

#include <cstdio>
#include <cstdlib>
#include <rocshmem/rocshmem.hpp>
#include <vector>

using namespace rocshmem;

#ifndef THREADS
#define THREADS 256
#endif
constexpr int LOCAL_EXPERTS = 2, CHOICES = 2, ROUNDS = 3;

// A route is one token's trip to one of its experts: route r carries token r / CHOICES.
// A mailbox holds what one rank sends to one local expert, and has room for every route.
struct Layer {
    int routes, width;
    // All of these are symmetric.
    float *tokens;  // [token][width]
    int *gates;     // [route]: the expert
    float *mail;    // [mailbox][slot][width]
    int *origins;   // [mailbox][slot]: the route
    long *counts;   // [mailbox]: 0, or one more than the slots that are filled
    float *answers; // [route][width]
    long *answered; // How many mailboxes have answered, over all rounds
    float *outputs; // [token][width]
};

__host__ __device__ float expert(int index, float input) { return input * (index + 2) + index; }
__host__ __device__ float weight(int choice) { return choice == 0 ? 0.75f : 0.25f; }

// One workgroup for each expert of the job. Its waves take turns to send a token.
__global__ void dispatch(Layer layer) {
    __shared__ rocshmem_ctx_t ctx;
    rocshmem_wg_ctx_create(0, &ctx);
    int wave = threadIdx.x / warpSize, waves = blockDim.x / warpSize;
    int pe = blockIdx.x / LOCAL_EXPERTS;
    int mailbox = rocshmem_my_pe() * LOCAL_EXPERTS + blockIdx.x % LOCAL_EXPERTS;
    int filled = 0;
    for (int route = 0; route < layer.routes; route++) {
        if (layer.gates[route] != int(blockIdx.x)) continue;
        size_t slot = size_t(mailbox) * layer.routes + filled;
        if (filled++ % waves != wave) continue;
        const float *token = layer.tokens + size_t(route / CHOICES) * layer.width;
        rocshmem_ctx_float_put_nbi_wave(ctx, layer.mail + slot * layer.width, token, layer.width, pe);
        if (threadIdx.x % warpSize == 0) rocshmem_ctx_int_p(ctx, layer.origins + slot, route, pe);
    }
    __syncthreads();
    // No fence: an atomic follows its context's earlier puts to the same PE.
    if (threadIdx.x == 0) rocshmem_ctx_long_atomic_add(ctx, layer.counts + mailbox, filled + 1, pe);
    rocshmem_wg_ctx_destroy(&ctx);
}

// One workgroup for each mailbox. It applies the expert in place, and sends the answers back.
__global__ void run_experts(Layer layer) {
    __shared__ rocshmem_ctx_t ctx;
    __shared__ long filled;
    rocshmem_wg_ctx_create(0, &ctx);
    int mailbox = blockIdx.x, pe = mailbox / LOCAL_EXPERTS;
    if (threadIdx.x == 0) {
        rocshmem_long_wait_until(layer.counts + mailbox, ROCSHMEM_CMP_GT, 0);
        filled = layer.counts[mailbox] - 1;
        layer.counts[mailbox] = 0;
    }
    __syncthreads();
    int index = rocshmem_my_pe() * LOCAL_EXPERTS + mailbox % LOCAL_EXPERTS;
    for (int i = threadIdx.x / warpSize; i < filled; i += blockDim.x / warpSize) {
        size_t slot = size_t(mailbox) * layer.routes + i;
        float *values = layer.mail + slot * layer.width;
        for (int k = threadIdx.x % warpSize; k < layer.width; k += warpSize) values[k] = expert(index, values[k]);
        float *answer = layer.answers + size_t(layer.origins[slot]) * layer.width;
        rocshmem_ctx_float_put_nbi_wave(ctx, answer, values, layer.width, pe);
    }
    __syncthreads();
    if (threadIdx.x == 0) rocshmem_ctx_long_atomic_inc(ctx, layer.answered, pe);
    rocshmem_wg_ctx_destroy(&ctx);
}

__global__ void combine(Layer layer, long expected) {
    if (threadIdx.x == 0) rocshmem_long_wait_until(layer.answered, ROCSHMEM_CMP_GE, expected);
    __syncthreads();
    for (size_t token = blockIdx.x; token < size_t(layer.routes / CHOICES); token += gridDim.x) {
        for (int k = threadIdx.x; k < layer.width; k += blockDim.x) {
            float sum = 0;
            for (int choice = 0; choice < CHOICES; choice++) {
                sum += weight(choice) * layer.answers[(token * CHOICES + choice) * layer.width + k];
            }
            layer.outputs[token * layer.width + k] = sum;
        }
    }
}

void check(GPU(Error_t) error) {
    if (error == GPU(Success)) return;
    fprintf(stderr, "moe: %s\n", GPU(GetErrorString)(error));
    exit(1);
}

template <class T> T *allocate(size_t count) {
    void *memory = rocshmem_malloc(count * sizeof(T));
    if (!memory) {
        fprintf(stderr, "moe: the heap is too small; raise ROCSHMEM_HEAP_SIZE\n");
        exit(1);
    }
    check(GPU(Memset)(memory, 0, count * sizeof(T)));
    return static_cast<T *>(memory);
}

void choose_gpu() {
    int gpus = 0, rank = 0;
    check(GPU(GetDeviceCount)(&gpus));
    for (const char *name : {"FERRYWIRE_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK"}) {
        if (const char *value = getenv(name)) rank = atoi(value);
    }
    check(GPU(SetDevice)(rank % gpus));
}

// Runs one round on fresh tokens, and counts the outputs that differ from the CPU's.
long run_round(const Layer &layer, int experts, int round) {
    std::vector<float> tokens(size_t(layer.routes / CHOICES) * layer.width), outputs(tokens.size());
    std::vector<int> gates(layer.routes);
    // Small whole numbers keep every sum exact.
    for (float &value : tokens) value = rand() % 256;
    // Skewed towards the first experts, as real gates are, so that some mailboxes stay empty.
    for (int &gate : gates) gate = rand() % (1 + rand() % experts);
    size_t bytes = tokens.size() * sizeof(float);
    check(GPU(Memcpy)(layer.tokens, tokens.data(), bytes, GPU(MemcpyDefault)));
    check(GPU(Memcpy)(layer.gates, gates.data(), gates.size() * sizeof(int), GPU(MemcpyDefault)));

    LAUNCH(dispatch, experts, layer);
    LAUNCH(run_experts, experts, layer);
    LAUNCH(combine, experts, layer, long(round + 1) * experts);
    check(GPU(GetLastError)());
    check(GPU(Memcpy)(outputs.data(), layer.outputs, bytes, GPU(MemcpyDefault)));

    long wrong = 0;
    for (size_t i = 0; i < tokens.size(); i++) {
        float sum = 0;
        for (int choice = 0; choice < CHOICES; choice++) {
            sum += weight(choice) * expert(gates[i / layer.width * CHOICES + choice], tokens[i]);
        }
        wrong += outputs[i] != sum;
    }
    return wrong;
}

int main(int argc, char **argv) {
    int tokens = argc > 1 ? atoi(argv[1]) : 128, width = argc > 2 ? atoi(argv[2]) : 1792;
    if (tokens < 1 || tokens > 65536 || width < 1 || width > 65536) {
        fprintf(stderr, "usage: moe [TOKENS [WIDTH]], each from 1 to 65536\n");
        return 2;
    }
    choose_gpu();
    rocshmem_init();
    int experts = rocshmem_n_pes() * LOCAL_EXPERTS, routes = tokens * CHOICES;
    size_t slots = size_t(experts) * routes;
    Layer layer{routes,
                width,
                allocate<float>(size_t(tokens) * width),
                allocate<int>(routes),
                allocate<float>(slots * width),
                allocate<int>(slots),
                allocate<long>(experts),
                allocate<float>(size_t(routes) * width),
                allocate<long>(1),
                allocate<float>(size_t(tokens) * width)};
    check(GPU(DeviceSynchronize)());
    rocshmem_barrier_all();

    srand(rocshmem_my_pe() + 1);
    long wrong = 0;
    for (int round = 0; round < ROUNDS; round++) wrong += run_round(layer, experts, round);
    printf("rank %d: %d rounds of %d tokens; %ld wrong values\n", rocshmem_my_pe(), ROUNDS, tokens, wrong);
    rocshmem_finalize();
    return wrong != 0;
}
