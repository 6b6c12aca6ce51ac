// The threads that make a call together: one for each of rocSHMEM's scopes.
#pragma once

#include "platform.hpp"

namespace ferrywire::device {

struct Thread {
    FERRYWIRE_DEVICE u32 rank() const { return 0; }
    FERRYWIRE_DEVICE u32 size() const { return 1; }
    FERRYWIRE_DEVICE void barrier() const {}
};

struct Wave {
    FERRYWIRE_DEVICE Wave() : lanes(wave_lanes()) {}
    FERRYWIRE_DEVICE u32 rank() const { return rank_among(lanes); }
    FERRYWIRE_DEVICE u32 size() const { return count_lanes(lanes); }
    FERRYWIRE_DEVICE void barrier() const { wave_barrier(lanes); }

    Lanes lanes;
};

struct Workgroup {
    FERRYWIRE_DEVICE u32 rank() const { return thread_index(); }
    FERRYWIRE_DEVICE u32 size() const { return workgroup_size(); }
    FERRYWIRE_DEVICE void barrier() const { workgroup_barrier(); }
};

// A thread's place in a group of any kind, for work that needs no barrier.
struct Place {
    u32 rank;
    u32 size;
};

FERRYWIRE_DEVICE Place alone() { return {0, 1}; }
template <class Group> FERRYWIRE_DEVICE Place place_in(Group group) { return {group.rank(), group.size()}; }

// Gives every thread the first one's value.
FERRYWIRE_DEVICE u64 share(Thread, u64 value) { return value; }

FERRYWIRE_DEVICE u64 share(Wave wave, u64 value) {
    wave.barrier();
    return broadcast(wave.lanes, value, first_lane(wave.lanes));
}

FERRYWIRE_DEVICE u64 share(Workgroup workgroup, u64 value) {
    FERRYWIRE_SHARED u64 shared;
    if (workgroup.rank() == 0) shared = value;
    workgroup.barrier();
    value = shared;
    workgroup.barrier();
    return value;
}

FERRYWIRE_DEVICE u64 smaller(u64 a, u64 b) { return a < b ? a : b; }

}  // namespace ferrywire::device
