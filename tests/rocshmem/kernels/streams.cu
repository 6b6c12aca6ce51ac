// The host's calls that take effect in a stream's order. The host waits only at the end.
#include "suite.hpp"

namespace {

constexpr size_t BYTES = 700;

// Parts of the heap. The signal is at its start.
enum Part { SOURCE = 1, PUT, SIGNALLED, GOT, EXCHANGED, BROADCAST };

__host__ __device__ char *part(const Bed &bed, Part part) { return bed.heap + part * (BED_BYTES / 8); }

__global__ void fill(Bed bed) {
    SHARED_LOOP(i, BYTES * bed.n) part(bed, SOURCE)[i] = pattern(bed.me, i);
}

__global__ void check_part(Bed bed, Part which, int sender) {
    SHARED_LOOP(i, BYTES + 1) CHECK(part(bed, which)[i] == (i < BYTES ? pattern(sender, i) : 0));
}

__global__ void check_exchange(Bed bed) {
    SHARED_LOOP(i, BYTES * bed.n) CHECK(part(bed, EXCHANGED)[i] == pattern(i / BYTES, bed.me * BYTES + i % BYTES));
}

}  // namespace

CASE(streams) {
    clear(bed);
    char *source = part(bed, SOURCE);
    uint64_t *signal = reinterpret_cast<uint64_t *>(bed.heap);
    LAUNCH(fill, 1, wave_lanes(), bed);

    rocshmem_putmem_signal_on_stream(part(bed, SIGNALLED), source, BYTES, signal, 5, ROCSHMEM_SIGNAL_ADD, bed.next(), 0);
    rocshmem_signal_wait_until_on_stream(signal, ROCSHMEM_CMP_EQ, 5, 0);
    LAUNCH(check_part, 1, wave_lanes(), bed, SIGNALLED, bed.previous());

    rocshmem_putmem_on_stream(part(bed, PUT), source, BYTES, bed.next(), 0);
    rocshmem_quiet_on_stream(0);
    rocshmem_sync_all_on_stream(0);
    LAUNCH(check_part, 1, wave_lanes(), bed, PUT, bed.previous());

    rocshmem_getmem_on_stream(part(bed, GOT), source, BYTES, bed.next(), 0);
    LAUNCH(check_part, 1, wave_lanes(), bed, GOT, bed.next());
    rocshmem_barrier_all_on_stream(0);

    rocshmem_alltoallmem_on_stream(ROCSHMEM_TEAM_WORLD, part(bed, EXCHANGED), source, BYTES, 0);
    LAUNCH(check_exchange, 1, wave_lanes(), bed);
    rocshmem_broadcastmem_on_stream(ROCSHMEM_TEAM_WORLD, part(bed, BROADCAST), source, BYTES, 1, 0);
    LAUNCH(check_part, 1, wave_lanes(), bed, BROADCAST, 1);
    finish(bed);
}
