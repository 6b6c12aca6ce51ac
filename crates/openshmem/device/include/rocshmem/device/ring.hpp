// The kernel's end of the command ring. `layout.hpp` has the protocol.
#pragma once

#include "copy.hpp"
#include "watch.hpp"

namespace ferrywire::device::ring {

// A command, before it has a slot.
struct Request {
    Op op;
    int pe;
    u64 remote;
    u64 len;
    u64 local = 0;
    AtomicOp atomic = AtomicOp::Load;
    u64 value = 0;
    u64 compare = 0;
    char *staged = nullptr;  // The caller's end of PutStaged and GetStaged
};

constexpr u64 NO_TICKET = ~0ull;

// Gives the first of `count` tickets, once all of their slots are free.
FERRYWIRE_DEVICE u64 reserve(Context &context, u32 count) {
    u64 first = fetch_add<Relaxed, Device>(&context.reserved, count);
    if (first + count <= load<Acquire, Device>(&context.freed_seen) + context.slots) return first;
    const u64 *freed = &context.progress->freed;
    if (!await_count(context.state, freed, first + count - context.slots, -1)) return NO_TICKET;
    store<Release, Device>(&context.freed_seen, load<Acquire, System>(freed));
    return first;
}

FERRYWIRE_DEVICE void fill(Command &command, u64 *stage, const Request &request) {
    store<Relaxed, System>(reinterpret_cast<u32 *>(&command.op), u32(request.op) | u32(request.atomic) << 8);
    store<Relaxed, System>(&command.pe, request.pe);
    store<Relaxed, System>(&command.remote, request.remote);
    store<Relaxed, System>(&command.len, request.len);
    // Each store crosses PCIe, so unused fields are left alone.
    if (request.op == Op::Put || request.op == Op::Get) {
        store<Relaxed, System>(&command.local, request.local);
    } else if (request.op == Op::PutStaged) {
        for (u64 at = 0; at < request.len; at += 8) {
            store<Relaxed, System>(&stage[at / 8], pack(request.staged + at, smaller(8, request.len - at)));
        }
    } else if (request.op != Op::GetStaged) {
        store<Relaxed, System>(&command.value, request.value);
        if (request.atomic == AtomicOp::CompareSwap) store<Relaxed, System>(&command.compare, request.compare);
    }
}

FERRYWIRE_DEVICE u64 read_reply(const Command &command, const u64 *stage, const Request &request) {
    if (request.op == Op::FetchAtomic) return load<Relaxed, System>(&command.value);
    for (u64 at = 0; at < request.len; at += 8) {
        unpack(request.staged + at, smaller(8, request.len - at), load<Relaxed, System>(&stage[at / 8]));
    }
    return 0;
}

// Posts a command for each of `lanes`, with one reservation.
FERRYWIRE_DEVICE u64 post_together(Context &context, Lanes lanes, const Request &request) {
    u64 first = 0;
    if (lane() == first_lane(lanes)) first = reserve(context, count_lanes(lanes));
    wave_barrier(lanes);
    first = broadcast(lanes, first, first_lane(lanes));
    if (first == NO_TICKET) return 0;

    u64 ticket = first + rank_among(lanes), slot = ticket & (context.slots - 1);
    Command &command = context.commands[slot];
    u64 *stage = reinterpret_cast<u64 *>(context.stages + slot * STAGE_BYTES);
    fill(command, stage, request);
    store<Release, System>(&command.turn, ticket + 1);
    // In lock step, a lane that waited now could hold up an earlier lane's store.
    wave_barrier(lanes);

    if (request.op != Op::GetStaged && request.op != Op::FetchAtomic) return 0;
    if (!await_count(context.state, &context.progress->completed, ticket + 1, request.pe)) return 0;
    u64 reply = read_reply(command, stage, request);
    store<Release, System>(&command.taken, ticket + 1);
    return reply;
}

// Gives a fetching atomic's old value. Any lanes may call it, with any contexts.
FERRYWIRE_OUT_OF_LINE u64 post(Context &context, const Request &request) {
    Lanes here = active_lanes();
    Lanes mine = matching(here, reinterpret_cast<u64>(&context));
    u64 reply = 0;
    // One context at a time: a wave that held tickets of one ring while it waited for room in
    // another could deadlock with a wave that did the reverse.
    for (Lanes left = here; left;) {
        Lanes next = broadcast(here, mine, first_lane(left));
        if (next == mine) reply = post_together(context, mine, request);
        left &= ~next;
    }
    return reply;
}

// Moves a buffer that the proxy cannot reach, through the stages. The group shares out the pieces.
FERRYWIRE_DEVICE void post_staged(Place place, Context &context, Op op, int pe, u64 remote, char *buffer, u64 bytes) {
    for (u64 at = u64(place.rank) * STAGE_BYTES; at < bytes; at += u64(place.size) * STAGE_BYTES) {
        Request request{op, pe, remote + at, smaller(STAGE_BYTES, bytes - at)};
        request.staged = buffer + at;
        post(context, request);
    }
}

FERRYWIRE_DEVICE void quiet(Context &context) {
    await_count(context.state, &context.progress->completed, load<Relaxed, Device>(&context.reserved), -1);
}

}  // namespace ferrywire::device::ring
