// How a kernel reports a fault, and how its waits end. `layout.hpp` has the protocol.
#pragma once

#include "platform.hpp"

namespace ferrywire::device {

FERRYWIRE_DEVICE bool has_stopped(State *state) { return load<Relaxed, System>(&state->status->stop); }

// Whether any wait on this GPU has ended early. Unlike `has_stopped`, it stays off PCIe.
FERRYWIRE_DEVICE bool has_failed(State *state) { return load<Relaxed, Device>(&state->reporting); }

// Reports the fault unless another came first, and returns once the program knows.
FERRYWIRE_OUT_OF_LINE void fail(State *state, Cause cause, int pe, u64 first = 0, u64 second = 0) {
    Report *report = &state->status->report;
    if (exchange<Relaxed, Device>(&state->reporting, 1) == 0) {
        report->pe = pe;
        report->detail[0] = first;
        report->detail[1] = second;
        store<Release, System>(reinterpret_cast<u32 *>(&report->cause), u32(cause));
    }
    // Or a compiler could make the reporting lane wait behind the loop of its wave's others.
    wave_barrier(active_lanes());
    while (!has_stopped(state)) pause();
}

// Goes in every loop that waits:
//
//     Watch watch(state, pe);
//     while (!ready()) if (!watch.keep_waiting()) return false;
class Watch {
  public:
    // `pe` and `word` say what is awaited, where that is known.
    FERRYWIRE_DEVICE explicit Watch(State *state, int pe = -1, const void *word = nullptr)
        : state(state), word(word), pe(pe) {}

    // Pauses. False if the wait must end, for a lost peer, a fault or the timeout.
    FERRYWIRE_DEVICE bool keep_waiting() {
        pause();
        if (++polls % POLLS_FOR_EACH_LOOK) return true;
        if (has_stopped(state)) {
            store<Relaxed, Device>(&state->reporting, 1);  // Later faults only follow from this one.
            return false;
        }
        u64 now_ms = load<Relaxed, System>(&state->status->now_ms);
        if (polls == POLLS_FOR_EACH_LOOK) started_ms = now_ms;
        if (state->timeout_ms == 0 || now_ms - started_ms <= state->timeout_ms) return true;
        fail(state, Cause::Timeout, pe, reinterpret_cast<u64>(word));
        return false;
    }

  private:
    // The status is across PCIe.
    static constexpr u64 POLLS_FOR_EACH_LOOK = 128;

    State *state;
    const void *word;
    int pe;
    u64 polls = 0;
    u64 started_ms = 0;
};

// Waits until a counter has reached `least`, and acquires what came before. False if the wait ended.
FERRYWIRE_DEVICE bool await_count(State *state, const u64 *counter, u64 least, int pe) {
    Watch watch(state, pe);
    while (load<Acquire, System>(counter) < least) {
        if (!watch.keep_waiting()) return false;
    }
    return true;
}

}  // namespace ferrywire::device
