// All that device code needs from its compiler. Each platform defines the same names:
//
//   FERRYWIRE_DEVICE                  goes before a device function
//   FERRYWIRE_OUT_OF_LINE             before a large one, which would bloat every kernel that calls it
//   FERRYWIRE_HOST_DEVICE             before a function of both sides
//   FERRYWIRE_EITHER(device, host)    in such a function, the expression for the side that runs it
//   FERRYWIRE_SHARED                  before a variable of the workgroup
//   FERRYWIRE_VARIABLE                before one in a header, which the host sets and kernels read
//   FERRYWIRE_CONSTANT                before an object in a header, which both sides use
//   thread_index(), workgroup_size()  over all three dimensions
//   lane(), wave_size()
//   active_lanes()                    those that happen to be here together, the caller among them
//   wave_lanes()                      those of a call that a whole wave makes
//   ballot(lanes, condition)          those of `lanes` where the condition holds
//   broadcast(lanes, value, from)     lane `from`'s value, of 32 or 64 bits
//   wave_barrier(lanes)               orders memory among them, which the two above do not
//   workgroup_barrier()
//   pause()                           goes in every loop that waits
//   count_lanes(lanes), first_lane(lanes)
//
// Every one of `lanes` must make the call. On unsigned integers in global memory:
//
//   load<Order, Scope>(word), store<Order, Scope>(word, value)             8 to 64 bits
//   exchange, fetch_add, fetch_and, fetch_or, fetch_xor (word, value)      32 or 64 bits
//   compare_swap<Order, Scope>(word, expected, value)                      gives the old value
//   fence<Order, Scope>()
#pragma once

#include "../layout.hpp"

namespace ferrywire::device {

// A bit for each lane of a wave.
using Lanes = u64;

enum Order {
    Relaxed = __ATOMIC_RELAXED,
    Acquire = __ATOMIC_ACQUIRE,
    Release = __ATOMIC_RELEASE,
    AcquireRelease = __ATOMIC_ACQ_REL,
};

// With whom an access is atomic and ordered: this GPU's threads, or CPUs, NICs and other GPUs too.
enum Scope { Device, System };

// What a failed compare-and-swap keeps of an order.
template <Order order>
constexpr Order WITHOUT_RELEASE = order == Relaxed || order == Release ? Relaxed : Acquire;

// Keeps a parameter out of type deduction, so that `store(word, 0)` compiles.
template <class T> struct Exactly {
    using Type = T;
};
template <class T> using Operand = typename Exactly<T>::Type;

}  // namespace ferrywire::device

#if defined(__HIP__)
#include "platform_hip.hpp"
#elif defined(__CUDACC__)
#include "platform_cuda.hpp"
#else
#include "platform_freestanding.hpp"
#endif

namespace ferrywire::device {

// How many of `lanes` come before the caller.
FERRYWIRE_DEVICE u32 rank_among(Lanes lanes) { return count_lanes(lanes & ((1ull << lane()) - 1)); }

// Those of `lanes` that have the caller's key.
FERRYWIRE_DEVICE Lanes matching(Lanes lanes, u64 key) {
    Lanes mine = 0;
    Lanes left = lanes;
    while (left) {
        bool is_next = key == broadcast(lanes, key, first_lane(left));
        Lanes group = ballot(lanes, is_next);
        if (is_next) mine = group;
        left &= ~group;
    }
    return mine;
}

}  // namespace ferrywire::device
