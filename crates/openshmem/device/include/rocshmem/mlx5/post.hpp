// Posting requests, and ringing doorbells.
//
// The lanes of a wave that have one queue form a group. Its leader reserves blocks for them all, and
// each lane writes its own once there is room. Leaders ring in the order of their reservations, so
// the NIC never meets a block that is not written.
//
// A leader may wait for other waves, and they for this wave's other leaders. In lock step, a lane
// that waited in a loop of its own would hold those up for ever. So all the lanes share one loop, in
// which each does what it can and none waits.
#pragma once

#include "completions.hpp"

namespace ferrywire::device::mlx5 {

// The first half of a leader's turn. Its release covers what its group has written, and what they
// have stored through mapped heaps.
FERRYWIRE_DEVICE void write_records(Queue &queue, u32 end) {
    // Written only in turn, so that an old count never replaces a newer one.
    u32 entries = doorbells_of(load<Relaxed, Device>(&queue.completed));
    store<Relaxed, System>(queue.entry_record, swap_bytes(entries & ENTRY_COUNT_MASK));
    store<Release, System>(queue.block_record, swap_bytes(end & BLOCK_COUNT_MASK));
    fence<Release, System>();
}

// Queues may share a doorbell, and a wave's stores to one address at once become a single store.
FERRYWIRE_DEVICE void ring_one_by_one(Lanes leaders, Queue &queue, u64 control) {
    for (Lanes left = leaders; left; left &= left - 1) {
        if (lane() == first_lane(left)) store<Relaxed, System>(queue.doorbell, control);
    }
}

FERRYWIRE_DEVICE void end_turn(Queue &queue, u32 end, bool has_reads) {
    u32 doorbells = doorbells_of(load<Relaxed, Device>(&queue.rung)) + 1;
    u32 completed = doorbells_of(load<Relaxed, Device>(&queue.completed));
    // An old read is kept up with, or it would seem to lie ahead once the count had wrapped.
    if (has_reads || is_before(load<Relaxed, Device>(&queue.reads_until), completed)) {
        store<Relaxed, Device>(&queue.reads_until, has_reads ? doorbells : completed);
    }
    store<Release, Device>(&queue.rung, halves(doorbells, end));
}

// Returns once the doorbell has rung, or a wait has ended. Any lanes may call it, with any queues.
FERRYWIRE_DEVICE void post(State *state, Queue &queue, int pe, const Request &request) {
    Lanes lanes = active_lanes();
    Lanes group = matching(lanes, reinterpret_cast<u64>(&queue));
    Lanes doubles = group & ballot(lanes, takes_two_blocks(request));
    bool has_reads = group & ballot(lanes, request.opcode == READ);
    u32 leader = first_lane(group), blocks = count_lanes(group) + count_lanes(doubles);
    bool is_leader = lane() == leader;

    u32 start = is_leader ? fetch_add<Relaxed, Device>(&queue.reserved, blocks) : 0;
    start = broadcast(lanes, start, leader);
    u32 end = start + blocks;
    // The leader's request is the last, as the doorbell and the completion go with that one.
    u32 block = end - rank_among(group) - rank_among(doubles) - (takes_two_blocks(request) ? 2 : 1);
    u64 control = control_word(queue, block, request);

    Watch watch(state, pe);
    bool must_ring = is_leader, is_written = false;
    while (ballot(lanes, must_ring)) {
        Lanes with_room = ballot(lanes, must_ring && !is_written && has_room(queue, end));
        wave_barrier(lanes);
        if (with_room >> leader & 1) {
            write_request(queue, block, request, is_leader);
            is_written = true;
        }
        wave_barrier(lanes);

        bool has_turn = must_ring && is_written && blocks_of(load<Acquire, Device>(&queue.rung)) == start;
        if (has_turn) write_records(queue, end);
        ring_one_by_one(ballot(lanes, has_turn), queue, control);
        if (has_turn) {
            end_turn(queue, end, has_reads);
            must_ring = false;
        }
        if (must_ring) must_ring = (is_written || make_room(state, queue, pe)) && watch.keep_waiting();
    }
    // A lane's next quiet, or its next request, must find its leader's turn ended.
    wave_barrier(lanes);
}

}  // namespace ferrywire::device::mlx5
