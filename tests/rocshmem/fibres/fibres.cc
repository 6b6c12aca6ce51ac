// The scheduler, and the freestanding platform on top of it.
//
// Code here that runs on a fibre calls nothing in libc, as ThreadSanitizer would watch that call.
#include "fibres.hpp"

#include <rocshmem/device/platform.hpp>

#include <sys/prctl.h>
#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <thread>
#include <vector>

// Null in a program without ThreadSanitizer.
extern "C" {
[[gnu::weak]] void *__tsan_get_current_fiber();
[[gnu::weak]] void *__tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void *fibre);
[[gnu::weak]] void __tsan_switch_to_fiber(void *fibre, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void *key);
[[gnu::weak]] void __tsan_release(void *key);
}

namespace {

using namespace ferrywire::device;

constexpr size_t STACK_BYTES = 256 << 10;
constexpr u32 MAX_CALL_DEPTH = 48;
constexpr unsigned SWITCH_WITHOUT_ORDERING = 1;
// Ranks share few cores, so a workgroup that only waits soon sleeps.
constexpr std::chrono::microseconds SPIN{50}, LONGEST_SLEEP{1000};

[[noreturn]] void die(const char *problem) {
    fprintf(stderr, "fibres: %s\n", problem);
    abort();
}

u32 setting(const char *name, u32 otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

const u32 WAVE = setting("FIBRES_WAVE", 8);
const u32 SEED = setting("FIBRES_SEED", 1);

// Where a lane is in the program: its return addresses, from the innermost outwards.
struct Position {
    u32 depth = 0;
    u64 calls[MAX_CALL_DEPTH];

    // Negative if this comes before `other`.
    long compare(const Position &other) const {
        for (u32 mine = depth, theirs = other.depth; mine && theirs;) {
            if (long difference = calls[--mine] - other.calls[--theirs]) return difference;
        }
        return long(depth) - other.depth;
    }
};

struct Stack {
    void *registers[5];
    void *sanitizer = nullptr;
};

[[gnu::noinline]] void jump(Stack &to) { __builtin_longjmp(to.registers, 1); }

// Unlike swapcontext, this makes no system call.
[[gnu::noinline]] void switch_stack(Stack &from, Stack &to) {
    if (__builtin_setjmp(from.registers)) return;
    if (to.sanitizer) __tsan_switch_to_fiber(to.sanitizer, SWITCH_WITHOUT_ORDERING);
    jump(to);
}

// Why a lane gave up the CPU.
enum class Stop { Step, Pause, Vote, Ballot, Broadcast, WaveBarrier, WorkgroupBarrier, End };

struct Lane {
    u32 index;
    Stack stack;
    std::unique_ptr<char[]> memory{new char[STACK_BYTES]};
    void *outermost_frame;
    Stop stop = Stop::Step;
    Position position;
    u32 barriers = 0;
    // The arguments and the result of a call that lanes make together
    Lanes partners;
    u64 value;
    u32 from;
    u64 result;

    bool can_run() const { return stop != Stop::WorkgroupBarrier && stop != Stop::End; }
};

struct Workgroup {
    u32 index;
    u32 in_grid;
    void (*kernel)(void *);
    void *argument;
    std::vector<Lane> lanes = {};
    Stack scheduler = {};
    // A lane that is alone in its wave takes this many steps without a switch.
    u32 free_steps = 0;
    // Only their addresses matter, as names for ThreadSanitizer's clocks.
    char barrier_keys[2] = {}, end_key = 0;
};

thread_local Workgroup *group;
thread_local Lane *current;

void release(void *key) {
    if (__tsan_release) __tsan_release(key);
}

void acquire(void *key) {
    if (__tsan_acquire) __tsan_acquire(key);
}

// Gives the CPU to the scheduler. `frame` is that of the function which the kernel called.
void stop_at(Stop stop, void *frame) {
    Lane &lane = *current;
    lane.stop = stop;
    lane.position.depth = 0;
    for (void **at = static_cast<void **>(frame); at != lane.outermost_frame; at = static_cast<void **>(*at)) {
        if (lane.position.depth == MAX_CALL_DEPTH) die("calls nest too deeply");
        lane.position.calls[lane.position.depth++] = reinterpret_cast<u64>(at[1]);
    }
    switch_stack(lane.stack, group->scheduler);
}

void run_lane() {
    Lane &lane = *current;
    lane.outermost_frame = __builtin_frame_address(0);
    switch_stack(lane.stack, group->scheduler);
    group->kernel(group->argument);
    release(&group->end_key);
    lane.stop = Stop::End;
    switch_stack(lane.stack, group->scheduler);
}

// Takes the lane onto its own stack, up to the kernel's start.
[[gnu::noinline]] void start(Lane &lane) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = lane.memory.get();
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_lane, 0);
    if (__tsan_create_fiber) lane.stack.sanitizer = __tsan_create_fiber(0);
    current = &lane;
    if (!__builtin_setjmp(group->scheduler.registers)) setcontext(&context);
    current = nullptr;
}

template <class Visit> void for_each(Lanes lanes, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(__builtin_ctzll(lanes));
}

u64 result_of(const Lane &lane, const Lane *wave, Lanes together) {
    if (lane.stop == Stop::Step || lane.stop == Stop::Pause) return 0;
    if (lane.stop == Stop::Vote) return together;
    if (lane.partners & ~together) die("a call names a lane that does not make it");
    if (lane.stop == Stop::Broadcast) return wave[lane.from].value;
    Lanes agreed = 0;
    if (lane.stop == Stop::Ballot) for_each(lane.partners, [&](u32 i) { agreed |= wave[i].value << i; });
    return agreed;
}

// Runs a wave for some steps. False if it is only waiting, in a pause or for other waves.
bool take_turn(Lane *wave, u32 width, u32 steps) {
    bool has_moved_on = false;
    while (steps--) {
        Lanes runnable = 0, together = 0;
        for (u32 i = 0; i < width; i++) {
            if (!wave[i].can_run()) continue;
            runnable |= 1ull << i;
            long order = together ? wave[i].position.compare(wave[__builtin_ctzll(together)].position) : 0;
            if (order < 0) together = 0;
            if (order <= 0) together |= 1ull << i;
        }
        if (!runnable) return has_moved_on;
        for_each(together, [&](u32 i) { wave[i].result = result_of(wave[i], wave, together); });
        bool is_alone = __builtin_popcountll(runnable) == 1;
        group->free_steps = is_alone ? steps : 0;
        bool paused = false;
        for_each(together, [&](u32 i) {
            current = &wave[i];
            switch_stack(group->scheduler, current->stack);
            paused |= current->stop == Stop::Pause;
            current = nullptr;
        });
        if (paused) return false;
        has_moved_on = true;
        if (is_alone) steps = group->free_steps;
    }
    return true;
}

// False once every lane has ended.
bool open_barrier_if_all_came(std::vector<Lane> &lanes) {
    if (std::any_of(lanes.begin(), lanes.end(), [](Lane &lane) { return lane.can_run(); })) return true;
    bool any_waited = false;
    for (Lane &lane : lanes) {
        if (lane.stop == Stop::End) continue;
        lane.stop = Stop::Step;
        any_waited = true;
    }
    return any_waited;
}

void run_workgroup(Workgroup workgroup, u32 threads) {
    group = &workgroup;
    prctl(PR_SET_TIMERSLACK, 1);
    if (__tsan_get_current_fiber) group->scheduler.sanitizer = __tsan_get_current_fiber();
    group->lanes.resize(threads);
    for (u32 i = 0; i < threads; i++) {
        group->lanes[i].index = i;
        start(group->lanes[i]);
    }
    std::minstd_rand random(SEED * 1000 + group->index + 1);
    u32 waves = (threads + WAVE - 1) / WAVE;
    auto last_busy = std::chrono::steady_clock::now();
    while (open_barrier_if_all_came(group->lanes)) {
        bool busy = false;
        for (u32 turn = 0, first = random() % waves; turn < waves; turn++) {
            u32 base = (first + turn) % waves * WAVE;
            busy |= take_turn(&group->lanes[base], std::min(WAVE, threads - base), 100 + random() % 200);
        }
        auto now = std::chrono::steady_clock::now();
        if (busy) last_busy = now;
        auto idle = std::chrono::duration_cast<std::chrono::microseconds>(now - last_busy);
        if (idle > SPIN) std::this_thread::sleep_for(std::min(idle / 4, LONGEST_SLEEP));
    }
    acquire(&group->end_key);
    for (Lane &lane : group->lanes) {
        if (lane.stack.sanitizer) __tsan_destroy_fiber(lane.stack.sanitizer);
    }
}

}  // namespace

namespace fibres {

unsigned workgroup_index() { return group->index; }
unsigned workgroups() { return group->in_grid; }

}  // namespace fibres

// The compiler calls this in each basic block, of host code too.
extern "C" void __sanitizer_cov_trace_pc() {
    if (!current) return;
    if (group->free_steps) group->free_steps--;
    else stop_at(Stop::Step, __builtin_frame_address(0));
}

namespace ferrywire::device {

void launch(u32 workgroups, u32 threads, void (*kernel)(void *), void *argument) {
    if (WAVE == 0 || WAVE > 64) die("FIBRES_WAVE must be from 1 to 64");
    std::vector<std::thread> running;
    for (u32 index = 0; index < workgroups; index++) {
        running.emplace_back([=] { run_workgroup({index, workgroups, kernel, argument}, threads); });
    }
    for (std::thread &thread : running) thread.join();
}

bool is_in_kernel() { return current; }
u32 thread_index() { return current->index; }
u32 workgroup_size() { return group->lanes.size(); }
u32 wave_size() { return WAVE; }
void pause() { stop_at(Stop::Pause, __builtin_frame_address(0)); }

Lanes active_lanes() {
    stop_at(Stop::Vote, __builtin_frame_address(0));
    return current->result;
}

Lanes ballot(Lanes lanes, bool condition) {
    current->partners = lanes;
    current->value = condition;
    stop_at(Stop::Ballot, __builtin_frame_address(0));
    return current->result;
}

u64 broadcast_word(Lanes lanes, u64 value, u32 from) {
    if (!(lanes >> from & 1)) die("a broadcast comes from a lane that takes no part");
    current->partners = lanes;
    current->value = value;
    current->from = from;
    stop_at(Stop::Broadcast, __builtin_frame_address(0));
    return current->result;
}

void wave_barrier(Lanes lanes) {
    Lane *key = current - current->index % WAVE + __builtin_ctzll(lanes);
    current->partners = lanes;
    release(key);
    stop_at(Stop::WaveBarrier, __builtin_frame_address(0));
    acquire(key);
}

void workgroup_barrier() {
    // Two keys take turns, as one wave may reach the next barrier before another has left this one.
    char *key = &group->barrier_keys[current->barriers++ % 2];
    release(key);
    stop_at(Stop::WorkgroupBarrier, __builtin_frame_address(0));
    acquire(key);
}

}  // namespace ferrywire::device
