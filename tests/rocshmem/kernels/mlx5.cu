// Cases for the mlx5 route alone. They steer the software NIC from kernels, so they run only on fibres.
#ifdef FERRYWIRE_CPU_KERNELS
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "suite.hpp"

namespace {

namespace device = ferrywire::device;
namespace mlx5 = device::mlx5;
using device::AtomicOp;

void (*pause_nic)(bool);
void (*revoke_keys)();

void find_nic() {
    void *nic = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    REQUIRE(nic);
    pause_nic = reinterpret_cast<decltype(pause_nic)>(dlsym(nic, "test_nic_pause"));
    revoke_keys = reinterpret_cast<decltype(revoke_keys)>(dlsym(nic, "test_nic_revoke"));
}

device::Context &context() { return *static_cast<device::Context *>(ROCSHMEM_CTX_DEFAULT.ctx_opaque); }
uint64_t offset_of(const void *address) { return device::heap_offset(context().state, address); }
uint64_t *words_of(const Bed &bed) { return reinterpret_cast<uint64_t *>(bed.heap); }

// Requests of one block and of two, in one group. The swaps leave the last round's number.
__global__ void mix_lengths(Bed bed, unsigned rounds) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    AtomicOp op = thread % 3 ? AtomicOp::Add : AtomicOp::Swap;
    for (unsigned round = 1; round <= rounds; round++) {
        mlx5::atomic(context(), 1, offset_of(words_of(bed) + thread), 8, op, round, 0, false);
    }
}

// Every wave posts to two stopped queues at once, until one is full. The last workgroup then lets
// the NIC go on.
__global__ void overfill(Bed bed, unsigned rounds) {
    mlx5::Queue &one = mlx5::queue_of(context(), 0), &other = mlx5::queue_of(context(), 1);
    if (blockIdx.x == gridDim.x - 1) {
        auto excess = [](mlx5::Queue &queue) {
            unsigned done = mlx5::blocks_of(device::load<device::Relaxed, device::Device>(&queue.completed));
            return int(device::load<device::Relaxed, device::Device>(&queue.reserved) - done - queue.room);
        };
        if (threadIdx.x != 0) return;
        while (excess(one) <= 0 && excess(other) <= 0) device::pause();
        return pause_nic(false);
    }
    // Waves differ in which queue their first lane has.
    int pe = (threadIdx.x + threadIdx.x / device::wave_size() + blockIdx.x) % 2;
    for (unsigned round = 0; round < rounds; round++) rocshmem_uint64_atomic_inc(words_of(bed), pe);
}

// On a GPU, two waves can reserve in two queues in opposite orders. Workgroup 0 plays the wave that
// is first in queue 0, but cannot get on until the other has rung queue 1.
__global__ void cross_turns(Bed bed) {
    using device::Acquire, device::Device;
    mlx5::Queue &held = mlx5::queue_of(context(), 0), &free = mlx5::queue_of(context(), 1);
    unsigned *has_reserved = reinterpret_cast<unsigned *>(bed.plain);
    if (blockIdx.x == 1) {
        while (!device::load<Acquire, Device>(has_reserved)) device::pause();
        return rocshmem_uint64_atomic_inc(words_of(bed), threadIdx.x);
    }
    if (threadIdx.x != 0) return;
    device::u64 rung = device::load<Acquire, Device>(&free.rung);
    unsigned block = device::fetch_add<Acquire, Device>(&held.reserved, 1);
    device::store<device::Release, Device>(has_reserved, 1);
    while (device::load<Acquire, Device>(&free.rung) == rung) device::pause();

    mlx5::Request request = mlx5::inline_write(offset_of(words_of(bed) + 1), &block, sizeof block);
    mlx5::write_request(held, block, request, true);
    mlx5::write_records(held, block + 1);
    mlx5::ring_one_by_one(1, held, mlx5::control_word(held, block, request));
    mlx5::end_turn(held, block + 1, false);
}

__global__ void get_then_set(Bed bed) {
    uint64_t *words = words_of(bed);
    if (threadIdx.x != 0) return;
    rocshmem_uint64_p(words, 5, bed.next());
    rocshmem_quiet();
    pause_nic(true);
    rocshmem_getmem_nbi(words + 1, words, 8, bed.next());
    rocshmem_uint64_atomic_set(words, 6, bed.next());
    pause_nic(false);
    rocshmem_quiet();
    CHECK(words[1] == 5 && rocshmem_uint64_g(words, bed.next()) == 6);
}

// Goes there and back with a buffer outside the heap.
__global__ void round_trip(Bed bed, size_t bytes, bool is_registered) {
    if (threadIdx.x != 0) return;
    char *out = bed.plain, *back = bed.plain + bytes;
    for (size_t i = 0; i < bytes; i++) out[i] = pattern(bed.me, i);
    CHECK(mlx5::put(context(), bed.next(), offset_of(bed.heap), out, bytes) == is_registered);
    CHECK(mlx5::get(context(), bed.next(), offset_of(bed.heap), back, bytes) == is_registered);
    rocshmem_quiet();
    for (size_t i = 0; i < bytes; i++) CHECK(back[i] == out[i]);
}

__global__ void count(Bed bed, unsigned times) {
    for (unsigned i = 0; i < times; i++) rocshmem_uint_atomic_inc(reinterpret_cast<unsigned *>(bed.heap), 0);
}

__global__ void put_only(Bed bed) { rocshmem_uint64_p(words_of(bed) + threadIdx.x, 1, 1); }

// No kernel reads a completion until the host has found the error.
__global__ void put_then_wait(Bed bed) {
    pause_nic(true);
    for (int i = 0; i < 5; i++) mlx5::put(context(), 1, offset_of(bed.heap), &i, sizeof i);
    pause_nic(false);
    while (!device::has_stopped(context().state)) device::pause();
    rocshmem_quiet();
}

__global__ void put_then_quiet(Bed bed) {
    rocshmem_uint64_p(words_of(bed), 1, 1);
    rocshmem_quiet();
    CHECK(!"the quiet returned");
}

// Only rank 0 returns, once rank 1's NIC refuses it. Its queue has had successes before that.
void be_refused(const Bed &bed) {
    find_nic();
    RUN(put_only, 1, bed);
    if (bed.me == 1) revoke_keys();
    rocshmem_barrier_all();
    if (bed.me == 0) return;
    rocshmem_set_error_handler([](int, const char *, void *) { _exit(0); }, nullptr);
    while (true) pause();
}

template <class T> void apply_each(T *word, int pe) {
    namespace host = ferrywire::host;
    auto apply = [&](AtomicOp op, T value, T compare = 0) {
        return host::atomic(host::default_ctx(), word, sizeof(T), op, value, compare, pe, true);
    };
    T top = ~T(0);
    REQUIRE(apply(AtomicOp::Swap, top) == 0);
    REQUIRE(apply(AtomicOp::Add, 10) == top);
    REQUIRE(apply(AtomicOp::CompareSwap, 1, 8) == 9);
    REQUIRE(apply(AtomicOp::CompareSwap, top, 9) == 9);
    REQUIRE(apply(AtomicOp::And, 0xf3) == top);
    REQUIRE(apply(AtomicOp::Or, 0x105) == 0xf3);
    REQUIRE(apply(AtomicOp::Xor, 0x00d) == 0x1f7);
    REQUIRE(apply(AtomicOp::Load, 0) == 0x1fa);
}

}  // namespace

// No kernel quiets, so the host's barrier has to.
CASE(nic_wraps) {
    unsigned threads = 2 * 2 * wave_lanes(), rounds = bed.argument / threads + 1;
    clear(bed);
    if (bed.me == 0) LAUNCH(mix_lengths, 2, threads / 2, bed, rounds);
    finish(bed);
    for (unsigned thread = 0; bed.me == 1 && thread < threads; thread++) {
        REQUIRE(words_of(bed)[thread] == (thread % 3 ? uint64_t(rounds) * (rounds + 1) / 2 : rounds));
    }
}

CASE(nic_overfills) {
    unsigned threads = 2 * wave_lanes(), rounds = 3 * 1024 / (3 * threads) + 1;
    find_nic();
    clear(bed);
    if (bed.me == 0) {
        pause_nic(true);
        LAUNCH(overfill, 4, threads, bed, rounds);
    }
    finish(bed);
    REQUIRE(bed.me > 1 || *words_of(bed) == 3 * threads * rounds / 2);
}

CASE(nic_crosses_turns) {
    clear(bed);
    if (bed.me == 0) LAUNCH(cross_turns, 2, 2, bed);
    finish(bed);
    REQUIRE(bed.me > 1 || *words_of(bed) == 1);
}

CASE(nic_fences_gets) {
    find_nic();
    RUN(get_then_set, 1, bed);
}

CASE(nic_buffers) {
    size_t bytes = 2 * mlx5::ROW_BYTES + 5;
    RUN(round_trip, 1, bed, bytes, false);
    REQUIRE(rocshmem_buffer_register(bed.plain, 2 * bytes) == ROCSHMEM_SUCCESS);
    RUN(round_trip, 1, bed, bytes, true);

    std::vector<char> others(mlx5::MOST_BUFFERS);
    for (unsigned i = 1; i < mlx5::MOST_BUFFERS; i++) REQUIRE(rocshmem_buffer_register(&others[i], 1) == ROCSHMEM_SUCCESS);
    REQUIRE(rocshmem_buffer_register(&others[0], 1) != ROCSHMEM_SUCCESS);
    REQUIRE(rocshmem_buffer_unregister(bed.plain) == ROCSHMEM_SUCCESS);
    REQUIRE(rocshmem_buffer_register(&others[0], 1) == ROCSHMEM_SUCCESS);
    RUN(round_trip, 1, bed, 100, false);
    for (char &other : others) REQUIRE(rocshmem_buffer_unregister(&other) == ROCSHMEM_SUCCESS);
}

// Even ranks' hosts and odd ranks' kernels count on one word. Its neighbour is rank 0's own.
CASE(nic_and_host) {
    unsigned *word = reinterpret_cast<unsigned *>(bed.heap), times = 20 * wave_lanes();
    clear(bed);
    apply_each(word + 2, bed.next());
    apply_each(words_of(bed) + 2, bed.next());
    if (bed.me % 2) LAUNCH(count, 1, wave_lanes(), bed, 20);
    for (unsigned i = 0; bed.me % 2 == 0 && i < times; i++) {
        rocshmem_uint_atomic_inc(word, 0);
        if (bed.me == 0) word[1]++;
    }
    finish(bed);
    REQUIRE(bed.me != 0 || (word[0] == bed.n * times && word[1] == times));
}

// The kernel's own report is read here, as the host's came first.
CASE(nic_error_unseen) {
    be_refused(bed);
    rocshmem_set_error_handler([](int pe, const char *message, void *) { printf("told of %d: %s\n", pe, message); }, nullptr);
    LAUNCH(put_then_wait, 1, 1, bed);
    const device::Report &report = context().state->status->report;
    REQUIRE(report.cause == device::Cause::Nic);
    printf("the kernel found syndrome %#llx from %d\n", report.detail[0], report.pe);
    _exit(0);
}

CASE(nic_error) {
    be_refused(bed);
    LAUNCH(put_then_quiet, 1, 1, bed);
    finish(bed);
}
#endif
