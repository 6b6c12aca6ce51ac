// Reading a queue's completions. Any thread may, with no lock.
#pragma once

#include "../device/watch.hpp"
#include "request.hpp"

namespace ferrywire::device::mlx5 {

// The halves of `Queue::rung` and `Queue::completed`
FERRYWIRE_DEVICE u32 doorbells_of(u64 count) { return count >> 32; }
FERRYWIRE_DEVICE u32 blocks_of(u64 count) { return u32(count); }

FERRYWIRE_DEVICE bool is_before(u32 count, u32 other) { return int(count - other) < 0; }

// The aligned 4 bytes of an entry that hold the byte at `at`
FERRYWIRE_DEVICE u32 entry_word(const Queue &queue, u32 entry, u32 at) {
    const char *fields = queue.entries + (entry & (queue.n_entries - 1)) * queue.entry_bytes;
    return load<Acquire, System>(reinterpret_cast<const u32 *>(fields + at / 4 * 4));
}

FERRYWIRE_DEVICE u32 byte_of(u32 word, u32 at) { return word >> at % 4 * 8 & 0xff; }

// Reports the first error up to entry `last`. The NIC flushes every request after it, and those
// entries say nothing of the cause.
FERRYWIRE_DEVICE void report_error(State *state, const Queue &queue, int pe, u32 last) {
    u32 entry = doorbells_of(load<Relaxed, Device>(&queue.completed));
    while (entry != last && byte_of(entry_word(queue, entry, OPCODE_AT), OPCODE_AT) >> 4 == SENT) entry++;
    u32 causes = entry_word(queue, entry, SYNDROME_AT);
    fail(state, Cause::Nic, pe, byte_of(causes, SYNDROME_AT), byte_of(causes, VENDOR_SYNDROME_AT));
}

// Advances `Queue::completed` from `known` if the first `doorbells` are complete. False if the queue
// has failed. Each read crosses PCIe, so it skips to the last one's entry: after an error, no later
// entry is a success.
FERRYWIRE_DEVICE bool poll(State *state, Queue &queue, int pe, u64 known, u32 doorbells) {
    u32 entry = doorbells - 1;
    u32 word = entry_word(queue, entry, OPCODE_AT);
    u32 opcode = byte_of(word, OPCODE_AT) >> 4;
    bool is_of_this_lap = bool(byte_of(word, OPCODE_AT) & 1) == bool(entry & queue.n_entries);
    if (opcode == NEVER_WRITTEN || !is_of_this_lap) return true;
    if (opcode != SENT) {
        report_error(state, queue, pe, entry);
        return false;
    }
    // It names, in 16 bits, the block at which its request starts.
    u32 block = byte_of(word, INDEX_AT) << 8 | byte_of(word, INDEX_AT + 1);
    u32 blocks = blocks_of(known) + ((block + 1 - blocks_of(known)) & BLOCK_COUNT_MASK);
    // If another thread came first, the entry may have been of a later lap, and is ignored.
    compare_swap<Release, Device>(&queue.completed, known, halves(doorbells, blocks));
    return true;
}

// Waits for all that has been posted. False if the wait ended.
FERRYWIRE_DEVICE bool drain(State *state, Queue &queue, int pe) {
    u32 doorbells = doorbells_of(load<Relaxed, Device>(&queue.rung));
    Watch watch(state, pe);
    u64 known = load<Acquire, System>(&queue.completed);
    while (is_before(doorbells_of(known), doorbells)) {
        if (!poll(state, queue, pe, known, doorbells) || !watch.keep_waiting()) return false;
        known = load<Acquire, System>(&queue.completed);
    }
    return true;
}

// Whether the blocks before `end` may be written.
FERRYWIRE_DEVICE bool has_room(const Queue &queue, u32 end) {
    return end - blocks_of(load<Acquire, Device>(&queue.completed)) <= queue.room;
}

// Looks whether half of what is outstanding is complete, which leaves the NIC the rest to work on.
// False if the queue has failed.
FERRYWIRE_DEVICE bool make_room(State *state, Queue &queue, int pe) {
    u64 known = load<Acquire, Device>(&queue.completed);
    u32 outstanding = doorbells_of(load<Relaxed, Device>(&queue.rung)) - doorbells_of(known);
    return outstanding == 0 || poll(state, queue, pe, known, doorbells_of(known) + (outstanding + 1) / 2);
}

}  // namespace ferrywire::device::mlx5
