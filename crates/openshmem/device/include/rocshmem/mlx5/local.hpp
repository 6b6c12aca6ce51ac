// How the NIC reaches a kernel's own memory: by a key if it has one, or else through staging.
#pragma once

#include "../device/watch.hpp"
#include "request.hpp"

namespace ferrywire::device::mlx5 {

FERRYWIRE_DEVICE Shared &shared_of(State *state) { return *static_cast<Shared *>(state->nic); }

FERRYWIRE_DEVICE Local at(const Window &window, u64 offset) { return {window.address + offset, window.key}; }

FERRYWIRE_DEVICE bool find_in(const Window &window, u64 len, const void *start, u64 bytes, Local &found) {
    u64 offset = reinterpret_cast<u64>(start) - reinterpret_cast<u64>(window.base);
    if (offset > len || bytes > len - offset) return false;
    found = at(window, offset);
    return true;
}

// False unless the heap, or one registered buffer, has all the bytes.
FERRYWIRE_DEVICE bool find(const Shared &shared, const void *start, u64 bytes, Local &found) {
    if (find_in(shared.heap, shared.heap.len, start, bytes, found)) return true;
    u64 count = load<Relaxed, System>(&shared.buffers->count);
    for (u64 index = 0; index < count; index++) {
        const Window &window = shared.buffers->windows[index];
        u64 len = load<Acquire, System>(&window.len);
        if (len && find_in(window, len, start, bytes, found)) return true;
    }
    return false;
}

// Where old values go that nobody asked for
FERRYWIRE_DEVICE Local sink(const Shared &shared) { return at(shared.staging, ROWS * ROW_BYTES); }

// A lane's share of a row of staging. The lanes that are here take one row between them, so that no
// wave holds some staging while it waits for more. They must all reach the end of its scope.
class Stage {
  public:
    FERRYWIRE_DEVICE explicit Stage(State *state) : shared(shared_of(state)), lanes(active_lanes()) {
        if (lane() == first_lane(lanes)) row = take_row(state);
        wave_barrier(lanes);
        row = broadcast(lanes, row, first_lane(lanes));
    }

    FERRYWIRE_DEVICE ~Stage() {
        wave_barrier(lanes);
        if (exists() && lane() == first_lane(lanes)) store<Release, Device>(&shared.row_in_use[row], 0);
    }

    // False if the wait for a row ended.
    FERRYWIRE_DEVICE bool exists() const { return row != ROWS; }
    FERRYWIRE_DEVICE u32 size() const { return ROW_BYTES / count_lanes(lanes) / UNIT * UNIT; }
    FERRYWIRE_DEVICE char *bytes() const { return shared.staging.base + offset(); }
    FERRYWIRE_DEVICE Local local() const { return at(shared.staging, offset()); }

  private:
    FERRYWIRE_DEVICE u32 offset() const { return row * ROW_BYTES + rank_among(lanes) * size(); }

    FERRYWIRE_DEVICE u32 take_row(State *state) {
        Watch watch(state);
        u32 next = fetch_add<Relaxed, Device>(&shared.next_row, 1) % ROWS;
        while (compare_swap<Acquire, Device>(&shared.row_in_use[next], 0, 1) != 0) {
            if (!watch.keep_waiting()) return ROWS;
            next = (next + 1) % ROWS;
        }
        return next;
    }

    Shared &shared;
    Lanes lanes;
    u32 row = ROWS;
};

}  // namespace ferrywire::device::mlx5
