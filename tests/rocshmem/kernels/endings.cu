// Waits that cannot succeed, and calls that are wrong.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "suite.hpp"

namespace {

// Tells rank 1 that the kernel runs, and then waits in every way for what never comes.
__global__ void wait_in_vain(Bed bed) {
    long *word = reinterpret_cast<long *>(bed.heap);
    if (threadIdx.x == 0) rocshmem_long_atomic_inc(word + 1, 1);
    rocshmem_long_wait_until(word, ROCSHMEM_CMP_EQ, 1);
    rocshmem_long_atomic_fetch_add(word, 0, 1);
    rocshmem_barrier_all_wg();
    CHECK(rocshmem_long_sum_reduce_wg(ROCSHMEM_TEAM_WORLD, word, word, 1) != ROCSHMEM_SUCCESS);
}

__global__ void barrier(Bed) { rocshmem_barrier_all_wg(); }

__global__ void call_wrongly(Bed bed) {
    int *word = reinterpret_cast<int *>(bed.heap);
    if (bed.me != 0) return;
    switch (bed.argument) {
        case 0: return rocshmem_putmem_wg(word, word, 4, bed.n);
        case 1: return rocshmem_int_p(reinterpret_cast<int *>(bed.plain), 1, 1);
        case 2: return rocshmem_int_put_wave(word, word, SIZE_MAX / 4 + 2, 1);
        case 3: return rocshmem_long_atomic_inc(reinterpret_cast<long *>(word + 1), 1);
        case 4: return rocshmem_ctx_quiet(ROCSHMEM_CTX_INVALID);
        case 5: return rocshmem_int_wait_until(word, 17, 0);
        case 6: return rocshmem_int_broadcast_wg(ROCSHMEM_TEAM_WORLD, word, word, 1, 17);
    }
}

__global__ void signal_previous(Bed bed) {
    rocshmem_signal_set(reinterpret_cast<uint64_t *>(bed.heap), 1, bed.previous());
}

// It runs after the library's exit handler, as a GPU runtime's does.
bool is_exit_slow = false;
[[maybe_unused]] const int slow_exit = atexit([] { usleep(is_exit_slow ? 300000 : 0); });

// Runs `wait_in_vain` with a handler, and says what that was told and that the kernel ended.
void outlive_failure(Bed bed) {
    auto tell = [](int pe, const char *message, void *) { printf("told of %d: %s\n", pe, message); };
    rocshmem_set_error_handler(tell, nullptr);
    LAUNCH(wait_in_vain, 1, 2 * wave_lanes(), bed);
    unsigned line = 0;
    check(hipMemcpy(&line, bed.failed_line, sizeof line, hipMemcpyDefault));
    printf("the kernel of rank %d ended%s\n", bed.me, line ? " with a failed check" : "");
    _exit(0);
}

}  // namespace

// Rank 1 is killed while the others' kernels wait.
CASE(lose_peer) {
    clear(bed);
    if (bed.me != 1) outlive_failure(bed);
    rocshmem_long_wait_until(reinterpret_cast<long *>(bed.heap) + 1, ROCSHMEM_CMP_EQ, bed.n - 1);
    raise(SIGKILL);
}

CASE(wait_too_long) {
    clear(bed);
    if (bed.me == 0) outlive_failure(bed);
    rocshmem_set_error_handler([](int, const char *, void *) { _exit(0); }, nullptr);
    while (true) pause();
}

// Rank 1 is alive, but never comes.
CASE(miss_barrier) {
    clear(bed);
    while (bed.me == 1) pause();
    LAUNCH(barrier, 1, 2 * wave_lanes(), bed);
    finish(bed);
}

CASE(call_wrongly) { RUN(call_wrongly, 1, bed); }

// Odd ranks leave a signal to the proxy, and exit without finalizing.
CASE(exit_early) {
    clear(bed);
    uint64_t *signal = reinterpret_cast<uint64_t *>(bed.heap);
    if (bed.me % 2) {
        LAUNCH(signal_previous, 1, 1, bed);
        check(hipDeviceSynchronize());
        is_exit_slow = true;
    } else {
        rocshmem_signal_wait_until(signal, ROCSHMEM_CMP_EQ, 1);
        rocshmem_finalize();
    }
    printf("ok %d\n", bed.me);
    exit(0);
}

CASE(wait_for_a_leaver) {
    clear(bed);
    if (bed.me == 1) exit(0);
    rocshmem_long_wait_until(reinterpret_cast<long *>(bed.heap), ROCSHMEM_CMP_EQ, 1);
}
