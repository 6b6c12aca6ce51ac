// Collectives on bytes, as a kernel makes them.
//
// A team's flags count arrivals in 64 bits, and are never cleared. An arrival is an atomic, so it
// follows the sender's puts to the same member.
#pragma once

#include "routes.hpp"

namespace ferrywire::device {

// Indices of `Team::calls`
enum Counter { SYNCS, MEETINGS };

// What alltoallv tells each member: where in the sender's heap its bytes are.
struct Offer {
    u64 offset;
    u64 bytes;
};

// One member's words in the flags of another.
struct MemberFlags {
    u64 arrivals;
    Offer offer;
    u64 unused[MEMBER_WORDS - 3];
};

enum class Reduction { Sum, Prod, Min, Max, And, Or, Xor };

template <class T> FERRYWIRE_HOST_DEVICE T combine(Reduction op, T a, T b) {
    constexpr bool is_integer = T(1) / T(2) == T(0);
    if (op == Reduction::Min) return b < a ? b : a;
    if (op == Reduction::Max) return a < b ? b : a;
    if constexpr (is_integer) {
        if (op == Reduction::And) return a & b;
        if (op == Reduction::Or) return a | b;
        if (op == Reduction::Xor) return a ^ b;
        // Unsigned arithmetic wraps, where signed would be undefined.
        return T(op == Reduction::Sum ? u64(a) + u64(b) : u64(a) * u64(b));
    } else {
        return op == Reduction::Sum ? a + b : a * b;
    }
}

// One group's part in one call. Whatever goes wrong, its threads all take the same barriers.
template <class Group> class Collective {
  public:
    FERRYWIRE_DEVICE Collective(rocshmem_ctx_t ctx, Team *team)
        : context(find_context(ctx)), team(team), state(root_state()) {
        if (!team) fail(state, Cause::BadHandle, -1);
    }

    // In rounds of doubling distance, so that one thread needs few atomics.
    FERRYWIRE_DEVICE void sync(bool completes_first) {
        if (!context || !team) return;
        group.barrier();
        if (group.rank() == 0) {
            fence<AcquireRelease, System>();
            if (completes_first) complete(*context);
            u64 call = fetch_add<Relaxed, Device>(&team->calls[SYNCS], 1) + 1;
            u64 *flag = team->flags;
            for (int distance = 1; distance < team->size; distance *= 2, flag++) {
                arrive(flag, after_me(distance));
                await_count(state, flag, call, pe_of(*team, after_me(team->size - distance)));
            }
        }
        group.barrier();
    }

    // Puts block i of `source` at member i, or for a gather the first block at them all.
    FERRYWIRE_DEVICE int exchange(void *dest, const void *source, int count, u64 width, bool is_gather) {
        if (!begin(count)) return rocshmem::ROCSHMEM_ERROR;
        u64 bytes = count * width;
        if (!require_symmetric(state, dest, bytes * team->size)) return rocshmem::ROCSHMEM_ERROR;
        meet();
        move_all<true>([&](int member) {
            return Move{at(member, offset_by(dest, bytes * team->my_pe)),
                        offset_by(source, is_gather ? 0 : bytes * member), bytes};
        });
        meet();
        return end();
    }

    FERRYWIRE_DEVICE int broadcast(void *dest, const void *source, int count, u64 width, int root) {
        if (!begin(count) || !require_symmetric(state, dest, count * width)) return rocshmem::ROCSHMEM_ERROR;
        if (root < 0 || root >= team->size) {
            fail(state, Cause::BadArgument, -1, root);
            return rocshmem::ROCSHMEM_ERROR;
        }
        meet();
        if (root == team->my_pe) put_to_all(dest, source, count * width);
        meet();
        return end();
    }

    // Members offer their blocks and read each other's, so `dest` need not be symmetric.
    template <class T>
    FERRYWIRE_DEVICE void alltoallv(T *dest, const size_t *dest_counts, const size_t *dest_starts, const T *source,
                                    const size_t *source_counts, const size_t *source_starts) {
        if (!begin(0)) return;
        for (int member = group.rank(); member < team->size; member += group.size()) {
            const T *block = source + source_starts[member];
            Offer offer{heap_offset(state, block), bytes_of<T>(source_counts[member])};
            if (!require_symmetric(state, block, offer.bytes)) offer = {};
            start_put(alone(), at(member, &flags_of(team->my_pe).offer), &offer, sizeof offer);
        }
        meet();
        move_all<false>([&](int member) {
            Offer offer = flags_of(member).offer;
            u64 expected = bytes_of<T>(dest_counts[member]);
            if (offer.bytes != expected) fail(state, Cause::Counts, pe_of(*team, member), offer.bytes, expected);
            return Move{{context, pe_of(*team, member), offer.offset},
                        offset_by(dest + dest_starts[member], 0), offer.bytes == expected ? expected : 0};
        });
        // An arrival follows the sender's gets too, so after this no one still reads `source`.
        meet();
        end();
    }

    // Each member reduces one block and gives it to the rest, so all have the same bits.
    template <class T> FERRYWIRE_DEVICE int reduce(Reduction op, T *dest, const T *source, int count) {
        if (!begin(count) || !require_symmetric(state, dest, count * sizeof(T))) return rocshmem::ROCSHMEM_ERROR;
        u64 block = (u64(count) + team->size - 1) / team->size;
        T *mine = dest + smaller(block * team->my_pe, count);
        if (!reduce_blocks(op, mine, source, block, count)) return rocshmem::ROCSHMEM_ERROR;
        put_to_all(mine, mine, part_of(count, block * team->my_pe, block) * sizeof(T));
        meet();
        return end();
    }

    template <class T> FERRYWIRE_DEVICE int reduce_scatter(Reduction op, T *dest, const T *source, int count) {
        if (!begin(count) || !reduce_blocks(op, dest, source, count, u64(count) * team->size)) {
            return rocshmem::ROCSHMEM_ERROR;
        }
        return end();
    }

  private:
    struct Move {
        Target target;
        char *local;
        u64 bytes;
    };

    FERRYWIRE_DEVICE static char *offset_by(const void *address, u64 bytes) {
        return const_cast<char *>(static_cast<const char *>(address)) + bytes;
    }

    // How many of the `most` elements from `start` on are among the first `total`.
    FERRYWIRE_DEVICE static u64 part_of(u64 total, u64 start, u64 most) {
        return start < total ? smaller(most, total - start) : 0;
    }

    FERRYWIRE_DEVICE int after_me(int distance) const { return (team->my_pe + distance) % team->size; }

    FERRYWIRE_DEVICE MemberFlags &flags_of(int member) const {
        return reinterpret_cast<MemberFlags *>(team->flags + TEAM_WORDS)[member];
    }

    FERRYWIRE_DEVICE Target at(int member, const void *address) const {
        return {context, pe_of(*team, member), heap_offset(state, address)};
    }

    FERRYWIRE_DEVICE void arrive(u64 *flag, int member) const {
        apply_atomic<u64>(at(member, flag), AtomicOp::Add, 1, 0, false);
    }

    FERRYWIRE_DEVICE bool begin(int count) {
        if (count < 0) fail(state, Cause::BadArgument, -1, count);
        if (!context || !team || count < 0) return false;
        group.barrier();
        meetings = load<Relaxed, Device>(&team->calls[MEETINGS]);
        return true;
    }

    // After this the caller's buffers are its own again.
    FERRYWIRE_DEVICE void settle() {
        if (group.rank() == 0) complete(*context);
        group.barrier();
    }

    FERRYWIRE_DEVICE int end() {
        group.barrier();
        if (group.rank() == 0) store<Relaxed, Device>(&team->calls[MEETINGS], meetings);
        settle();
        return has_failed(state) ? rocshmem::ROCSHMEM_ERROR : rocshmem::ROCSHMEM_SUCCESS;
    }

    // Returns once every member has come this far, and all that they put here before has landed.
    FERRYWIRE_DEVICE void meet() {
        meetings++;
        group.barrier();
        // Two loops: in lock step, a lane that waited in the first would hold up the rest's arrivals.
        for (int i = 1 + group.rank(); i < team->size; i += group.size()) {
            arrive(&flags_of(team->my_pe).arrivals, after_me(i));
        }
        for (int i = 1 + group.rank(); i < team->size; i += group.size()) {
            await_count(state, &flags_of(after_me(i)).arrivals, meetings, pe_of(*team, after_me(i)));
        }
        group.barrier();
    }

    template <bool is_put> FERRYWIRE_OUT_OF_LINE static void start(Place place, Move move) {
        if constexpr (is_put) start_put(place, move.target, move.local, move.bytes);
        else start_get(place, move.target, move.local, move.bytes);
    }

    // Starts `plan(member)` for every member. The threads share out the moves that are one command,
    // and then make each copy together. Members start at different places, to spread the load.
    template <bool is_put, class Plan> FERRYWIRE_DEVICE void move_all(Plan plan) {
        for (int i = group.rank(); i < team->size; i += group.size()) {
            Move move = plan(after_me(i));
            if (!is_shared_work(move.target, move.local, move.bytes)) start<is_put>(alone(), move);
        }
        for (int i = 0; i < team->size; i++) {
            Move move = plan(after_me(i));
            if (is_shared_work(move.target, move.local, move.bytes)) start<is_put>(place_in(group), move);
        }
    }

    FERRYWIRE_DEVICE void put_to_all(void *dest, const void *source, u64 bytes) {
        move_all<true>([&](int member) {
            bool is_in_place = member == team->my_pe && dest == source;
            return Move{at(member, dest), offset_by(source, 0), is_in_place ? 0 : bytes};
        });
    }

    // Cuts `total` elements into blocks, and leaves at `dest` the reduction of this member's block.
    // The blocks go through the team's scratch in slices. Its halves take turns, and no member is
    // more than one meeting ahead, so none overwrites a slice that another still reads.
    template <class T>
    FERRYWIRE_DEVICE bool reduce_blocks(Reduction op, T *dest, const T *source, u64 block, u64 total) {
        constexpr u64 HALF = TEAM_SCRATCH_BYTES / 2;
        u64 slice = HALF / sizeof(T) / team->size;
        if (slice == 0) fail(state, Cause::BadArgument, -1, team->size);
        for (u64 done = 0; slice && done < block; done += slice) {
            T *slices = reinterpret_cast<T *>(team->scratch + meetings % 2 * HALF);
            u64 most = smaller(slice, block - done);
            move_all<true>([&](int member) {
                u64 first = block * member + done;
                return Move{at(member, slices + slice * team->my_pe), offset_by(source, first * sizeof(T)),
                            part_of(total, first, most) * sizeof(T)};
            });
            meet();
            if (dest == source) settle();
            u64 count = part_of(total, block * team->my_pe + done, most);
            for (u64 i = group.rank(); i < count; i += group.size()) {
                T result = slices[i];
                for (int member = 1; member < team->size; member++) {
                    result = combine(op, result, slices[slice * member + i]);
                }
                dest[done + i] = result;
            }
        }
        group.barrier();
        return slice;
    }

    Group group;
    Context *context;
    Team *team;
    State *state;
    u64 meetings = 0;
};

}  // namespace ferrywire::device
